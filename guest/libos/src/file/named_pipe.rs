//! Named pipes.

use alloc::rc::{Rc, Weak};
use core::cell::{Cell, RefCell};

use super::{File, Reader, Writer, pipe};
use crate::fs::Metadata;
use crate::transfer::{Sink, Source};
use crate::wait::{Waiters, Waker};
use crate::{Errno, Result};

type Ends = (Option<Rc<Reader>>, Option<Rc<Writer>>);

/// The pipe behind a name. Its openers share one pair of ends, which lasts while any has it open.
#[derive(Default)]
pub struct NamedPipe {
    reader: RefCell<Weak<Reader>>,
    writer: RefCell<Weak<Writer>>,
    /// The end that nobody has yet opened, of a pipe whose other end is open.
    spare: RefCell<Ends>,
    /// Those who wait in `open` for the other end.
    pub waiters: Waiters,
    /// How many threads wait so, to read and to write.
    pub waiting: [Cell<usize>; 2],
}

/// An open named pipe.
pub struct PipeEnds(Option<Rc<Reader>>, Option<Rc<Writer>>, Metadata);

impl NamedPipe {
    /// Whether anyone has it open to read, and to write, or is waiting to.
    pub fn users(&self) -> [bool; 2] {
        let spare = self.spare.borrow();
        let reads = spare.0.is_none() && self.reader.borrow().strong_count() > 0;
        let writes = spare.1.is_none() && self.writer.borrow().strong_count() > 0;
        [reads || self.waiting[0].get() > 0, writes || self.waiting[1].get() > 0]
    }

    pub fn open(&self, [reads, writes]: [bool; 2], metadata: Metadata) -> PipeEnds {
        let ends = (self.reader.borrow().upgrade(), self.writer.borrow().upgrade());
        let is_usable = (!reads || ends.0.is_some()) && (!writes || ends.1.is_some());
        let mut spare = self.spare.borrow_mut();
        let (reader, writer) = if is_usable {
            ends
        } else {
            let (reader, writer) = pipe();
            let (reader, writer) = (Rc::new(reader), Rc::new(writer));
            self.reader.replace(Rc::downgrade(&reader));
            self.writer.replace(Rc::downgrade(&writer));
            *spare = (Some(reader), Some(writer));
            spare.clone()
        };
        spare.0.take_if(|_| reads);
        spare.1.take_if(|_| writes);
        self.waiters.notify();
        PipeEnds(reader.filter(|_| reads), writer.filter(|_| writes), metadata)
    }
}

impl PipeEnds {
    fn ends(&self) -> impl Iterator<Item = &dyn File> {
        let reader = self.0.as_deref().map(|end| end as &dyn File);
        reader.into_iter().chain(self.1.as_deref().map(|end| end as &dyn File))
    }
}

impl File for PipeEnds {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        self.0.as_ref().ok_or(Errno::EBADF)?.read(to)
    }

    fn write(&self, from: &mut dyn Source) -> Result<()> {
        self.1.as_ref().ok_or(Errno::EBADF)?.write(from)
    }

    fn readiness(&self) -> u32 {
        self.ends().fold(0, |bits, end| bits | end.readiness())
    }

    fn waiters(&self) -> Option<&Waiters> {
        self.ends().next()?.waiters()
    }

    fn subscribe(&self, waker: &Rc<Waker>) {
        self.ends().for_each(|end| end.subscribe(waker));
    }

    fn unread(&self) -> Result<usize> {
        self.ends().next().ok_or(Errno::EBADF)?.unread()
    }

    fn pipe_size(&self, wanted: Option<u32>) -> Result<usize> {
        self.ends().next().ok_or(Errno::EBADF)?.pipe_size(wanted)
    }

    fn metadata(&self) -> Metadata {
        self.2
    }
}
