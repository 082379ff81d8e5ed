//! The queues of threads that wait on futex words.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;

use super::Thread;
use crate::memory::FutexKey;
use crate::wait::{Tid, Waker};

struct Sleeper {
    key: FutexKey,
    bits: u32,
    tid: Tid,
    waker: Rc<Waker>,
}

/// All sleepers, oldest first. A thread sleeps on one word, so the list is short.
#[derive(Default)]
pub struct Futexes(RefCell<Vec<Sleeper>>);

impl Futexes {
    pub fn enqueue(&self, thread: &Thread, key: FutexKey, bits: u32) {
        let (tid, waker) = (thread.tid, thread.waker.clone());
        self.0.borrow_mut().push(Sleeper { key, bits, tid, waker });
    }

    pub fn is_queued(&self, thread: &Thread) -> bool {
        self.0.borrow().iter().any(|sleeper| sleeper.tid == thread.tid)
    }

    pub fn cancel(&self, thread: &Thread) {
        self.0.borrow_mut().retain(|sleeper| sleeper.tid != thread.tid);
    }

    /// Wakes up to `max` of those at `key` who share a bit with `bits`, and says how many.
    pub fn wake(&self, key: FutexKey, bits: u32, max: usize) -> usize {
        let matches = |sleeper: &mut Sleeper| sleeper.key == key && sleeper.bits & bits != 0;
        let mut sleepers = self.0.borrow_mut();
        sleepers.extract_if(.., matches).take(max).inspect(|sleeper| sleeper.waker.wake()).count()
    }

    /// Moves up to `max` sleepers to another word, and says how many.
    pub fn requeue(&self, from: FutexKey, to: FutexKey, max: usize) -> usize {
        let mut sleepers = self.0.borrow_mut();
        let moved = sleepers.iter_mut().filter(|sleeper| sleeper.key == from).take(max);
        moved.fold(0, |count, sleeper| {
            sleeper.key = to;
            count + 1
        })
    }
}
