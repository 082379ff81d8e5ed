//! A client's connections to one peer, and the calls that it makes on them.

use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use quickmatch_mmtemplate::Page;

use super::key::Key;
use super::link::{Link, Patience};
use super::message::{Call, Reply, nonsense};
use crate::Domain;

/// The most connections that quick calls share.
pub const POOLED: usize = 16;

/// A peer that sends nothing for this long is taken for dead. A busy one says that it is busy.
pub const SILENCE: Duration = Duration::from_secs(2);
const QUICK: Duration = Duration::from_secs(10);

/// How long a call may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pace {
    /// A guest may be waiting.
    Quick,
    /// The same, while the peer reads a whole file.
    Staging,
    /// It has a connection to itself, so that no quick call waits for it.
    Long,
}

impl Pace {
    fn patience(self) -> Patience {
        match self {
            Self::Quick => Patience::new(SILENCE, QUICK),
            Self::Staging => Patience::new(SILENCE, Duration::from_mins(1)),
            Self::Long => Patience::new(QUICK, Duration::from_hours(4)),
        }
    }
}

/// The last reply to a call.
pub struct Answer {
    /// Its head.
    pub reply: Reply,
    /// Its body.
    pub body: Vec<u8>,
}

/// Hears each reply before the last, and gives any pages that are to be sent back.
pub type Meanwhile<'a> = &'a mut dyn FnMut(Reply) -> io::Result<Option<Vec<Page>>>;

/// The [`Meanwhile`] of a call that has nothing to give or to show.
pub fn only_wait(reply: Reply) -> io::Result<Option<Vec<Page>>> {
    if matches!(reply, Reply::Working(_)) { Ok(None) } else { Err(nonsense()) }
}

/// Gives a new socket to an address.
pub type Connect = Box<dyn Fn(&str) -> io::Result<TcpStream> + Send + Sync>;

/// The way to one peer.
pub struct Dialer {
    address: String,
    connect: Connect,
    key: Key,
    received: Arc<AtomicU64>,
    pool: Mutex<Pool>,
    returned: Condvar,
}

#[derive(Default)]
struct Pool {
    idle: Vec<Link>,
    lent: usize,
    failures: u64,
}

impl Dialer {
    /// One that has not yet connected to `address`, nor looked it up.
    pub fn new(address: &str, key: Key) -> io::Result<Self> {
        let (host, port) = address.rsplit_once(':').unwrap_or_default();
        if host.is_empty() || !port.parse::<u16>().is_ok_and(|port| port > 0) {
            let why = format!("a peer's address is HOST:PORT, unlike {address:?}");
            return Err(io::Error::new(ErrorKind::InvalidInput, why));
        }
        Ok(Self::over(address, key, Box::new(connect)))
    }

    /// One whose sockets come from `connect`.
    pub fn over(address: &str, key: Key, connect: Connect) -> Self {
        let (received, pool, returned) = Default::default();
        Self { address: address.into(), connect, key, received, pool, returned }
    }

    /// The bytes that have come from the peer.
    pub fn received_bytes(&self) -> u64 {
        self.received.load(Relaxed)
    }

    /// Counts bytes that came from the peer another way.
    pub fn count(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Relaxed);
    }

    /// Adds the peer's address to an error.
    pub fn blame(&self, error: io::Error) -> io::Error {
        io::Error::new(error.kind(), format!("the peer at {}: {error}", self.address))
    }

    /// Makes a new connection.
    pub fn dial(&self) -> io::Result<Link> {
        let socket = (self.connect)(&self.address)?;
        Link::connect(socket, &self.key, self.received.clone(), Pace::Quick.patience())
    }

    /// Makes a call. A refusal is an error.
    pub fn call(
        &self,
        pace: Pace,
        domain: &Domain,
        call: &Call,
        body: &[u8],
        meanwhile: Meanwhile,
    ) -> io::Result<Answer> {
        let mut on = |link: &Link| exchange(link, pace, domain, call, body, meanwhile);
        let answer = match pace {
            Pace::Quick => self.on_pooled_link(on),
            Pace::Staging | Pace::Long => self.dial().and_then(|link| on(&link)),
        };
        let checked = |Answer { reply, body }| Ok(Answer { reply: reply.checked()?, body });
        answer.and_then(checked).map_err(|error| self.blame(error))
    }

    /// `call` changes nothing at the peer, so it can be made twice.
    fn on_pooled_link(
        &self,
        mut call: impl FnMut(&Link) -> io::Result<Answer>,
    ) -> io::Result<Answer> {
        let mut on = |link: Link| call(&link).map(|answer| (link, answer));
        let outcome = match self.borrow()?.map(&mut on) {
            // The peer may have closed an idle connection, or started again.
            Some(Err(error)) if is_hang_up(&error) => self.dial().and_then(on),
            Some(outcome) => outcome,
            None => self.dial().and_then(on),
        };
        let mut pool = self.pool.lock();
        pool.lent -= 1;
        match outcome {
            Ok((link, answer)) => {
                pool.idle.push(link);
                self.returned.notify_one();
                Ok(answer)
            }
            Err(error) => {
                pool.idle.clear();
                pool.failures += 1;
                self.returned.notify_all();
                Err(error)
            }
        }
    }

    /// Takes a place in the pool, and its connection if it has one.
    fn borrow(&self) -> io::Result<Option<Link>> {
        let mut pool = self.pool.lock();
        let (failures, deadline) = (pool.failures, Instant::now() + QUICK);
        while pool.lent == POOLED {
            if self.returned.wait_until(&mut pool, deadline).timed_out() {
                return Err(io::Error::new(ErrorKind::TimedOut, "every connection to it is busy"));
            }
            // Or those who queue for a dead peer would each wait out its silence in turn.
            if pool.failures != failures {
                return Err(io::Error::other("it has just failed another call"));
            }
        }
        pool.lent += 1;
        Ok(pool.idle.pop())
    }
}

/// Makes a call on `link`. A refusal is an answer, and leaves the link fit for use.
pub fn exchange(
    link: &Link,
    pace: Pace,
    domain: &Domain,
    call: &Call,
    body: &[u8],
    meanwhile: Meanwhile,
) -> io::Result<Answer> {
    let patience = pace.patience();
    link.send(&(domain, call), body, patience)?;
    loop {
        match link.receive(patience)? {
            (reply @ (Reply::Working(_) | Reply::Wants(_)), _) => {
                if let Some(pages) = meanwhile(reply)? {
                    link.send(&(), pages.as_flattened(), patience)?;
                }
            }
            (reply, body) => return Ok(Answer { reply, body }),
        }
    }
}

fn connect(address: &str) -> io::Result<TcpStream> {
    let addresses = Vec::from_iter(address.to_socket_addrs()?.take(4));
    let mut socket = Err(ErrorKind::AddrNotAvailable.into());
    for address in &addresses {
        let share = SILENCE / addresses.len() as u32;
        socket = socket.or_else(|_| TcpStream::connect_timeout(address, share));
    }
    socket
}

fn is_hang_up(error: &io::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionReset | UnexpectedEof)
}
