//! How far some long work has come.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use quickmatch_mmtemplate::PAGE_SIZE;

/// Counts that one thread raises and another shows.
#[derive(Debug, Default)]
pub struct Progress {
    done: AtomicU64,
    total: AtomicU64,
    moved: AtomicU64,
}

impl Progress {
    /// The bytes that have been gone through, and those that there are.
    pub fn bytes(&self) -> (u64, u64) {
        let total = self.total.load(Relaxed);
        (self.done.load(Relaxed).min(total), total)
    }

    /// The bytes of the pages that their destination lacked.
    pub fn moved_bytes(&self) -> u64 {
        self.moved.load(Relaxed)
    }

    /// Adds to the work that there is.
    pub fn expect(&self, bytes: u64) {
        self.total.fetch_add(bytes, Relaxed);
    }

    /// Adds to the work that is done.
    pub fn advance(&self, bytes: u64) {
        self.done.fetch_add(bytes, Relaxed);
    }

    /// Counts pages that their destination lacked.
    pub fn moved(&self, pages: usize) {
        self.moved.fetch_add((pages * PAGE_SIZE) as u64, Relaxed);
    }
}
