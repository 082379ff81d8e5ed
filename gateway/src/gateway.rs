//! The flows of one guest.

#[cfg(feature = "fuzz")]
pub mod fuzz;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use quickmatch_abi::flow::{
    CREDENTIALS, Flow, FlowId, INBOUND, MAX_DATA, MAX_FLOWS, MAX_INBOUND, STDIN, Transport,
};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncRead;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::sleep;

use crate::news::{News, Reporter};
use crate::tcp::Pipe;
use crate::{Denial, Policy, udp};

/// How much news may wait for a guest. Past that, bytes wait in their sockets.
const QUEUE: usize = 64;

/// How long a peer has to take what a guest sent before it closed the flow.
const LINGER: Duration = Duration::from_secs(30);

/// The same, once the guest is gone. It lets out what a handler sent just before it returned.
const PARTING: Duration = Duration::from_millis(250);

/// How many destinations a gateway reports as denied.
const MAX_DENIALS: usize = 16;

/// All guests together get half of the process's descriptors, so that they cannot starve it.
static DESCRIPTORS: LazyLock<Semaphore> = LazyLock::new(|| {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u32::MAX.into());
    Semaphore::new(limit as usize / 2)
});

/// What no honest guest does. Its gateway must then be dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// An id was not greater than the one before, or was the host's to use.
    #[error("the guest used a flow's id again")]
    ReusedId,
    /// There were over [`MAX_FLOWS`].
    #[error("the guest opened more than {MAX_FLOWS} flows")]
    TooMany,
    /// Data was over its credit, or over [`MAX_DATA`].
    #[error("the guest sent more than a flow has room for")]
    Overspent,
    /// Credit was for bytes that were never sent.
    #[error("the guest gave credit that it did not owe")]
    Overcredited,
    /// A step made no sense for its flow.
    #[error("the guest took a step of a flow out of turn")]
    OutOfTurn,
}

/// A flow that the guest believes to be open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Held {
    /// Its name.
    pub id: FlowId,
    /// What it carries.
    pub transport: Transport,
    /// The address that the guest asked for.
    pub peer: SocketAddr,
}

impl Held {
    /// Whether it leads to where a function asks for its role's credentials.
    pub fn is_for_credentials(&self) -> bool {
        let peer = SocketAddr::new(self.peer.ip().to_canonical(), self.peer.port());
        self.transport == Transport::Tcp && peer == CREDENTIALS.into()
    }
}

/// The host's end of one guest's flows. Dropping it closes them all.
///
/// Until the first flow it allocates nothing and runs nothing. Use it inside a Tokio runtime.
#[derive(Debug, Default)]
pub struct Gateway {
    /// With none, no address is reachable.
    policy: Option<Arc<Policy>>,
    flows: BTreeMap<FlowId, Entry>,
    /// Flows that have failed, with the news that the guest has yet to be given.
    failed: BTreeMap<FlowId, News>,
    last_id: FlowId,
    /// How many the host has opened.
    admitted: FlowId,
    input_owed: u32,
    denied: Vec<SocketAddr>,
    tasks: Option<Tasks>,
}

#[derive(Debug)]
struct Entry {
    /// Absent for standard input.
    held: Option<Held>,
    end: End,
}

#[derive(Debug)]
enum End {
    Stream { pipe: Arc<Pipe>, _leash: Leash },
    Datagrams { socket: Arc<udp::Socket>, _leash: Leash },
    Failed,
}

/// Dropping it tells a flow's task that its time is running out.
type Leash = oneshot::Sender<()>;

#[derive(Debug)]
struct Tasks {
    queue: mpsc::Sender<(FlowId, News)>,
    news: mpsc::Receiver<(FlowId, News)>,
    /// One for each socket, which may outlast its flow by [`LINGER`].
    seats: Arc<Semaphore>,
}

impl Gateway {
    /// A gateway to wherever `policy` allows.
    pub fn new(policy: Arc<Policy>) -> Self {
        Self { policy: Some(policy), ..Self::default() }
    }

    /// Makes `input` the flow [`STDIN`]. A restored guest still owes its template's
    /// [`Self::input_owed`], and any other owes nothing.
    pub fn feed(
        &mut self,
        input: impl AsyncRead + Send + Unpin + 'static,
        owed: u32,
    ) -> io::Result<()> {
        let pipe = Arc::new(Pipe::owed(owed));
        self.input_owed = owed;
        let theirs = pipe.clone();
        let leash = self.spawn(STDIN, Duration::ZERO, |reporter| async move {
            theirs.download(input, &reporter).await
        })?;
        self.flows.insert(STDIN, Entry { held: None, end: End::Stream { pipe, _leash: leash } });
        Ok(())
    }

