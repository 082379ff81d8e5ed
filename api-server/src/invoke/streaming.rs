//! An invocation whose result is passed on as it is written.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::{Admission, Call, Completion, invoke};
use crate::backend::Piece;
use crate::error::ApiError;
use crate::node::Node;

/// The pieces that may wait for a slow reader. After that the function waits.
const AHEAD: usize = 2;

/// The reader's end. If it is dropped the function runs on, as it would on Lambda.
pub struct Streaming {
    /// What the function says that its result is. Absent if it ended without writing any.
    pub content_type: Option<String>,
    pieces: mpsc::Receiver<Piece>,
    ending: Ending,
}

enum Ending {
    Awaited(JoinHandle<Result<Completion, ApiError>>),
    Known(Completion),
}

impl Streaming {
    /// Waits until the result begins, so that a refusal can still be a status.
    pub async fn begin(
        node: Arc<Node>,
        admission: Admission,
        call: Call,
    ) -> Result<Self, ApiError> {
        let (sink, mut pieces) = mpsc::channel(AHEAD);
        let task = tokio::spawn(async move { invoke(&node, admission, &call, Some(&sink)).await });
        let (content_type, ending) = match pieces.recv().await {
            Some(Piece::Begin(content_type)) => (Some(content_type), Ending::Awaited(task)),
            _ => (None, Ending::Known(join(task).await?)),
        };
        Ok(Self { content_type, pieces, ending })
    }

    /// Whether it is known already that the function has failed.
    pub fn has_failed(&self) -> bool {
        matches!(&self.ending, Ending::Known(Completion { result: Err(_), .. }))
    }

    /// More of the result, until there is no more.
    pub async fn chunk(&mut self) -> Option<Bytes> {
        match self.pieces.recv().await? {
            Piece::Chunk(chunk) => Some(chunk),
            Piece::Begin(_) => None,
        }
    }

    /// How the function ended.
    pub async fn finish(self) -> Result<Completion, ApiError> {
        drop(self.pieces);
        match self.ending {
            Ending::Awaited(task) => join(task).await,
            Ending::Known(completion) => Ok(completion),
        }
    }
}

async fn join(task: JoinHandle<Result<Completion, ApiError>>) -> Result<Completion, ApiError> {
    task.await.map_err(|error| ApiError::host("finish the invocation", error))?
}
