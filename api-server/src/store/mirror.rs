//! Keeping a copy of part of the store, and changing that part.
//!
//! Only the store's watch changes a copy. A writer swaps, and then waits to see its own write, so
//! the copy is right whichever node wrote.

use std::io;
use std::sync::Arc;

use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::task::block_in_place;

use super::{Change, Revision, Store, SwapError, Write};
use crate::error::{ApiError, Kind};

/// The link between the keys under one prefix and their copy.
pub struct Mirror {
    store: Arc<dyn Store>,
    seen: watch::Sender<Revision>,
    turn: Mutex<()>,
}

/// A turn at writing. While it lasts, only another node can change the copy.
pub struct Writer<'a> {
    mirror: &'a Mirror,
    _turn: MutexGuard<'a, ()>,
}

impl Mirror {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, seen: watch::Sender::default(), turn: Mutex::default() }
    }

    /// Gives `apply` what is under `prefix` now, and from then on each swap's changes. It may block.
    pub async fn follow(
        &self,
        prefix: &'static str,
        apply: impl Fn(Vec<Change>) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let (mut watch, seen) = (self.store.watch(prefix).await?, self.seen.clone());
        apply(watch.present)?;
        tokio::spawn(async move {
            while let Some(changes) = watch.changes.recv().await {
                let Some(&Change { revision, .. }) = changes.first() else { continue };
                if let Err(error) = block_in_place(|| apply(changes)) {
                    tracing::error!("Could not follow a change to {prefix}: {error}");
                }
                seen.send_replace(revision);
            }
        });
        Ok(())
    }

    pub async fn writer(&self) -> Writer<'_> {
        Writer { mirror: self, _turn: self.turn.lock().await }
    }
}

impl Writer<'_> {
    /// [`Store::swap`], until the copy shows it.
    pub async fn swap(
        &self,
        expected: Option<Revision>,
        writes: Vec<Write>,
    ) -> Result<(), SwapError> {
        let Mirror { store, seen, .. } = self.mirror;
        let revision = store.swap(expected, writes).await?;
        seen.subscribe().wait_for(|&seen| seen >= revision).await.map_err(io::Error::other)?;
        Ok(())
    }
}

impl From<SwapError> for ApiError {
    fn from(error: SwapError) -> Self {
        match error {
            SwapError::Io(error) => Self::host("store the change", error),
            SwapError::Conflict => Kind::ResourceConflict.because("Another request came between"),
        }
    }
}
