//! How long a process runs before another may have its core.

/// The least that Linux grants, in nanoseconds.
const SHORTEST: u64 = 100_000;

/// Asks for short turns, and no more time in all. A process that wakes for a few packets then need
/// not wait out another's turn of milliseconds, and one that spins holds nobody up for as long.
/// Linux before 6.12 ignores this.
pub fn shorten() {
    let wish = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER.cast_unsigned(),
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: 0,
        sched_runtime: SHORTEST,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: it only reads `wish`, which gives its own size.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const wish, 0) };
}
