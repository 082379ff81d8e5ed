//! An invocation that another node runs. It is sent once, and never again whatever becomes of it.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::link::Conversation;
use super::{Ask, Line, Subject};
use crate::backend::{Log, Piece, Sink};
use crate::error::ApiError;
use crate::failure::Failure;
use crate::instances::Start;
use crate::invoke::{Admission, Call, Completion, invoke_here};
use crate::node::Node;

/// Beyond twice the function's timeout, for fetching it and starting it. Only a node that has hung takes it.
const ALLOWANCE: Duration = Duration::from_mins(5);

/// One of the answers to a call.
#[derive(Serialize, Deserialize)]
pub enum Step {
    Begin(String),
    /// It is the body.
    Chunk,
    /// The body is this much of the log, and then the result or what was raised.
    Done {
        start: Start,
        failure: Option<Failure>,
        log_bytes: usize,
    },
}

pub async fn forward(
    mut line: Line,
    admission: &Admission,
    call: &Call,
    sink: Option<&Sink>,
) -> Result<Completion, ApiError> {
    let ask =
        Ask::Invoke { subject: admission.subject(), call: call.clone(), streams: sink.is_some() };
    line.send(&ask, &call.payload).await?;
    loop {
        let piece =
            match line.receive(2 * admission.deployment.function.timeout() + ALLOWANCE).await? {
                Ok((Step::Begin(kind), _)) => Piece::Begin(kind),
                Ok((Step::Chunk, chunk)) => Piece::Chunk(chunk),
                Ok((Step::Done { start, failure, log_bytes }, mut body)) => {
                    line.rest();
                    let mut log = Log::default();
                    log.quote(&body.split_to(log_bytes.min(body.len())));
                    let result = match failure {
                        None => Ok(body),
                        Some(Failure::Raised(_)) => Err(Failure::Raised(body)),
                        Some(failure) => Err(failure),
                    };
                    return Ok(Completion { result, start, log });
                }
                Err(refusal) => {
                    line.rest();
                    return Err(refusal);
                }
            };
        if let Some(sink) = sink {
            _ = sink.send(piece).await;
        }
    }
}

/// If the asker goes, the handler runs on.
pub async fn serve(
    node: &Arc<Node>,
    conversation: &mut Conversation,
    subject: &Subject,
    call: Call,
    streams: bool,
) -> io::Result<()> {
    let (node, subject, (sink, mut pieces)) = (node.clone(), subject.clone(), mpsc::channel(1));
    let task = tokio::spawn(async move {
        let (entry, deployment) = subject.find(&node)?;
        let admission = Admission::granted_elsewhere(entry, deployment);
        invoke_here(&node, &admission, &call, streams.then_some(&sink)).await
    });
    let mut send =
        async |step: Result<Step, ApiError>, body: &[u8]| conversation.send(&step, body).await;
    while let Some(piece) = pieces.recv().await {
        match piece {
            Piece::Begin(kind) => send(Ok(Step::Begin(kind)), &[]).await?,
            Piece::Chunk(chunk) => send(Ok(Step::Chunk), &chunk).await?,
        }
    }
    match task.await? {
        Ok(Completion { result, start, log }) => {
            let body = match &result {
                Ok(body) | Err(Failure::Raised(body)) => [log.tail(), body].concat(),
                Err(_) => log.tail().into(),
            };
            send(
                Ok(Step::Done { start, failure: result.err(), log_bytes: log.tail().len() }),
                &body,
            )
            .await
        }
        Err(refusal) => send(Err(refusal), &[]).await,
    }
}
