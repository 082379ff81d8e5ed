//! The driver of the ivshmem device. There is none until the host has granted something, so nothing
//! here may be called before that.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use quickmatch_abi::shm::device::*;

use crate::machine::Machine;
use crate::{Errno, Result};

#[derive(Clone, Copy)]
pub struct Device {
    pub machine: &'static dyn Machine,
    pub aperture: &'static [AtomicU64],
}

impl Device {
    pub fn memory(self, line: Line) -> &'static [AtomicU64] {
        &self.aperture[memory_of(line) / 8..][..CHUNK / 8]
    }

    pub fn is_present(self, line: Line) -> bool {
        let (offset, bit) = bit_of(PRESENT, line);
        self.aperture[offset / 8].load(Acquire) & bit != 0
    }

    /// Has a line's peer rung at the next doorbell, or when the guest next sleeps.
    pub fn mark(self, line: Line) {
        let (offset, bit) = bit_of(RING, line);
        self.aperture[offset / 8].fetch_or(bit, Relaxed);
    }

    pub fn command(self, command: Command) -> Result<i64> {
        self.aperture[COMMAND / 8].store(command.encode(), Relaxed);
        self.machine.ring();
        match self.aperture[RESULT / 8].load(Acquire).cast_signed() {
            negated @ ..0 => Err(Errno::new(-negated as i32)),
            result => Ok(result),
        }
    }
}
