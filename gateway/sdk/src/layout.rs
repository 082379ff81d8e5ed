//! What a function and the gateway share. `quickmatch_byway.h` declares the same.
//!
//! A function starts with these descriptors:
//!
//! | Number | Is |
//! |---|---|
//! | 0 | The bell, a packet socket. Write a byte to wake the gateway, and read one to sleep. At its end, exit |
//! | 1 | Its output, a packet socket. Each write is a record of at most [`MAX_RECORD`] bytes |
//! | 2 | Its log |
//! | 3 | A [`Control`] |
//! | 4, 5 | The [`Packets`] on their way to the VM, and to the network. Each can be mapped for writing only with that way's xform right |
//!
//! Counters wrap, and the item that a counter numbers is at that number modulo its array's length.
//! A side stores its counter with `Release`. It then has a `SeqCst` fence, swaps the other's
//! `sleeps` with 0, and rings if that was not 0. To sleep it stores 1 in its own, has the same
//! fence, and looks again.
//!
//! The gateway relies on nothing here: it reads each word once, and checks it.

use std::mem::offset_of;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;

/// Later gateways will still serve a function that answers with this.
pub const VERSION: u32 = 1;

/// The descriptor of the [`Control`].
pub const CONTROL_FD: RawFd = 3;
/// Those of each lane's [`Packets`].
pub const PACKET_FDS: [RawFd; 2] = [4, 5];

/// The longest IP packet.
pub const MAX_PACKET: usize = 1500;
/// The room for one. It is an odd number of cache lines, so that headers spread over the cache.
pub const SLOT: usize = 1600;
/// How many packets a function can have been offered in each lane, and not have answered.
pub const SLOTS: usize = 512;
/// How many requests can wait for the gateway.
pub const REQUESTS: usize = 64;
/// The longest write to its output.
pub const MAX_RECORD: usize = 64 << 10;

/// A lane's IP packets.
pub type Packets = [[u8; SLOT]; SLOTS];

/// The bits of [`Control::rights`].
pub mod right {
    /// To see the packets that come from the network, in lane 0.
    pub const RX_NET: u32 = 1 << 0;
    /// To see those that come from the VM, in lane 1.
    pub const RX_VM: u32 = 1 << 1;
    /// To send its own to the VM.
    pub const TX_VM: u32 = 1 << 2;
    /// To send its own to the network.
    pub const TX_NET: u32 = 1 << 3;
    /// To change those in lane 0.
    pub const XFORM_VM: u32 = 1 << 4;
    /// To change those in lane 1.
    pub const XFORM_NET: u32 = 1 << 5;
    /// To drop those in lane 0.
    pub const FILTER_VM: u32 = 1 << 6;
    /// To drop those in lane 1.
    pub const FILTER_NET: u32 = 1 << 7;
    /// To stop and resume the VM.
    pub const VM_STATUS: u32 = 1 << 8;
}

/// The upper half of a lane's label, once the packet is answered.
pub mod verdict {
    /// It goes on as it came.
    pub const PASS: u32 = 0;
    /// It goes on as it now is, with the label's length. The gateway fills in its checksums.
    pub const CHANGED: u32 = 1;
    /// It goes no further.
    pub const DROP: u32 = 2;
}

/// The upper half of a request's label.
pub mod request {
    /// Sends the packet to the VM. The gateway fills in its checksums.
    pub const TO_VM: u32 = 0;
    /// Sends it to the network, likewise.
    pub const TO_NET: u32 = 1;
    /// Pauses each VM behind the byway, and ends each function's instances. It has no packet.
    pub const STOP: u32 = 2;
    /// Resumes those VMs. It has no packet.
    pub const RESUME: u32 = 3;
}

/// A word with a cache line of its own.
#[repr(C, align(64))]
pub struct Word(pub AtomicU32);

/// The packets on their way in one direction.
#[repr(C)]
pub struct Lane {
    /// How many the gateway has offered.
    pub offered: Word,
    /// How many of those the function has answered.
    pub answered: Word,
    /// Each packet's length, and from bit 16 its [`verdict`].
    pub labels: [AtomicU32; SLOTS],
}

/// What a function asks of the gateway.
#[repr(C)]
pub struct Requests {
    /// How many the function has made.
    pub made: Word,
    /// How many of those the gateway has taken.
    pub taken: Word,
    /// Each one's length, and from bit 16 which [`request`] it is.
    pub labels: [AtomicU32; REQUESTS],
}

/// The start of the memory that both write. The requests' packets follow, a [`SLOT`] for each.
#[repr(C)]
pub struct Control {
    /// Zero until the function is ready, and then its [`VERSION`]. It rings once it has set this.
    pub version: Word,
    /// What it may do.
    pub rights: Word,
    /// The function wants to be rung.
    pub function_sleeps: Word,
    /// The gateway does.
    pub gateway_sleeps: Word,
    /// To the VM, and to the network.
    pub lanes: [Lane; 2],
    /// Its own packets, and the rest that it asks.
    pub requests: Requests,
}

/// The size of that memory.
pub const CONTROL_SIZE: usize = size_of::<Control>() + REQUESTS * SLOT;

// Stored programs were built with these, so none may change within a version.
const _: () = {
    assert!(size_of::<Lane>() == 2176 && offset_of!(Lane, labels) == 128);
    assert!(offset_of!(Control, lanes) == 256 && offset_of!(Control, requests) == 4608);
    assert!(size_of::<Control>() == 4992 && CONTROL_SIZE == 107_392);
};
