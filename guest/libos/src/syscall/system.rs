//! What a program may ask about its machine, its user and its limits.

use linux_raw_sys::general::*;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::Call;
use super::descriptors::only;
use super::time::Timespec;
use crate::clock::NS_PER_SECOND;
use crate::memory::{Buffers, PAGE_SIZE};
use crate::proc::NS_PER_TICK;
use crate::task::INIT;
use crate::wait::Tid;
use crate::{Errno, Result};

/// Programs choose their system calls by the release, so it is that of Lambda's kernel.
const NAMES: [&str; 6] = ["Linux", "localhost", "5.10.0-quickmatch", "#1", "x86_64", "(none)"];

pub(super) fn ids(c: &Call, id: u32, outs: [usize; 3]) -> Result<()> {
    outs.into_iter().try_for_each(|out| c.space.write(out, &id))
}

pub(super) fn random(c: &Call, mut to: Buffers, flags: u32) -> Result<usize> {
    only(flags, GRND_NONBLOCK | GRND_RANDOM | GRND_INSECURE)?;
    c.kernel.entropy.pour(&mut to).and(Ok(to.done()))
}

pub(super) fn name(c: &Call, out: usize) -> Result<()> {
    let field = |name: &str| {
        let mut field = [0u8; 65];
        field[..name.len()].copy_from_slice(name.as_bytes());
        field
    };
    c.space.write(out, &NAMES.map(field))
}

pub(super) fn summary(c: &Call, out: usize) -> Result<()> {
    #[derive(FromZeros, IntoBytes, Immutable)]
    #[repr(C)]
    struct Sysinfo {
        uptime: u64,
        _loads: [u64; 3],
        total: usize,
        free: usize,
        _shared_buffers_and_swap: [u64; 4],
        processes: u64,
        _high: [u64; 2],
        unit: u64,
    }

    let sysinfo = Sysinfo {
        uptime: c.kernel.clock.now() / NS_PER_SECOND,
        total: c.kernel.physical.total_frames() * PAGE_SIZE,
        free: c.kernel.physical.free_frames() * PAGE_SIZE,
        processes: c.kernel.processes.len() as u64,
        unit: 1,
        ..Sysinfo::new_zeroed()
    };
    c.space.write(out, &sysinfo)
}

/// A `struct rusage`.
#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Usage {
    user: Timespec,
    _system: Timespec,
    peak_kib: u64,
    _counters: [u64; 13],
}

impl Usage {
    /// The peak of memory is the whole guest's.
    pub fn new(c: &Call, cpu_ns: u64) -> Self {
        let user = Timespec::from_ns(cpu_ns).in_microseconds();
        Self {
            user,
            peak_kib: u64::from(c.kernel.physical.peak_mib()) * 1024,
            ..Self::new_zeroed()
        }
    }
}

pub(super) fn usage(c: &Call, who: i32, out: usize) -> Result<()> {
    c.kernel.scheduler.charge();
    let cpu_ns = match who as u32 {
        RUSAGE_SELF => &c.process.cpu_ns,
        RUSAGE_THREAD => &c.thread.cpu_ns,
        _ if who == RUSAGE_CHILDREN => &c.process.children_cpu_ns,
        _ => return Err(Errno::EINVAL),
    };
    c.space.write(out, &Usage::new(c, cpu_ns.get()))
}

pub(super) fn times(c: &Call, out: usize) -> Result<usize> {
    c.kernel.scheduler.charge();
    let [own, children] =
        [&c.process.cpu_ns, &c.process.children_cpu_ns].map(|ns| ns.get() / NS_PER_TICK);
    c.space.write_optional(out, &[own, 0, children, 0])?;
    Ok((c.kernel.clock.now() / NS_PER_TICK) as usize)
}

/// Limits are kept and inherited, but only those on descriptors and processes are enforced.
pub(super) fn limit(c: &Call, pid: Tid, resource: u32, new: usize, old: usize) -> Result<()> {
    let process = c.process_of(pid)?;
    let mut limits = process.limits.get();
    let previous = *limits.get(resource as usize).ok_or(Errno::EINVAL)?;
    match c.space.read_optional::<[usize; 2]>(new)? {
        Some([soft, hard]) if soft > hard => return Err(Errno::EINVAL),
        Some([_, hard]) if hard > previous[1] => return Err(Errno::EPERM),
        new => limits[resource as usize] = new.unwrap_or(previous),
    }
    process.limits.set(limits);
    process.files.limit.set(limits[RLIMIT_NOFILE as usize][0]);
    c.space.write_optional(old, &previous)
}

