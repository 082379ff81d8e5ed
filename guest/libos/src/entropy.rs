//! The source of `getrandom` and `/dev/urandom`.

use core::cell::RefCell;

use rand_chacha::ChaCha20Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use crate::Result;
use crate::transfer::Sink;

pub struct Entropy(RefCell<ChaCha20Rng>);

impl Entropy {
    pub fn new(key: [u8; 32]) -> Self {
        Self(RefCell::new(ChaCha20Rng::from_seed(key)))
    }

    /// Replaces all state, buffered output included, so nothing of the template's is drawn.
    pub fn rekey(&self, key: [u8; 32]) {
        self.0.replace(ChaCha20Rng::from_seed(key));
    }

    pub fn fill(&self, bytes: &mut [u8]) {
        self.0.borrow_mut().fill_bytes(bytes);
    }

    pub fn pour(&self, to: &mut dyn Sink) -> Result<()> {
        let mut block = [0; 256];
        while to.room() > 0 {
            let bytes = &mut block[..to.room().min(256)];
            self.fill(bytes);
            to.put(bytes)?;
        }
        Ok(())
    }
}
