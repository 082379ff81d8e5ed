//! Starting and ending threads, and futexes.

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::{PR_GET_NAME, PR_SET_NAME};
use quickmatch_abi::frame::ExitCause;
use zerocopy::{FromBytes, IntoBytes};

use super::time::Timespec;
use super::{Call, Reply, Stop};
use crate::machine::USER_END;
use crate::wait::Tid;
use crate::{Errno, Result};

/// What makes a clone a thread. Anything less is a new process.
const THREAD: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;

const ARCH_SET_GS: u32 = 0x1001;
const ARCH_GET_FS: u32 = 0x1003;
const ARCH_GET_GS: u32 = 0x1004;

pub(super) fn clone(
    c: &Call,
    flags: u32,
    stack: usize,
    parent_word: usize,
    child_word: usize,
    tls: usize,
) -> Result<Tid, Stop> {
    let has = |bits| flags & bits == bits;
    if !has(THREAD) {
        return Err(Stop::Unsupported);
    }
    c.kernel.machine.save_extended(&mut c.thread.context.borrow_mut());
    let mut context = c.thread.context.borrow().clone();
    context.registers.rax = 0;
    if stack != 0 {
        context.registers.rsp = stack;
    }
    if has(CLONE_SETTLS) {
        context.fs_base = segment(tls)?;
    }
    let child = c.kernel.scheduler.spawn(c.thread.process.clone(), context)?;
    child.mask.set(c.thread.mask.get());
    child.name.set(c.thread.name.get());
    if has(CLONE_CHILD_CLEARTID) {
        child.exit_word.set(child_word);
    }
    for (flag, word) in [(CLONE_PARENT_SETTID, parent_word), (CLONE_CHILD_SETTID, child_word)] {
        if has(flag) {
            // As on Linux, the thread exists whether or not its id could be stored.
            let _ = c.space.write(word, &child.tid);
        }
    }
    Ok(child.tid)
}

pub(super) fn clone3(c: &Call, address: usize, len: usize) -> Result<Tid, Stop> {
    #[derive(FromBytes, IntoBytes)]
    #[repr(C)]
    struct Arguments {
        flags: u64,
        _pidfd: usize,
        child_word: usize,
        parent_word: usize,
        _exit_signal: u64,
        stack: usize,
        stack_size: usize,
        tls: usize,
    }

    if len < size_of::<Arguments>() {
        return Err(Errno::EINVAL.into());
    }
    let a: Arguments = c.space.read(address)?;
    let stack = a.stack.wrapping_add(a.stack_size);
    clone(c, a.flags as u32, stack, a.parent_word, a.child_word, a.tls)
}

pub(super) fn exit(c: &Call, code: u32) {
    let word = c.thread.exit_word.get();
    if c.space.write(word, &0u32).is_ok() {
        c.process.futexes.wake(word, FUTEX_BITSET_MATCH_ANY, 1);
    }
    c.kernel.scheduler.remove(c.thread);
    if c.kernel.scheduler.threads_of(c.process).is_empty() {
        exit_process(c, code);
    }
}

pub(super) fn exit_process(c: &Call, code: u32) {
    c.process.end(ExitCause::Status(code as u8));
}

pub(super) fn set_exit_word(c: &Call, word: usize) -> Tid {
    c.thread.exit_word.set(word);
    c.thread.tid
}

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
    let futexes = &c.process.futexes;
    let timeout = || c.space.read_optional(limit)?.map(Timespec::to_ns).transpose();
    if !word.is_multiple_of(4) {
        return Err(Errno::EINVAL.into());
    }
    match action & FUTEX_CMD_MASK as u32 {
        FUTEX_WAIT_BITSET | FUTEX_WAKE_BITSET if extra == 0 => Err(Errno::EINVAL.into()),
        FUTEX_WAIT => {
            c.set_timeout(timeout)?;
            futex_wait(c, word, value, FUTEX_BITSET_MATCH_ANY)
        }
        FUTEX_WAIT_BITSET => {
            let is_unix = action & FUTEX_CLOCK_REALTIME != 0;
            let monotonic = |at| if is_unix { c.kernel.clock.monotonic_at(at) } else { at };
            c.set_deadline(|| Ok(timeout()?.map(monotonic)))?;
            futex_wait(c, word, value, extra)
        }
        FUTEX_WAKE => Ok(futexes.wake(word, FUTEX_BITSET_MATCH_ANY, value as usize)),
        FUTEX_WAKE_BITSET => Ok(futexes.wake(word, extra, value as usize)),
        FUTEX_CMP_REQUEUE if c.space.read::<u32>(word)? != extra => Err(Errno::EAGAIN.into()),
        FUTEX_REQUEUE | FUTEX_CMP_REQUEUE => {
            let woken = futexes.wake(word, FUTEX_BITSET_MATCH_ANY, value as usize);
            Ok(woken + futexes.requeue(word, other, limit as u32 as usize))
        }
        _ => Err(Stop::Unsupported),
    }
}

fn futex_wait(c: &Call, word: usize, expected: u32, bits: u32) -> Reply {
    let futexes = &c.process.futexes;
    if !c.resumed {
        if c.space.read::<u32>(word)? != expected {
            return Err(Errno::EAGAIN.into());
        }
        futexes.enqueue(c.thread, word, bits);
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

fn segment(base: usize) -> Result<usize> {
    if base < USER_END { Ok(base) } else { Err(Errno::EPERM) }
}

pub(super) fn segment_base(c: &Call, action: u32, address: usize) -> Result<()> {
    let mut context = c.thread.context.borrow_mut();
    match action {
        ARCH_SET_FS => context.fs_base = segment(address)?,
        ARCH_SET_GS => context.gs_base = segment(address)?,
        ARCH_GET_FS => c.space.write(address, &context.fs_base)?,
        ARCH_GET_GS => c.space.write(address, &context.gs_base)?,
        _ => return Err(Errno::EINVAL),
    }
    Ok(())
}

pub(super) fn control(c: &Call, action: u32, argument: usize) -> Result<()> {
    match action {
        PR_GET_NAME => c.space.write(argument, &c.thread.name.get()),
        PR_SET_NAME => {
            let mut name = [0; 16];
            for index in 0..name.len() - 1 {
                name[index] = c.space.read(argument + index)?;
                if name[index] == 0 {
                    break;
                }
            }
            c.thread.name.set(name);
            Ok(())
        }
        _ => Err(Errno::EINVAL),
    }
}
