//! The server: it listens, and gives each connection that proves a key to a session.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::admission::{Admission, Seat};
use super::grant::Grant;
use super::key::Key;
use super::link::{Link, Patience};
use super::message::Reply;
use super::session::Session;
use super::stage::Stage;
use crate::Tier;

/// The time in which a connection must prove a key.
const PROBATION: Duration = Duration::from_secs(5);

/// What peers may take of a server.
pub struct Limits {
    /// For each key.
    pub connections: usize,
    /// For RDMA, in all.
    pub pinned_pages: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { connections: 512, pinned_pages: 1 << 18 }
    }
}

/// A tier that is being served to peers. Dropping it ends their connections, and waits for the
/// tier to return from their calls.
pub struct Share {
    address: SocketAddr,
    listener: Arc<TcpListener>,
    thread: Option<JoinHandle<()>>,
}

struct Server {
    tier: Arc<dyn Tier>,
    grants: Vec<(Key, Grant)>,
    connections: usize,
    admission: Admission,
    stage: Stage,
}

impl Share {
    /// Serves `tier` at `listen`, by TCP and by RDMA, as far as `grants` allow.
    pub fn start(listen: SocketAddr, grants: Vec<Grant>, tier: Arc<dyn Tier>) -> io::Result<Self> {
        Self::within(Limits::default(), listen, grants, tier)
    }

    pub(super) fn within(
        Limits { connections, pinned_pages }: Limits,
        listen: SocketAddr,
        grants: Vec<Grant>,
        tier: Arc<dyn Tier>,
    ) -> io::Result<Self> {
        let (grants, stage) = (read_keys(grants)?, Stage::new(pinned_pages));
        let server = Server { tier, grants, connections, admission: Admission::default(), stage };
        let listener = Arc::new(TcpListener::bind(listen).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot listen for peers at {listen}: {error}"))
        })?);
        let (address, own) = (listener.local_addr()?, listener.clone());
        let thread = thread::Builder::new().name("share".into()).spawn(move || server.run(&own))?;
        Ok(Self { address, listener, thread: Some(thread) })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Says whether every one of its threads ended well.
    pub(super) fn stop(&mut self) -> bool {
        rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both).is_ok()
            && self.thread.take().is_some_and(|thread| thread.join().is_ok())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.stop();
    }
}

fn read_keys(grants: Vec<Grant>) -> io::Result<Vec<(Key, Grant)>> {
    let refusal = |why: String| Err(io::Error::new(ErrorKind::InvalidInput, why));
    let mut read: Vec<(Key, Grant)> = Vec::new();
    for grant in grants {
        let key = Key::read(&grant.key)?;
        if let Some((_, other)) = read.iter().find(|(other, _)| *other == key) {
            let (one, other) = (grant.key.display(), other.key.display());
            return refusal(format!("the grants for {other} and {one} have the same key"));
        }
        read.push((key, grant));
    }
    if read.is_empty() { refusal("sharing needs at least one grant".into()) } else { Ok(read) }
}

impl Server {
    fn run(&self, listener: &TcpListener) {
        thread::scope(|scope| {
            loop {
                let spawned = listener.accept().and_then(|(socket, from)| {
                    let socket = Arc::new(socket);
                    let seat = self.admission.seat(socket.clone());
                    thread::Builder::new().name("peer".into()).spawn_scoped(scope, move || {
                        // Anyone can cause this, so it must not fill the log.
                        if let Err(error) = self.serve(socket, &seat) {
                            tracing::debug!("the peer at {from}: {error}");
                        }
                    })
                });
                match spawned {
                    Ok(_) => {}
                    // The listener has been shut down.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => break,
                    // Descriptors or threads have run out, for now.
                    Err(_) => thread::sleep(Duration::from_millis(10)),
                }
            }
            self.admission.clear();
        });
    }

    fn serve(&self, socket: Arc<TcpStream>, seat: &Seat) -> io::Result<()> {
        let patience = Patience::new(PROBATION, PROBATION);
        let (link, index) = Link::accept(socket, self.grants.iter().map(|it| &it.0), patience)?;
        if seat.promote(index, self.connections) {
            return Session::run(&link, &self.grants[index].1, &*self.tier, &self.stage);
        }
        let why = format!("this key has its limit of {} connections", self.connections);
        link.receive::<()>(patience)?;
        link.send(&Reply::failed(&io::Error::new(ErrorKind::ResourceBusy, why)), &[], patience)
    }
}
