//! Virtio 1.2 devices, and their memory-mapped transport.

mod mmio;
mod pmem;
mod vsock;

use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};

pub use self::mmio::{Mmio, MmioState};
pub use self::pmem::Pmem;
pub use self::vsock::Vsock;
use super::Fault;
use crate::memory::Ram;

/// The most entries in a queue, and so the most buffers that a device takes from one in a turn.
const QUEUE_SIZE: u16 = 256;

/// A device, apart from its transport.
pub trait Device {
    /// Its virtio device id.
    fn id(&self) -> u32;

    /// How many queues it has.
    fn queue_count(&self) -> usize;

    /// Its configuration space.
    fn config(&self) -> &[u8];

    /// Does a bounded turn of work, because the driver `notified` a queue or the host has news.
    fn process(&mut self, queues: &mut Queues<'_>, notified: Option<usize>) -> Result<(), Fault>;

    /// Forgets all work in progress, as the driver has reset it.
    fn reset(&mut self);

    /// Learns that the driver has come back from a saved state.
    fn restored(&mut self);
}

/// A device's queues, for one turn.
pub struct Queues<'a> {
    queues: &'a mut [Queue],
    ram: &'a Ram,
    used_any: bool,
}

impl<'a> Queues<'a> {
    /// The next buffer of a queue. One that the driver has not set up is empty.
    fn pop(&mut self, index: usize) -> Result<Option<DescriptorChain<&'a Ram>>, Fault> {
        let queue = &mut self.queues[index];
        Ok(if queue.ready() { queue.iter(self.ram)?.next() } else { None })
    }

    /// Takes back the last `pop`.
    fn unpop(&mut self, index: usize) {
        self.queues[index].go_to_previous_position();
    }

    /// Returns the buffer that starts at `head`, with `written` bytes in it.
    fn finish(&mut self, index: usize, head: u16, written: usize) -> Result<(), Fault> {
        self.used_any = true;
        Ok(self.queues[index].add_used(self.ram, head, written as u32)?)
    }
}
