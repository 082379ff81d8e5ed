//! Keeps this node's packet path running, with the ports that are published on it and their byways.

mod events;
mod shift;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_gateway::packets::{Chain, Interface, Path, Standing};
use tokio::time::sleep;
use uuid::Uuid;

use self::shift::Shift;
use crate::byways::{Byway, Key, Stored};
use crate::doors;
use crate::error::{ApiError, Kind};
use crate::microvm::MicroVms;
use crate::node::Node;

/// The wait before the path is started again. The kernel takes about that to free the last one's
/// queues.
const REST: Duration = Duration::from_millis(100);

/// How often it is tried as the server starts, in case another server has just ended.
const FIRST_TRIES: u32 = 20;

/// Where a node takes packets past the host's TCP.
#[derive(Clone, Debug)]
pub struct PacketSettings {
    /// The interface's name.
    pub interface: String,
    /// Spare addresses on its link.
    pub addresses: Vec<IpAddr>,
}

pub struct Packets {
    interface: Interface,
    host: Arc<MicroVms>,
    /// Absent while the path is being started.
    shift: Mutex<Option<Shift>>,
}

impl Packets {
    pub fn open(settings: &PacketSettings, host: Option<Arc<MicroVms>>) -> io::Result<Self> {
        let host = host.ok_or(io::Error::other("this backend has no jails"))?;
        let interface = Interface::attach(&settings.interface, &settings.addresses)?;
        Ok(Self { interface, host, shift: Mutex::default() })
    }

    /// That of a node which has `address` there.
    pub fn at(node: &Node, address: IpAddr) -> Result<&Self, ApiError> {
        let own = node.packets.as_ref().filter(|it| it.interface.addresses().contains(&address));
        own.ok_or_else(|| no_such_address(address, &addresses(node)))
    }

    /// Starts the path, and starts it again whenever it dies.
    pub async fn keep(node: &Arc<Node>) -> io::Result<()> {
        let Some(packets) = &node.packets else { return Ok(()) };
        let mut tries = 1..FIRST_TRIES;
        let mut life = loop {
            match packets.start(node).await {
                Err(_) if tries.next().is_some() => sleep(REST).await,
                life => break life?,
            }
        };
        let node = node.clone();
        tokio::spawn(async move {
            let Some(packets) = &node.packets else { return };
            loop {
                let why = life.await;
                tracing::error!("The packet path has died, and its connections: {why}");
                packets.shift.lock().take();
                let mut rest = REST;
                life = loop {
                    sleep(rest).await;
                    match packets.start(&node).await {
                        Ok(life) => break life,
                        Err(error) => tracing::error!("Could not start the packet path: {error}"),
                    }
                    rest = (2 * rest).min(100 * REST);
                };
            }
        });
        Ok(())
    }

    /// Brings the path up to date with what is stored.
    pub fn refresh(&self, node: &Arc<Node>) {
        self.shift.lock().iter_mut().for_each(|shift| shift.refresh(node, self));
    }

    /// The same, until it is in force.
    pub async fn settle(&self, node: &Arc<Node>) {
        self.refresh(node);
        if let Ok(path) = self.path() {
            path.settle().await;
        }
    }

    /// Stores a byway and puts it in force, provided that all its functions start.
    pub async fn put(
        node: &Arc<Node>,
        key: &Key,
        byway: Byway,
        is_new: bool,
    ) -> Result<(), ApiError> {
        node.byways.check_room(key, &byway, is_new)?;
        let (published, mut own) = (doors::on_packet_path(node), None);
        for port in &byway.ports {
            own = Some(Self::at(node, port.ip())?);
            if published.get(port).is_some_and(|it| it.0.domain() != key.0) {
                return Err(Kind::ResourceConflict.because(format!("{port} is another account's")));
            }
        }
        let packets = own.ok_or_else(|| ApiError::invalid("A byway needs a port"))?;
        let (_turn, stored) = (node.long_turn(&key.0)?, Stored { id: Uuid::new_v4(), byway });
        let outcome = packets.try_out(node, key, &stored, is_new).await;
        // If the record may have been written, its programs stay until a sweep can tell.
        if outcome.as_ref().is_err_and(|it| !it.is_in_doubt()) {
            node.byways.programs.remove(&stored);
        }
        packets.settle(node).await;
        packets.shift.lock().iter_mut().for_each(|shift| _ = shift.staged.remove(&stored.id));
        outcome
    }

    /// Gives `look` a byway's chain, if it runs here.
    pub fn with_chain<T>(&self, key: &Key, look: impl FnOnce(&Chain) -> T) -> Option<T> {
        Some(look(&self.shift.lock().as_ref()?.chains.get(key)?.1))
    }

    async fn try_out(
        &self,
        node: &Node,
        key: &Key,
        stored: &Stored,
        is_new: bool,
    ) -> Result<(), ApiError> {
        node.byways.programs.keep(&key.0, stored, &node.vms.uploads)?;
        let path = self.path()?;
        let chain = shift::stage(&path, &self.host, node, &key.0, stored);
        chain.ready().await.map_err(|(position, Standing { failure, log, .. })| {
            ApiError::invalid(format!(
                "The function {} did not start, so nothing was changed: {}. {}",
                stored.byway.functions[position].name(),
                failure.unwrap_or_default(),
                String::from_utf8_lossy(&log).trim_end(),
            ))
        })?;
        if let Some(shift) = self.shift.lock().as_mut().filter(|it| Arc::ptr_eq(&it.path, &path)) {
            shift.staged.insert(stored.id, chain);
        }
        node.byways.put(key, stored, is_new).await
    }

    async fn start(&self, node: &Arc<Node>) -> io::Result<impl Future<Output = io::Error> + use<>> {
        let (launch, hearer) =
            (|control| self.host.start_packet_path(control), events::Hearer::new(node));
        let (path, life) =
            Path::start(&self.interface, &launch, move |path, it| hearer.hear(path, it)).await?;
        *self.shift.lock() = Some(Shift::new(path));
        self.refresh(node);
        Ok(life)
    }

    fn path(&self) -> Result<Arc<Path>, ApiError> {
        let path = self.shift.lock().as_ref().map(|it| it.path.clone());
        path.ok_or_else(|| {
            Kind::ServiceUnavailable.because("The packet path is being started again")
        })
    }
}

/// Those of this node's path.
pub fn addresses(node: &Node) -> Vec<IpAddr> {
    node.packets.iter().flat_map(|it| it.interface.addresses()).copied().collect()
}

pub fn no_such_address(address: IpAddr, known: &[IpAddr]) -> ApiError {
    let known = Vec::from_iter(known.iter().map(IpAddr::to_string));
    ApiError::invalid(match known.is_empty() {
        true => "There is no packet path. The operator starts one with --packet-interface".into(),
        false => format!("The packet path has {}, and not {address}", known.join(", ")),
    })
}
