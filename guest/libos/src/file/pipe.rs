//! Pipes.

use alloc::rc::Rc;

use linux_raw_sys::general::{POLLERR, POLLHUP};

use super::{File, READABLE, Reader, WRITABLE, Writer, queue};
use crate::fs::{Kind, Metadata};
use crate::memory::PAGE_SIZE;
use crate::transfer::{Sink, Source};
use crate::wait::Waiters;
use crate::{Errno, Result};

const PIPE_CAPACITY: usize = 64 * 1024;

/// The most that Linux lets a user without privilege ask for.
const MAX_CAPACITY: usize = 1024 * 1024;

fn capacity_for(wanted: u32) -> Result<usize> {
    let capacity = (wanted as usize).max(PAGE_SIZE).next_power_of_two();
    if capacity <= MAX_CAPACITY { Ok(capacity) } else { Err(Errno::EPERM) }
}

/// The reading and the writing end of a new pipe.
pub fn pipe() -> (Reader, Writer) {
    queue(PIPE_CAPACITY, Rc::default(), Rc::default())
}

impl File for Reader {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        Reader::read(self, to)
    }

    fn readiness(&self) -> u32 {
        (if self.len() > 0 { READABLE } else { 0 }) | if self.is_closed() { POLLHUP } else { 0 }
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(Reader::waiters(self))
    }

    fn unread(&self) -> Result<usize> {
        Ok(self.len())
    }

    fn pipe_size(&self, wanted: Option<u32>) -> Result<usize> {
        self.resize(wanted.map(capacity_for).transpose()?)
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Pipe, self)
    }
}

impl File for Writer {
    fn write(&self, from: &mut dyn Source) -> Result<()> {
        Writer::write(self, from)
    }

    fn readiness(&self) -> u32 {
        (if self.has_room() { WRITABLE } else { 0 }) | if self.is_closed() { POLLERR } else { 0 }
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(Writer::waiters(self))
    }

    fn unread(&self) -> Result<usize> {
        Ok(Writer::unread(self))
    }

    fn pipe_size(&self, wanted: Option<u32>) -> Result<usize> {
        self.resize(wanted.map(capacity_for).transpose()?)
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Pipe, self)
    }
}
