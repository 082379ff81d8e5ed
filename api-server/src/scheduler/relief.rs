//! When idle instances give their pages back, and which end when memory is short.
//!
//! An instance that is soon needed again costs more to pack and to wake than a new one does to
//! start. So only time makes one sleep, and a shortage ends it.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use super::{Idle, Scheduler};

/// How long an instance's memory may go on changing, once it is idle or has been told to sleep.
const SETTLING: Duration = Duration::from_secs(2);

/// What memory allows.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// How long an instance is idle before it sleeps.
    pub sleep_after: Duration,
    /// The most bytes that all instances should hold.
    pub cap: Option<u64>,
    /// The bytes that the host lacks.
    pub shortfall: u64,
}

/// What is known of an idle instance's memory.
#[derive(Default)]
pub(super) struct Weight {
    /// Once it can no longer change.
    bytes: Option<u64>,
    asleep_since: Option<Instant>,
}

impl<T> Idle<T> {
    fn bytes(&mut self, now: Instant, weigh: impl Fn(u32) -> u64) -> u64 {
        let bytes = self.weight.bytes.or_else(|| self.pid.map(weigh));
        let is_settled = now >= self.weight.asleep_since.unwrap_or(self.since) + SETTLING;
        self.weight.bytes = bytes.filter(|_| is_settled);
        bytes.unwrap_or(0)
    }
}

impl<T> Scheduler<T> {
    /// Calls `sleep` on the instances that are due for it. While the `budget` is exceeded it hands
    /// back idle ones, first those that have held the most for longest. `weigh` gives what a process
    /// holds.
    pub fn relieve(
        &mut self,
        now: Instant,
        budget: Budget,
        weigh: impl Fn(u32) -> u64,
        mut sleep: impl FnMut(&mut T),
    ) -> Vec<T> {
        let (mut ended, mut is_short) = (Vec::new(), false);
        if budget.cap.is_some() || budget.shortfall > 0 {
            is_short = self.shed(now, budget, weigh, &mut ended) > 0;
        }
        for (function, group) in &mut self.groups {
            // Provisioned instances are there to answer at once, but cannot end.
            let is_provisioned = self.floors.contains_key(function);
            for idle in group.idle.iter_mut().filter(|it| it.weight.asleep_since.is_none()) {
                if now >= idle.since + budget.sleep_after && (is_short || !is_provisioned) {
                    sleep(&mut idle.instance);
                    idle.weight = Weight { bytes: None, asleep_since: Some(now) };
                }
            }
        }
        ended
    }

    /// Whether memory has been short within the keep-alive, so that new instances should be small.
    pub fn is_tight(&self, now: Instant) -> bool {
        self.last_short.is_some_and(|then| now < then + self.keep_alive)
    }

    /// Gives the bytes by which the budget is still exceeded.
    fn shed(
        &mut self,
        now: Instant,
        budget: Budget,
        weigh: impl Fn(u32) -> u64,
        ended: &mut Vec<T>,
    ) -> u64 {
        let (mut idlers, mut held) = (Vec::new(), 0);
        for (&function, group) in &mut self.groups {
            held += group.busy.values().filter_map(|it| it.pid).map(&weigh).sum::<u64>();
            for idle in &mut group.idle {
                let bytes = idle.bytes(now, &weigh);
                let waste = u128::from(bytes) * now.duration_since(idle.since).as_micros();
                idlers.push((Reverse(waste), function, idle.id, bytes));
                held += bytes;
            }
        }
        let over = budget.cap.map_or(0, |cap| held.saturating_sub(cap));
        let mut excess = over.max(budget.shortfall);
        if excess > 0 {
            self.last_short = Some(now);
            idlers.sort();
        }
        for (_, function, id, bytes) in idlers {
            if excess > 0
                && self.surplus(function) > 0
                && let Some(group) = self.groups.get_mut(&function)
            {
                group.sift(ended, |idle| idle.id != id);
                (self.seats, excess) = (self.seats - 1, excess.saturating_sub(bytes));
            }
        }
        excess
    }
}
