//! A thread.

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::cell::{Cell, RefCell};

use super::Process;
use super::signal::{AlternateStack, Pending, SignalSet};
use crate::machine::Context;
use crate::wait::{Tid, Waker};

/// What a blocked system call carries from one attempt to the next.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    /// When it gives up, on the monotonic clock.
    pub deadline: Option<u64>,
    /// The bytes that it has moved.
    pub done: usize,
}

pub struct Thread {
    pub tid: Tid,
    pub process: Rc<Process>,
    pub waker: Rc<Waker>,
    pub context: RefCell<Box<Context>>,
    /// Present while the thread is in a system call that must be made again.
    pub blocked: Cell<Option<Progress>>,
    pub mask: Cell<SignalSet>,
    /// The mask to go back to, while a call such as `ppoll` has set another.
    pub saved_mask: Cell<Option<SignalSet>>,
    pub pending: Pending,
    pub alternate_stack: Cell<AlternateStack>,
    /// The futex word that is cleared when it exits, which is how it is joined.
    pub exit_word: Cell<usize>,
    /// The head of its list of locks that must not be lost if it dies.
    pub robust_list: Cell<usize>,
    pub name: Cell<[u8; 16]>,
    pub cpu_ns: Cell<u64>,
}

impl Thread {
    pub fn new(tid: Tid, process: Rc<Process>, waker: Rc<Waker>, context: Box<Context>) -> Self {
        Self {
            tid,
            process,
            waker,
            context: RefCell::new(context),
            blocked: Cell::new(None),
            mask: Cell::default(),
            saved_mask: Cell::new(None),
            pending: Pending::default(),
            alternate_stack: Cell::default(),
            exit_word: Cell::new(0),
            robust_list: Cell::new(0),
            name: Cell::default(),
            cpu_ns: Cell::new(0),
        }
    }
}
