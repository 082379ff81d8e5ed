//! Requests that may take long, and can say how far they have come.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::header::{ACCEPT, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use quickmatch_snapshotd::Progress;
use serde::Serialize;
use serde_json::json;
use tokio::task::JoinError;
use tokio::time::timeout;

use super::Json;
use super::gatekeeper::Admitted;
use crate::activity::Turn;
use crate::error::ApiError;
use crate::node::Node;

const LINES: &str = "application/x-ndjson";

/// The time between two reports.
const TICK: Duration = Duration::from_millis(200);

/// A turn at long work. A route that takes one is refused while all are in use.
pub struct Work {
    _turn: [Turn; 2],
    wants_progress: bool,
}

impl FromRequestParts<Arc<Node>> for Work {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, node: &Arc<Node>) -> Result<Self, ApiError> {
        let _turn =
            node.long_turn(parts.extensions.get::<Admitted>().map_or("", |it| &it.domain))?;
        let accepted = parts.headers.get(ACCEPT).and_then(|value| value.to_str().ok());
        Ok(Self { _turn, wants_progress: accepted.is_some_and(|types| types.contains(LINES)) })
    }
}

impl Work {
    /// Runs `job` to its end, whatever the caller does. One who accepts lines of JSON is sent its
    /// progress once it has taken a while, and then a last line with a `result` or an `error`.
    pub async fn run<T, F>(self, job: impl FnOnce(Arc<Progress>) -> F) -> Response
    where
        T: Serialize + Send + 'static,
        F: Future<Output = Result<T, ApiError>> + Send + 'static,
    {
        let (progress, patience) =
            (Arc::default(), if self.wants_progress { TICK } else { Duration::MAX });
        let job = job(Arc::clone(&progress));
        let mut task = tokio::spawn(async move { (job.await, self).0 });
        if let Ok(outcome) = timeout(patience, &mut task).await {
            return joined(outcome).map(Json).into_response();
        }
        let lines = stream::unfold(Some((task, progress)), |state| async {
            let (mut task, progress) = state?;
            let (line, state) = match timeout(TICK, &mut task).await.map(joined) {
                Ok(Ok(result)) => (json!({"result": result}), None),
                Ok(Err(error)) => {
                    let (status, kind) = error.kind.wire();
                    (
                        json!({"error": {"status": status, "type": kind, "message": error.message}}),
                        None,
                    )
                }
                Err(_) => {
                    let (done, total) = progress.bytes();
                    (json!({"done_bytes": done, "total_bytes": total}), Some((task, progress)))
                }
            };
            Some((Ok::<_, Infallible>(format!("{line}\n")), state))
        });
        ([(CONTENT_TYPE, LINES)], Body::from_stream(lines)).into_response()
    }

    /// The same for a job that only blocks.
    pub async fn block<T: Serialize + Send + 'static>(
        self,
        job: impl FnOnce(&Progress) -> Result<T, ApiError> + Send + 'static,
    ) -> Response {
        self.run(|progress| async move {
            joined(tokio::task::spawn_blocking(move || job(&progress)).await)
        })
        .await
    }
}

fn joined<T>(outcome: Result<Result<T, ApiError>, JoinError>) -> Result<T, ApiError> {
    outcome.map_err(|error| ApiError::host("finish the work", error))?
}
