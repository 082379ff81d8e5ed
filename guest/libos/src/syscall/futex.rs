//! `futex`.

use linux_raw_sys::general::*;

use super::time::Timespec;
use super::{Call, Reply, Stop};
use crate::Errno;

/// `limit` is the address of a timeout or, for a requeue, a count.
pub(super) fn futex(
    c: &Call,
    word: usize,
    action: u32,
    value: u32,
    limit: usize,
    other: usize,
    extra: u32,
) -> Reply {
    if !word.is_multiple_of(4) {
        return Err(Errno::EINVAL.into());
    }
    let (futexes, key) = (&c.kernel.futexes, c.space.futex_key(word));
    let timeout = || c.space.read_optional(limit)?.map(Timespec::to_ns).transpose();
    match action & FUTEX_CMD_MASK as u32 {
        FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if extra == 0 => Err(Errno::EINVAL.into()),
        FUTEX_WAIT => {
            c.set_timeout(timeout)?;
            wait(c, word, value, FUTEX_BITSET_MATCH_ANY)
        }
        FUTEX_WAIT_BITSET => {
            let is_unix = action & FUTEX_CLOCK_REALTIME != 0;
            let monotonic = |at| if is_unix { c.kernel.clock.monotonic_at(at) } else { at };
            c.set_deadline(|| Ok(timeout()?.map(monotonic)))?;
            wait(c, word, value, extra)
        }
        FUTEX_WAKE => Ok(futexes.wake(key, FUTEX_BITSET_MATCH_ANY, value as usize)),
        FUTEX_WAKE_BITSET => Ok(futexes.wake(key, extra, value as usize)),
        FUTEX_CMP_REQUEUE if c.space.read::<u32>(word)? != extra => Err(Errno::EAGAIN.into()),
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
            let woken = futexes.wake(key, FUTEX_BITSET_MATCH_ANY, value as usize);
            Ok(woken + futexes.requeue(key, c.space.futex_key(other), limit as u32 as usize))
        }
        _ => Err(Stop::Unsupported),
    }
}

fn wait(c: &Call, word: usize, expected: u32, bits: u32) -> Reply {
    let futexes = &c.kernel.futexes;
    if !c.resumed {
        if c.space.read::<u32>(word)? != expected {
            return Err(Errno::EAGAIN.into());
        }
        futexes.enqueue(c.thread, c.space.futex_key(word), bits);
    } else if !futexes.is_queued(c.thread) {
        return Ok(0);
    }
    let stop = match c.time_left() {
        Some(0) => Errno::ETIMEDOUT.into(),
        Some(_) => c.block_once(),
        None => c.block(),
    };
    if !matches!(stop, Stop::Blocked) {
        futexes.cancel(c.thread);
    }
    Err(stop)
}
