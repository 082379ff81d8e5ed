//! Published ports: the node's listeners, through which strangers reach functions and VMs.
//!
//! Every node listens for each function's. A VM's are on its own node alone. One that has an
//! address is chosen here too, and is served by `packets`.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, HashSet};
use std::io;
use std::mem::replace;
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_abi::shm::INVOKER;
use quickmatch_gateway::Job;
use quickmatch_ivshmem_device::End;
use rustix::net::sockopt::set_socket_linger;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::sleep;
use uuid::Uuid;

use crate::account::OPERATOR;
use crate::catalog::Draft;
use crate::config::Config;
use crate::error::{ApiError, Kind};
use crate::function::{OUTSIDE, Place, Port, Ports, Target};
use crate::keepalive;
use crate::node::Node;
use crate::shm::{Dial, Refusal, reach};
use crate::survey::{Query, survey};

/// Of one function or VM, and of one account that is not the operator's.
const MAX_PORTS: usize = 16;
const MAX_OF_ACCOUNT: usize = 64;

/// How many of a port's connections may be on their way to a guest. The rest wait to be accepted.
const MAX_ARRIVING: usize = 64;
const BACKLOG: u32 = 1024;

/// How often the listeners are compared with what is published.
const TICK: Duration = Duration::from_millis(250);

/// How long a client is silent before it is asked whether it is still there.
const SILENCE: Duration = Duration::from_secs(60);

pub struct Doors {
    address: IpAddr,
    range: RangeInclusive<u16>,
    open: Mutex<HashMap<u16, Door>>,
    /// Held from the choice of ports until they are stored.
    changing: tokio::sync::Mutex<()>,
}

/// Whose a port is, by domain and name.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Owner {
    Function(String, String),
    Vm(String, String),
}

struct Door {
    owner: Owner,
    port: Port,
    /// Dropping it ends the listener. It is absent while that cannot be made.
    leash: Option<oneshot::Sender<()>>,
}

impl Owner {
    pub fn domain(&self) -> &str {
        let (Self::Function(domain, _) | Self::Vm(domain, _)) = self;
        domain
    }

    /// Gives the ports that it had.
    async fn store(&self, node: &Node, ports: &Ports) -> Result<Ports, ApiError> {
        match self {
            Self::Vm(domain, id) => {
                Ok(replace(&mut node.vms.get(domain, id)?.ports.lock(), ports.clone()))
            }
            Self::Function(domain, name) => {
                let change =
                    |draft: &mut Draft| Ok(replace(&mut draft.family.ports, ports.clone()));
                Ok(node.catalog.change(&Target { domain, name, qualifier: None }, change).await?.0)
            }
        }
    }
}

impl Doors {
    pub fn new(config: &Config) -> Self {
        let (address, (open, changing)) =
            (config.publish_address.unwrap_or(config.listen.ip()), Default::default());
        Self { address, range: config.publish_ports.clone(), open, changing }
    }

    /// Replaces the ports of `owner`, and chooses any node port that is left open.
    pub async fn publish(
        &self,
        node: &Arc<Node>,
        owner: &Owner,
        wanted: Ports,
    ) -> Result<Ports, ApiError> {
        let _turn = self.changing.lock().await;
        let ports = self.settle(node, owner, wanted, taken(node, owner).await?)?;
        let mut old = owner.store(node, &ports).await?;
        // Of two nodes that give one out at once, at least one sees the other's by now.
        let outcome = taken(node, owner).await.and_then(|taken| {
            old.ports.retain(|it| !taken.contains(&it.place()));
            let clash = ports.ports.iter().find(|it| taken.contains(&it.place()));
            clash.map_or(Ok(()), |it| Err(in_use(it.node_port)))
        });
        if outcome.is_err() {
            owner.store(node, &old).await?;
        }
        self.refresh(node);
        if let Some(packets) = &node.packets {
            packets.settle(node).await;
        }
        outcome.and(Ok(ports))
    }

