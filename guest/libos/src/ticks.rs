//! The timer that interrupts a running thread. Each tick leaves the guest, and so does each change.

use core::mem::{replace, take};

use crate::machine::{Machine, TICK_NS};
use crate::wait::Tid;

/// For a lone thread that often rests, and so looks at its connections often enough by itself.
const SLOW_NS: u32 = 8 * TICK_NS;

/// How often the kernel needs the CPU back.
#[derive(Clone, Copy)]
pub enum Need {
    Never,
    /// Only to hear from peers.
    ForPeers,
    Always,
}

#[derive(Default)]
pub struct Ticks {
    period_ns: Option<u32>,
    /// The guest has been idle since the last tick.
    has_rested: bool,
    /// Who ran last.
    runner: Tid,
    /// Since the last tick another thread has run, or has been found waiting for a peer.
    has_rival: bool,
    /// Between the last two ticks it rested, and had no rival.
    is_calm: bool,
}

impl Ticks {
    pub fn period_ns(&self) -> Option<u32> {
        self.period_ns
    }

    /// Speeds the timer up if need be. Only a tick slows it down.
    pub fn demand(&mut self, machine: &dyn Machine, need: Need) {
        if let Some(period_ns) = self.period_for(need)
            && self.period_ns.is_none_or(|now| period_ns < now)
        {
            self.set(machine, Some(period_ns));
        }
    }

    pub fn tick(&mut self, machine: &dyn Machine, need: Need) {
        self.is_calm = take(&mut self.has_rested) & !take(&mut self.has_rival);
        self.set(machine, self.period_for(need));
    }

    pub fn note_rest(&mut self) {
        self.has_rested = true;
    }

    /// The thread that ran before may be waiting for a peer while this one computes.
    pub fn note_turn(&mut self, runner: Tid) {
        if replace(&mut self.runner, runner) != runner {
            (self.has_rival, self.is_calm) = (true, false);
        }
    }

    /// Another thread is waiting for a peer, which raises no interrupt. The next tick stays fast.
    pub fn note_waiter(&mut self) {
        self.has_rival = true;
    }

    pub fn stop(&mut self, machine: &dyn Machine) {
        self.set(machine, None);
    }

    fn period_for(&self, need: Need) -> Option<u32> {
        match need {
            Need::Never => None,
            Need::ForPeers if self.is_calm => Some(SLOW_NS),
            Need::ForPeers | Need::Always => Some(TICK_NS),
        }
    }

    fn set(&mut self, machine: &dyn Machine, period_ns: Option<u32>) {
        if replace(&mut self.period_ns, period_ns) != period_ns {
            machine.set_ticking(period_ns);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulator::Simulator;

    #[test]
    fn ticks_for_peers_are_slow_while_the_guest_rests_between_them() {
        let (machine, mut ticks) = (Simulator::new(), Ticks::default());
        let periods = [true, false, false, true].map(|rests| {
            rests.then(|| ticks.note_rest());
            ticks.tick(machine, Need::ForPeers);
            ticks.period_ns()
        });
        assert_eq!(periods, [SLOW_NS, TICK_NS, TICK_NS, SLOW_NS].map(Some));
    }

    #[test]
    fn a_second_thread_makes_ticks_fast_at_once_and_until_it_has_run_alone() {
        let (machine, mut ticks) = (Simulator::new(), Ticks { is_calm: true, ..Ticks::default() });
        let periods = [1, 1, 2].map(|runner| {
            ticks.note_turn(runner);
            ticks.demand(machine, Need::ForPeers);
            let at_once = ticks.period_ns();
            ticks.note_rest();
            ticks.tick(machine, Need::ForPeers);
            [at_once, ticks.period_ns()] == [Some(TICK_NS); 2]
        });
        assert_eq!(periods, [true, false, true]);
    }

    #[test]
    fn a_demand_speeds_the_timer_up_and_only_a_tick_slows_it() {
        let (machine, mut ticks) = (Simulator::new(), Ticks { is_calm: true, ..Ticks::default() });
        let needs = [Need::Never, Need::ForPeers, Need::Always, Need::ForPeers, Need::Never];
        let periods = needs.map(|need| {
            ticks.demand(machine, need);
            ticks.period_ns()
        });
        assert_eq!(periods, [None, Some(SLOW_NS), Some(TICK_NS), Some(TICK_NS), Some(TICK_NS)]);
        ticks.tick(machine, Need::Never);
        assert_eq!(ticks.period_ns(), None);
    }
}
