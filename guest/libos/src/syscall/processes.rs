//! Making processes, replacing their programs, waiting for them, and their groups.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::*;
use zerocopy::FromZeros;

use super::descriptors::only;
use super::system::Usage;
use super::{Call, Reply, Stop};
use crate::file::{Fd, ProcessFile};
use crate::memory::KIB;
use crate::task::signal::Info;
use crate::task::{Change, Command, Heritage, Loaded, MAX_STRINGS, Process, Progress};
use crate::wait::Tid;
use crate::{Errno, Result};

/// The longest argument or variable, which is Linux's limit.
const MAX_STRING: usize = 128 * KIB;

/// The free frames below which there is no new process. A fork bomb must fail before the pages
/// that its children go on to copy have used up memory.
const FORK_RESERVE: usize = 8192;

impl Call<'_> {
    /// The process with this id, or the caller's for zero.
    pub(super) fn process_of(&self, pid: Tid) -> Result<Rc<Process>> {
        let pid = if pid == 0 { self.process.pid } else { pid };
        self.kernel.processes.get(pid).ok_or(Errno::ESRCH)
    }

    /// The id of the process that a descriptor refers to.
    pub(super) fn pid_in(&self, fd: Fd) -> Result<Tid> {
        Ok(self.file(fd)?.kind::<ProcessFile>().ok_or(Errno::EBADF)?.0.pid)
    }

    /// A child that is a copy of the caller, with no thread yet.
    pub(super) fn fork(&self, pid: Tid, shares_memory: bool) -> Result<Rc<Process>> {
        let physical = &self.kernel.physical;
        if self.kernel.processes.len() >= self.process.limits.get()[RLIMIT_NPROC as usize][0]
            || physical.free_frames() < FORK_RESERVE.min(physical.total_frames() / 8)
            || physical.is_short_of_tables()
        {
            return Err(Errno::EAGAIN);
        }
        let space = match shares_memory {
            true => self.process.space(),
            false => Rc::new(self.space.fork().or(Err(Errno::EAGAIN))?),
        };
        Ok(Process::new(pid, self.process.pid, space, Heritage::clone(self.process)))
    }

    /// Waits, whatever signals come but a fatal one, for a child to give back the caller's memory.
    pub(super) fn await_vfork(&self, child: Tid) -> Result<Tid, Stop> {
        if !self.kernel.processes.get(child).is_some_and(|child| child.holds_parent.get())
            || self.thread.is_doomed()
        {
            return Ok(child);
        }
        self.progress.set(Progress { done: child as usize, deadline: None });
        self.process.child_waiters.subscribe(&self.thread.waker);
        Err(Stop::Blocked)
    }

    /// Reads a null-terminated list of strings, out of `room` bytes for them and their pointers.
    fn read_strings(&self, list: usize, room: &mut usize) -> Result<Vec<Vec<u8>>> {
        let mut strings = Vec::new();
        while list != 0
            && let address @ 1.. = self.space.read::<usize>(list + 8 * strings.len())?
        {
            let string = self.space.read_string(address, MAX_STRING);
            let string = string.map_err(|e| if e == Errno::EFAULT { e } else { Errno::E2BIG })?;
            *room = room.checked_sub(string.len() + 9).ok_or(Errno::E2BIG)?;
            strings.push(string);
        }
        Ok(strings)
    }
}

pub(super) fn execute(
    c: &Call,
    at: Fd,
    path: usize,
    argv: usize,
    env: usize,
    flags: u32,
) -> Result<()> {
    let (kernel, process, room) = (c.kernel, c.process, &mut { MAX_STRINGS });
    let (file, path) = (c.find(at, path, flags)?, c.path(path)?);
    let path = if path.is_empty() { alloc::format!("/dev/fd/{at}").into() } else { path };
    let (argv, env) = (c.read_strings(argv, room)?, c.read_strings(env, room)?);
    let cwd = process.cwd.borrow().clone();
    let Loaded { space, context, program, name } =
        kernel.load(&cwd, Command { file, path, argv, env })?;

    // From here nothing fails. The new program has a new thread, which takes the process's id.
    kernel.scheduler.threads_of(process).iter().for_each(|thread| kernel.end_thread(thread));
    process.set_space(Some(space));
    process.program.replace(program);
    process.actions.reset_handlers();
    process.timers.take();
    for open in process.files.close_all(|closes_on_exec| closes_on_exec) {
        kernel.locks.release_records(process.pid, &open);
    }
    let thread = kernel.scheduler.spawn(process.pid, c.thread.process.clone(), context);
    thread.mask.set(c.thread.mask.get());
    thread.name.set(name);
    kernel.release_parent(process);
    Ok(())
}

/// Which children a wait is for.
#[derive(Clone, Copy)]
enum Children {
    All,
    One(Tid),
    Group(Tid),
}

