//! Interval timers, which `alarm`, `timer_create` and `timerfd` all are.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use super::signal::Info;
use crate::wait::{Tid, Waiters};

/// A timer's interval, and the time until it fires, in nanoseconds. Zero means none.
pub type Setting = [u64; 2];

/// A signal, its process, and the thread that is to take it if only one may.
type Target = (Tid, Option<Tid>, Info);

pub struct Timer {
    /// The clock on which it takes an absolute time.
    pub clock: i32,
    /// On the monotonic clock.
    due: Cell<Option<u64>>,
    interval: Cell<u64>,
    /// How often it has fired since this was last taken.
    pub expirations: Cell<u64>,
    pub waiters: Waiters,
    signal: Option<Target>,
}

impl Timer {
    pub fn new(clock: i32, signal: Option<Target>) -> Rc<Self> {
        let (due, interval, expirations, waiters) = Default::default();
        Rc::new(Self { clock, due, interval, expirations, waiters, signal })
    }

    pub fn setting(&self, now: u64) -> Setting {
        // A timer that is late must not look as if it were off, even in microseconds.
        [self.interval.get(), self.due.get().map_or(0, |due| due.saturating_sub(now).max(1000))]
    }

    fn fire(&self, due: u64, now: u64) {
        let missed = (now - due).checked_div(self.interval.get());
        let next =
            |missed: u64| due.saturating_add((missed + 1).saturating_mul(self.interval.get()));
        self.due.set(missed.map(next));
        self.expirations.update(|count| count.saturating_add(1 + missed.unwrap_or(0)));
        self.waiters.notify();
    }
}

/// The timers that are set. One that is dropped is off.
#[derive(Default)]
pub struct Timers {
    set: RefCell<Vec<Weak<Timer>>>,
    /// No timer is due before this.
    earliest: Cell<Option<u64>>,
}

impl Timers {
    pub fn set(&self, timer: &Rc<Timer>, [interval, delay]: Setting, now: u64) {
        timer.due.set((delay > 0).then(|| now.saturating_add(delay)));
        timer.interval.set(interval);
        timer.expirations.set(0);
        let mut set = self.set.borrow_mut();
        set.retain(|other| other.as_ptr() != Rc::as_ptr(timer));
        set.push(Rc::downgrade(timer));
        self.prune(&mut set);
    }

    pub fn earliest(&self) -> Option<u64> {
        self.earliest.get()
    }

    /// Fires those that are due, and returns the signals that they send.
    pub fn expire(&self, now: u64) -> Vec<Target> {
        let mut signals = Vec::new();
        if self.earliest().is_some_and(|earliest| earliest <= now) {
            let mut set = self.set.borrow_mut();
            for timer in set.iter().filter_map(Weak::upgrade) {
                if let Some(due) = timer.due.get().filter(|&due| due <= now) {
                    timer.fire(due, now);
                    signals.extend(timer.signal);
                }
            }
            self.prune(&mut set);
        }
        signals
    }

    fn prune(&self, set: &mut Vec<Weak<Timer>>) {
        let due = |timer: &Weak<Timer>| timer.upgrade()?.due.get();
        set.retain(|timer| due(timer).is_some());
        self.earliest.set(set.iter().filter_map(due).min());
    }
}
