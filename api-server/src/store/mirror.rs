//! Keeping a copy of part of the store, and changing that part.
//!
//! Only the store's watch changes a copy. A writer swaps, and then waits to see its own write, so
//! the copy is right whichever node wrote.

use std::io;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::task::block_in_place;
use tokio::time::timeout;

use super::{Change, MAX_SWAP_BYTES, Revision, Store, SwapError, Watch, Write, size};
use crate::error::{ApiError, Kind};

/// How long a write that has been made may take to come back.
const ECHO_LIMIT: Duration = Duration::from_secs(60);

/// The link between the keys under one prefix and their copy.
pub struct Mirror {
    store: Arc<dyn Store>,
    /// How far the copy has got, and where it began.
    seen: OnceLock<(watch::Sender<Revision>, Revision)>,
    turn: Mutex<()>,
}

/// A turn at writing. While it lasts, only another node can change the copy.
pub struct Writer<'a> {
    mirror: &'a Mirror,
    _turn: MutexGuard<'a, ()>,
}

impl Mirror {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, seen: OnceLock::new(), turn: Mutex::default() }
    }

    /// Gives `apply` what is under `prefix` now, and from then on each swap's changes. It may block.
    pub async fn follow(
        &self,
        prefix: &'static str,
        apply: impl Fn(Vec<Change>) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let Watch { present, mut changes, applied } = self.store.watch(prefix).await?;
        apply(present)?;
        let seen = self.seen.get_or_init(|| (applied.clone(), *applied.borrow())).0.clone();
        tokio::spawn(async move {
            while let Some(changes) = changes.recv().await {
                let Some(revision) = changes.iter().map(|it| it.revision).max() else { continue };
                if let Err(error) = block_in_place(|| apply(changes)) {
                    tracing::error!("Could not follow a change to {prefix}: {error}");
                }
                seen.send_replace(revision);
            }
        });
        Ok(())
    }

    /// Waits until the copy has had a change since it was first read.
    pub async fn await_any(&self) -> io::Result<()> {
        let (seen, first) = self.seen.get().ok_or(io::ErrorKind::NotConnected)?;
        let mut seen = seen.subscribe();
        timeout(ECHO_LIMIT, seen.wait_for(|seen| seen > first))
            .await?
            .map(drop)
            .map_err(io::Error::other)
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
        if writes.iter().map(size).sum::<usize>() > MAX_SWAP_BYTES {
            return Err(SwapError::TooLarge);
        }
        // etcd tells no watcher of the deletion of what is not there.
        if expected.is_none() && writes.iter().all(|(_, value)| value.is_none()) {
            return Ok(());
        }
        let revision = store.swap(expected, writes).await?;
        let mut seen = seen.get().ok_or(io::Error::other("it is not followed"))?.0.subscribe();
        let echo = timeout(ECHO_LIMIT, seen.wait_for(|&seen| seen >= revision)).await;
        echo.map_err(|late| SwapError::Unavailable(late.into()))?.map_err(io::Error::other)?;
        Ok(())
    }
}

impl From<SwapError> for ApiError {
    fn from(error: SwapError) -> Self {
        match error {
            SwapError::Io(error) => Self::host("store the change", error),
            SwapError::Unavailable(error) => Kind::ServiceUnavailable
                .because(format!("The change is not known to be stored, since {error}")),
            SwapError::TooLarge => {
                Kind::CodeStorageExceeded.because(format!("Nothing was stored, since {error}"))
            }
            SwapError::Conflict => Kind::ResourceConflict.because("Another request came between"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::Embedded;

    #[tokio::test(flavor = "multi_thread")]
    async fn the_store_is_asked_for_nothing_that_etcd_would_refuse_or_not_echo() {
        let dir = tempfile::tempdir().unwrap();
        let store = Arc::new(Embedded::open(&dir.path().join("db")).unwrap());
        let (mut watch, mirror) = (store.watch("").await.unwrap(), Mirror::new(store));
        mirror.follow("", |_| Ok(())).await.unwrap();
        let writer = mirror.writer().await;
        let swap = |len: Option<usize>| {
            writer.swap(None, vec![("k".into(), len.map(|len| vec![0; len - "k".len()]))])
        };
        swap(None).await.unwrap();
        assert!(matches!(swap(Some(MAX_SWAP_BYTES + 1)).await, Err(SwapError::TooLarge)));
        assert!(watch.changes.try_recv().is_err());
        swap(Some(MAX_SWAP_BYTES)).await.unwrap();
        assert!(watch.changes.try_recv().is_ok());
    }
}
