//! A request's body that is too large to hold.

use std::io::{self, BufRead, Read};
use std::time::Duration;

use axum::body::Body;
use http_body_util::BodyExt;
use sha2::{Digest, Sha256};
use tokio::sync::mpsc;
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::timeout;

use crate::error::{ApiError, Kind};

/// How long a sender may be silent.
pub const STALL_LIMIT: Duration = Duration::from_secs(60);

/// How much is gathered at a time.
pub const BATCH: usize = 1 << 20;

/// A body, in batches.
pub struct Inflow<'a> {
    body: Body,
    /// What has come beyond the last batch.
    rest: bytes::Bytes,
    /// The SHA-256 that the sender signed for, and that of all so far.
    hashes: Option<(&'a str, Sha256)>,
}

/// The same for a thread that may block. It ends well only if the body did.
pub struct Reader {
    batches: mpsc::Receiver<Vec<u8>>,
    batch: Vec<u8>,
    used: usize,
}

impl<'a> Inflow<'a> {
    pub fn new(body: Body, declared: Option<&'a str>) -> Self {
        Self { body, rest: Default::default(), hashes: declared.map(|it| (it, Sha256::new())) }
    }

    /// The next [`BATCH`] bytes. Fewer are the last, and mean that all had the declared hash.
    pub async fn batch(&mut self) -> Result<Vec<u8>, ApiError> {
        let mut batch = Vec::with_capacity(BATCH);
        loop {
            batch.extend_from_slice(&self.rest.split_to(self.rest.len().min(BATCH - batch.len())));
            if batch.len() == BATCH {
                break;
            }
            let stalled = |_| Kind::RequestTimeout.because("The upload stalled");
            let Some(frame) = timeout(STALL_LIMIT, self.body.frame()).await.map_err(stalled)?
            else {
                break;
            };
            let frame = frame.map_err(|error| Kind::InvalidRequestContent.because(error))?;
            self.rest = frame.into_data().unwrap_or_default();
        }
        if let Some((declared, hash)) = &mut self.hashes {
            block_in_place(|| hash.update(&batch));
            if batch.len() < BATCH
                && !hex::encode(hash.finalize_reset()).eq_ignore_ascii_case(declared)
            {
                return Err(ApiError::invalid(
                    "The body does not have the hash in X-Amz-Content-SHA256",
                ));
            }
        }
        Ok(batch)
    }

    /// Has `read` take it on another thread, while more arrives on this one.
    pub async fn pipe<T: Send + 'static>(
        mut self,
        read: impl FnOnce(Reader) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let (sender, batches) = mpsc::channel(2);
        // A batch that is whole and used up is what asks for another.
        let reading =
            spawn_blocking(|| read(Reader { batches, batch: vec![0; BATCH], used: BATCH }));
        let feed = async move {
            loop {
                let batch = self.batch().await?;
                let is_last = batch.len() < BATCH;
                if sender.send(batch).await.is_err() || is_last {
                    return Ok(());
                }
            }
        };
        let (fed, read): (Result<(), ApiError>, _) = (feed.await, reading.await);
        fed.and(read.map_err(|error| ApiError::host("read an upload", error))?)
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if self.used == BATCH {
            self.batch = self.batches.blocking_recv().ok_or(io::ErrorKind::ConnectionAborted)?;
            self.used = 0;
        }
        Ok(&self.batch[self.used..])
    }

    fn consume(&mut self, amount: usize) {
        self.used += amount;
    }
}

impl Read for Reader {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.fill_buf()?.read(into).inspect(|&len| self.consume(len))
    }
}
