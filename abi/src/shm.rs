//! Memory that the guests of one domain share.
//!
//! | Module | Declares |
//! |---|---|
//! | [`device`] | The ivshmem device: its aperture, its registers and its commands |
//! | [`connection`] | The rings and buffers in the memory of one of its lines |
//! | [`sidecar`] | The handlers that watch a function's messages |
//!
//! The frames below ask the domain's monitor for connections and regions. No payload passes through
//! the monitor, and it is not told when either is closed or handed on.
//!
//! ```text
//! caller             host                callee
//!  Connect  ──────▶
//!           ◀──────  Connected
//!                    Offer    ──────▶    accepts in the connection's memory, or lets the line go
//!                             ◀──────    Served          once it has closed all that it accepted
//! ```

pub mod connection;
pub mod device;
pub mod sidecar;

use alloc::vec::Vec;
use core::net::{Ipv4Addr, SocketAddrV4};

use serde::{Deserialize, Serialize};

use self::device::Line;
use crate::frame::Refresh;

/// Where a flow leads to an invocation. It carries a function's name, a line feed and the event.
/// The answer is one byte, an [`Invoked`], and then a body.
pub const INVOKER: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(169, 254, 100, 7), 9001);

/// The longest name of a function, with its account and its qualifier.
pub const MAX_NAME: usize = "000000000000:function:".len() + 64 + 1 + 128;

/// The most requests of one guest that may be unanswered.
pub const MAX_ASKED: usize = 256;

/// How an invocation by name has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Invoked {
    /// The body is the handler's result.
    Result = 0,
    /// The body is the function's error, as Lambda gives it.
    Error = 1,
    /// The function did not run, and the body says why.
    Refused = 2,
}

/// From a guest. It chooses each `id`, which the answer repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ask<'a> {
    /// Asks for a connection.
    Connect {
        /// The request.
        id: u64,
        /// `[ACCOUNT:function:]NAME[:QUALIFIER]`.
        function: &'a str,
        /// The TCP port on which that listens.
        port: u16,
    },
    /// Asks for a region of zeros.
    Allocate {
        /// The request.
        id: u64,
        /// Its size.
        chunks: u16,
    },
    /// The guest is idle again, having had this many offers in all.
    Served(u64),
    /// Before the first `Ready`: the guest has a connection or a region, which no clone could have.
    Holding,
    /// What the sidecar has counted since the last of these.
    Counts(sidecar::Counts),
}

/// To a guest. The device has been given whatever one of these names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum News<'a> {
    /// The callee has been offered the other end of this line.
    Connected(u64, Line),
    /// The region is the next that the device has from [`device::MONITOR`].
    Allocated(u64),
    /// The request failed: an errno, and a line for the function's log.
    Refused(u64, u16, &'a str),
    /// A connection. It wakes an idle guest, as an invocation would.
    Offer {
        /// Entropy and time.
        refresh: Refresh,
        /// Where it is. With no line free, the guest only counts it as served.
        line: Option<Line>,
        /// The function that made it.
        caller: &'a str,
        /// The port that it asked for.
        port: u16,
    },
    /// The function's handlers, in place of any before.
    Sidecar(Vec<sidecar::Handler>),
}
