//! What passes between the server and the packet path.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::terms::Terms;

/// The number of a byway, a card or a connection. None is used twice.
pub type Id = u64;

/// A function's byway, and its position there.
pub type Post = (Id, usize);

/// The first message. An AF_XDP socket and its memory come with it for each of the queues.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    pub index: u32,
    pub mac: [u8; 6],
    pub mtu: usize,
    pub addresses: Vec<IpAddr>,
    /// The driver does not run the XDP program, so its zero-copy mode would not work.
    pub must_copy: bool,
}

/// What is behind a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Service {
    /// A function, for which the path ends TCP.
    Stack,
    /// This port of the guest that has this card.
    Card(Id, u16),
}

/// To the path. Each names the descriptors that come with it.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Publish(SocketAddr, String, Service),
    Withdraw(SocketAddr),
    /// A guest's card, and the socket to which its other frames go.
    Card(Id),
    Return(Id),
    /// A caller's end for a connection, or nothing if it is refused.
    Join(Id),
    /// A byway of this domain. It gets no packets until it is bound.
    Stage(Id, String, Vec<SocketAddr>, Vec<Terms>),
    /// The bell of a function that is starting.
    Function(Post),
    /// Gives a byway its ports, in place of any other.
    Bind(Id),
    /// Takes them away. It is [`Report::Drained`] once it holds no packet.
    Unbind(Id),
    Remove(Id),
    /// Is answered once all before it are in force.
    Echo,
}

/// From the path.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The answer to [`Setup`].
    Begun,
    /// Its last words.
    Failed(String),
    Echo,
    /// A client has connected to this port of a function's.
    Connected(Id, SocketAddr),
    /// A domain's packet for an address that has sent none, and so is not known to be open to it.
    Stray(String, Vec<u8>),
    Ready(Post),
    /// Whether packets have waited long for it to answer any.
    Stalled(Post, bool),
    /// There is one for each [`Order::Function`], unless its byway is removed first.
    Lost(Post, String),
    /// Since the last of these.
    Tally(Post, Tally),
    /// A function of this domain's wants what is behind this port to run, or to stop.
    Status(String, SocketAddr, bool),
    Drained(Id),
}

/// What a network function has done with packets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    /// Those that it was shown.
    pub offered: u64,
    /// Those that it dropped.
    pub dropped: u64,
    /// Those that it changed.
    pub changed: u64,
    /// Its own.
    pub sent: u64,
    /// Verdicts and requests that were beyond its rights, or were malformed.
    pub refused: u64,
    /// Those that it did not judge, since it was not running or was too far behind.
    pub missed: u64,
}

impl Tally {
    pub(super) fn add(&mut self, more: Self) {
        let add = |count: &mut u64, more| *count = count.saturating_add(more);
        add(&mut self.offered, more.offered);
        add(&mut self.dropped, more.dropped);
        add(&mut self.changed, more.changed);
        add(&mut self.sent, more.sent);
        add(&mut self.refused, more.refused);
        add(&mut self.missed, more.missed);
    }
}
