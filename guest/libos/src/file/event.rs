//! `eventfd`.

use core::cell::Cell;

use super::{File, READABLE, WRITABLE};
use crate::fs::{Kind, Metadata};
use crate::transfer::{Sink, Source};
use crate::wait::Waiters;
use crate::{Errno, Result};

const MAX_COUNT: u64 = u64::MAX - 1;

pub struct EventCounter {
    count: Cell<u64>,
    /// Whether a read takes one, and not all.
    semaphore: bool,
    waiters: Waiters,
}

impl EventCounter {
    pub fn new(count: u32, semaphore: bool) -> Self {
        Self { count: Cell::new(count.into()), semaphore, waiters: Waiters::default() }
    }

    fn set(&self, count: u64) {
        self.count.set(count);
        self.waiters.notify();
    }
}

impl File for EventCounter {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        let taken = match self.count.get() {
            _ if to.room() < size_of::<u64>() => return Err(Errno::EINVAL),
            0 => return Err(Errno::EAGAIN),
            _ if self.semaphore => 1,
            count => count,
        };
        to.put(&taken.to_le_bytes())?;
        self.set(self.count.get() - taken);
        Ok(())
    }

    fn write(&self, from: &mut dyn Source) -> Result<()> {
        let mut bytes = [0; size_of::<u64>()];
        if from.left() < bytes.len() {
            return Err(Errno::EINVAL);
        }
        from.peek(&mut bytes)?;
        match u64::from_le_bytes(bytes) {
            u64::MAX => return Err(Errno::EINVAL),
            added if added > MAX_COUNT - self.count.get() => return Err(Errno::EAGAIN),
            added => self.set(self.count.get() + added),
        }
        from.skip(bytes.len());
        Ok(())
    }

    fn readiness(&self) -> u32 {
        match self.count.get() {
            0 => WRITABLE,
            MAX_COUNT => READABLE,
            _ => READABLE | WRITABLE,
        }
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(&self.waiters)
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Anonymous, self)
    }
}
