//! Time, from the time-stamp counter and the host's word at each invocation.

use core::cell::Cell;

use quickmatch_abi::frame::Refresh;

use crate::machine::{Machine, TimeBase};

pub const NS_PER_SECOND: u64 = 1_000_000_000;

/// The monotonic clock starts here, since programs take zero to mean "never".
const BOOT_NS: u64 = NS_PER_SECOND;

pub struct Clock {
    machine: &'static dyn Machine,
    base: Cell<TimeBase>,
}

/// Starts the clocks from now, here and in the vDSO.
fn rebase(machine: &dyn Machine, monotonic: u64, refresh: &Refresh) -> TimeBase {
    let period = (1_000_000 << 32) / u64::from(refresh.tsc_khz.max(1));
    let base =
        TimeBase { timestamp: machine.timestamp(), monotonic, unix: refresh.unix_ns, period };
    machine.publish_time(base);
    base
}

impl Clock {
    pub fn new(machine: &'static dyn Machine, refresh: &Refresh) -> Self {
        Self { machine, base: Cell::new(rebase(machine, BOOT_NS, refresh)) }
    }

    /// Nanoseconds on the monotonic clock.
    pub fn now(&self) -> u64 {
        let base = self.base.get();
        let counts = self.machine.timestamp().saturating_sub(base.timestamp);
        base.monotonic + ((u128::from(counts) * u128::from(base.period)) >> 32) as u64
    }

    /// Nanoseconds since the Unix epoch.
    pub fn unix(&self) -> u64 {
        let base = self.base.get();
        base.unix + (self.now() - base.monotonic)
    }

    /// What the monotonic clock will read at a Unix time.
    pub fn monotonic_at(&self, unix: u64) -> u64 {
        let base = self.base.get();
        base.monotonic.saturating_add(unix.saturating_sub(base.unix))
    }

    /// Resumes after a wait that began at `stopped`. The counter is not believed across it: the
    /// guest may have been restored, even on another host.
    pub fn resume(&self, stopped: u64, refresh: &Refresh) {
        let monotonic = self.monotonic_at(refresh.unix_ns).max(stopped);
        self.base.set(rebase(self.machine, monotonic, refresh));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simulator::Simulator;

    fn at(seconds: u64) -> Refresh {
        Refresh { entropy: [0; 32], unix_ns: seconds * NS_PER_SECOND, tsc_khz: 2_000_000 }
    }

    #[test]
    fn a_restore_moves_both_clocks_by_the_hosts_time_whatever_the_counter_did() {
        let machine = Simulator::new();
        machine.timestamp.set(1 << 50);
        let clock = Clock::new(machine, &at(1000));
        let stopped = clock.now();
        machine.timestamp.set(7);
        clock.resume(stopped, &at(1060));
        machine.timestamp.set(7 + 2_000_000_000);
        assert_eq!(clock.unix(), 1061 * NS_PER_SECOND);
        assert_eq!(clock.now() - stopped, 61 * NS_PER_SECOND);
    }

    #[test]
    fn the_monotonic_clock_holds_when_the_hosts_clock_goes_back() {
        let machine = Simulator::new();
        let clock = Clock::new(machine, &at(1000));
        machine.timestamp.set(4_000_000_000);
        let stopped = clock.now();
        clock.resume(stopped, &at(900));
        assert_eq!((clock.now(), clock.unix()), (stopped, 900 * NS_PER_SECOND));
    }
}
