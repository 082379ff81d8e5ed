//! Waking threads.
//!
//! A wake is only a hint to try again, so a stale or shared subscription does no harm.

use alloc::collections::VecDeque;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

/// The id of a thread. A process has the id of its first thread.
pub type Tid = u32;

/// The threads that are waiting for the CPU.
pub type RunQueue = RefCell<VecDeque<Tid>>;

/// A handle that makes one sleeper runnable.
pub struct Waker {
    asleep: Cell<bool>,
    /// Absent for the kernel's own sleepers, which are polled.
    thread: Option<(Tid, Rc<RunQueue>)>,
}

impl Waker {
    /// A waker that starts asleep.
    pub fn new(thread: Option<(Tid, Rc<RunQueue>)>) -> Rc<Self> {
        Rc::new(Self { asleep: Cell::new(true), thread })
    }

    pub fn is_asleep(&self) -> bool {
        self.asleep.get()
    }

    pub fn sleep(&self) {
        self.asleep.set(true);
    }

    pub fn wake(&self) {
        if self.asleep.replace(false)
            && let Some((tid, queue)) = &self.thread
        {
            queue.borrow_mut().push_back(*tid);
        }
    }
}

/// Those who wait for one object to change.
#[derive(Default)]
pub struct Waiters {
    wakers: RefCell<Vec<Weak<Waker>>>,
    changes: Cell<u64>,
}

impl Waiters {
    /// Wakes `waker` at the next change.
    pub fn subscribe(&self, waker: &Rc<Waker>) {
        let mut wakers = self.wakers.borrow_mut();
        wakers.retain(|other| other.strong_count() > 0 && other.as_ptr() != Rc::as_ptr(waker));
        wakers.push(Rc::downgrade(waker));
    }

    pub fn notify(&self) {
        self.changes.set(self.changes.get() + 1);
        self.wakers.borrow_mut().drain(..).filter_map(|w| w.upgrade()).for_each(|w| w.wake());
    }

    /// Whether a thread is asleep that the next change would wake.
    pub fn has_sleeper(&self) -> bool {
        let wakers = self.wakers.borrow();
        wakers.iter().filter_map(Weak::upgrade).any(|it| it.thread.is_some() && it.is_asleep())
    }

    /// How often the object has changed, from which epoll tells an edge.
    pub fn changes(&self) -> u64 {
        self.changes.get()
    }
}
