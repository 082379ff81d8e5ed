//! What the threads of a program share, and the table of all programs.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{RLIM_NLIMITS, SI_KERNEL};
use quickmatch_abi::frame::ExitCause;

use super::signal::{Actions, Info, Pending, Signal};
use super::{Program, STACK_SIZE, Scheduler, Timer, Timers};
use crate::file::Descriptors;
use crate::fs::Place;
use crate::memory::AddressSpace;
use crate::wait::{Tid, Waiters};

/// The parent of the first process and of orphans. Nothing waits for its children.
pub const INIT: Tid = 1;

/// The soft and the hard value of each resource limit.
pub type Limits = [[usize; 2]; RLIM_NLIMITS as usize];

/// Something that a parent can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Ended(ExitCause),
    Stopped(Signal),
    Continued,
}

/// What a process hands on to its children, by value.
#[derive(Clone)]
pub struct Heritage {
    pub files: Descriptors,
    pub cwd: RefCell<Rc<Place>>,
    pub umask: Cell<u32>,
    pub actions: Actions,
    pub group: Cell<Tid>,
    pub session: Cell<Tid>,
    pub limits: Cell<Limits>,
    pub niceness: Cell<i32>,
    pub program: RefCell<Rc<Program>>,
}

impl Heritage {
    /// That of the first process.
    pub fn first(files: Descriptors, cwd: Rc<Place>, program: Rc<Program>) -> Self {
        use linux_raw_sys::general::{RLIMIT_CORE, RLIMIT_NOFILE, RLIMIT_NPROC, RLIMIT_STACK};
        let limits = core::array::from_fn(|resource| match resource as u32 {
            RLIMIT_NOFILE => [Descriptors::MAX; 2],
            RLIMIT_STACK => [STACK_SIZE, usize::MAX],
            RLIMIT_NPROC => [Scheduler::MAX_THREADS; 2],
            RLIMIT_CORE => [0, usize::MAX],
            _ => [usize::MAX; 2],
        });
        Self {
            files,
            cwd: RefCell::new(cwd),
            umask: Cell::new(0o002),
            actions: Actions::default(),
            group: Cell::new(Scheduler::FIRST_TID),
            session: Cell::new(Scheduler::FIRST_TID),
            limits: Cell::new(limits),
            niceness: Cell::new(0),
            program: RefCell::new(program),
        }
    }
}

pub struct Process {
    pub pid: Tid,
    pub parent: Cell<Tid>,
    heritage: Heritage,
    /// Absent once it is dead.
    space: RefCell<Option<Rc<AddressSpace>>>,
    /// Signals that any of its threads may take.
    pub pending: Pending,
    /// The timers of `setitimer`: on the wall clock, and two on `cpu_ns`.
    pub alarms: [Rc<Timer>; 3],
    /// Those of the last two that are set.
    pub cpu_timers: Timers,
    /// The timers of `timer_create`, by id.
    pub timers: RefCell<BTreeMap<i32, Rc<Timer>>>,
    /// The CPU time of all its threads, past and present, and of the children that it has reaped.
    pub cpu_ns: Cell<u64>,
    pub children_cpu_ns: Cell<u64>,
    pub is_stopped: Cell<bool>,
    /// Whether its parent is in `vfork`, until this process execs or ends.
    pub holds_parent: Cell<bool>,
    /// What its parent has yet to be told by `wait`.
    pub unreported: Cell<Option<Change>>,
    /// Those who wait for one of its children.
    pub child_waiters: Waiters,
    pub end_waiters: Waiters,
    ended: Cell<Option<ExitCause>>,
}

impl core::ops::Deref for Process {
    type Target = Heritage;

    fn deref(&self) -> &Heritage {
        &self.heritage
    }
}

impl Process {
    pub fn new(pid: Tid, parent: Tid, space: Rc<AddressSpace>, heritage: Heritage) -> Rc<Self> {
        let alarm =
            |signal| Timer::new(0, Some((pid, None, Info::new(signal, SI_KERNEL as i32, 0))));
        Rc::new(Self {
            pid,
            parent: Cell::new(parent),
            heritage,
            space: RefCell::new(Some(space)),
            pending: Pending::default(),
            alarms: Signal::ALARMS.map(alarm),
            cpu_timers: Timers::default(),
            timers: RefCell::default(),
            cpu_ns: Cell::new(0),
            children_cpu_ns: Cell::new(0),
            is_stopped: Cell::new(false),
            holds_parent: Cell::new(false),
            unreported: Cell::new(None),
            child_waiters: Waiters::default(),
            end_waiters: Waiters::default(),
            ended: Cell::new(None),
        })
    }

    /// The address space of a process that has a thread.
    pub fn space(&self) -> Rc<AddressSpace> {
        self.try_space().expect("a process keeps its memory until its threads are gone")
    }

    pub fn try_space(&self) -> Option<Rc<AddressSpace>> {
        self.space.borrow().clone()
    }

    pub fn set_space(&self, space: Option<Rc<AddressSpace>>) {
        self.space.replace(space);
    }

    /// Marks the process to end when the running thread's turn does, unless something already has.
    pub fn end(&self, cause: ExitCause) {
        self.ended.update(|earlier| earlier.or(Some(cause)));
    }

    pub fn ended(&self) -> Option<ExitCause> {
        self.ended.get()
    }
}

/// Every process, dead ones that have not been waited for included.
#[derive(Default)]
pub struct Processes(RefCell<BTreeMap<Tid, Rc<Process>>>);

impl Processes {
    pub fn add(&self, process: &Rc<Process>) {
        self.0.borrow_mut().insert(process.pid, process.clone());
    }

    pub fn remove(&self, pid: Tid) {
        let removed = self.0.borrow_mut().remove(&pid);
        drop(removed);
    }

    pub fn get(&self, pid: Tid) -> Option<Rc<Process>> {
        self.0.borrow().get(&pid).cloned()
    }

    pub fn len(&self) -> usize {
        self.0.borrow().len()
    }

    pub fn matching(&self, matches: impl Fn(&Process) -> bool) -> Vec<Rc<Process>> {
        self.0.borrow().values().filter(|process| matches(process)).cloned().collect()
    }
}
