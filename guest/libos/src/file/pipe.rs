//! Pipes.

use alloc::rc::Rc;

use linux_raw_sys::general::{POLLERR, POLLHUP};

use super::{File, READABLE, Reader, WRITABLE, Writer, queue};
use crate::Result;
use crate::fs::{Kind, Metadata};
use crate::transfer::{Sink, Source};
use crate::wait::Waiters;

pub const PIPE_CAPACITY: usize = 64 * 1024;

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

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Pipe, self)
    }
}
