//! `signalfd`.

use alloc::rc::{Rc, Weak};
use core::cell::Cell;

use super::{File, READABLE};
use crate::fs::{Kind, Metadata};
use crate::kernel::Kernel;
use crate::task::Thread;
use crate::task::signal::{Info, SignalSet};
use crate::transfer::Sink;
use crate::wait::Waiters;
use crate::{Errno, Result};

/// It reads the signals of whichever thread asks. A blocked signal wakes that thread by itself.
pub struct SignalFile {
    kernel: Weak<Kernel>,
    pub wanted: Cell<SignalSet>,
    /// What was pending at the last look, from which epoll's edges are counted.
    seen: Cell<SignalSet>,
    waiters: Waiters,
}

impl SignalFile {
    pub fn new(kernel: &Rc<Kernel>, wanted: SignalSet) -> Self {
        let (kernel, wanted) = (Rc::downgrade(kernel), Cell::new(wanted));
        Self { kernel, wanted, seen: Cell::default(), waiters: Waiters::default() }
    }

    fn reader(&self) -> Option<Rc<Thread>> {
        self.kernel.upgrade()?.scheduler.running()
    }

    fn pending(&self) -> SignalSet {
        let all = self.reader().map(|thread| thread.pending_signals()).unwrap_or_default();
        all.without(self.wanted.get().complement())
    }
}

impl File for SignalFile {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        let reader =
            self.reader().filter(|_| to.room() >= size_of::<Info>()).ok_or(Errno::EINVAL)?;
        let mut result = Err(Errno::EAGAIN);
        while to.room() >= size_of::<Info>()
            && let Some(info) = reader.take_signal(self.wanted.get().complement())
        {
            self.seen.take();
            to.put(&info.to_record())?;
            result = Ok(());
        }
        result
    }

    fn readiness(&self) -> u32 {
        if self.pending().first().is_some() { READABLE } else { 0 }
    }

    fn waiters(&self) -> Option<&Waiters> {
        let pending = self.pending();
        if pending.without(self.seen.replace(pending)).first().is_some() {
            self.waiters.notify();
        }
        Some(&self.waiters)
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Anonymous, self)
    }
}
