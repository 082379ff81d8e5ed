//! The words that two ends share, and the ways to reach them.

use core::sync::atomic::Ordering::{self, SeqCst};
use core::sync::atomic::{AtomicU64, fence};

// A side's words. Those that change at different times have cache lines of their own.
pub const SIDE_WORDS: usize = 512;
/// The end of what it has produced, and above that a point before which nothing is left to read.
pub const PRODUCED: usize = 0;
pub const STATE: usize = 8;
/// How far it has read in the other's ring.
pub const CONSUMED: usize = 128;
/// What it is asleep for. The other side clears this, and rings.
pub const WAITING: usize = 256;
/// A bit for each of its buffers that the other side has put back.
pub const RETURNED: usize = 384;

/// The words of a connection's memory, by their offsets in bytes. A model checker has its own.
pub trait Words {
    /// Reads one.
    fn load(&self, at: usize, order: Ordering) -> u64;
    /// Writes one.
    fn store(&self, at: usize, value: u64, order: Ordering);
    /// Clears one, and gives what it held.
    fn take(&self, at: usize, order: Ordering) -> u64;
    /// Sets bits in one.
    fn set(&self, at: usize, bits: u64, order: Ordering);
    /// Orders this end's stores before its loads.
    fn fence(&self);
}

impl Words for &[AtomicU64] {
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self[at / 8].load(order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self[at / 8].store(value, order);
    }

    fn take(&self, at: usize, order: Ordering) -> u64 {
        self[at / 8].swap(0, order)
    }

    fn set(&self, at: usize, bits: u64, order: Ordering) {
        self[at / 8].fetch_or(bits, order);
    }

    fn fence(&self) {
        fence(SeqCst);
    }
}
