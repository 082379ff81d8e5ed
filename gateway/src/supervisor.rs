//! The server's hold on one domain's worker, which it does not trust.

use std::io;
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_abi::shm::connection::Side;
use quickmatch_abi::shm::device::MAX_REGION;
use quickmatch_ivshmem_device::{End, Monitor};
use quickmatch_protocol::{Share, Socket};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::orders::{Counts, Enclosures, Keys, Lender, Order, Report};
use crate::watched::watch;

/// How many jobs may wait for a worker.
const QUEUE: usize = 64;

/// A worker that takes no order for this long is taken for dead.
const PATIENCE: Duration = Duration::from_secs(30);

/// The wait before a worker is started again.
const REST: Duration = Duration::from_millis(50);

/// A running worker. Dropping it must end that.
pub trait Process: Send + Sync {
    /// Its id on the host.
    fn pid(&self) -> u32;

    /// Gives it only the CPU time that nothing else wants, or undoes that. Only a jail can.
    fn defer(&self, _is_deferred: bool) {}
}

/// What a worker can do. Each end is one that no guest has.
pub enum Job {
    /// Carries a connection to the worker at the far end of `socket`.
    Tunnel {
        /// The end.
        end: End,
        /// Which that is.
        side: Side,
        /// It has been authenticated, and nothing is on its way in it.
        socket: TcpStream,
        /// The other node's name.
        peer: String,
        /// With none, nothing is encrypted.
        keys: Option<Keys>,
    },
    /// Carries a stranger's plain bytes to a caller's end.
    Inbound(End, TcpStream),
    /// Copies between a caller's end and a callee's end in the domain of another monitor.
    Bridge(End, End, Arc<Monitor>),
    /// Resets every tunnel to this node.
    Sever(String),
}

/// How a domain's workers have done.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// That of the one that is running.
    pub pid: Option<u32>,
    /// How many have died.
    pub restarts: u64,
    /// Why the last could not be started, if it could not.
    pub failure: Option<String>,
    /// Of them all.
    pub counts: Counts,
}

/// Keeps a worker running, until it is dropped.
pub struct Supervisor {
    jobs: mpsc::Sender<Job>,
    status: Arc<Mutex<Status>>,
}

type Launch = dyn Fn(OwnedFd) -> io::Result<Box<dyn Process>> + Send + Sync;

/// The life of one worker.
struct Shift<'a> {
    control: AsyncFd<Socket>,
    /// By [`Lender`].
    monitors: Mutex<Vec<Arc<Monitor>>>,
    status: &'a Mutex<Status>,
}

impl Supervisor {
    /// Starts a worker for the domain of `monitor`. `launch` is given its control socket, and may
    /// block. Call it inside a Tokio runtime.
    pub fn start(
        monitor: Arc<Monitor>,
        launch: impl Fn(OwnedFd) -> io::Result<Box<dyn Process>> + Send + Sync + 'static,
    ) -> Self {
        let ((jobs, inbox), status) = (mpsc::channel(QUEUE), Arc::<Mutex<Status>>::default());
        tokio::spawn(supervise(Arc::new(launch), monitor, inbox, status.clone()));
        Self { jobs, status }
    }

    /// Queues a job. If its worker dies first, or cannot be started, the connection is reset.
    pub async fn give(&self, job: Job) {
        _ = self.jobs.send(job).await;
    }

    /// As it is now.
    pub fn status(&self) -> Status {
        self.status.lock().clone()
    }
}

async fn supervise(
    launch: Arc<Launch>,
    monitor: Arc<Monitor>,
    mut inbox: mpsc::Receiver<Job>,
    status: Arc<Mutex<Status>>,
) {
    let mut waiting = None;
    while !inbox.is_closed() {
        let start = async {
            let ((ours, theirs), launch) = (Socket::pair()?, launch.clone());
            ours.set_nonblocking(true)?;
            io::Result::Ok((
                watch(ours, Interest::READABLE | Interest::WRITABLE)?,
                spawn_blocking(move || launch(theirs.into())).await??,
            ))
        };
        match start.await {
            Ok((control, process)) => {
                let shift =
                    Shift { control, monitors: vec![monitor.clone()].into(), status: &status };
                (status.lock().pid, status.lock().failure) = (Some(process.pid()), None);
                tokio::select! {
                    _ = shift.give_orders(waiting.take(), &mut inbox) => {}
                    _ = shift.hear_reports() => {}
                }
                let mut status = status.lock();
                (status.pid, status.restarts) = (None, status.restarts + 1);
            }
            Err(error) => {
                status.lock().failure = Some(error.to_string());
                // Each job gets one try, so that none waits for ever and this does not spin.
                drop(waiting);
                waiting = inbox.recv().await;
            }
        }
        sleep(REST).await;
    }
}

impl Shift<'_> {
    async fn give_orders(
        &self,
        mut first: Option<Job>,
        inbox: &mut mpsc::Receiver<Job>,
    ) -> io::Result<()> {
        while let Some(job) = if first.is_some() { first.take() } else { inbox.recv().await } {
            let with = |end, more: Vec<OwnedFd>| {
                Vec::from_iter(Enclosures::of(end).into_iter().chain(more))
            };
            let (order, descriptors) = match job {
                Job::Tunnel { end, side, socket, peer, keys } => {
                    (Order::Tunnel { side, peer, keys }, with(end, vec![socket.into()]))
                }
                Job::Inbound(end, socket) => (Order::Inbound, with(end, vec![socket.into()])),
                Job::Bridge(own, foreign, monitor) => {
                    (Order::Bridge(self.lender(monitor)), with(own, Enclosures::of(foreign)))
                }
                Job::Sever(peer) => (Order::Sever(peer), Vec::new()),
            };
            self.send(&order, &descriptors).await?;
        }
        Ok(())
    }

    fn lender(&self, monitor: Arc<Monitor>) -> Lender {
        let mut monitors = self.monitors.lock();
        let known = monitors.iter().position(|it| Arc::ptr_eq(it, &monitor));
        known.unwrap_or_else(|| {
            monitors.push(monitor);
            monitors.len() - 1
        }) as Lender
    }

    async fn hear_reports(&self) -> io::Result<()> {
        loop {
            match self.control.async_io(Interest::READABLE, Socket::recv_any).await?.0 {
                Report::Counts(more) => self.status.lock().counts.add(more),
                Report::Allocate { id, lender, chunks: chunks @ 1..=MAX_REGION } => {
                    let monitor = self.monitors.lock().get(lender as usize).cloned();
                    let monitor = monitor.ok_or(io::ErrorKind::InvalidData)?;
                    let region = spawn_blocking(move || monitor.allocate(chunks)).await?;
                    let descriptors = region.map(|Share { memory, lease }| vec![memory, lease]);
                    self.send(&Order::Region(id), &descriptors.unwrap_or_default()).await?;
                }
                Report::Allocate { .. } => return Err(io::ErrorKind::InvalidData.into()),
            }
        }
    }

    async fn send(&self, order: &Order, descriptors: &[OwnedFd]) -> io::Result<()> {
        let send = self.control.async_io(Interest::WRITABLE, |it| it.send(order, descriptors));
        timeout(PATIENCE, send).await?
    }
}
