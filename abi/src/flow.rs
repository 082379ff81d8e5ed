//! Connections to the world, which the guest hands to the host in place of packets.
//!
//! ```text
//! guest                      host
//!  Connect  ─────────────▶
//!           ◀─────────────   Connected, or Close with the reason
//!  Data, Credit, Finish ◀─▶  Data, Credit, Finish
//!  Close    ◀────────────▶   Close            from either side; it is not answered
//! ```
//!
//! The host may open a TCP flow too, to a port of a guest that is not a function. The guest answers
//! only with `Close`, if nothing listens there.
//!
//! Each side ignores news of a flow that it does not have. The host ends a guest whose ids do not
//! increase, or that sends or grants more than [`WINDOW`] allows.

use core::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use serde::{Deserialize, Serialize};

/// The name of a flow, which the guest chooses.
pub type FlowId = u64;

/// A TCP flow that is connected from the start in a guest that is not a function. The guest only
/// reads it.
pub const STDIN: FlowId = 0;

/// The most flows that one guest may have opened.
pub const MAX_FLOWS: usize = 1024;

/// The ids of those that the host opens begin here.
pub const INBOUND: FlowId = 1 << 63;

/// The most of those.
pub const MAX_INBOUND: usize = 256;

/// The bytes that each side of a TCP flow may send before it has had any [`Flow::Credit`].
pub const WINDOW: usize = 128 * 1024;

/// The most bytes in one [`Flow::Data`].
pub const MAX_DATA: usize = 64 * 1024;

/// The name server in every guest's `resolv.conf`. The host sends what is addressed to it, by UDP
/// or TCP, to the operator's resolver.
pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(169, 254, 100, 5), 53);

/// Where a function asks for its role's credentials. AWS's SDKs allow plain HTTP to this address.
pub const CREDENTIALS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(169, 254, 170, 2), 80);

/// What a flow carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    /// A stream, under credit.
    Tcp,
    /// Datagrams to and from one address, one in each [`Flow::Data`]. They need no credit, may
    /// follow `Connect` at once, and are dropped when there is no room.
    Udp,
}

/// One step in the life of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Flow<'a> {
    /// Opens the flow. From the host, only the port counts.
    Connect(Transport, SocketAddr),
    /// From the host: a TCP flow has reached its peer.
    Connected,
    /// Bytes.
    Data(#[serde(with = "serde_bytes")] &'a [u8]),
    /// The receiver has passed this many more bytes on, and the sender may replace them.
    Credit(u32),
    /// The sender has no more data.
    Finish,
    /// The flow is gone. From the host this is a Linux errno for the program. From the guest it
    /// is zero, and the host still delivers the data that came before it.
    Close(u16),
}
