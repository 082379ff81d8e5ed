//! When to poll, and when to ring. Each guesses from the recent past, to save trips out of the guest.

use core::cell::Cell;

/// After polls that find nothing, up to this many waits in a row do without one.
const MAX_SKIPPED: u32 = 31;

/// A guest that sleeps within this long of ringing might as well have rung as it went to sleep.
const SOON_NS: u64 = 30_000;

/// How often in a row it must have done so, for the next ring to wait.
const HABIT: u32 = 4;

#[derive(Default)]
pub struct Pace {
    /// How many waits were to go without a poll after the last one, and how many still are.
    skipped: Cell<u32>,
    to_skip: Cell<u32>,
    /// When the guest first wanted to ring since it last slept.
    rung_at: Cell<Option<u64>>,
    streak: Cell<u32>,
    /// A ring has been put off.
    is_owed: Cell<bool>,
}

impl Pace {
    /// Whether this wait should begin with a poll.
    pub fn should_poll(&self) -> bool {
        self.to_skip.replace(self.to_skip.get().saturating_sub(1)) == 0
    }

    /// When polls keep failing, the peers are slow or are waiting for this CPU.
    pub fn polled(&self, found_news: bool) {
        self.skipped.update(|it| if found_news { 0 } else { (2 * it + 1).min(MAX_SKIPPED) });
        self.to_skip.set(self.skipped.get());
        self.rung_at.take();
    }

    /// Has `ring` called now, unless the guest is about to sleep, which rings too.
    pub fn ring(&self, may_poll: bool, now: impl Fn() -> u64, ring: impl FnOnce()) {
        let is_put_off = self.streak.get() >= HABIT && !(may_poll && self.to_skip.get() == 0);
        self.is_owed.set(is_put_off);
        if !is_put_off {
            ring();
        }
        self.rung_at.update(|at| at.or_else(|| Some(now())));
    }

    /// Whether a ring that was put off must now be made: it is late, or the guest `is_staying`.
    pub fn take_overdue(&self, is_staying: bool, now: impl Fn() -> u64) -> bool {
        let is_late = || self.rung_at.get().is_none_or(|at| now() > at + SOON_NS);
        let is_due = self.is_owed.get() && (is_staying || is_late());
        if is_due {
            self.is_owed.set(false);
            self.streak.update(|streak| if is_staying { streak } else { 0 });
        }
        is_due
    }

    pub fn sleep(&self, now: u64) {
        if let Some(at) = self.rung_at.take() {
            self.streak
                .update(|streak| if now <= at + SOON_NS { streak.saturating_add(1) } else { 0 });
        }
        self.is_owed.set(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rings_at_once(pace: &Pace, may_poll: bool) -> bool {
        let mut has_rung = false;
        pace.ring(may_poll, || 0, || has_rung = true);
        has_rung
    }

    #[test]
    fn a_ring_waits_only_for_a_sleep_that_has_become_a_habit() {
        let pace = Pace::default();
        for _ in 0..HABIT {
            assert!(rings_at_once(&pace, false));
            pace.sleep(SOON_NS);
        }
        assert!(rings_at_once(&pace, true) && !rings_at_once(&pace, false));
        assert!(!pace.take_overdue(false, || SOON_NS) && pace.take_overdue(false, || SOON_NS + 1));
        assert!(rings_at_once(&pace, false));
    }

    #[test]
    fn polls_that_fail_become_rare_and_one_that_succeeds_brings_them_back() {
        let pace = Pace::default();
        let polls =
            |found| (0..200).filter(|_| pace.should_poll() && (pace.polled(found), true).1).count();
        assert_eq!((polls(false), polls(true) > 160), (10, true));
    }
}
