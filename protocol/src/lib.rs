//! The messages between host processes, and the socket that carries them.
//!
//! This crate owns the [`Request`]s that the server sends to a VMM, the [`Report`]s that come back,
//! and the passing of their descriptors. It trusts no peer: sizes and counts are bounded, and a
//! bad message is an error. It knows nothing of KVM, and layouts, working sets and saved state are
//! opaque to it: they travel as sealed [`blob`]s, made once and sent many times.

pub mod blob;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod grant;
pub mod greeting;
mod message;
mod microvm;
mod socket;

pub use grant::{Grant, Share, Wire};
pub use message::{
    Attach, Boot, Carrier, Difference, Memory, Report, Request, Stats, Tether, WorkingSet,
};
pub use microvm::{Disk, GUEST_MAC, MicroVm, Origin, Saving};
pub use socket::{MAX_DESCRIPTORS, MAX_MESSAGE, Socket};
