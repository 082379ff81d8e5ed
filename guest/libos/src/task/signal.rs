//! Signals: their sets and actions, and sending them.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::*;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Process, Thread};
use crate::wait::Tid;
use crate::{Errno, Result, UID};

const COUNT: u32 = 64;

/// The most real-time signals that wait for one thread or process.
const MAX_QUEUED: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Signal(u32);

impl Signal {
    pub const ALARMS: [Self; 3] = [Self(SIGALRM), Self(SIGVTALRM), Self(SIGPROF)];
    pub const ARITHMETIC: Self = Self(SIGFPE);
    pub const BUS: Self = Self(SIGBUS);
    pub const CHILD: Self = Self(SIGCHLD);
    pub const ILLEGAL: Self = Self(SIGILL);
    pub const PIPE: Self = Self(SIGPIPE);
    pub const SEGMENTATION: Self = Self(SIGSEGV);
    pub const TRAP: Self = Self(SIGTRAP);

    pub fn new(number: u32) -> Result<Self> {
        if (1..=COUNT).contains(&number) { Ok(Self(number)) } else { Err(Errno::EINVAL) }
    }

    pub fn number(self) -> u8 {
        self.0 as u8
    }

    pub fn is_catchable(self) -> bool {
        !matches!(self.0, SIGKILL | SIGSTOP)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct SignalSet(u64);

impl SignalSet {
    pub fn of(signal: Signal) -> Self {
        Self(1 << (signal.0 - 1))
    }

    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Without the signals that can be neither blocked nor read.
    pub fn catchable(self) -> Self {
        self.without(Self::of(Signal(SIGKILL)).with(Self::of(Signal(SIGSTOP))))
    }

    pub fn bits(self) -> u64 {
        self.0
    }

    pub fn complement(self) -> Self {
        Self(!self.0)
    }

    pub fn contains(self, signal: Signal) -> bool {
        self.0 & Self::of(signal).0 != 0
    }

    pub fn first(self) -> Option<Signal> {
        (self.0 != 0).then(|| Signal(self.0.trailing_zeros() + 1))
    }
}

/// A `siginfo_t`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Info {
    pub signal: Signal,
    _errno: i32,
    code: i32,
    _padding: u32,
    /// A fault's address, or the sender's process and user.
    pub detail: usize,
    /// A queued value, or a child's status.
    value: u64,
    _rest: [u64; 12],
}

impl Info {
    pub fn new(signal: Signal, code: i32, detail: usize) -> Self {
        Self { signal, code, detail, ..Self::new_zeroed() }
    }

    pub fn with_value(self, value: u64) -> Self {
        Self { value, ..self }
    }

    /// As a `signalfd_siginfo`, which is of the same size.
    pub fn to_record(self) -> [u8; size_of::<Self>()] {
        let mut words = [0u32; 32];
        let (low, high) = (self.value as u32, (self.value >> 32) as u32);
        let (pid, uid) = (self.detail as u32, (self.detail >> 32) as u32);
        words[..5].copy_from_slice(&[self.signal.0, 0, self.code as u32, pid, uid]);
        match self.signal {
            Signal::CHILD => words[10] = low,
            _ => words[11..14].copy_from_slice(&[low, low, high]),
        }
        zerocopy::transmute!(words)
    }

    pub fn sent_by(signal: Signal, code: i32, pid: Tid) -> Self {
        Self::new(signal, code, pid as usize | (UID as usize) << 32)
    }
}

/// The kernel's `struct sigaction`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Action {
    pub handler: usize,
    flags: u64,
    pub restorer: usize,
    pub mask: SignalSet,
}

impl Action {
    /// Whether it is `SIG_IGN`.
    pub fn is_ignore(&self) -> bool {
        self.handler == 1
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }
}

pub enum Disposition {
    Ignore,
    Stop,
    Terminate,
    Handle(Action),
}

#[derive(Clone)]
pub struct Actions([Cell<Action>; COUNT as usize]);

impl Default for Actions {
    fn default() -> Self {
        Self(core::array::from_fn(|_| Cell::default()))
    }
}

impl Actions {
    pub fn of(&self, signal: Signal) -> &Cell<Action> {
        &self.0[signal.0 as usize - 1]
    }

    pub fn disposition(&self, signal: Signal) -> Disposition {
        let action = self.of(signal).get();
        match (action.handler, signal.0) {
            (1, _) | (0, SIGCHLD | SIGCONT | SIGURG | SIGWINCH) => Disposition::Ignore,
            (0, SIGSTOP..=SIGTTOU) => Disposition::Stop,
            (0, _) => Disposition::Terminate,
            _ => Disposition::Handle(action),
        }
    }