/// There is one user, and it cannot become another. -1 leaves an id alone.
pub(super) fn set_ids<const N: usize>(own: u32, ids: [u32; N]) -> Result<()> {
    if ids.iter().all(|&id| id == own || id == u32::MAX) { Ok(()) } else { Err(Errno::EPERM) }
}

/// Niceness is kept and inherited, but all threads get the same turns.
pub(super) fn priority(c: &Call, which: u32, who: Tid, new: Option<i32>) -> Result<i32> {
    let own = which != PRIO_PROCESS
        || c.kernel.scheduler.thread(who).is_some_and(|it| it.process.pid == c.process.pid);
    let process = c.process_of(if own { 0 } else { who })?;
    match new.map(|new| new.clamp(-20, 19)) {
        None => Ok(20 - process.niceness.get()),
        Some(new) if new < process.niceness.get() => Err(Errno::EACCES),
        Some(new) => {
            process.niceness.set(new);
            Ok(0)
        }
    }
}

/// The lowest and the highest priority of a scheduling policy.
pub(super) fn priorities(policy: u32) -> Result<[u32; 2]> {
    match policy {
        SCHED_FIFO | SCHED_RR => Ok([1, 99]),
        SCHED_NORMAL | SCHED_BATCH | SCHED_IDLE => Ok([0, 0]),
        _ => Err(Errno::EINVAL),
    }
}

/// Checks that a thread exists, for the calls that ask how it is scheduled.
pub(super) fn scheduled(c: &Call, tid: i32) -> Result<()> {
    match Tid::try_from(tid).or(Err(Errno::EINVAL))? {
        0 | INIT => Ok(()),
        tid => c.kernel.scheduler.thread(tid).map(drop).ok_or(Errno::ESRCH),
    }
}

/// Every thread has the normal policy. The real-time ones need a privilege that none has.
pub(super) fn set_policy(c: &Call, tid: i32, policy: u32, priority: usize) -> Result<()> {
    let ([lowest, highest], priority) = (priorities(policy)?, c.space.read::<u32>(priority)?);
    match scheduled(c, tid) {
        Ok(()) if !(lowest..=highest).contains(&priority) => Err(Errno::EINVAL),
        Ok(()) if policy != SCHED_NORMAL => Err(Errno::EPERM),
        checked => checked,
    }
}

pub(super) fn set_affinity(c: &Call, tid: i32, len: u32, mask: usize) -> Result<()> {
    scheduled(c, tid)?;
    if len > 0 && c.space.read::<u8>(mask)? & 1 == 1 { Ok(()) } else { Err(Errno::EINVAL) }
}

pub(super) fn affinity(c: &Call, tid: i32, len: u32, out: usize) -> Result<usize> {
    scheduled(c, tid).or(Err(Errno::ESRCH))?;
    if len < 8 {
        return Err(Errno::EINVAL);
    }
    c.space.write(out, &1u64).and(Ok(8))
}

pub(super) fn cpu(c: &Call, cpu: usize, node: usize) -> Result<()> {
    [cpu, node].into_iter().try_for_each(|out| c.space.write_optional(out, &0u32))
}

/// With one CPU every barrier already holds. A query is told of the private expedited kind.
pub(super) fn barrier(command: u32) -> u32 {
    if command == 0 { 0x18 } else { 0 }
}

/// No process has any capability.
pub(super) fn capabilities(c: &Call, header: usize, out: usize) -> Result<()> {
    match c.space.read::<u32>(header)? {
        _LINUX_CAPABILITY_VERSION_1 => c.space.write_optional(out, &[0u32; 3]),
        _LINUX_CAPABILITY_VERSION_2 | _LINUX_CAPABILITY_VERSION_3 => {
            c.space.write_optional(out, &[0u32; 6])
        }
        _ => {
            c.space.write(header, &_LINUX_CAPABILITY_VERSION_3)?;
            if out == 0 { Ok(()) } else { Err(Errno::EINVAL) }
        }
    }
}