    fn settle(
        &self,
        node: &Node,
        owner: &Owner,
        mut wanted: Ports,
        mut taken: HashSet<Place>,
    ) -> Result<Ports, ApiError> {
        let (mut others, Ports { ports }) = (claims(node), &mut wanted);
        let own = Vec::from_iter(others.extract_if(.., |it| it.0 == *owner).map(|it| it.1));
        let of_account =
            others.iter().filter(|it| it.0.domain() == owner.domain()).count() + ports.len();
        if ports.len() > MAX_PORTS || of_account > MAX_OF_ACCOUNT && owner.domain() != OPERATOR.0 {
            let why = format!(
                "A function or a VM may publish {MAX_PORTS} ports, and an account {MAX_OF_ACCOUNT}"
            );
            return Err(ApiError::invalid(why));
        }
        let named = Vec::from_iter(ports.iter().map(Port::place));
        for Port { port, node_port, address, qualifier } in ports {
            if *port == 0 || *port == INVOKER.port() && matches!(owner, Owner::Function(..)) {
                return Err(ApiError::invalid(format!("Port {port} cannot be published")));
            }
            // This node may still listen on one that another has just freed.
            let is_free = |it: &u16| {
                !taken.contains(&(*address, *it))
                    && (address.is_some()
                        || own.iter().any(|own| own.place() == (None, *it))
                        || self.open.lock().get(it).is_some_and(|door| door.leash.is_some())
                        || self.listen(*it).is_ok())
            };
            let (first, last) = (self.range.start(), self.range.end());
            *node_port = match *node_port {
                0 => {
                    let old = own
                        .iter()
                        .filter(|it| {
                            (it.port, it.address, &it.qualifier) == (*port, *address, qualifier)
                        })
                        .map(|it| it.node_port);
                    // From anywhere, so that two nodes seldom choose the same at once.
                    let turn =
                        self.range.clone().cycle().skip(Uuid::new_v4().as_u128() as u16 as usize);
                    let free = old
                        .chain(turn.take(self.range.len()))
                        .filter(|it| !named.contains(&(*address, *it)))
                        .find(is_free);
                    free.ok_or_else(|| {
                        Kind::ResourceConflict
                            .because(format!("No port from {first} to {last} is free"))
                    })?
                }
                given if !self.range.contains(&given) => {
                    return Err(ApiError::invalid(format!(
                        "A node_port is from {first} to {last}, unlike {given}"
                    )));
                }
                given if is_free(&given) => given,
                given => return Err(in_use(given)),
            };
            taken.insert((*address, *node_port));
        }
        Ok(wanted)
    }

    /// Listens for what is published, and for nothing else. Connections that are open stay so.
    pub fn refresh(&self, node: &Arc<Node>) {
        let mut open = self.open.lock();
        let own = served(node).into_iter().filter(|(place, _)| place.0.is_none());
        let wanted = HashMap::<_, _>::from_iter(own.map(|((_, node_port), it)| (node_port, it)));
        open.retain(|node_port, _| wanted.contains_key(node_port));
        for (node_port, (owner, port)) in wanted {
            let (is_new, leash) = match open.entry(node_port) {
                Entry::Occupied(door) => (false, door.remove().leash),
                Entry::Vacant(_) => (true, None),
            };
            let leash = leash.or_else(|| {
                let listener = self.listen(node_port).inspect_err(|error| {
                    is_new.then(|| {
                        tracing::warn!("Cannot publish port {node_port} for now: {error}")
                    });
                });
                let (listener, (leash, dropped)) = (listener.ok()?, oneshot::channel());
                tokio::spawn(accept(node.clone(), listener, node_port, dropped));
                Some(leash)
            });
            open.insert(node_port, Door { owner, port, leash });
        }
    }

    fn listen(&self, port: u16) -> io::Result<TcpListener> {
        let socket =
            if self.address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(SocketAddr::new(self.address, port))?;
        socket.listen(BACKLOG)
    }
}

/// Keeps up with what other nodes publish, and with what is deleted, for as long as it is polled.
pub async fn keep(node: Arc<Node>) {
    loop {
        node.doors.refresh(&node);
        node.packets.iter().for_each(|packets| packets.refresh(&node));
        sleep(TICK).await;
    }
}

/// Those that have addresses, whichever node's path has those.
pub fn on_packet_path(node: &Node) -> HashMap<SocketAddr, (Owner, Port)> {
    served(node).into_iter().filter_map(|((ip, port), it)| Some(((ip?, port).into(), it))).collect()
}

fn served(node: &Node) -> HashMap<Place, (Owner, Port)> {
    let (mut wanted, mut contested) = (HashMap::new(), HashSet::new());
    for (owner, port) in claims(node) {
        contested.extend(wanted.insert(port.place(), (owner, port)).map(|it| it.1.place()));
    }
    // Or one owner's clients would reach another.
    wanted.retain(|place, _| node.doors.range.contains(&place.1) && !contested.contains(place));
    wanted
}

