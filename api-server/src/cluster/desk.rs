//! Answering other nodes.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use bytes::Bytes;
use serde::Serialize;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

use super::link::Conversation;
use super::{Ask, Cluster, Courier, calls, placement, tunnels};
use crate::activity::Turn;
use crate::error::ApiError;
use crate::function::Target;
use crate::invoke::Admission;
use crate::listener::{self, Peer};
use crate::node::Node;
use crate::{events, keepalive, survey};

/// The most connections that have yet to prove the key. One more ends the oldest, so those who only
/// hold connections open keep nobody out.
const MAX_STRANGERS: usize = 256;

pub struct Desk {
    pub listener: TcpListener,
    pub acceptor: TlsAcceptor,
}

/// An answer's head and body, and what is held after it.
#[derive(Default)]
struct Reply(serde_json::Value, Vec<u8>, Option<Box<dyn Send>>);

impl Desk {
    pub async fn serve(
        self,
        cluster: Arc<Cluster>,
        node: Arc<Node>,
        router: Router,
        stop: watch::Sender<bool>,
    ) {
        let mut strangers = VecDeque::<AbortHandle>::new();
        loop {
            let Ok((socket, from)) = self.listener.accept().await else {
                // Out of descriptors, most likely.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            strangers.retain(|it| !it.is_finished());
            if strangers.len() == MAX_STRANGERS {
                strangers.pop_front().inspect(AbortHandle::abort);
            }
            _ = keepalive::watch(&socket, cluster.settings.patience());
            let proof = timeout(cluster.settings.timeout, self.acceptor.accept(socket));
            let (cluster, node) = (cluster.clone(), node.clone());
            let (router, stop) = (router.clone(), stop.clone());
            let probation = tokio::spawn(async move {
                // Anyone can fail this, so it must not fill the log.
                if let Ok(Ok(stream)) = proof.await {
                    let conversation = Conversation(stream.into());
                    tokio::spawn(converse(conversation, Peer(from), cluster, node, router, stop));
                }
            });
            strangers.push_back(probation.abort_handle());
        }
    }
}

/// It ends at the first thing that is not a request.
async fn converse(
    mut conversation: Conversation,
    from: Peer,
    cluster: Arc<Cluster>,
    node: Arc<Node>,
    router: Router,
    stop: watch::Sender<bool>,
) -> io::Result<()> {
    let mut held = None;
    loop {
        let (ask, body) = conversation.receive().await?;
        if held.take().is_some() {
            conversation.watch_writes(None)?;
        }
        match ask {
            Ask::Invoke { subject, call, streams } => {
                let _counted = Turn::take(&cluster.calls, u64::MAX);
                calls::serve(&node, &mut conversation, &subject, call.with(body), streams).await?;
            }
            Ask::Connect { subject, qualifier, caller, port, keys, from: origin } => {
                let is_safe = keys.is_some() || !cluster.encrypts_to(from.0);
                let visit = tunnels::Visit { subject, qualifier, caller, port, keys, is_safe };
                return tunnels::serve(&node, conversation, visit, origin).await;
            }
            Ask::Http(vouched) => {
                let client = listener::Client::Relayed(vouched);
                listener::serve(conversation.0, from, client, router, stop.subscribe()).await;
                return Ok(());
            }
            ask => {
                let (head, body) = match answer(&cluster, &node, ask, body).await {
                    Ok(Reply(head, body, kept)) => {
                        held = kept;
                        (Ok(head), body)
                    }
                    Err(refusal) => (Err(refusal), Vec::new()),
                };
                // An asker that dies before it acknowledges this is sent no keep-alives.
                if held.is_some() {
                    conversation.watch_writes(Some(cluster.settings.patience()))?;
                }
                conversation.send(&head, &body).await?;
            }
        }
    }
}

async fn answer(
    cluster: &Cluster,
    node: &Arc<Node>,
    ask: Ask,
    body: Bytes,
) -> Result<Reply, ApiError> {
    let courier = || node.preparer.courier.as_deref().ok_or_else(|| ApiError::unsupported("That"));
    Ok(match ask {
        Ask::CatchUp(key, revision) => {
            // One that etcd cannot reach must still answer, or it would be taken for dead.
            if cluster.etcd.is_reachable() {
                _ = timeout(cluster.settings.patience() / 2, cluster.etcd.catch_up(&key, revision))
                    .await;
            }
            Reply::default()
        }
        Ask::Turns(subject, qualifier) => {
            let (entry, _) = subject.find(node)?;
            let target = Target { qualifier: qualifier.as_deref(), ..entry.family.latest.target() };
            Reply::holding(Vec::new(), Admission::turns(node, &entry, &target)?)
        }
        Ask::Bid(subject, need) => {
            let (entry, deployment) = subject.find(node)?;
            Reply::of(placement::bid(cluster, node, &entry, &deployment, need))
        }
        Ask::Hint(family, name) => Reply::of(cluster.hints.note(family, &name)),
        Ask::HasCode(domain, blob) => Reply::of(node.preparer.code.has(&domain, &blob)),
        Ask::Code(domain, blob) => {
            let parcel = courier()?.pack(&domain, &blob)?;
            Reply::holding(Courier::label(&parcel)?, parcel)
        }
        Ask::KeepCode(domain, blob, from) => {
            Reply::holding(Vec::new(), courier()?.keep(&domain, &blob, &from).await?)
        }
        Ask::Template(subject) => match subject.find(node)?.1.kept() {
            Some(template) => Reply::holding(Courier::label(&template)?, template),
            None => Reply::default(),
        },
        Ask::KeepTemplate(subject, from) => {
            Reply::of(subject.find(node)?.1.borrow(&node.preparer, Some(&from)).await.is_some())
        }
        Ask::Twin(ask) => Reply::of(events::answer_twin(node, ask, body).await?),
        Ask::Survey(query) => Reply::of(survey::answer(node, &query).await?),
        Ask::Ping | Ask::Invoke { .. } | Ask::Connect { .. } | Ask::Http(_) => Reply::default(),
    })
}

impl Reply {
    fn of(head: impl Serialize) -> Self {
        Self(serde_json::json!(head), Vec::new(), None)
    }

    fn holding(body: Vec<u8>, held: impl Send + 'static) -> Self {
        Self(serde_json::Value::Null, body, Some(Box::new(held)))
    }
}
