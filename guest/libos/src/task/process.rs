//! What the threads of a program share.

use alloc::rc::Rc;
use core::cell::{Cell, RefCell};

use quickmatch_abi::frame::ExitCause;

use super::Futexes;
use super::signal::{Actions, Pending};
use crate::file::Descriptors;
use crate::fs::Place;
use crate::memory::AddressSpace;
use crate::wait::Tid;

/// The timer of `alarm` and `setitimer`, on the monotonic clock.
#[derive(Clone, Copy)]
pub struct Alarm {
    pub due: u64,
    /// Zero for a timer that fires once.
    pub interval: u64,
}

pub struct Process {
    pub pid: Tid,
    pub space: AddressSpace,
    pub files: Descriptors,
    pub cwd: RefCell<Rc<Place>>,
    pub umask: Cell<u32>,
    pub actions: Actions,
    /// Signals that any of its threads may take.
    pub pending: Pending,
    pub futexes: Futexes,
    pub alarm: Cell<Option<Alarm>>,
    /// The CPU time of all its threads, past and present.
    pub cpu_ns: Cell<u64>,
    ended: Cell<Option<ExitCause>>,
}

impl Process {
    pub fn new(pid: Tid, space: AddressSpace, files: Descriptors, cwd: Rc<Place>) -> Rc<Self> {
        Rc::new(Self {
            pid,
            space,
            files,
            cwd: RefCell::new(cwd),
            umask: Cell::new(0o002),
            actions: Actions::default(),
            pending: Pending::default(),
            futexes: Futexes::default(),
            alarm: Cell::new(None),
            cpu_ns: Cell::new(0),
            ended: Cell::new(None),
        })
    }

    /// Ends the process, unless something already has.
    pub fn end(&self, cause: ExitCause) {
        self.ended.update(|earlier| earlier.or(Some(cause)));
    }

    pub fn ended(&self) -> Option<ExitCause> {
        self.ended.get()
    }
}
