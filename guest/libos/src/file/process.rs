//! `pidfd`: a descriptor of a process, which is readable once that has ended.

use alloc::rc::Rc;

use super::{File, READABLE};
use crate::fs::{Kind, Metadata};
use crate::task::Process;
use crate::wait::Waiters;

pub struct ProcessFile(pub Rc<Process>);

impl File for ProcessFile {
    fn readiness(&self) -> u32 {
        if self.0.try_space().is_none() { READABLE } else { 0 }
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(&self.0.end_waiters)
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Anonymous, self)
    }
}
