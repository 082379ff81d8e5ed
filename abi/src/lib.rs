//! Every layout that the host and the guest share.
//!
//! A guest talks to the host over one *channel*: a byte stream of [`frame`]s. The stream is
//! carried by shared-memory [`rings`] where the VMM has that device, and by vsock elsewhere. Guests
//! reach each other through [`shm`].
//!
//! This crate trusts neither side, and knows nothing of KVM or of Lambda's HTTP API.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

pub mod flow;
pub mod frame;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod rings;
pub mod shm;

/// The size of a guest page, in bytes.
pub const PAGE_SIZE: usize = 4096;

/// A library with this many bytes of code and constants is laid out, in its image and in the guest,
/// so that a huge page can map them.
pub const HUGE_LIBRARY: usize = 256 << 10;

/// The port on which the guest listens when its carrier is vsock. A new connection replaces the
/// one before it, which is how the channel comes back after a restore.
pub const VSOCK_PORT: u32 = 52;

/// The RAM to give a VM whose program may use `memory_mib`. The rest is the kernel's: its code,
/// its page tables and its heap, which holds events and results in passing.
pub const fn ram_mib(memory_mib: u32) -> u32 {
    memory_mib.saturating_add(34 + memory_mib / 32)
}
