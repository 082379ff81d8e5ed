//! What passes between the server and a worker.

use std::io;
use std::os::fd::OwnedFd;

use quickmatch_abi::shm::connection::Side;
use quickmatch_ivshmem_device::End;
use quickmatch_protocol::{Share, Wire};
use serde::{Deserialize, Serialize};

/// The number by which a worker names a domain from which it may ask for regions.
pub type Lender = u32;

/// Its own.
pub const OWN: Lender = 0;

/// The secrets of one tunnel. It has no `Debug`, so that they reach no log.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Keys {
    /// For what this end sends.
    pub sending: [u8; 32],
    /// For what the other does.
    pub receiving: [u8; 32],
}

/// To a worker. Each names the descriptors that come with it.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// An end, and a socket to a worker on the node `peer`.
    Tunnel { side: Side, peer: String, keys: Option<Keys> },
    /// A caller's end, and a stranger's socket.
    Inbound,
    /// A caller's end in the worker's domain, and a callee's end in another.
    Bridge(Lender),
    /// The region that was asked for, or nothing if there is no room for it.
    Region(u64),
    /// Resets every tunnel to this node.
    Sever(String),
}

/// From a worker.
#[derive(Serialize, Deserialize)]
pub enum Report {
    Allocate {
        id: u64,
        lender: Lender,
        chunks: u16,
    },
    /// Since the last of these.
    Counts(Counts),
}

/// What a worker has carried. Bytes are those of payloads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// The connections that it has been given.
    pub connections: u64,
    /// To sockets.
    pub sent: u64,
    /// From sockets.
    pub received: u64,
    /// Those of both that went through io_uring.
    pub by_io_uring: u64,
    /// Those that were sent, and that the kernel copied.
    pub copied_to_send: u64,
    /// Those that the worker itself copied.
    pub copied: u64,
}

impl Counts {
    pub(crate) fn add(&mut self, more: Self) {
        let add = |count: &mut u64, more| *count = count.saturating_add(more);
        add(&mut self.connections, more.connections);
        add(&mut self.sent, more.sent);
        add(&mut self.received, more.received);
        add(&mut self.by_io_uring, more.by_io_uring);
        add(&mut self.copied_to_send, more.copied_to_send);
        add(&mut self.copied, more.copied);
    }
}

/// The descriptors that have come with an order, to be taken in turn.
pub struct Enclosures(pub std::vec::IntoIter<OwnedFd>);

impl Enclosures {
    /// What [`Self::end`] takes.
    pub fn of(end: End) -> Vec<OwnedFd> {
        let (Wire { socket, own_bell, peer_bell }, Share { memory, lease }) = end.into_parts();
        vec![socket, own_bell, peer_bell, memory, lease]
    }

    pub fn one(&mut self) -> io::Result<OwnedFd> {
        self.0.next().ok_or(io::ErrorKind::InvalidData.into())
    }

    pub fn share(&mut self) -> io::Result<Share<OwnedFd>> {
        Ok(Share { memory: self.one()?, lease: self.one()? })
    }

    pub fn end(&mut self) -> io::Result<(Wire<OwnedFd>, Share<OwnedFd>)> {
        let wire = Wire { socket: self.one()?, own_bell: self.one()?, peer_bell: self.one()? };
        Ok((wire, self.share()?))
    }
}
