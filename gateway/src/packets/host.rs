//! The server's hold on the packet path.
//!
//! | Module | Does |
//! |---|---|
//! | `interface`, `steering` | Do what needs privilege |
//! | `chain` | Keeps a byway's functions running |
//! | `output` | Keeps what one has written |

mod chain;
#[expect(unsafe_code)]
mod interface;
mod output;
#[expect(unsafe_code)]
mod steering;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_ivshmem_device::End;
use quickmatch_protocol::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use self::chain::Watch;
pub use self::chain::{Chain, Function, Standing};
pub use self::interface::Interface;
use super::orders::{Id, Order, Report, Service};
use super::packet::{Packet, Way};
use crate::Process;
use crate::orders::Enclosures;
use crate::watched::watch;

/// A path that takes no order for this long is taken for dead.
const PATIENCE: Duration = Duration::from_secs(30);

/// One life of the packet path. Orders take effect in turn, and are lost once it has died.
pub struct Path {
    orders: mpsc::UnboundedSender<(Order, Vec<OwnedFd>)>,
    last_id: AtomicU64,
    chains: Mutex<HashMap<Id, Arc<Watch>>>,
    echoes: Mutex<VecDeque<oneshot::Sender<()>>>,
}

/// What the path wants of the server.
pub enum Event {
    /// A client has connected to this port. Answer with [`Path::join`].
    Connected(Id, SocketAddr),
    /// This domain has a packet for an address that has sent it none. See [`Interface::send`].
    Stray(String, SocketAddr, Vec<u8>),
    /// A network function of this domain's wants what is behind this port to run, or to stop.
    Status(String, SocketAddr, bool),
}

impl Path {
    /// Starts one on `interface`. `launch` is given its control socket. The future is its life,
    /// during which `hear` is given its events.
    pub async fn start<H: FnMut(&Arc<Self>, Event)>(
        interface: &Interface,
        launch: &(dyn Fn(OwnedFd) -> io::Result<Box<dyn Process>> + Sync),
        mut hear: H,
    ) -> io::Result<(Arc<Self>, impl Future<Output = io::Error> + use<H>)> {
        let ((control, theirs), (setup, sockets)) = (Socket::pair()?, interface.sockets()?);
        control.set_nonblocking(true)?;
        control.send(&setup, sockets.as_flattened())?;
        let process = tokio::task::block_in_place(|| launch(theirs.into()))?;
        let control = watch(control, Interest::READABLE | Interest::WRITABLE)?;
        timeout(PATIENCE, next_report(&control)).await??;
        interface.steer_to(sockets)?;

        let ((orders, mut inbox), (last_id, chains, echoes)) =
            (mpsc::unbounded_channel(), Default::default());
        let path = Arc::new(Self { orders, last_id, chains, echoes });
        let own = path.clone();
        let life = async move {
            let give = async {
                while let Some((order, enclosed)) = inbox.recv().await {
                    let send =
                        control.async_io(Interest::WRITABLE, |it| it.send(&order, &enclosed));
                    timeout(PATIENCE, send).await??;
                }
                Ok(())
            };
            let take = async {
                loop {
                    own.take(next_report(&control).await?)
                        .into_iter()
                        .for_each(|it| hear(&own, it));
                }
            };
            let ended: io::Result<()> = tokio::select! { it = give => it, it = take => it };
            drop((process, inbox));
            own.echoes.lock().clear();
            ended.err().unwrap_or(io::ErrorKind::UnexpectedEof.into())
        };
        Ok((path, life))
    }

    /// Gives a port to one of `domain`'s services. Any connections to it are reset.
    pub fn publish(&self, port: SocketAddr, domain: &str, service: Service) {
        self.order(Order::Publish(port, domain.into(), service), []);
    }

    /// Takes it away, likewise.
    pub fn withdraw(&self, port: SocketAddr) {
        self.order(Order::Withdraw(port), []);
    }

    /// A number for a card.
    pub fn new_id(&self) -> Id {
        self.last_id.fetch_add(1, Relaxed)
    }

    /// Gives it what [`Link::lend`](crate::Link::lend) gave.
    pub fn borrow_card(&self, id: Id, card: [OwnedFd; 2]) {
        self.order(Order::Card(id), card);
    }

    /// Lets the link have that back.
    pub fn return_card(&self, id: Id) {
        self.order(Order::Return(id), []);
    }

    /// Gives a connection a caller's end, or resets it.
    pub fn join(&self, id: Id, end: Option<End>) {
        self.order(Order::Join(id), end.into_iter().flat_map(Enclosures::of));
    }

    /// Waits until all orders so far are in force, or the path has died.
    pub async fn settle(&self) {
        let (echo, echoed) = oneshot::channel();
        {
            let mut echoes = self.echoes.lock();
            if self.orders.send((Order::Echo, Vec::new())).is_err() {
                return;
            }
            echoes.push_back(echo);
        }
        _ = echoed.await;
    }

    fn order(&self, order: Order, enclosed: impl IntoIterator<Item = OwnedFd>) {
        _ = self.orders.send((order, enclosed.into_iter().collect()));
    }

    fn take(&self, report: Report) -> Option<Event> {
        let chain = |id| self.chains.lock().get(&id).cloned();
        match report {
            Report::Connected(id, port) => return Some(Event::Connected(id, port)),
            Report::Status(domain, port, runs) => return Some(Event::Status(domain, port, runs)),
            Report::Stray(domain, bytes) => {
                let packet = Packet::parse(bytes, Way::ToNet)?;
                return Some(Event::Stray(domain, packet.flow.client, packet.bytes().into()));
            }
            Report::Begun | Report::Failed(_) => {}
            Report::Echo => _ = self.echoes.lock().pop_front()?.send(()),
            Report::Drained(id) => chain(id)?.drained.notify_one(),
            Report::Ready((id, at)) => chain(id)?.posts.get(at)?.ready(),
            Report::Stalled((id, at), is_stalled) => chain(id)?.posts.get(at)?.stall(is_stalled),
            Report::Lost((id, at), why) => chain(id)?.posts.get(at)?.lose(why),
            Report::Tally((id, at), more) => chain(id)?.posts.get(at)?.count(more),
        }
        None
    }
}

async fn next_report(control: &AsyncFd<Socket>) -> io::Result<Report> {
    match control.async_io(Interest::READABLE, Socket::recv_any).await?.0 {
        Report::Failed(why) => Err(io::Error::other(why)),
        report => Ok(report),
    }
}
