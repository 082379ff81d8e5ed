//! Clocks and sleeps.

use linux_raw_sys::general::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Call, Reply, Stop};
use crate::clock::NS_PER_SECOND;
use crate::{Errno, Result};

const SECOND: i64 = NS_PER_SECOND as i64;

/// A `timespec`, or a `timeval` while its fraction is in microseconds.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Timespec {
    seconds: i64,
    pub fraction: i64,
}

impl Timespec {
    pub fn from_signed(ns: i64) -> Self {
        Self { seconds: ns.div_euclid(SECOND), fraction: ns.rem_euclid(SECOND) }
    }

    pub fn from_ns(ns: u64) -> Self {
        Self::from_signed(ns.try_into().unwrap_or(i64::MAX))
    }

    pub fn to_signed(self) -> Result<i64> {
        let ns = self.seconds.saturating_mul(SECOND).saturating_add(self.fraction);
        if (0..SECOND).contains(&self.fraction) { Ok(ns) } else { Err(Errno::EINVAL) }
    }

    pub fn to_ns(self) -> Result<u64> {
        self.to_signed()?.try_into().or(Err(Errno::EINVAL))
    }

    /// This `timespec` as a `timeval`.
    pub fn in_microseconds(self) -> Self {
        Self { fraction: self.fraction / 1000, ..self }
    }

    /// This `timeval` as a `timespec`.
    pub fn of_microseconds(self) -> Self {
        Self { fraction: self.fraction.saturating_mul(1000), ..self }
    }
}

/// A timeout as a call takes it. A negative number or a null address means none.
#[derive(Clone, Copy)]
pub(super) enum Span {
    Milliseconds(i32),
    Timespec(usize),
    Timeval(usize),
}

impl Span {
    pub fn read(self, c: &Call) -> Result<Option<u64>> {
        let span = match self {
            Self::Milliseconds(ms) => return Ok(u64::try_from(ms).ok().map(|ms| ms * 1_000_000)),
            Self::Timespec(at) => c.space.read_optional(at)?,
            Self::Timeval(at) => c.space.read_optional(at)?.map(Timespec::of_microseconds),
        };
        span.map(Timespec::to_ns).transpose()
    }

    /// Replaces the timeout with what is left of it.
    pub fn write_left(self, c: &Call) -> Result<()> {
        let left = Timespec::from_ns(c.time_left().unwrap_or(0));
        match self {
            Self::Milliseconds(_) => Ok(()),
            Self::Timespec(at) => c.space.write_optional(at, &left),
            Self::Timeval(at) => c.space.write_optional(at, &left.in_microseconds()),
        }
    }
}

pub(super) fn now(c: &Call, clock: i32) -> Result<u64> {
    let scheduler = &c.kernel.scheduler;
    // A negative id names the CPU clock of a process or, with bit 2, of a thread.
    let (is_thread, id) = match clock as u32 {
        CLOCK_REALTIME | CLOCK_REALTIME_COARSE | CLOCK_TAI => return Ok(c.kernel.clock.unix()),
        CLOCK_MONOTONIC | CLOCK_MONOTONIC_RAW | CLOCK_MONOTONIC_COARSE | CLOCK_BOOTTIME => {
            return Ok(c.kernel.clock.now());
        }
        CLOCK_PROCESS_CPUTIME_ID => (false, 0),
        CLOCK_THREAD_CPUTIME_ID => (true, 0),
        _ if clock < 0 => (clock & 4 != 0, !(clock >> 3) as u32),
        _ => return Err(Errno::EINVAL),
    };
    scheduler.charge();
    let thread = scheduler.thread(if id == 0 { c.thread.tid } else { id }).ok_or(Errno::EINVAL)?;
    Ok(if is_thread { &thread.cpu_ns } else { &thread.process.cpu_ns }.get())
}

pub(super) fn read(c: &Call, clock: i32, out: usize) -> Result<()> {
    c.space.write(out, &Timespec::from_ns(now(c, clock)?))
}

pub(super) fn resolution(c: &Call, clock: i32, out: usize) -> Result<()> {
    now(c, clock)?;
    c.space.write_optional(out, &Timespec::from_ns(1))
}

pub(super) fn time_of_day(c: &Call, out: usize, zone: usize) -> Result<()> {
    c.space.write_optional(out, &Timespec::from_ns(c.kernel.clock.unix()).in_microseconds())?;
    c.space.write_optional(zone, &0u64)
}

pub(super) fn seconds(c: &Call, out: usize) -> Result<usize> {
    let seconds = (c.kernel.clock.unix() / NS_PER_SECOND) as usize;
    c.space.write_optional(out, &seconds).and(Ok(seconds))
}

pub(super) fn sleep(c: &Call, clock: i32, flags: u32, time: usize, left: usize) -> Reply {
    let absolute = flags & TIMER_ABSTIME != 0;
    if !matches!(clock as u32, CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME | CLOCK_TAI) {
        return Err(Errno::EINVAL.into());
    }
    c.set_timeout(|| {
        let start = if absolute { now(c, clock)? } else { 0 };
        Ok(Some(c.space.read::<Timespec>(time)?.to_ns()?.saturating_sub(start)))
    })?;
    if c.is_late() {
        // Programs sleep for no time in order to let other threads run.
        c.yields.set(!c.resumed);
        return Ok(0);
    }
    let stop = c.block_once();
    if !absolute && !matches!(stop, Stop::Blocked) {
        Span::Timespec(left).write_left(c)?;
    }
    Err(stop)
}
