//! Signal actions and masks, and sending and waiting for signals.

use linux_raw_sys::general::*;
use quickmatch_abi::frame::ExitCause;

use super::descriptors::only;
use super::time::Span;
use super::{Call, Reply};
use crate::file::{Fd, SignalFile};
use crate::task::signal::{Action, AlternateStack, Info, Signal, SignalSet};
use crate::wait::Tid;
use crate::{Errno, Result};

impl Call<'_> {
    /// Uses the mask at `address`, unless that is null, until the call's signals are delivered.
    pub(super) fn borrow_mask(&self, address: usize) -> Result<()> {
        if !self.resumed
            && let Some(mask) = self.space.read_optional(address)?
        {
            self.thread.saved_mask.set(Some(self.thread.mask.get()));
            self.thread.set_mask(mask);
        }
        Ok(())
    }
}

pub(super) fn set_action(c: &Call, signal: u32, new: usize, old: usize) -> Result<()> {
    let signal = Signal::new(signal)?;
    let slot = c.process.actions.of(signal);
    let previous = match c.space.read_optional::<Action>(new)? {
        Some(_) if !signal.is_catchable() => return Err(Errno::EINVAL),
        Some(action) => slot.replace(action),
        None => slot.get(),
    };
    if new != 0 && c.process.actions.ignores(signal) {
        let threads = c.kernel.scheduler.threads_of(c.process);
        for pending in threads.iter().map(|thread| &thread.pending).chain([&c.process.pending]) {
            while pending.take(signal).is_some() {}
        }
    }
    c.space.write_optional(old, &previous)
}

pub(super) fn set_mask(c: &Call, how: u32, new: usize, old: usize) -> Result<()> {
    let previous = c.thread.mask.get();
    if let Some(set) = c.space.read_optional::<SignalSet>(new)? {
        c.thread.set_mask(match how {
            SIG_BLOCK => previous.with(set),
            SIG_UNBLOCK => previous.without(set),
            SIG_SETMASK => set,
            _ => return Err(Errno::EINVAL),
        });
    }
    c.space.write_optional(old, &previous)
}

pub(super) fn set_stack(c: &Call, new: usize, old: usize) -> Result<()> {
    let rsp = c.thread.context.borrow().registers.rsp;
    let previous = c.thread.alternate_stack.get();
    if let Some(stack) = c.space.read_optional::<AlternateStack>(new)? {
        c.thread.alternate_stack.set(match stack.flags {
            _ if previous.holds(rsp) => return Err(Errno::EPERM),
            SS_DISABLE => AlternateStack::default(),
            0 | SS_ONSTACK if stack.size < MINSIGSTKSZ as usize => return Err(Errno::ENOMEM),
            0 | SS_ONSTACK => stack,
            _ => return Err(Errno::EINVAL),
        });
    }
    c.space.write_optional(old, &previous.seen_from(rsp))
}

pub(super) fn suspend(c: &Call, mask: usize) -> Reply {
    c.borrow_mask(mask)?;
    Err(c.block_once())
}

pub(super) fn wait(c: &Call, set: usize, out: usize, span: Span) -> Reply {
    c.set_timeout(|| span.read(c))?;
    match c.thread.take_signal(c.space.read::<SignalSet>(set)?.catchable().complement()) {
        Some(info) => {
            Ok(c.space.write_optional(out, &info).and(Ok(info.signal.number().into()))?)
        }
        None if c.is_late() => Err(Errno::EAGAIN.into()),
        None => Err(c.block_once()),
    }
}

/// Returns the restored RAX, so that storing the result changes nothing.
pub(super) fn leave_handler(c: &Call) -> usize {
    if c.thread.leave_handler(c.kernel.machine).is_err() {
        c.process.end(ExitCause::Signal(Signal::SEGMENTATION.number()));
    }
    c.thread.context.borrow().registers.rax
}

/// Signal 0 only asks whether the target exists.
fn info(c: &Call, signal: u32, code: i32) -> Result<Option<Info>> {
    let signal = (signal != 0).then(|| Signal::new(signal)).transpose()?;
    Ok(signal.map(|signal| Info::sent_by(signal, code, c.process.pid)))
}

pub(super) fn send_to_process(c: &Call, pid: i32, signal: u32) -> Result<()> {
    let info = info(c, signal, SI_USER as i32)?;
    let targets = c.kernel.processes.matching(|process| match pid {
        1.. => process.pid == pid as Tid,
        0 => process.group == c.process.group,
        -1 => process.pid != c.process.pid,
        _ => process.group.get() == pid.unsigned_abs(),
    });
    info.inspect(|&info| targets.iter().for_each(|target| c.kernel.signal(target, None, info)));
    if targets.is_empty() { Err(Errno::ESRCH) } else { Ok(()) }
}

/// `pid` is zero for `tkill`, which names no process.
pub(super) fn send_to_thread(c: &Call, pid: Tid, tid: Tid, signal: u32) -> Result<()> {
    let thread = c.kernel.scheduler.thread(tid).filter(|it| pid == 0 || it.process.pid == pid);
    let thread = thread.ok_or(Errno::ESRCH)?;
    info(c, signal, SI_TKILL)?
        .inspect(|&info| c.kernel.signal(&thread.process, Some(&thread), info));
    Ok(())
}

pub(super) fn queue(c: &Call, pid: Tid, signal: u32, info: usize) -> Result<()> {
    let mut info: Info = c.space.read(info)?;
    info.signal = Signal::new(signal)?;
    c.process_of(pid).map(|process| c.kernel.signal(&process, None, info))
}

/// `signalfd`, which makes a file for -1 and otherwise changes one.
pub(super) fn open(c: &Call, fd: Fd, set: usize, len: usize, flags: u32) -> Result<Fd> {
    if len != size_of::<SignalSet>() {
        return Err(Errno::EINVAL);
    }
    let flags = only(flags, O_CLOEXEC | O_NONBLOCK)?;
    let wanted = c.space.read::<SignalSet>(set)?.catchable();
    if fd == -1 {
        return c.install(SignalFile::new(c.kernel, wanted), flags | O_RDWR);
    }
    c.file(fd)?.kind::<SignalFile>().ok_or(Errno::EINVAL)?.wanted.set(wanted);
    Ok(fd)
}
