//! A bounded queue of bytes: a pipe, or one direction of a socket.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use crate::transfer::{Sink, Source};
use crate::wait::Waiters;
use crate::{Errno, Result};

/// A write of up to this size is never split, and a queue with less room is not writable.
const ATOMIC_WRITE: usize = 4096;

/// An emptied queue keeps a buffer up to this size.
const KEPT_BUFFER: usize = 16 * 1024;

struct Queue {
    bytes: RefCell<Vec<u8>>,
    /// How many of `bytes` have been read.
    head: Cell<usize>,
    /// How many bytes have ever been written.
    written: Cell<u64>,
    capacity: Cell<usize>,
    reading: Cell<bool>,
    writing: Cell<bool>,
    readers: Rc<Waiters>,
    writers: Rc<Waiters>,
}

impl Queue {
    fn len(&self) -> usize {
        self.bytes.borrow().len() - self.head.get()
    }

    fn room(&self) -> usize {
        self.capacity.get() - self.len()
    }

    fn resize(&self, capacity: Option<usize>) -> Result<usize> {
        if let Some(capacity) = capacity {
            if capacity < self.len() {
                return Err(Errno::EBUSY);
            }
            self.capacity.set(capacity);
            self.writers.notify();
        }
        Ok(self.capacity.get())
    }

    fn shut(&self, end: &Cell<bool>) {
        if end.replace(false) {
            self.readers.notify();
            self.writers.notify();
        }
    }
}

pub struct Reader(Rc<Queue>);
pub struct Writer(Rc<Queue>);

pub fn queue(capacity: usize, readers: Rc<Waiters>, writers: Rc<Waiters>) -> (Reader, Writer) {
    let queue = Rc::new(Queue {
        bytes: RefCell::default(),
        head: Cell::new(0),
        written: Cell::new(0),
        capacity: Cell::new(capacity),
        reading: Cell::new(true),
        writing: Cell::new(true),
        readers,
        writers,
    });
    (Reader(queue.clone()), Writer(queue))
}

impl Reader {
    /// Copies out what is queued, and says how much.
    pub fn peek(&self, to: &mut dyn Sink) -> Result<usize> {
        let len = self.len().min(to.room());
        if self.len() == 0 && to.room() > 0 && !self.is_closed() {
            return Err(Errno::EAGAIN);
        }
        to.put(&self.0.bytes.borrow()[self.0.head.get()..][..len]).and(Ok(len))
    }

    pub fn read(&self, to: &mut dyn Sink) -> Result<()> {
        let queue = &self.0;
        let was_full = queue.room() < ATOMIC_WRITE;
        queue.head.set(queue.head.get() + self.peek(to)?);
        if queue.len() == 0 {
            let mut bytes = queue.bytes.borrow_mut();
            bytes.clear();
            bytes.shrink_to(KEPT_BUFFER);
            queue.head.set(0);
        }
        if was_full || queue.len() == 0 {
            queue.writers.notify();
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// How many bytes have ever been read.
    pub fn position(&self) -> u64 {
        self.0.written.get() - self.len() as u64
    }

    /// Whether nothing more can arrive.
    pub fn is_closed(&self) -> bool {
        !(self.0.writing.get() && self.0.reading.get())
    }

    pub fn close(&self) {
        self.0.shut(&self.0.reading);
    }

    pub fn waiters(&self) -> &Waiters {
        &self.0.readers
    }

    /// Sets the capacity if one is given, and returns it.
    pub fn resize(&self, capacity: Option<usize>) -> Result<usize> {
        self.0.resize(capacity)
    }
}

impl Writer {
    pub fn write(&self, from: &mut dyn Source) -> Result<()> {
        let queue = &self.0;
        if self.is_closed() {
            return Err(Errno::EPIPE);
        }
        if queue.room() < from.left().min(ATOMIC_WRITE) {
            return Err(Errno::EAGAIN);
        }
        let len = from.left().min(queue.room());
        let mut bytes = queue.bytes.borrow_mut();
        if bytes.len() + len > queue.capacity.get() {
            bytes.drain(..queue.head.take());
        }
        let start = bytes.len();
        bytes.resize(start + len, 0);
        from.take(&mut bytes[start..]).inspect_err(|_| bytes.truncate(start))?;
        queue.written.update(|written| written + len as u64);
        queue.readers.notify();
        if from.left() == 0 { Ok(()) } else { Err(Errno::EAGAIN) }
    }

    pub fn position(&self) -> u64 {
        self.0.written.get()
    }

    pub fn unread(&self) -> usize {
        self.0.len()
    }

    pub fn has_room(&self) -> bool {
        self.0.room() >= ATOMIC_WRITE
    }

    /// Whether nothing more can be written.
    pub fn is_closed(&self) -> bool {
        !(self.0.writing.get() && self.0.reading.get())
    }

    /// Whether it was this end that closed.
    pub fn has_finished(&self) -> bool {
        !self.0.writing.get()
    }

    pub fn close(&self) {
        self.0.shut(&self.0.writing);
    }

    pub fn waiters(&self) -> &Waiters {
        &self.0.writers
    }

    /// Sets the capacity if one is given, and returns it.
    pub fn resize(&self, capacity: Option<usize>) -> Result<usize> {
        self.0.resize(capacity)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.close();
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::simulator::seeded())]

        #[test]
        fn bytes_come_out_once_and_in_order(
            steps in prop::collection::vec((0..12_000usize, 0..12_000usize), 0..20),
        ) {
            let (reader, writer) = queue(16_384, Rc::default(), Rc::default());
            let (mut sent, mut received) = (Vec::<u8>::new(), Vec::new());
            for (write, read) in steps {
                let bytes: Vec<u8> = (sent.len()..).map(|n| (n % 251) as u8).take(write).collect();
                let mut source = &bytes[..];
                let whole = writer.write(&mut source).is_ok();
                prop_assert_eq!(whole, source.is_empty());
                prop_assert!(write > ATOMIC_WRITE || whole || source.len() == write);
                prop_assert!(reader.len() <= 16_384);
                sent.extend(&bytes[..write - source.len()]);

                let mut buffer = vec![0; read.min(reader.len())];
                reader.read(&mut &mut buffer[..]).unwrap();
                received.extend(buffer);
            }
            drop(writer);
            reader.read(&mut received).unwrap();
            prop_assert_eq!(sent, received);
        }
    }
}