    /// Makes `stream` a flow to the guest's `port`, if there is room. Otherwise it is closed.
    pub fn admit(&mut self, stream: TcpStream, port: u16) {
        let (id, pipe) = (INBOUND + self.admitted, Arc::new(Pipe::new()));
        let Some(peer) = stream.peer_addr().ok().filter(|_| self.inbound() < MAX_INBOUND) else {
            return;
        };
        let theirs = pipe.clone();
        let carry = move |reporter| async move {
            theirs.carry_on(stream, News::Connect(port), &reporter).await
        };
        if let Ok(_leash) = self.spawn(id, LINGER, carry) {
            let held = Some(Held { id, transport: Transport::Tcp, peer });
            self.flows.insert(id, Entry { held, end: End::Stream { pipe, _leash } });
            self.admitted += 1;
        }
    }

    fn inbound(&self) -> usize {
        self.flows.range(INBOUND..).count()
    }

    /// Takes one step from the guest, without waiting. Returns a denial that is worth a line in
    /// the log: the first for each of the first few destinations.
    pub fn receive(&mut self, id: FlowId, flow: Flow) -> Result<Option<Denial>, Violation> {
        match (flow, self.flows.get(&id).map(|entry| &entry.end)) {
            (Flow::Connect(transport, peer), _) => return self.open(Held { id, transport, peer }),
            (Flow::Connected, _) => return Err(Violation::OutOfTurn),
            (Flow::Data(bytes), _) if bytes.len() > MAX_DATA => return Err(Violation::Overspent),
            (Flow::Close(_), _) => self.forget(id),
            (_, None | Some(End::Failed)) => {}
            (Flow::Data(bytes), Some(End::Stream { pipe, .. })) => pipe.push(bytes)?,
            (Flow::Credit(bytes), Some(End::Stream { pipe, .. })) => {
                pipe.credit_host(bytes)?;
                if id == STDIN {
                    let owed = self.input_owed.checked_sub(bytes);
                    self.input_owed = owed.ok_or(Violation::Overcredited)?;
                }
            }
            (Flow::Finish, Some(End::Stream { pipe, .. })) => pipe.finish(),
            (Flow::Data(bytes), Some(End::Datagrams { socket, .. })) => {
                if let Err(error) = socket.send(bytes) {
                    self.failed.insert(id, News::failure(&error));
                }
            }
            (_, Some(End::Datagrams { .. })) => return Err(Violation::OutOfTurn),
        }
        Ok(None)
    }

    /// Gives `send` the next step for the guest, once there is one. Not calling this is the back
    /// pressure on peers.
    pub fn poll_news(&mut self, cx: &mut Context, send: impl FnOnce(FlowId, Flow)) -> Poll<()> {
        loop {
            let next = match (self.failed.pop_first(), &mut self.tasks) {
                (None, Some(tasks)) => ready!(tasks.news.poll_recv(cx)),
                (failed, _) => failed,
            };
            let Some((id, news)) = next else { return Poll::Pending };
            match (&news, self.flows.get(&id).map(|entry| &entry.end)) {
                (_, None) => continue,
                (News::Credit(bytes), Some(End::Stream { pipe, .. })) => pipe.credit_guest(*bytes),
                (News::Data(bytes), _) if id == STDIN => self.input_owed += bytes.len() as u32,
                (News::Close(_), _) => self.forget(id),
                _ => {}
            }
            send(id, news.as_flow());
            return Poll::Ready(());
        }
    }

    /// The flows that the guest has opened, and has neither closed nor been told are closed.
    pub fn held(&self) -> impl Iterator<Item = Held> {
        self.flows.values().filter_map(|entry| entry.held)
    }

    /// The bytes of [`STDIN`] that the guest has been given, and has yet to credit.
    pub fn input_owed(&self) -> u32 {
        self.input_owed
    }