/// The node ports of this node's VMs.
pub fn of_vms(node: &Node) -> Vec<Place> {
    let all = claims(node).into_iter();
    all.filter(|it| matches!(it.0, Owner::Vm(..))).map(|it| it.1.place()).collect()
}

/// The node ports that `owner` cannot have. A function's must be free on every node.
async fn taken(node: &Node, owner: &Owner) -> Result<HashSet<Place>, ApiError> {
    let far = match owner {
        Owner::Function(..) => survey::<Vec<Place>>(node, Query::VmPorts).await?,
        Owner::Vm(..) => Vec::new(),
    };
    let near = claims(node).into_iter().filter(|it| it.0 != *owner).map(|it| it.1.place());
    Ok(near.chain(far.into_iter().flat_map(|it| it.1)).collect())
}

/// Those of every function, and of this node's VMs.
fn claims(node: &Node) -> Vec<(Owner, Port)> {
    let functions = node.catalog.matching(|entry| !entry.family.ports.ports.is_empty());
    let functions = functions.iter().map(|it| &it.family).map(|it| {
        (Owner::Function(it.latest.domain.clone(), it.latest.name.clone()), it.ports.clone())
    });
    let vms = node.vms.published().into_iter();
    let vms = vms.map(|((domain, id), vm)| (Owner::Vm(domain, id), vm.ports.lock().clone()));
    let each =
        |(owner, Ports { ports }): (Owner, _)| ports.into_iter().map(move |it| (owner.clone(), it));
    functions.chain(vms).flat_map(each).collect()
}

fn in_use(node_port: u16) -> ApiError {
    Kind::ResourceConflict.because(format!("The node port {node_port} is in use"))
}

async fn accept(
    node: Arc<Node>,
    listener: TcpListener,
    node_port: u16,
    mut dropped: oneshot::Receiver<()>,
) {
    let room = Arc::new(Semaphore::new(MAX_ARRIVING));
    loop {
        let (seat, accepted) = tokio::select! {
            next = async { (room.clone().acquire_owned().await, listener.accept().await) } => next,
            _ = &mut dropped => return,
        };
        let Ok((stream, _)) = accepted else {
            // Out of descriptors, most likely.
            sleep(TICK).await;
            continue;
        };
        let door =
            node.doors.open.lock().get(&node_port).map(|it| (it.owner.clone(), it.port.clone()));
        let (node, Some((owner, port))) = (node.clone(), door) else { return };
        tokio::spawn(async move {
            admit(&node, &owner, port, stream).await;
            drop(seat);
        });
    }
}

async fn admit(node: &Arc<Node>, owner: &Owner, port: Port, stream: TcpStream) -> Option<()> {
    keepalive::watch(&stream, SILENCE).ok()?;
    match owner {
        Owner::Vm(domain, id) => node.vms.get(domain, id).ok()?.admit(stream, port.port).await,
        Owner::Function(domain, name) => {
            // A refusal must not look like an empty answer. The worker undoes this.
            _ = set_socket_linger(&stream, Some(Duration::ZERO));
            let job = Job::Inbound(enter(node, domain, name, port).await?, stream.into_std().ok()?);
            node.hub.worker(node, domain).ok()?.give(job).await;
        }
    }
    Some(())
}

/// A stranger's end of a connection to a function. A refusal is noted in that function's log.
pub async fn enter(node: &Arc<Node>, domain: &str, name: &str, port: Port) -> Option<End> {
    let Port { port, node_port, qualifier, .. } = port;
    let entry = node.catalog.get(&Target { domain, name, qualifier: None }).ok()?;
    let end = async {
        if !entry.family.sidecar.allows_caller(OUTSIDE) {
            return Err(Kind::AccessDenied
                .because(format!("Its sidecar does not allow {OUTSIDE}"))
                .into());
        }
        reach(node, domain, &Dial::new(entry.clone(), qualifier, OUTSIDE.into(), port)?).await
    };
    let note = |Refusal(_, why)| {
        entry
            .activity
            .journal
            .note(None, &format!("a connection to port {node_port} is refused: {why}"));
    };
    end.await.map_err(note).ok()
}
