//! `alarm`, `setitimer`, POSIX timers and `timerfd`.

use alloc::rc::Rc;

use linux_raw_sys::general::*;
use zerocopy::{FromBytes, IntoBytes};

use super::Call;
use super::descriptors::only;
use super::time::{self, Timespec};
use crate::clock::NS_PER_SECOND;
use crate::file::{Fd, TimerFile};
use crate::task::signal::{Info, Signal};
use crate::task::{Setting, Timer, Timers};
use crate::{Errno, Result};

/// The most POSIX timers in one process.
const MAX_TIMERS: i32 = 1024;

/// Sets `timer`, among `timers`, if there is a `new` setting. Returns the one that it had.
fn exchange(timers: &Timers, now: u64, timer: &Rc<Timer>, new: Option<Setting>) -> Setting {
    let old = timer.setting(now);
    new.inspect(|&new| timers.set(timer, new, now));
    old
}

fn exchange_alarm(c: &Call, which: u32, new: Option<Setting>) -> Result<Setting> {
    let timer = c.process.alarms.get(which as usize).ok_or(Errno::EINVAL)?;
    c.kernel.scheduler.charge();
    Ok(match which {
        ITIMER_REAL => exchange(&c.kernel.timers, c.kernel.clock.now(), timer, new),
        _ => exchange(&c.process.cpu_timers, c.process.cpu_ns.get(), timer, new),
    })
}

pub(super) fn alarm(c: &Call, seconds: u32) -> Result<usize> {
    let [_, left] = exchange_alarm(c, ITIMER_REAL, Some([0, u64::from(seconds) * NS_PER_SECOND]))?;
    Ok(left.div_ceil(NS_PER_SECOND) as usize)
}

pub(super) fn set_interval(c: &Call, which: u32, new: usize, old: usize) -> Result<()> {
    let new = c.space.read_optional::<[Timespec; 2]>(new)?;
    let new = new.map(|pair| setting(pair.map(Timespec::of_microseconds))).transpose()?;
    let previous = exchange_alarm(c, which, new)?;
    c.space.write_optional(old, &previous.map(|ns| Timespec::from_ns(ns).in_microseconds()))
}

fn setting([interval, value]: [Timespec; 2]) -> Result<Setting> {
    Ok([interval.to_ns()?, value.to_ns()?])
}

/// Reads and writes `itimerspec`s. An absolute time is on the timer's clock.
fn set(c: &Call, timer: &Rc<Timer>, flags: u32, new: usize, old: usize) -> Result<()> {
    let mut new = c.space.read_optional(new)?.map(setting).transpose()?;
    if let Some([_, value]) =
        new.as_mut().filter(|[_, value]| *value > 0 && flags & TIMER_ABSTIME != 0)
    {
        *value = value.saturating_sub(time::now(c, timer.clock)?).max(1);
    }
    let previous = exchange(&c.kernel.timers, c.kernel.clock.now(), timer, new);
    c.space.write_optional(old, &previous.map(Timespec::from_ns))
}

fn check_clock(clock: i32) -> Result<i32> {
    let is_wall = matches!(clock as u32, CLOCK_REALTIME | CLOCK_MONOTONIC | CLOCK_BOOTTIME);
    if is_wall { Ok(clock) } else { Err(Errno::EINVAL) }
}

pub(super) fn create_file(c: &Call, clock: i32, flags: u32) -> Result<Fd> {
    let timer = Timer::new(check_clock(clock)?, None);
    c.install(TimerFile(timer), only(flags, O_CLOEXEC | O_NONBLOCK)? | O_RDWR)
}

pub(super) fn set_file(c: &Call, fd: Fd, flags: u32, new: usize, old: usize) -> Result<()> {
    set(c, &c.file(fd)?.kind::<TimerFile>().ok_or(Errno::EINVAL)?.0, flags, new, old)
}

pub(super) fn create(c: &Call, clock: i32, event: usize, out: usize) -> Result<()> {
    /// The start of a `sigevent`.
    #[derive(FromBytes, IntoBytes)]
    #[repr(C)]
    struct Event {
        value: u64,
        signal: u32,
        how: u32,
        thread: u64,
    }

    let mut timers = c.process.timers.borrow_mut();
    let id = (0..MAX_TIMERS).find(|id| !timers.contains_key(id)).ok_or(Errno::EAGAIN)?;
    let default = Event { value: id as u64, signal: SIGALRM, how: SIGEV_SIGNAL, thread: 0 };
    let event = c.space.read_optional(event)?.unwrap_or(default);
    let target = match event.how {
        SIGEV_NONE => None,
        SIGEV_SIGNAL => Some((c.process.pid, None)),
        SIGEV_THREAD_ID => Some((c.process.pid, Some(event.thread as u32))),
        _ => return Err(Errno::EINVAL),
    };
    let info = || {
        Signal::new(event.signal)
            .map(|it| Info::new(it, SI_TIMER, id as usize).with_value(event.value))
    };
    let signal = target.map(|(pid, tid)| info().map(|info| (pid, tid, info))).transpose()?;
    let timer = Timer::new(check_clock(clock)?, signal);
    c.space.write(out, &id)?;
    timers.insert(id, timer);
    Ok(())
}

fn find(c: &Call, id: i32) -> Result<Rc<Timer>> {
    c.process.timers.borrow().get(&id).cloned().ok_or(Errno::EINVAL)
}

pub(super) fn set_by_id(c: &Call, id: i32, flags: u32, new: usize, old: usize) -> Result<()> {
    set(c, &find(c, id)?, flags, new, old)
}

pub(super) fn overruns(c: &Call, id: i32) -> Result<usize> {
    Ok(find(c, id)?.expirations.take().saturating_sub(1).min(i32::MAX as u64) as usize)
}

pub(super) fn delete(c: &Call, id: i32) -> Result<()> {
    c.process.timers.borrow_mut().remove(&id).map(drop).ok_or(Errno::EINVAL)
}
