//! Memory that VMs share: the [`Device`] in each VMM, and the [`Monitor`] outside them all.
//!
//! The monitor makes every piece of memory, and counts it until the last device has let it go. It
//! maps none, so nothing that a guest writes can reach it. A *line* joins two devices directly: it
//! carries their doorbells and their regions, and its end tells each that the other has gone.
//!
//! A device trusts neither its guest nor its peers. This crate knows nothing of KVM or of functions.

mod device;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod lobby;
mod mapping;
mod monitor;
#[cfg(test)]
mod tests;
mod window;
mod wire;

pub use device::Device;
pub use lobby::Lobby;
pub use mapping::Mapping;
pub use monitor::{End, Lease, Monitor, Usage};
pub use wire::{Heard, Wire};
