//! System calls: their arguments, their results, and what happens when one must wait.
//!
//! [`table`] lists every call. The other modules hold the handlers, one family each.

mod ancillary;
mod attributes;
mod descriptors;
mod futex;
mod io;
mod locks;
mod memory;
mod messages;
mod open;
mod paths;
mod poll;
mod processes;
mod shm;
mod shortcut;
mod signals;
mod sockets;
mod status;
mod system;
mod table;
#[cfg(test)]
mod tests;
mod threads;
mod time;
mod timers;
mod trace;
mod watches;

use alloc::rc::Rc;
use core::cell::Cell;

use linux_raw_sys::general::SA_RESTART;
use syscalls::Sysno;

use crate::file::{Fd, OpenFile};
use crate::kernel::Kernel;
use crate::memory::AddressSpace;
use crate::task::signal::Disposition;
use crate::task::{Process, Progress, Thread};
use crate::{Errno, Result};

/// The length of the `syscall` instruction.
const SYSCALL_LEN: usize = 2;

/// The most unsupported calls that are logged. A program could otherwise invent them for ever.
const MAX_LOGGED: usize = 128;

/// Why a handler gave no value.
enum Stop {
    Failed(Errno),
    /// It will be tried again when the thread is woken.
    Blocked,
    /// A signal is due, after which the call fails or starts again as the action says.
    Interrupted,
    Unsupported,
}

impl From<Errno> for Stop {
    fn from(errno: Errno) -> Self {
        Self::Failed(errno)
    }
}

type Reply = Result<usize, Stop>;

/// What a handler may return.
trait IntoReply {
    fn into_reply(self) -> Reply;
}

macro_rules! replies {
    ($($kind:ty: |$value:pat_param| $word:expr),*) => {$(
        impl IntoReply for $kind {
            fn into_reply(self) -> Reply {
                let $value = self;
                Ok($word)
            }
        }
    )*};
}

replies!((): |()| 0, usize: |value| value, u32: |value| value as usize, i32: |value| value as usize);

impl<T: IntoReply, E: Into<Stop>> IntoReply for Result<T, E> {
    fn into_reply(self) -> Reply {
        self.map_err(Into::into)?.into_reply()
    }
}

/// A type that a register can hold. As in Linux, a C `int` ignores the register's upper half.
trait Argument {
    fn from_register(value: usize) -> Self;
}

macro_rules! arguments {
    ($($kind:ty),*) => {$(
        impl Argument for $kind {
            fn from_register(value: usize) -> Self {
                value as Self
            }
        }
    )*};
}

arguments!(usize, i64, u32, i32);

/// One attempt at a system call.
struct Call<'a> {
    kernel: &'a Rc<Kernel>,
    thread: &'a Thread,
    process: &'a Process,
    space: &'a AddressSpace,
    /// Whether an earlier attempt blocked.
    resumed: bool,
    progress: Cell<Progress>,
    /// Set to end the thread's turn.
    yields: Cell<bool>,
}

impl Call<'_> {
    fn file(&self, fd: Fd) -> Result<Rc<OpenFile>> {
        self.process.files.get(fd)
    }

    /// Makes the call give up at the monotonic time that `deadline` works out on the first attempt.
    fn set_deadline(&self, deadline: impl FnOnce() -> Result<Option<u64>>) -> Result<()> {
        if !self.resumed {
            self.progress.set(Progress { deadline: deadline()?, ..self.progress.get() });
        }
        Ok(())
    }

    /// As [`Self::set_deadline`], for a number of nanoseconds from now.
    fn set_timeout(&self, timeout: impl FnOnce() -> Result<Option<u64>>) -> Result<()> {
        self.set_deadline(|| Ok(timeout()?.map(|ns| self.kernel.clock.now().saturating_add(ns))))
    }

    fn time_left(&self) -> Option<u64> {
        self.progress.get().deadline.map(|at| at.saturating_sub(self.kernel.clock.now()))
    }

    fn is_late(&self) -> bool {
        self.time_left() == Some(0)
    }

    /// Waits for whatever the thread has subscribed to, its deadline, or a signal.
    fn block(&self) -> Stop {
        if self.thread.interruption().is_some() { Stop::Interrupted } else { Stop::Blocked }
    }

    /// As [`Self::block`], for a call that a signal always makes fail.
    fn block_once(&self) -> Stop {
        match self.block() {
            Stop::Interrupted => Errno::EINTR.into(),
            stop => stop,
        }
    }
}

/// Makes the call in the running thread's registers, and says whether its turn should end.
pub fn make(kernel: &Rc<Kernel>, thread: &Thread) -> bool {
    let r = thread.context.borrow().registers;
    let (number, arguments) = (r.rax, [r.rdi, r.rsi, r.rdx, r.r10, r.r8, r.r9]);
    let earlier = thread.blocked.take();
    let space = thread.process.space();
    kernel.calls.update(|count| count.wrapping_add(1));
    if shortcut::is_due(kernel.calls.get()) && !kernel.physical.is_strict {
        // A site that cannot be rewritten still works.
        let _ = shortcut::rewrite(&space, r.rip, kernel.gate);
    }
    let call = Call {
        kernel,
        thread,
        process: &thread.process,
        space: &space,
        resumed: earlier.is_some(),
        progress: Cell::new(earlier.unwrap_or_default()),
        yields: Cell::new(false),
    };
    let traced = kernel.trace.then(|| trace::call(&call, number, arguments));
    let reply = table::dispatch(&call, number, arguments);
    traced.inspect(|line| trace::finish(&call, line, &reply));

    let registers = &mut thread.context.borrow_mut().registers;
    let failure = |errno: Errno| -errno.into_raw() as usize;
    match reply {
        Ok(value) => registers.rax = value,
        Err(Stop::Failed(errno)) => registers.rax = failure(errno),
        Err(Stop::Blocked) => kernel.scheduler.block(thread, call.progress.get()),
        Err(Stop::Interrupted) => match thread.interruption() {
            Some(Disposition::Handle(action)) if action.has(SA_RESTART) => {
                registers.rip = registers.rip.saturating_sub(SYSCALL_LEN);
            }
            _ => registers.rax = failure(Errno::EINTR),
        },
        Err(Stop::Unsupported) => {
            let mut logged = kernel.unsupported.borrow_mut();
            if logged.len() < MAX_LOGGED && logged.insert(number) {
                let name = name(number);
                kernel
                    .host
                    .log(format_args!("quickmatch: unsupported system call {name} ({number})"));
            }
            registers.rax = failure(Errno::ENOSYS);
        }
    }
    call.yields.get()
}

fn name(number: usize) -> &'static str {
    let ours = || shm::NAMES.get(number.wrapping_sub(shm::FIRST)).copied();
    Sysno::new(number).map(|sysno| sysno.name()).or_else(ours).unwrap_or("unknown")
}
