//! Which thread has the CPU. Threads take turns, and a turn ends at a tick or when one blocks.

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use super::{Process, Progress, Thread};
use crate::clock::Clock;
use crate::machine::{Context, Machine};
use crate::wait::{RunQueue, Tid, Waker};
use crate::{Errno, Result};

pub struct Scheduler {
    machine: &'static dyn Machine,
    clock: Rc<Clock>,
    threads: RefCell<BTreeMap<Tid, Rc<Thread>>>,
    next_tid: Cell<Tid>,
    runnable: Rc<RunQueue>,
    deadlines: RefCell<BTreeSet<(u64, Tid)>>,
    /// The thread whose vector registers the CPU holds.
    resident: RefCell<Option<Rc<Thread>>>,
    /// When the resident thread was last charged for its time.
    charged: Cell<u64>,
}

impl Scheduler {
    /// The most threads at once, which is Lambda's limit.
    pub const MAX_THREADS: usize = 1024;

    /// The id of the first thread. Programs expect 1 to be another's.
    pub const FIRST_TID: Tid = 2;

    pub fn new(machine: &'static dyn Machine, clock: Rc<Clock>) -> Self {
        Self {
            machine,
            charged: Cell::new(clock.now()),
            clock,
            threads: RefCell::default(),
            next_tid: Cell::new(Self::FIRST_TID),
            runnable: Rc::default(),
            deadlines: RefCell::default(),
            resident: RefCell::default(),
        }
    }

    /// An id for a new thread, if there is room for one.
    pub fn new_tid(&self) -> Result<Tid> {
        // A futex word has 30 bits for its owner.
        if self.threads.borrow().len() >= Self::MAX_THREADS || self.next_tid.get() >= 1 << 30 {
            return Err(Errno::EAGAIN);
        }
        Ok(self.next_tid.replace(self.next_tid.get() + 1))
    }

    pub fn spawn(&self, tid: Tid, process: Rc<Process>, context: Box<Context>) -> Rc<Thread> {
        let waker = Waker::new(Some((tid, self.runnable.clone())));
        let thread = Rc::new(Thread::new(tid, process, waker, context));
        thread.waker.wake();
        self.threads.borrow_mut().insert(tid, thread.clone());
        thread
    }

    pub fn remove(&self, thread: &Thread) {
        self.threads.borrow_mut().remove(&thread.tid);
        self.runnable.borrow_mut().retain(|&tid| tid != thread.tid);
        self.forget_deadline(thread);
        thread.waker.sleep();
    }

    fn forget_deadline(&self, thread: &Thread) {
        if let Some(Progress { deadline: Some(deadline), .. }) = thread.blocked.get() {
            self.deadlines.borrow_mut().remove(&(deadline, thread.tid));
        }
    }

    /// The thread that has the CPU, if it is still alive.
    pub fn running(&self) -> Option<Rc<Thread>> {
        self.thread(self.resident.borrow().as_ref()?.tid)
    }

    pub fn has_others(&self) -> bool {
        self.threads.borrow().len() > 1
    }

    pub fn thread(&self, tid: Tid) -> Option<Rc<Thread>> {
        self.threads.borrow().get(&tid).cloned()
    }

    pub fn threads_of(&self, process: &Process) -> Vec<Rc<Thread>> {
        let threads = self.threads.borrow();
        threads.values().filter(|thread| thread.process.pid == process.pid).cloned().collect()
    }

    /// Takes the next runnable thread, and gives it the CPU.
    pub fn next(&self) -> Option<Rc<Thread>> {
        let mut runnable = self.runnable.borrow_mut();
        // A stale wake may have queued an id that has since ended, or gone to a new program.
        let mut queued =
            core::iter::from_fn(|| runnable.pop_front()).filter_map(|tid| self.thread(tid));
        let thread = queued.find(|thread| !thread.waker.is_asleep())?;
        if self.resident.borrow().as_ref().is_none_or(|resident| !Rc::ptr_eq(resident, &thread)) {
            self.evict();
            self.machine.load_extended(&thread.context.borrow());
            self.resident.replace(Some(thread.clone()));
        }
        self.forget_deadline(&thread);
        Some(thread)
    }

    /// Takes the CPU's state back into its thread's context.
    fn evict(&self) {
        self.charge();
        if let Some(thread) = self.resident.take() {
            self.machine.save_extended(&mut thread.context.borrow_mut());
        }
    }

    /// Runs `wait`, during which no thread has the CPU and the guest may be restored elsewhere.
    pub fn suspend<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.evict();
        let result = wait();
        self.charge();
        result
    }

    /// Brings the running thread's CPU time up to date.
    pub fn charge(&self) {
        let now = self.clock.now();
        let spent = now.saturating_sub(self.charged.replace(now));
        if let Some(thread) = &*self.resident.borrow() {
            thread.cpu_ns.update(|total| total + spent);
            thread.process.cpu_ns.update(|total| total + spent);
        }
    }

    /// Puts the running thread to sleep in a system call.
    pub fn block(&self, thread: &Thread, progress: Progress) {
        thread.blocked.set(Some(progress));
        thread.waker.sleep();
        self.deadlines.borrow_mut().extend(progress.deadline.map(|at| (at, thread.tid)));
    }

    /// Sends the running thread to the back of the queue.
    pub fn requeue(&self, thread: &Thread) {
        self.runnable.borrow_mut().push_back(thread.tid);
    }

    pub fn has_runnable(&self) -> bool {
        !self.runnable.borrow().is_empty()
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.deadlines.borrow().first().map(|&(deadline, _)| deadline)
    }

    /// Wakes the threads whose deadlines have passed.
    pub fn expire(&self, now: u64) {
        while self.next_deadline().is_some_and(|deadline| deadline <= now) {
            let due = self.deadlines.borrow_mut().pop_first();
            due.and_then(|(_, tid)| self.thread(tid)).inspect(|thread| thread.waker.wake());
        }
    }
}
