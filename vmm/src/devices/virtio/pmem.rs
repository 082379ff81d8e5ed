//! A read-only virtio-pmem device. The guest reads the image in place; the device says where.

use std::io::Write;
use std::ops::Range;

use virtio_bindings::virtio_ids::VIRTIO_ID_PMEM;

use super::{Device, QUEUE_SIZE, Queues};
use crate::devices::Fault;

const REQUESTS: usize = 0;
const FLUSH: u32 = 0;

/// The device.
pub struct Pmem {
    /// The image's start and size.
    config: [[u8; 8]; 2],
}

impl Pmem {
    pub fn new(image: &Range<u64>) -> Self {
        Self { config: [image.start, image.end - image.start].map(u64::to_le_bytes) }
    }
}

impl Device for Pmem {
    fn id(&self) -> u32 {
        VIRTIO_ID_PMEM
    }

    fn queue_count(&self) -> usize {
        1
    }

    fn config(&self) -> &[u8] {
        self.config.as_flattened()
    }

    /// Nothing can have been written, so a flush succeeds at once. Any other request fails.
    fn process(&mut self, queues: &mut Queues<'_>, _: Option<usize>) -> Result<(), Fault> {
        for _ in 0..QUEUE_SIZE {
            let Some(chain) = queues.pop(REQUESTS)? else { break };
            let head = chain.head_index();
            let mut request = chain.clone().reader(queues.ram)?;
            let mut response = chain.writer(queues.ram)?;
            request
                .read_obj::<u32>()
                .and_then(|kind| response.write_all(&u32::from(kind != FLUSH).to_le_bytes()))
                .or(Err(Fault::Buffer("pmem")))?;
            queues.finish(REQUESTS, head, response.bytes_written())?;
        }
        Ok(())
    }

    // Every request ends in the turn that takes it, so there is never work to forget.
    fn reset(&mut self) {}

    fn restored(&mut self) {}
}
