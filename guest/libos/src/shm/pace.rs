//! When to poll, and when to ring. Each guesses from the recent past, to save trips out of the guest.

use core::cell::Cell;

/// After polls that find nothing, up to this many waits in a row do without one.
const MAX_SKIPPED: u32 = 63;

/// A ring can wait this long for the guest's next message or its sleep, which is about what it costs.
const SOON_NS: u64 = 30_000;

/// The longest that it waits for a guest that keeps passing messages.
const MAX_DELAY_NS: u64 = 200_000;

/// With this many messages, a burst is worth one ring at its end, even if that is a little late.
const SEVERAL: u32 = 3;

/// How many bursts in a row must have been worth it, for the next one's rings to wait.
const HABIT: u32 = 4;

#[derive(Default)]
pub struct Pace {
    /// How many waits go without a poll after one that fails, and how many still are to.
    skipped: Cell<u32>,
    to_skip: Cell<u32>,
    /// How often a peer has needed a ring since the last wait.
    sleepers: Cell<u32>,
    burst: Cell<Option<Burst>>,
    streak: Cell<u32>,
}

/// Messages in quick succession, from one whose peer was asleep.
#[derive(Clone, Copy)]
struct Burst {
    first_at: u64,
    last_at: u64,
    messages: u32,
}

impl Burst {
    fn is_over(self, now: u64) -> bool {
        now > (self.last_at + SOON_NS).min(self.first_at + MAX_DELAY_NS)
    }
}

impl Pace {
    /// Whether this wait should begin with a poll. Several peers that are waking need the CPU more.
    pub fn should_poll(&self) -> bool {
        self.sleepers.take() < 2 && self.to_skip.replace(self.to_skip.get().saturating_sub(1)) == 0
    }

    /// When polls keep failing, the peers are slow or are waiting for this CPU. One that succeeds
    /// earns another, but only a run of them makes failures cheap again.
    pub fn polled(&self, found_news: bool) {
        self.skipped.update(|it| if found_news { it / 2 } else { (2 * it + 1).min(MAX_SKIPPED) });
        self.to_skip.set(if found_news { 0 } else { self.skipped.get() });
    }

    /// Notes a message that needs no ring.
    #[inline]
    pub fn pass(&self, now: impl Fn() -> u64) {
        if let Some(burst) = self.burst.get() {
            self.burst.set(Some(Burst { last_at: now(), messages: burst.messages + 1, ..burst }));
        }
    }

    /// Has `ring` called now, unless one at the end of the burst is likely to do.
    pub fn ring(&self, now: impl Fn() -> u64, ring: impl FnOnce()) {
        self.sleepers.update(|it| it.saturating_add(1));
        let began = now();
        if !self.is_gathering() {
            ring();
        }
        // The time that a ring takes is not the guest's own.
        let last_at = now();
        let Burst { first_at, messages, .. } =
            self.burst.get().unwrap_or(Burst { first_at: began, last_at, messages: 0 });
        let first_at = first_at + last_at.saturating_sub(began);
        self.burst.set(Some(Burst { first_at, last_at, messages: messages + 1 }));
    }

    /// Ends a burst that has gone quiet or has lasted too long, and says whether it is owed a ring.
    pub fn take_overdue(&self, now: impl Fn() -> u64) -> bool {
        self.burst.get().is_some_and(|it| it.is_over(now())) && self.rest(now())
    }

    /// Ends any burst, as the guest polls or sleeps, and says the same.
    pub fn rest(&self, now: u64) -> bool {
        let (Some(burst), is_owed) = (self.burst.take(), self.is_gathering()) else { return false };
        let was_worth_it =
            !burst.is_over(now) || burst.messages >= SEVERAL && now <= burst.last_at + MAX_DELAY_NS;
        self.streak.update(|streak| if was_worth_it { HABIT.min(streak + 1) } else { 0 });
        is_owed
    }

    fn is_gathering(&self) -> bool {
        self.streak.get() == HABIT
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rings_at_once(pace: &Pace, now: u64) -> bool {
        let mut has_rung = false;
        pace.ring(|| now, || has_rung = true);
        has_rung
    }

    fn with_the_habit() -> Pace {
        let pace = Pace::default();
        for _ in 0..HABIT {
            assert!(rings_at_once(&pace, 0) && !pace.rest(SOON_NS));
        }
        pace
    }

    #[test]
    fn a_ring_waits_only_for_a_sleep_that_has_become_a_habit() {
        let pace = with_the_habit();
        assert!(!rings_at_once(&pace, 0));
        assert!(!pace.take_overdue(|| SOON_NS) && pace.take_overdue(|| SOON_NS + 1));
        assert!(rings_at_once(&pace, 0));
    }

    #[test]
    fn a_stream_of_messages_has_a_ring_for_each_longest_delay() {
        let (pace, now, rings) = (Pace::default(), Cell::new(0), Cell::new(0));
        let send_for = |span_ns| {
            for _ in 0..span_ns / 10_000 {
                // It is dearer than the gaps between messages, and must not be taken for one.
                let ring = || (rings.update(|it| it + 1), now.update(|it| it + 2 * SOON_NS)).0;
                pace.ring(|| now.get(), ring);
                now.update(|it| it + 10_000);
                pace.take_overdue(|| now.get()).then(ring);
            }
            rings.take()
        };
        send_for(u64::from(HABIT) * (MAX_DELAY_NS + 10_000));
        assert_eq!(send_for(10 * (MAX_DELAY_NS + 10_000)), 10);
    }

    #[test]
    fn a_burst_before_long_work_ends_the_habit_and_one_before_short_work_does_not() {
        for (work_ns, keeps_it) in [(MAX_DELAY_NS, true), (MAX_DELAY_NS + 1, false)] {
            let pace = with_the_habit();
            assert!(!rings_at_once(&pace, 0));
            (1..SEVERAL).for_each(|_| pace.pass(|| 0));
            assert!(pace.take_overdue(|| work_ns));
            assert_eq!(rings_at_once(&pace, work_ns), !keeps_it);
        }
    }

    #[test]
    fn a_guest_that_has_woken_several_peers_does_not_poll() {
        let pace = Pace::default();
        let polls_after =
            |rings| ((0..rings).for_each(|_| pace.ring(|| 0, || ())), pace.should_poll()).1;
        assert_eq!([1, 2, 0].map(polls_after), [true, false, true]);
    }

    #[test]
    fn polls_are_rare_unless_most_succeed() {
        let pace = Pace::default();
        let polls = |one_in: u32| {
            let finds = |turn: u32| turn.is_multiple_of(one_in);
            (1..=1000).filter(|&it| pace.should_poll() && (pace.polled(finds(it)), true).1).count()
        };
        // Six as the gap doubles, and then one in 64.
        assert_eq!((polls(u32::MAX), polls(5) < 60, polls(1) > 930), (20, true, true));
    }
}
