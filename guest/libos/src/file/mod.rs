//! Open files of every kind, and the table of descriptors.

mod console;
mod device;
mod epoll;
mod event;
mod locks;
mod named_pipe;
mod node;
mod pipe;
mod process;
mod queue;
mod signal;
mod table;
mod timer;

use alloc::boxed::Box;
use alloc::rc::Rc;
use core::any::Any;
use core::cell::Cell;

pub use console::Console;
pub use device::DeviceFile;
pub use epoll::Epoll;
pub use event::EventCounter;
use linux_raw_sys::general::*;
pub use locks::{Lock, Locks, Owner};
pub use named_pipe::NamedPipe;
pub use node::NodeFile;
pub use pipe::pipe;
pub use process::ProcessFile;
pub use queue::{Reader, Writer, queue};
pub use signal::SignalFile;
pub use table::{Descriptors, Fd};
pub use timer::TimerFile;

use crate::fs::Metadata;
use crate::transfer::{Sink, Source};
use crate::wait::{Waiters, Waker};
use crate::{Errno, Result};

pub const READABLE: u32 = POLLIN | POLLRDNORM;
pub const WRITABLE: u32 = POLLOUT | POLLWRNORM;

/// No method blocks: one that would returns `EAGAIN`, and [`File::waiters`] tells when to retry.
pub trait File: Any {
    /// Reads what there is. Reading nothing without an error is the end of the file.
    fn read(&self, _to: &mut dyn Sink) -> Result<()> {
        Err(Errno::EINVAL)
    }

    /// Writes what fits, and fails if that is not all.
    fn write(&self, _from: &mut dyn Source) -> Result<()> {
        Err(Errno::EINVAL)
    }

    /// The `POLL` bits that hold now.
    fn readiness(&self) -> u32 {
        READABLE | WRITABLE
    }

    /// Absent for a file that is always ready.
    fn waiters(&self) -> Option<&Waiters> {
        None
    }

    /// Wakes `waker` when the file's readiness may have changed.
    fn subscribe(&self, waker: &Rc<Waker>) {
        self.waiters().inspect(|waiters| waiters.subscribe(waker));
    }

    /// The bytes that a read would find.
    fn unread(&self) -> Result<usize> {
        Err(Errno::ENOTTY)
    }

    /// A pipe's capacity, once it has been changed to hold the `wanted` bytes.
    fn pipe_size(&self, _wanted: Option<u32>) -> Result<usize> {
        Err(Errno::EBADF)
    }

    fn metadata(&self) -> Metadata;
}

/// What one `open` made. Duplicated descriptors share it.
pub struct OpenFile {
    flags: Cell<u32>,
    pub file: Box<dyn File>,
    /// Those who wait for a lock that it holds.
    closing: Waiters,
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.closing.notify();
        if let Some(file) = self.kind::<NodeFile>().filter(|_| self.is_writable()) {
            file.place.announce(IN_CLOSE_WRITE);
        }
    }
}

impl OpenFile {
    pub fn new(file: impl File, flags: u32) -> Rc<Self> {
        let kept = O_ACCMODE | O_APPEND | O_NONBLOCK | O_PATH | O_DIRECTORY | O_SYNC;
        Rc::new(Self {
            flags: Cell::new(flags & kept),
            file: Box::new(file),
            closing: Waiters::default(),
        })
    }

    pub fn flags(&self) -> u32 {
        self.flags.get()
    }

    /// Sets those of `flags` that can change after opening.
    pub fn set_flags(&self, flags: u32) {
        const CHANGEABLE: u32 = O_APPEND | O_NONBLOCK;
        self.flags.update(|old| old & !CHANGEABLE | flags & CHANGEABLE);
    }

    pub fn is_readable(&self) -> bool {
        matches!(self.flags() & (O_ACCMODE | O_PATH), O_RDONLY | O_RDWR)
    }

    pub fn is_writable(&self) -> bool {
        matches!(self.flags() & (O_ACCMODE | O_PATH), O_WRONLY | O_RDWR)
    }

    /// The file, if it is a `T`.
    pub fn kind<T: File>(&self) -> Option<&T> {
        (&*self.file as &dyn Any).downcast_ref()
    }

    pub fn read(&self, to: &mut dyn Sink) -> Result<()> {
        if self.is_readable() { self.file.read(to) } else { Err(Errno::EBADF) }
    }

    pub fn write(&self, from: &mut dyn Source) -> Result<()> {
        if !self.is_writable() {
            return Err(Errno::EBADF);
        }
        if let Some(file) = self.kind::<NodeFile>().filter(|_| self.flags() & O_APPEND != 0) {
            file.position.set(file.metadata().size);
        }
        self.file.write(from)
    }
}
