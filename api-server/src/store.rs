//! Metadata, in a file or in etcd, behind two operations: compare-and-swap, and watch.
//!
//! There is no read. A node keeps its own copy of what it watches, so no request waits on the
//! store unless it changes something.

mod embedded;
pub mod etcd;
mod mirror;

use std::io;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

pub use self::embedded::Embedded;
pub use self::mirror::{Mirror, Writer};

/// The most that one swap's keys and values may take. etcd takes requests of up to 1.5 MiB, and a
/// lone server is held to the same so that its data can always be imported.
pub const MAX_SWAP_BYTES: usize = 1408 << 10;

/// When a key was last written. Every write to a store has a greater one than those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision(u64);

/// A key, and its new value or `None` to delete it.
pub type Write = (String, Option<Vec<u8>>);

/// What a write counts for against [`MAX_SWAP_BYTES`].
pub fn size((key, value): &Write) -> usize {
    value.as_ref().map_or(0, |value| key.len() + value.len())
}

/// A write that has been made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change {
    pub key: String,
    /// `None` if the key was deleted.
    pub value: Option<Vec<u8>>,
    pub revision: Revision,
}

/// The keys under a prefix at one moment, and every swap's writes to them after it, in order.
pub struct Watch {
    pub present: Vec<Change>,
    /// After a break, those of many swaps may come as one.
    pub changes: mpsc::UnboundedReceiver<Vec<Change>>,
    /// For the watcher to say how far it has acted on them.
    pub applied: watch::Sender<Revision>,
}

/// Why a swap was not acknowledged.
#[derive(Debug, thiserror::Error)]
pub enum SwapError {
    /// Nothing was written.
    #[error("the key was changed by someone else")]
    Conflict,
    /// Nor here.
    #[error("a change may take {MAX_SWAP_BYTES} bytes as JSON")]
    TooLarge,
    /// The write may or may not have happened.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// Likewise, since etcd did not answer or is full.
    #[error(transparent)]
    Unavailable(io::Error),
}

/// A durable, ordered map.
#[async_trait]
pub trait Store: Send + Sync {
    /// Makes all of `writes` or none, provided that the first one's key was last written at
    /// `expected`, or is absent for `None`. They are durable when this returns.
    async fn swap(
        &self,
        expected: Option<Revision>,
        writes: Vec<Write>,
    ) -> Result<Revision, SwapError>;

    /// Follows the keys that start with `prefix`.
    async fn watch(&self, prefix: &str) -> io::Result<Watch>;
}
