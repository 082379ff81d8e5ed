//! A connection to a function on another node. The servers make it, and their workers carry it.

use std::collections::HashMap;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use quickmatch_abi::shm::connection::Side;
use quickmatch_gateway::{Job, Keys};
use quickmatch_ivshmem_device::End;
use tokio::time::timeout;

use super::link::Conversation;
use super::{Ask, Cluster, Line, Subject};
use crate::account::random;
use crate::error::{ApiError, Kind};
use crate::node::Node;
use crate::shm::{Dial, Refusal, connect};

/// Longer than any function may take to be fetched and to initialise.
const START_LIMIT: Duration = Duration::from_mins(20);

/// A request for one.
pub struct Visit {
    pub subject: Subject,
    pub qualifier: Option<String>,
    pub caller: String,
    pub port: u16,
    pub keys: Option<Keys>,
    /// Whether it is as well hidden as this node demands.
    pub is_safe: bool,
}

impl Cluster {
    pub(super) fn encrypts_to(&self, peer: SocketAddr) -> bool {
        self.settings.encrypts.unwrap_or(!peer.ip().is_loopback())
    }
}

/// Has the node on `line` take a connection, and gives the job that joins the callee's `end` to it.
pub async fn open(
    cluster: &Cluster,
    mut line: Line,
    dial: &Dial,
    end: End,
) -> Result<Job, Refusal> {
    let Dial { entry, deployment, qualifier, caller, port } = dial.clone();
    let secrets = cluster.encrypts_to(line.peer.address).then_some([random()?, random()?]);
    let keys = secrets.map(|[sending, receiving]| Keys { sending, receiving });
    let (subject, peer) =
        (Subject::of(&entry, deployment.function.version), line.peer.address.to_string());
    let theirs = secrets.map(|[receiving, sending]| Keys { sending, receiving });
    let ask = Ask::Connect {
        subject,
        qualifier,
        caller,
        port,
        keys: theirs,
        from: cluster.members.own.address,
    };
    line.exchange::<()>(&ask, START_LIMIT).await?;
    Ok(Job::Tunnel {
        end,
        side: Side::Callee,
        socket: line.into_conversation().into_socket()?,
        peer,
        keys,
    })
}

/// The other side of that, for the node whose address is `from`.
pub async fn serve(
    node: &Arc<Node>,
    mut conversation: Conversation,
    Visit { subject, qualifier, caller, port, keys, is_safe }: Visit,
    from: SocketAddr,
) -> io::Result<()> {
    let accept = async {
        if !is_safe {
            return Err(ApiError::invalid(
                "Its node takes only encrypted connections. See --encryption",
            ));
        }
        let (entry, deployment) = subject.find(node)?;
        let worker = node.hub.worker(node, &entry.family.latest.domain);
        let dial = Dial { entry, deployment, qualifier, caller, port };
        let both = async { Ok((worker?, connect(node, &dial).await?)) };
        both.await.map_err(|Refusal(_, why)| Kind::Service.because(why))
    };
    let accepted = accept.await;
    conversation.send(&accepted.as_ref().map(|_| ()), &[]).await?;
    if let Ok((worker, end)) = accepted {
        let (socket, peer) = (conversation.into_socket()?, from.to_string());
        worker.give(Job::Tunnel { end, side: Side::Caller, socket, peer, keys }).await;
    }
    Ok(())
}

/// Resets the tunnels to each node that is no longer listed, and does not answer either. TCP would
/// take a quarter of an hour to give up on one that was carrying something.
pub async fn sever_the_lost(cluster: Arc<Cluster>, node: Arc<Node>) {
    let (mut changes, mut known) = (cluster.members.changes.subscribe(), HashMap::new());
    loop {
        let listed = cluster.members.all().into_iter().map(|it| (it.address, it)).collect();
        for (address, peer) in std::mem::replace(&mut known, listed) {
            if known.contains_key(&address) {
                continue;
            }
            if cluster.line(&peer).await.is_ok() {
                // It has lost only etcd, and its death would be no news there.
                known.insert(address, peer);
                continue;
            }
            for worker in node.tenants.all().iter().filter_map(|it| it.shares.worker.lock().clone())
            {
                worker.give(Job::Sever(address.to_string())).await;
            }
        }
        _ = timeout(cluster.settings.timeout, changes.changed()).await;
    }
}