    /// Closes every flow, and waits for peers to take what was sent to them, as a process must
    /// before it exits.
    pub async fn close(mut self) {
        while let Some(&id) = self.flows.keys().next() {
            self.forget(id);
        }
        // Each task holds the queue open until it ends.
        let Some(Tasks { queue, mut news, .. }) = self.tasks else { return };
        drop(queue);
        while news.recv().await.is_some() {}
    }

    fn open(&mut self, held: Held) -> Result<Option<Denial>, Violation> {
        if held.id <= self.last_id || held.id >= INBOUND {
            return Err(Violation::ReusedId);
        }
        if self.flows.len() - self.inbound() >= MAX_FLOWS {
            return Err(Violation::TooMany);
        }
        self.last_id = held.id;
        let (end, denial) = self.reach(held);
        let end = end.unwrap_or_else(|error| {
            self.failed.insert(held.id, News::failure(&error));
            End::Failed
        });
        self.flows.insert(held.id, Entry { held: Some(held), end });
        let denied = &mut self.denied;
        let is_new = |denial: &Denial| denied.len() < MAX_DENIALS && !denied.contains(&denial.to);
        Ok(denial.filter(is_new).inspect(|denial| denied.push(denial.to)))
    }

    fn reach(&mut self, held: Held) -> (io::Result<End>, Option<Denial>) {
        let Some(policy) = &self.policy else { return (Err(Errno::NETUNREACH.into()), None) };
        if let Some(service) =
            policy.service(held.peer).filter(|_| held.transport == Transport::Tcp)
        {
            let pipe = Arc::new(Pipe::new());
            let theirs = pipe.clone();
            let visit = move |reporter| async move { theirs.visit(service, &reporter).await };
            let leash = self.spawn(held.id, Duration::ZERO, visit);
            return (leash.map(|_leash| End::Stream { pipe, _leash }), None);
        }
        match policy.route(held.peer) {
            Ok(Ok(to)) => (self.connect(held, to), None),
            Ok(Err(denial)) => (Err(Errno::ACCESS.into()), Some(denial)),
            Err(error) => (Err(error), None),
        }
    }

    fn connect(&mut self, Held { id, transport, .. }: Held, to: SocketAddr) -> io::Result<End> {
        Ok(match transport {
            Transport::Tcp => {
                let pipe = Arc::new(Pipe::new());
                let theirs = pipe.clone();
                let carry = move |reporter| async move { theirs.carry(to, &reporter).await };
                End::Stream { pipe, _leash: self.spawn(id, LINGER, carry)? }
            }
            Transport::Udp => {
                let socket = Arc::new(udp::Socket::connect(to)?);
                let theirs = socket.clone();
                let listen = |reporter| async move { theirs.listen(&reporter).await };
                End::Datagrams { socket, _leash: self.spawn(id, Duration::ZERO, listen)? }
            }
        })
    }

    /// Runs a flow's `work` until it ends, or for `linger` after its leash is dropped.
    fn spawn<F: Future<Output = io::Result<()>> + Send + 'static>(
        &mut self,
        id: FlowId,
        linger: Duration,
        work: impl FnOnce(Reporter) -> F,
    ) -> io::Result<Leash> {
        let tasks = self.tasks.get_or_insert_with(|| {
            let (queue, news) = mpsc::channel(QUEUE);
            Tasks { queue, news, seats: Arc::new(Semaphore::new(2 * MAX_FLOWS)) }
        });
        let seat = tasks.seats.clone().try_acquire_owned().or(Err(Errno::NOBUFS))?;
        let descriptor = DESCRIPTORS.try_acquire().or(Err(Errno::NFILE))?;
        let reporter = || Reporter { id, queue: tasks.queue.clone() };
        let (work, reporter) = (work(reporter()), reporter());
        let (leash, dropped) = oneshot::channel();
        tokio::spawn(async move {
            let _permits = (seat, descriptor);
            let out_of_time = async {
                _ = dropped.await;
                tokio::select! {
                    () = sleep(linger) => {}
                    () = async { reporter.queue.closed().await; sleep(PARTING).await } => {}
                }
            };
            tokio::select! {
                done = work => if let Err(error) = done {
                    reporter.tell(News::failure(&error)).await;
                },
                () = out_of_time => {}
            }
        });
        Ok(leash)
    }

    fn forget(&mut self, id: FlowId) {
        self.failed.remove(&id);
        if let Some(Entry { end: End::Stream { pipe, .. }, .. }) = self.flows.remove(&id) {
            pipe.close();
        }
    }
}
