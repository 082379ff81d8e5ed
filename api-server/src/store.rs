//! Metadata, behind the two operations that etcd can also serve: compare-and-swap, and watch.
//!
//! There is no read. A node keeps its own copy of what it watches, so no request waits on the
//! store unless it changes something.

mod embedded;

use std::io;

use async_trait::async_trait;
use tokio::sync::mpsc;

pub use self::embedded::Embedded;

/// When a key was last written. Every write to a store has a greater one than those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Revision(u64);

/// One write.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: String,
    /// `None` if the key was deleted.
    pub value: Option<Vec<u8>>,
    pub revision: Revision,
}

/// The keys under a prefix at one moment, and every write to them after it, in order.
pub struct Watch {
    pub present: Vec<Change>,
    pub changes: mpsc::UnboundedReceiver<Change>,
}

/// Why a swap was not acknowledged.
#[derive(Debug, thiserror::Error)]
pub enum SwapError {
    /// Nothing was written.
    #[error("the key was changed by someone else")]
    Conflict,
    /// The write may or may not have happened.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// A durable, ordered map.
#[async_trait]
pub trait Store: Send + Sync {
    /// Writes `value`, or deletes the key for `None`, provided that the key was last written at
    /// `expected`, or is absent for `None`. The write is durable when this returns.
    async fn swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: Option<Vec<u8>>,
    ) -> Result<Revision, SwapError>;

    /// Follows the keys that start with `prefix`.
    async fn watch(&self, prefix: &str) -> io::Result<Watch>;
}
