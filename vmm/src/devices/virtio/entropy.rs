//! A virtio entropy device, which gives the host's random bytes.

use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;

use super::{Device, Identity, Queues};
use crate::devices::{Counts, Fault, Limiter, Limits};

const REQUESTS: usize = 0;

/// The most bytes for one request. A driver asks again for the rest.
const MAX_REQUEST: usize = 4096;

pub struct Entropy {
    limiter: Limiter,
    counts: Counts,
}

impl Entropy {
    pub fn new(limits: Option<Limits>) -> Self {
        Self { limiter: Limiter::new(limits), counts: Counts::of(&["entropy_bytes"]) }
    }
}

impl Device for Entropy {
    fn identity(&self) -> Identity {
        Identity { id: VIRTIO_ID_RNG, queues: 1, features: Vec::new() }
    }

    fn config(&self) -> Vec<u8> {
        Vec::new()
    }

    fn process(&mut self, queues: &mut Queues<'_>, _: Option<usize>) -> Result<(), Fault> {
        while let Some(chain) = queues.pop_within(REQUESTS, &mut self.limiter)? {
            let bytes = &mut [0; MAX_REQUEST][..chain.writable.len().min(MAX_REQUEST)];
            crate::host::random(bytes)?;
            self.limiter.spend(bytes.len());
            self.counts.add("entropy_bytes", bytes.len());
            queues.finish(REQUESTS, chain.head, chain.writable.copy_from(bytes))?;
        }
        Ok(())
    }

    // Every request ends in the turn that takes it.
    fn reset(&mut self) {}

    fn counts(&mut self) -> &mut Counts {
        &mut self.counts
    }
}
