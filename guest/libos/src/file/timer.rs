//! `timerfd`.

use alloc::rc::Rc;

use super::{File, READABLE};
use crate::fs::{Kind, Metadata};
use crate::task::Timer;
use crate::transfer::Sink;
use crate::wait::Waiters;
use crate::{Errno, Result};

pub struct TimerFile(pub Rc<Timer>);

impl File for TimerFile {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        match self.0.expirations.get() {
            _ if to.room() < size_of::<u64>() => Err(Errno::EINVAL),
            0 => Err(Errno::EAGAIN),
            count => to.put(&count.to_le_bytes()).map(|()| self.0.expirations.set(0)),
        }
    }

    fn readiness(&self) -> u32 {
        if self.0.expirations.get() > 0 { READABLE } else { 0 }
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(&self.0.waiters)
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Anonymous, self)
    }
}