    /// The signals whose action `matches`.
    pub fn matching(&self, matches: impl Fn(Action) -> bool) -> SignalSet {
        SignalSet(self.0.iter().rev().fold(0, |set, it| set << 1 | u64::from(matches(it.get()))))
    }

    /// For `exec`, after which only what is ignored stays so.
    pub fn reset_handlers(&self) {
        for action in &self.0 {
            action.update(|old| Action { handler: old.is_ignore().into(), ..Action::default() });
        }
    }

    pub fn ignores(&self, signal: Signal) -> bool {
        matches!(self.disposition(signal), Disposition::Ignore)
    }
}

/// A `stack_t`. An empty one is disabled.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct AlternateStack {
    pub base: usize,
    pub flags: u32,
    _padding: u32,
    pub size: usize,
}

impl AlternateStack {
    pub fn holds(&self, stack_pointer: usize) -> bool {
        stack_pointer > self.base && stack_pointer - self.base <= self.size
    }

    /// As a thread with this stack pointer is told of it.
    pub fn seen_from(mut self, stack_pointer: usize) -> Self {
        self.flags = match self.size {
            0 => SS_DISABLE,
            _ if self.holds(stack_pointer) => SS_ONSTACK,
            _ => 0,
        };
        self
    }
}

/// Signals that have been sent and not yet taken.
#[derive(Default)]
pub struct Pending {
    set: Cell<SignalSet>,
    queue: RefCell<Vec<Info>>,
}

impl Pending {
    pub fn signals(&self) -> SignalSet {
        self.set.get()
    }

    fn add(&self, info: Info) {
        let mut queue = self.queue.borrow_mut();
        let repeats = info.signal.0 >= SIGRTMIN && queue.len() < MAX_QUEUED;
        if repeats || !self.set.get().contains(info.signal) {
            queue.push(info);
            self.set.update(|set| set.with(SignalSet::of(info.signal)));
        }
    }

    pub fn take(&self, signal: Signal) -> Option<Info> {
        let mut queue = self.queue.borrow_mut();
        let index = queue.iter().position(|info| info.signal == signal)?;
        let info = queue.remove(index);
        if queue.iter().all(|other| other.signal != signal) {
            self.set.update(|set| set.without(SignalSet::of(signal)));
        }
        Some(info)
    }
}

impl Thread {
    /// Sets which signals are blocked.
    pub fn set_mask(&self, mask: SignalSet) {
        self.mask.set(mask.catchable());
    }

    pub fn pending_signals(&self) -> SignalSet {
        self.pending.set.get().with(self.process.pending.set.get())
    }

    /// Takes the first pending signal that is not in `except`.
    pub fn take_signal(&self, except: SignalSet) -> Option<Info> {
        let signal = self.pending_signals().without(except).first()?;
        self.pending.take(signal).or_else(|| self.process.pending.take(signal))
    }

    /// What will be done about the signal that interrupts this thread, if one does.
    pub fn interruption(&self) -> Option<Disposition> {
        let mut due = self.pending_signals().without(self.mask.get());
        while let Some(signal) = due.first() {
            match self.process.actions.disposition(signal) {
                Disposition::Ignore | Disposition::Stop => due = due.without(SignalSet::of(signal)),
                disposition => return Some(disposition),
            }
        }
        None
    }

    pub fn is_doomed(&self) -> bool {
        matches!(self.interruption(), Some(Disposition::Terminate))
    }

    pub fn signal(&self, info: Info) {
        if self.mask.get().contains(info.signal) || !self.process.actions.ignores(info.signal) {
            self.pending.add(info);
            self.waker.wake();
        }
    }

    /// Sends a signal that the thread itself caused, and so can neither block nor ignore.
    pub fn force(&self, info: Info) {
        let Self { mask, process, .. } = self;
        if mask.get().contains(info.signal) || process.actions.ignores(info.signal) {
            process.actions.of(info.signal).take();
            mask.update(|mask| mask.without(SignalSet::of(info.signal)));
        }
        self.pending.add(info);
    }
}

impl Process {
    /// Sends a signal to whichever of `threads`, which are this process's, will take it.
    pub(super) fn signal(&self, threads: &[Rc<Thread>], info: Info) {
        match threads.iter().find(|thread| !thread.mask.get().contains(info.signal)) {
            Some(_) if self.actions.ignores(info.signal) => return,
            Some(thread) => thread.waker.wake(),
            // One of them may be in `sigtimedwait`.
            None => threads.iter().for_each(|thread| thread.waker.wake()),
        }
        self.pending.add(info);
    }
}
