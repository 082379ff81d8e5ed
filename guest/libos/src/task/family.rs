//! What happens between processes: signals from one to another, stops, and ends.

use linux_raw_sys::general::*;
use quickmatch_abi::frame::ExitCause;

use super::process::INIT;
use super::signal::{Disposition, Info, Signal};
use super::{Change, Process, Thread};
use crate::kernel::Kernel;
use crate::wait::Tid;

/// In a robust futex word: there are waiters, and the owner has died.
const HAS_WAITERS: u32 = 1 << 31;
const OWNER_DIED: u32 = 1 << 30;

impl Change {
    /// The status that `wait4` gives.
    pub fn status(self) -> u32 {
        match self.code_and_detail() {
            (CLD_EXITED, status) => status << 8,
            (CLD_STOPPED, signal) => signal << 8 | 0x7f,
            (CLD_CONTINUED, _) => 0xffff,
            (_, signal) => signal,
        }
    }

    /// The `SIGCHLD` that tells of it.
    pub fn info(self, pid: Tid) -> Info {
        let (code, detail) = self.code_and_detail();
        Info::sent_by(Signal::CHILD, code as i32, pid).with_value(detail.into())
    }

    fn code_and_detail(self) -> (u32, u32) {
        match self {
            Self::Ended(ExitCause::Status(status)) => (CLD_EXITED, status.into()),
            Self::Ended(ExitCause::Signal(signal)) => (CLD_KILLED, signal.into()),
            Self::Ended(_) => (CLD_KILLED, SIGKILL),
            Self::Stopped(signal) => (CLD_STOPPED, signal.number().into()),
            Self::Continued => (CLD_CONTINUED, SIGCONT),
        }
    }
}

impl Kernel {
    /// Sends a signal to one thread of `process`, or else to whichever will take it.
    pub fn signal(&self, process: &Process, thread: Option<&Thread>, info: Info) {
        let threads = self.scheduler.threads_of(process);
        let number = u32::from(info.signal.number());
        if threads.is_empty() {
            return;
        }
        if matches!(number, SIGCONT | SIGKILL) && process.is_stopped.take() {
            threads.iter().for_each(|thread| thread.waker.wake());
            if number == SIGCONT {
                self.report(process, Change::Continued);
            }
        }
        match (process.actions.disposition(info.signal), thread) {
            // At once, so that it interrupts no system call.
            (Disposition::Stop, _) if process.is_stopped.replace(true) => {}
            (Disposition::Stop, _) => self.report(process, Change::Stopped(info.signal)),
            (_, Some(thread)) => thread.signal(info),
            (_, None) => process.signal(&threads, info),
        }
    }

    /// Tells a parent what has become of its child.
    fn report(&self, child: &Process, change: Change) {
        let parent = self.processes.get(child.parent.get());
        let action = parent.as_ref().map(|parent| parent.actions.of(Signal::CHILD).get());
        let has_ended = matches!(change, Change::Ended(_));
        child.unreported.set(Some(change));
        if has_ended && action.is_none_or(|it| it.is_ignore() || it.has(SA_NOCLDWAIT)) {
            self.processes.remove(child.pid);
        }
        if let Some((parent, action)) = parent.zip(action) {
            parent.child_waiters.notify();
            if has_ended || !action.has(SA_NOCLDSTOP) {
                self.signal(&parent, None, change.info(child.pid));
            }
        }
    }

    /// Ends a thread, and tells those who wait for it or for a lock that it held.
    pub fn end_thread(&self, thread: &Thread) {
        let space = thread.process.space();
        let wake = |word| self.futexes.wake(space.futex_key(word), FUTEX_BITSET_MATCH_ANY, 1);
        let head = thread.robust_list.get();
        if let Ok(Some([first, offset, pending])) = space.read_optional::<[usize; 3]>(head) {
            let next = |&entry: &usize| space.read::<usize>(entry & !1).ok();
            let list = core::iter::successors(Some(first), next).take_while(|&entry| entry != head);
            for entry in list.take(ROBUST_LIST_LIMIT as usize).chain([pending]) {
                let word = (entry & !1).wrapping_add(offset);
                if let Ok(value) = space.read::<u32>(word)
                    && value & FUTEX_TID_MASK == thread.tid
                    && space.write(word, &(value & HAS_WAITERS | OWNER_DIED)).is_ok()
                {
                    wake(word);
                }
            }
        }
        let word = thread.exit_word.get();
        if word != 0 && space.write(word, &0u32).is_ok() {
            wake(word);
        }
        self.futexes.cancel(thread);
        self.scheduler.remove(thread);
    }

    /// Lets a parent that is in `vfork` go on.
    pub fn release_parent(&self, child: &Process) {
        if child.holds_parent.take() {
            self.processes.get(child.parent.get()).inspect(|parent| parent.child_waiters.notify());
        }
    }

    /// Frees all that a process had, but for what its parent will ask.
    pub fn bury(&self, process: &Process, cause: ExitCause) {
        self.scheduler.threads_of(process).iter().for_each(|thread| self.end_thread(thread));
        process.files.close_all(|_| true);
        self.locks.release_process(process.pid);
        process.set_space(None);
        process.timers.take();
        self.timers.set(&process.alarms[0], [0, 0], 0);
        process.end_waiters.notify();
        for child in self.processes.matching(|child| child.parent.get() == process.pid) {
            child.parent.set(INIT);
            if matches!(child.unreported.get(), Some(Change::Ended(_))) {
                self.processes.remove(child.pid);
            }
        }
        self.release_parent(process);
        self.report(process, Change::Ended(cause));
    }
}
