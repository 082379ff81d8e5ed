//! Virtio 1.2 devices, and their memory-mapped transport.

mod balloon;
mod block;
mod buffers;
mod entropy;
mod mmio;
mod net;
mod pmem;
mod queues;
pub mod vsock;

use std::any::Any;
use std::io;

pub use self::balloon::{Balloon, BalloonOptions};
pub use self::block::{Block, BlockOptions, Disk};
pub use self::entropy::Entropy;
pub use self::mmio::{Interrupts, Mmio, MmioState, Written};
pub use self::net::{Link, Net, NetOptions};
pub use self::pmem::Pmem;
use self::queues::{Chain, Queues};
pub use self::vsock::Vsock;
use super::{Counts, Fault, Watch};
use crate::state::StateError;

/// The most entries in a queue.
const QUEUE_SIZE: u16 = 256;

/// A device, with the name that its metrics have.
pub type Named = (String, Box<dyn Device>);

/// What a driver sees of a device before it starts it.
pub struct Identity {
    /// The virtio device id.
    pub id: u32,
    pub queues: usize,
    /// The bits of the features that it offers, beyond `VERSION_1`.
    pub features: Vec<u32>,
}

/// A device, apart from its transport.
pub trait Device: Any + Send {
    fn identity(&self) -> Identity;

    /// Its configuration space.
    fn config(&self) -> Vec<u8>;

    /// Takes a write to that space. Most devices have nothing there to write.
    fn configure(&mut self, _offset: u64, _value: u32) {}

    /// Starts to listen to its descriptors, if it has any.
    fn watch(&mut self, _watch: Watch) -> io::Result<()> {
        Ok(())
    }

    /// Does a turn of work, because the driver `notified` a queue or the host has news.
    fn process(&mut self, queues: &mut Queues<'_>, notified: Option<usize>) -> Result<(), Fault>;

    /// Forgets all work in progress, as the driver has reset it.
    fn reset(&mut self);

    /// What it knows of its driver that the queues do not hold.
    fn save(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Learns that the driver has come back from a saved state.
    fn restore(&mut self, _saved: &[u8]) -> Result<(), StateError> {
        self.reset();
        Ok(())
    }

    fn counts(&mut self) -> &mut Counts;
}
