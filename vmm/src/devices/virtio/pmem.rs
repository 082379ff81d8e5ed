//! A virtio-pmem device. The guest reaches the file in place; the device says where, and flushes.

use std::fs::File;
use std::io;
use std::ops::Range;

use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use super::{Device, Identity, Queues};
use crate::devices::{Counts, Fault, Limiter};
use crate::state::StateError;

const REQUESTS: usize = 0;
const FLUSH: u32 = 0;

pub struct Pmem {
    addresses: Range<u64>,
    /// The file, if the guest can write to it.
    written: Option<File>,
    /// A flush costs as many bytes as the file has.
    pub limiter: Limiter,
    counts: Counts,
}

impl Pmem {
    pub fn new(addresses: Range<u64>, written: Option<File>) -> Self {
        Self { addresses, written, limiter: Limiter::default(), counts: Counts::default() }
    }

    pub fn sync(&self) -> io::Result<()> {
        self.written.as_ref().map_or(Ok(()), File::sync_data)
    }
}

impl Device for Pmem {
    fn identity(&self) -> Identity {
        Identity { id: VIRTIO_ID_PMEM, queues: 1, features: Vec::new() }
    }

    fn config(&self) -> Vec<u8> {
        let Range { start, end } = self.addresses;
        [start, end - start].map(u64::to_le_bytes).concat()
    }

    fn process(&mut self, queues: &mut Queues<'_>, _: Option<usize>) -> Result<(), Fault> {
        while let Some(chain) = queues.pop_within(REQUESTS, &mut self.limiter)? {
            let kind = chain.readable.first().filter(|_| chain.writable.len() >= size_of::<u32>());
            let flushed = kind.map(u32::from_le_bytes).ok_or(Fault::Buffer("pmem"))? == FLUSH
                && self.sync().is_ok();
            self.limiter.spend((self.addresses.end - self.addresses.start) as usize);
            self.counts.add(if flushed { "queue_event_count" } else { "event_fails" }, 1);
            let written = chain.writable.copy_from(&(-i32::from(!flushed)).to_le_bytes());
            queues.finish(REQUESTS, chain.head, written)?;
        }
        Ok(())
    }

    // Every request ends in the turn that takes it.
    fn reset(&mut self) {}

    fn save(&self) -> Vec<u8> {
        self.config()
    }

    /// A driver reads the addresses only once. The earliest snapshots do not hold them.
    fn restore(&mut self, saved: &[u8]) -> Result<(), StateError> {
        let fits = saved.is_empty() || saved == self.config();
        fits.then_some(()).ok_or(StateError::Mismatch("size of pmem file"))
    }

    fn counts(&mut self) -> &mut Counts {
        &mut self.counts
    }
}
