//! Starting and ending threads.

use linux_raw_sys::general::*;
use linux_raw_sys::prctl::*;
use quickmatch_abi::frame::ExitCause;
use zerocopy::{FromBytes, IntoBytes};

use super::descriptors::only;
use super::{Call, Stop};
use crate::machine::USER_END;
use crate::wait::Tid;
use crate::{Errno, Result};

/// What makes a clone a thread. Anything less is a new process.
const THREAD: u32 = CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD;

/// Flags that say how to set the new thread up, and two that change nothing here.
const SET_UP: u32 = CLONE_SETTLS
    | CLONE_PARENT_SETTID
    | CLONE_CHILD_SETTID
    | CLONE_CHILD_CLEARTID
    | CLONE_SYSVSEM
    | CLONE_DETACHED;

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
    if c.resumed {
        return c.await_vfork(c.progress.get().done as Tid);
    }
    // Other ways to share, and namespaces, are refused. The low byte is the child's exit signal.
    let shared = if has(THREAD) { THREAD } else { CLONE_VM | CLONE_VFORK | CSIGNAL };
    only(flags, shared | SET_UP)?;
    c.kernel.machine.save_extended(&mut c.thread.context.borrow_mut());
    let mut context = c.thread.context.borrow().clone();
    context.registers.rax = 0;
    if stack != 0 {
        context.registers.rsp = stack;
    }
    if has(CLONE_SETTLS) {
        context.fs_base = segment(tls)?;
    }

    let tid = c.kernel.scheduler.new_tid()?;
    let process = if has(THREAD) { c.thread.process.clone() } else { c.fork(tid, has(CLONE_VM))? };
    let child = c.kernel.scheduler.spawn(tid, process.clone(), context);
    child.mask.set(c.thread.mask.get());
    child.name.set(c.thread.name.get());
    if has(CLONE_CHILD_CLEARTID) {
        child.exit_word.set(child_word);
    }
    // As on Linux, the thread exists whether or not its id could be stored.
    let _ = has(CLONE_PARENT_SETTID).then(|| c.space.write(parent_word, &tid));
    let _ = has(CLONE_CHILD_SETTID).then(|| process.space().write(child_word, &tid));
    if has(THREAD) {
        return Ok(tid);
    }
    if !has(CLONE_VM) {
        child.alternate_stack.set(c.thread.alternate_stack.get());
    }
    process.holds_parent.set(has(CLONE_VFORK));
    c.kernel.processes.add(&process);
    c.await_vfork(tid)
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
    let (flags, stack) =
        (a.flags.try_into().or(Err(Errno::EINVAL))?, a.stack.wrapping_add(a.stack_size));
    clone(c, flags, stack, a.parent_word, a.child_word, a.tls)
}

pub(super) fn exit(c: &Call, code: u32) {
    c.kernel.end_thread(c.thread);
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
        // There are no core dumps, tracers or privileges to gain.
        PR_SET_DUMPABLE | PR_SET_NO_NEW_PRIVS | PR_SET_TIMERSLACK => Ok(()),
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
