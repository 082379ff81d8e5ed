//! What a program may ask about its machine, its user and its limits.

use linux_raw_sys::general::*;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::Call;
use super::descriptors::only;
use super::time::Timespec;
use crate::clock::NS_PER_SECOND;
use crate::file::Descriptors;
use crate::memory::{Buffers, PAGE_SIZE};
use crate::task::{STACK_SIZE, Scheduler};
use crate::wait::Tid;
use crate::{Errno, Result};

/// The unit of `times`.
const NS_PER_TICK: u64 = NS_PER_SECOND / 100;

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
        processes: 1,
        unit: 1,
        ..Sysinfo::new_zeroed()
    };
    c.space.write(out, &sysinfo)
}

pub(super) fn usage(c: &Call, who: i32, out: usize) -> Result<()> {
    #[derive(FromZeros, IntoBytes, Immutable)]
    #[repr(C)]
    struct Rusage {
        user: Timespec,
        _system: Timespec,
        peak_kib: u64,
        _counters: [u64; 13],
    }

    c.kernel.scheduler.charge();
    let cpu_ns = match who as u32 {
        RUSAGE_SELF => c.process.cpu_ns.get(),
        RUSAGE_THREAD => c.thread.cpu_ns.get(),
        _ if who == RUSAGE_CHILDREN => return c.space.write(out, &Rusage::new_zeroed()),
        _ => return Err(Errno::EINVAL),
    };
    let user = Timespec::from_ns(cpu_ns).in_microseconds();
    let peak_kib = u64::from(c.kernel.physical.peak_mib()) * 1024;
    c.space.write(out, &Rusage { user, peak_kib, ..Rusage::new_zeroed() })
}

pub(super) fn times(c: &Call, out: usize) -> Result<usize> {
    c.kernel.scheduler.charge();
    c.space.write_optional(out, &[c.process.cpu_ns.get() / NS_PER_TICK, 0, 0, 0])?;
    Ok((c.kernel.clock.now() / NS_PER_TICK) as usize)
}

/// Only the limit on descriptors can change. A request to lower another is refused, not ignored.
pub(super) fn limit(c: &Call, pid: Tid, resource: u32, new: usize, old: usize) -> Result<()> {
    let previous = match resource {
        _ if pid != 0 && pid != c.process.pid => return Err(Errno::ESRCH),
        RLIMIT_NOFILE => [c.process.files.limit.get(), Descriptors::MAX],
        RLIMIT_STACK => [STACK_SIZE; 2],
        RLIMIT_NPROC => [Scheduler::MAX_THREADS; 2],
        RLIMIT_CORE => [0; 2],
        ..RLIM_NLIMITS => [usize::MAX; 2],
        _ => return Err(Errno::EINVAL),
    };
    match c.space.read_optional::<[usize; 2]>(new)? {
        Some([soft, hard]) if soft > hard => return Err(Errno::EINVAL),
        Some([soft, ..=Descriptors::MAX]) if resource == RLIMIT_NOFILE => {
            c.process.files.limit.set(soft);
        }
        Some(limits) if limits != previous => return Err(Errno::EPERM),
        _ => {}
    }
    c.space.write_optional(old, &previous)
}

pub(super) fn affinity(c: &Call, tid: Tid, len: u32, out: usize) -> Result<usize> {
    if tid != 0 && c.kernel.scheduler.thread(tid).is_none() {
        return Err(Errno::ESRCH);
    }
    if len < 8 {
        return Err(Errno::EINVAL);
    }
    c.space.write(out, &1u64).and(Ok(8))
}

pub(super) fn cpu(c: &Call, cpu: usize, node: usize) -> Result<()> {
    [cpu, node].into_iter().try_for_each(|out| c.space.write_optional(out, &0u32))
}
