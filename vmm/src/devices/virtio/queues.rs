//! A device's queues for one turn, which is bounded however fast the driver refills them.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use super::QUEUE_SIZE;
use super::buffers::Buffers;
use crate::devices::{Fault, Limiter};
use crate::memory::{Ram, Window};

/// The most chains that one queue gives in a turn. It is more than a queue holds, so a driver that
/// is not running is always served to the end.
const BUDGET: u16 = QUEUE_SIZE + 1;

/// A turn also ends once its requests have so many bytes, since every request may name all of RAM.
const BYTE_BUDGET: usize = 64 << 20;

/// The most queues that a device has.
const MAX_QUEUES: usize = 5;

/// One request: what the device may read, and what it may write.
pub struct Chain<'a> {
    pub head: u16,
    pub readable: Buffers<'a>,
    pub writable: Buffers<'a>,
}

pub struct Queues<'a> {
    queues: &'a mut [Queue],
    pub ram: &'a Ram,
    windows: &'a [Window],
    /// Set by a device that has changed its own configuration.
    pub config_changed: bool,
    features: u64,
    taken: [u16; MAX_QUEUES],
    bytes: usize,
    used: [bool; MAX_QUEUES],
    next_turn: Option<Instant>,
}

impl<'a> Queues<'a> {
    pub(super) fn new(
        queues: &'a mut [Queue],
        ram: &'a Ram,
        windows: &'a [Window],
        features: u64,
    ) -> Self {
        let (taken, bytes, used) = Default::default();
        Self {
            queues,
            ram,
            windows,
            config_changed: false,
            features,
            taken,
            bytes,
            used,
            next_turn: None,
        }
    }

    /// Whether the driver took the feature with this bit.
    pub fn has(&self, feature: u32) -> bool {
        self.features >> feature & 1 == 1
    }

    /// The next request of a queue. One that the driver has not set up is empty.
    pub fn pop(&mut self, index: usize) -> Result<Option<Chain<'a>>, Fault> {
        if self.taken[index] == BUDGET || self.bytes > BYTE_BUDGET {
            self.wake_at(Instant::now());
            return Ok(None);
        }
        self.taken[index] += 1;
        let (queue, ram) = (&mut self.queues[index], self.ram);
        if !queue.ready() {
            return Ok(None);
        }
        let mut chain = queue.iter(ram)?.next();
        // The driver notifies only when asked to, and may have added one before it was.
        if chain.is_none() && queue.event_idx_enabled() && queue.enable_notification(ram)? {
            chain = queue.iter(ram)?.next();
        }
        chain.map(|chain| self.check(chain)).transpose()
    }

    /// As [`Self::pop`], but gives nothing while `limiter` holds work back.
    pub fn pop_within(
        &mut self,
        index: usize,
        limiter: &mut Limiter,
    ) -> Result<Option<Chain<'a>>, Fault> {
        let Some(time) = limiter.holds_until(Instant::now) else { return self.pop(index) };
        self.wake_at(time);
        Ok(None)
    }

    /// Reads each descriptor once. A chain that loops or breaks off ends with one that has a next.
    fn check(&mut self, descriptors: DescriptorChain<&'a Ram>) -> Result<Chain<'a>, Fault> {
        let (readable, writable) = Default::default();
        let mut chain = Chain { head: descriptors.head_index(), readable, writable };
        for descriptor in descriptors.take(QUEUE_SIZE.into()) {
            let is_written = descriptor.is_write_only();
            let side = if is_written { &mut chain.writable } else { &mut chain.readable };
            if let (GuestAddress(address), len @ 1..) = (descriptor.addr(), descriptor.len()) {
                let slice = |memory: &'a Ram| memory.get_slice(descriptor.addr(), len as usize);
                let mut windows = self.windows.iter().filter(|it| it.is_writable || !is_written);
                let piece = slice(self.ram)
                    .or_else(|error| windows.find_map(|it| slice(&it.memory).ok()).ok_or(error));
                side.push(address, piece?);
                self.bytes += len as usize;
            }
            if !descriptor.has_next() {
                return Ok(chain);
            }
        }
        Err(Fault::Buffer("a device"))
    }

    /// Takes back the last `pop`.
    pub fn unpop(&mut self, index: usize) {
        self.queues[index].go_to_previous_position();
    }

    /// Returns the request that starts at `head`, with `written` bytes in it.
    pub fn finish(&mut self, index: usize, head: u16, written: usize) -> Result<(), Fault> {
        // A request may have been held while its driver took the queue down.
        if !self.queues[index].ready() {
            return Ok(());
        }
        self.used[index] = true;
        Ok(self.queues[index].add_used(self.ram, head, written as u32)?)
    }

    /// Asks for another turn by `time`.
    pub fn wake_at(&mut self, time: Instant) {
        self.next_turn = Some(self.next_turn.map_or(time, |other| other.min(time)));
    }

    /// Ends the turn. Gives the causes for an interrupt, and when the next turn is due.
    pub(super) fn end(self) -> Result<(u32, Option<Instant>), Fault> {
        let mut causes = if self.config_changed { VIRTIO_MMIO_INT_CONFIG } else { 0 };
        for (queue, used) in self.queues.iter_mut().zip(self.used) {
            if used && wants_interrupt(queue, self.ram)? {
                causes |= VIRTIO_MMIO_INT_VRING;
            }
        }
        Ok((causes, self.next_turn))
    }
}

fn wants_interrupt(queue: &mut Queue, ram: &Ram) -> Result<bool, Fault> {
    // This reads only the event index. It also orders what follows after the writes to the ring.
    let is_due = queue.needs_notification(ram)?;
    if queue.event_idx_enabled() {
        return Ok(is_due);
    }
    let flags: u16 = ram.load(GuestAddress(queue.avail_ring()), Relaxed)?;
    Ok(u32::from(flags) & VRING_AVAIL_F_NO_INTERRUPT == 0)
}