/// The first child with a change that `options` asks for. There is none only under `WNOHANG`.
fn await_child(
    c: &Call,
    which: Children,
    options: u32,
) -> Result<Option<(Rc<Process>, Change)>, Stop> {
    let children = c.kernel.processes.matching(|child| {
        child.parent.get() == c.process.pid
            && match which {
                Children::All => true,
                Children::One(pid) => child.pid == pid,
                Children::Group(group) => child.group.get() == group,
            }
    });
    let is_wanted = |change: &Change| match change {
        Change::Ended(_) => options & WEXITED != 0,
        Change::Stopped(_) => options & WSTOPPED != 0,
        Change::Continued => options & WCONTINUED != 0,
    };
    let changed =
        |child: &Rc<Process>| Some((child.clone(), child.unreported.get().filter(is_wanted)?));
    match children.iter().find_map(changed) {
        None if children.is_empty() => Err(Errno::ECHILD.into()),
        None if options & WNOHANG != 0 => Ok(None),
        None => {
            c.process.child_waiters.subscribe(&c.thread.waker);
            Err(c.block())
        }
        Some((child, change)) => {
            if options & WNOWAIT == 0 && matches!(child.unreported.take(), Some(Change::Ended(_))) {
                c.kernel.processes.remove(child.pid);
                c.process.children_cpu_ns.update(|total| total + family_cpu_ns(&child));
            }
            Ok(Some((child, change)))
        }
    }
}

fn family_cpu_ns(process: &Process) -> u64 {
    process.cpu_ns.get() + process.children_cpu_ns.get()
}

/// Options that choose among kinds of thread, of which there is only one.
const ANY_THREAD: u32 = __WALL | __WCLONE | __WNOTHREAD;

pub(super) fn wait(c: &Call, pid: i32, status: usize, options: u32, usage: usize) -> Reply {
    only(options, WNOHANG | WUNTRACED | WCONTINUED | ANY_THREAD)?;
    let which = match pid {
        -1 => Children::All,
        0 => Children::Group(c.process.group.get()),
        1.. => Children::One(pid as Tid),
        _ => Children::Group(pid.unsigned_abs()),
    };
    let Some((child, change)) = await_child(c, which, options | WEXITED)? else { return Ok(0) };
    c.space.write_optional(status, &change.status())?;
    c.space.write_optional(usage, &Usage::new(c, family_cpu_ns(&child)))?;
    Ok(child.pid as usize)
}

pub(super) fn wait_by_id(
    c: &Call,
    kind: u32,
    id: Tid,
    info: usize,
    options: u32,
    usage: usize,
) -> Reply {
    const CHANGES: u32 = WEXITED | WSTOPPED | WCONTINUED;
    only(options, WNOHANG | WNOWAIT | CHANGES | ANY_THREAD)?;
    let which = match kind {
        _ if options & CHANGES == 0 => return Err(Errno::EINVAL.into()),
        P_ALL => Children::All,
        P_PID => Children::One(id),
        P_PIDFD => Children::One(c.pid_in(id as Fd)?),
        P_PGID => Children::Group(if id == 0 { c.process.group.get() } else { id }),
        _ => return Err(Errno::EINVAL.into()),
    };
    let found = await_child(c, which, options)?;
    let told = found.as_ref().map_or(Info::new_zeroed(), |(child, change)| change.info(child.pid));
    c.space.write_optional(info, &told)?;
    let cpu_ns = found.map_or(0, |(child, _)| family_cpu_ns(&child));
    Ok(c.space.write_optional(usage, &Usage::new(c, cpu_ns)).and(Ok(0))?)
}

pub(super) fn set_group(c: &Call, pid: Tid, group: i32) -> Result<()> {
    let group = Tid::try_from(group).or(Err(Errno::EINVAL))?;
    let target = c.process_of(pid)?;
    if target.pid != c.process.pid && target.parent.get() != c.process.pid {
        return Err(Errno::ESRCH);
    }
    let (group, session) = (if group == 0 { target.pid } else { group }, c.process.session.get());
    let joinable = |other: &Process| other.group.get() == group && other.session.get() == session;
    if target.session.get() != session
        || target.pid == session
        || group != target.pid && c.kernel.processes.matching(joinable).is_empty()
    {
        return Err(Errno::EPERM);
    }
    target.group.set(group);
    Ok(())
}

pub(super) fn start_session(c: &Call) -> Result<Tid> {
    let pid = c.process.pid;
    if !c.kernel.processes.matching(|other| other.group.get() == pid).is_empty() {
        return Err(Errno::EPERM);
    }
    c.process.group.set(pid);
    c.process.session.set(pid);
    Ok(pid)
}

pub(super) fn open(c: &Call, pid: i32, flags: u32) -> Result<Fd> {
    let pid = Tid::try_from(pid).ok().filter(|&pid| pid > 0).ok_or(Errno::EINVAL)?;
    c.install(ProcessFile(c.process_of(pid)?), only(flags, O_NONBLOCK)? | O_CLOEXEC)
}
