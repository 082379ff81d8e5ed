//! This guest's end of a connection, as a stream of bytes.

use alloc::rc::Rc;
use core::cell::{Cell, RefCell, RefMut};
use core::ops::Range;
use core::sync::atomic::AtomicU64;

use linux_raw_sys::general::{POLLERR, POLLHUP, POLLRDHUP};
use quickmatch_abi::shm::connection::{
    self, ACCEPTED, Broken, DEAF, Entry, FINISHED, Pieces, Record, Side,
};
use quickmatch_abi::shm::device::{CHUNK, Command, Line, memory_of};

use super::Exchange;
use crate::file::{READABLE, WRITABLE};
use crate::net::{Conduit, Rights};
use crate::transfer::{Sink, Source};
use crate::wait::Waiters;
use crate::{Errno, Result};

pub(super) type End = connection::End<&'static [AtomicU64]>;

/// How long a guest polls before it sleeps. It covers the answer of a peer that had to be woken.
const PATIENCE_NS: u64 = 100_000;

/// The most that a program may make that.
const MAX_PATIENCE_NS: u64 = 10_000_000;

/// The most records that one call reads, since a peer could keep up with it for ever.
const MAX_RECORDS: usize = 1024;

pub struct Connection {
    pub(super) exchange: Rc<Exchange>,
    pub(super) side: Side,
    pub waiters: Rc<Waiters>,
    pub(super) patience_ns: Cell<u64>,
    /// Absent until the host has answered.
    attached: RefCell<Option<Attached>>,
    /// Why it could not be made, until the program has been told.
    refusal: Cell<Option<Errno>>,
    is_refused: Cell<bool>,
}

pub(super) struct Attached {
    pub line: Line,
    pub end: End,
    /// How much of the first record has been read.
    pub taken: usize,
    /// A bit for each note that the program has. Absent until it has been lent any memory.
    pub notes: Option<u32>,
    /// What was true at the last look.
    was_present: bool,
    is_broken: bool,
    has_stopped_reading: bool,
    has_been_reset: bool,
}

impl Attached {
    /// From the first breach of the rules on, nothing more is read or sent.
    pub fn check<T>(&mut self, step: impl FnOnce(&mut End) -> Result<T, Broken>) -> Result<T> {
        let result = if self.is_broken { Err(Broken) } else { step(&mut self.end) };
        self.is_broken = result.is_err();
        result.or(Err(Errno::EPROTO))
    }

    /// Offsets in the aperture.
    pub fn locate(&self, offsets: Range<usize>) -> Range<usize> {
        memory_of(self.line) + offsets.start..memory_of(self.line) + offsets.end
    }
}

impl Connection {
    pub fn new(exchange: &Rc<Exchange>, side: Side, waiters: Rc<Waiters>) -> Rc<Self> {
        let (attached, refusal, is_refused) = Default::default();
        let (exchange, patience_ns) = (exchange.clone(), Cell::new(PATIENCE_NS));
        Rc::new(Self { exchange, side, waiters, patience_ns, attached, refusal, is_refused })
    }

    pub(super) fn attach(self: &Rc<Self>, line: Line) {
        let end = End::new(self.exchange.device.memory(line), self.side);
        let (taken, notes, is_broken, has_stopped_reading, has_been_reset) = Default::default();
        self.attached.replace(Some(Attached {
            line,
            end,
            taken,
            notes,
            was_present: true,
            is_broken,
            has_stopped_reading,
            has_been_reset,
        }));
        self.exchange.connections.borrow_mut().push(Rc::downgrade(self));
    }

    pub(super) fn refuse(&self, errno: Errno) {
        self.refusal.set(Some(errno));
        self.is_refused.set(true);
        self.waiters.notify();
    }

    /// Tells the caller that there is a listener.
    pub fn accept(&self) {
        self.announce(ACCEPTED);
    }

    /// Sets how long to poll, as `SO_BUSY_POLL` does.
    pub fn set_patience(&self, microseconds: u32) {
        self.patience_ns.set((u64::from(microseconds) * 1000).min(MAX_PATIENCE_NS));
    }

    pub(super) fn look(&self) -> bool {
        let Some(it) = &mut *self.attached.borrow_mut() else { return false };
        let is_present = self.exchange.device.is_present(it.line);
        let has_gone = core::mem::replace(&mut it.was_present, is_present) && !is_present;
        if has_gone && !is_accepted(it) {
            self.refuse(Errno::ECONNREFUSED);
        }
        let has_news = it.end.has_news() || has_gone;
        has_news.then(|| self.waiters.notify()).is_some()
    }

    pub(super) fn doze(&self) {
        self.attached.borrow().iter().for_each(|it| it.end.doze());
    }

    pub(super) fn rouse(&self) {
        self.attached.borrow().iter().for_each(|it| it.end.rouse());
    }

    fn announce(&self, bits: u64) {
        if let Some(it) = &mut *self.attached.borrow_mut() {
            self.exchange.ring(it.line, it.end.announce(bits));
        }
    }

    /// Its line, once it has been accepted.
    pub(super) fn open(&self) -> Result<RefMut<'_, Attached>> {
        let accepted = RefMut::filter_map(self.attached.borrow_mut(), |it| {
            it.as_mut().filter(|it| is_accepted(it))
        });
        accepted.map_err(|_| match self.is_refused.get() {
            true => self.refusal.take().unwrap_or(Errno::ENOTCONN),
            false => Errno::EAGAIN,
        })
    }

    /// The first record, or `None` at the end of the stream.
    pub(super) fn front(&self, it: &mut Attached) -> Result<Option<Entry>> {
        // These come first: whatever was sent before them can then be seen.
        let has_finished = it.end.states()[1] & FINISHED != 0 || it.has_stopped_reading;
        let is_present = self.exchange.device.is_present(it.line);
        match it.check(|end| end.peek(None))? {
            None if !has_finished => {
                Err(if is_present { Errno::EAGAIN } else { Errno::ECONNRESET })
            }
            front => Ok(front),
        }
    }

    /// Is done with the first record. Any buffer in it goes home.
    pub(super) fn discard(&self, it: &mut Attached, first: &Entry) {
        let mut wake = it.end.consume(first);
        if let Record::Buffer(index, _) = first.record {
            wake.0 |= it.end.put(index).0;
        }
        it.taken = 0;
        self.exchange.ring(it.line, wake);
    }

    /// Room for a record.
    pub(super) fn reserve(&self, it: &mut Attached, record: Record) -> Result<Pieces> {
        self.check_writable(it)?;
        it.check(|end| end.reserve(record))?.ok_or(Errno::EAGAIN)
    }

    /// As in TCP, the first write to a peer that has gone raises no `SIGPIPE`.
    pub(super) fn check_writable(&self, it: &mut Attached) -> Result<()> {
        match (it.end.states()[0] & FINISHED, self.is_heard(it)) {
            (0, true) => Ok(()),
            (0, false) if !core::mem::replace(&mut it.has_been_reset, true) => {
                Err(Errno::ECONNRESET)
            }
            _ => Err(Errno::EPIPE),
        }
    }

    fn is_heard(&self, it: &Attached) -> bool {
        it.end.states()[1] & DEAF == 0 && self.exchange.device.is_present(it.line)
    }

    /// Sends `len` bytes as one record.
    pub(super) fn write(&self, it: &mut Attached, from: &mut dyn Source, len: usize) -> Result<()> {
        let (device, record) = (self.exchange.device, Record::Bytes(len as u32));
        for piece in self.reserve(it, record)?.into_iter().filter(|it| !it.is_empty()) {
            device.machine.write_shared(it.locate(piece), &mut |bytes| from.take(bytes))?;
        }
        self.exchange.ring(it.line, it.end.send(record));
        Ok(())
    }

    /// Copies out what fits of a record's bytes from `skipped` on, and says how far that got.
    pub(super) fn read(
        &self,
        it: &Attached,
        entry: &Entry,
        skipped: usize,
        to: &mut dyn Sink,
    ) -> Result<usize> {
        let (mut skip, mut done) = (skipped, skipped);
        for piece in &entry.pieces {
            let start = piece.start + skip.min(piece.len());
            let len = (piece.end - start).min(to.room());
            if len > 0 {
                self.exchange
                    .device
                    .machine
                    .read_shared(it.locate(start..start + len), &mut |bytes| to.put(bytes))?;
            }
            (skip, done) = (skip.saturating_sub(piece.len()), done + len);
        }
        Ok(done)
    }
}

fn is_accepted(it: &Attached) -> bool {
    it.end.states().iter().any(|state| state & ACCEPTED != 0)
}

impl Conduit for Connection {
    fn is_connecting(&self) -> bool {
        !self.is_refused.get() && !self.is_up()
    }

    fn is_up(&self) -> bool {
        self.attached.borrow().as_ref().is_some_and(is_accepted)
    }

    fn take_error(&self) -> Option<Errno> {
        self.refusal.take()
    }

    fn receive(&self, to: &mut dyn Sink, peek: bool) -> Result<Rights> {
        let it = &mut *self.open()?;
        let mut next = if to.room() == 0 { None } else { self.front(it)? };
        if let Some(Entry { record: Record::Region(..), .. }) = next {
            return Err(Errno::EBADMSG);
        }
        let mut skipped = it.taken;
        for _ in 0..MAX_RECORDS {
            let Some(entry) = next.filter(|it| !matches!(it.record, Record::Region(..))) else {
                break;
            };
            let done = self.read(it, &entry, core::mem::take(&mut skipped), to)?;
            match (peek, done < entry.record.bytes()) {
                (true, _) => {}
                (false, true) => it.taken = done,
                (false, false) => self.discard(it, &entry),
            }
            let at = peek.then_some(entry.next);
            next = if to.room() == 0 { None } else { it.check(|end| end.peek(at)).unwrap_or(None) };
        }
        Ok(Rights::new())
    }

    fn send(&self, from: &mut dyn Source, _: Rights) -> Result<()> {
        let it = &mut *self.open()?;
        while let len @ 1.. = from.left().min(End::MAX_BYTES) {
            self.write(it, from, len)?;
        }
        Ok(())
    }

    fn shutdown(&self, reading: bool, writing: bool) {
        self.attached.borrow_mut().iter_mut().for_each(|it| it.has_stopped_reading |= reading);
        writing.then(|| self.announce(FINISHED));
        self.waiters.notify();
    }

    fn readiness(&self) -> u32 {
        const OVER: u32 = READABLE | WRITABLE | POLLRDHUP | POLLHUP;
        let bits = |on, bits| if on { bits } else { 0 };
        let mut attached = self.attached.borrow_mut();
        let Some(it) = attached.as_mut().filter(|it| is_accepted(it)) else {
            return bits(self.is_refused.get(), OVER) | bits(self.refusal.get().is_some(), POLLERR);
        };
        let [has_finished, peer_has_finished] = it.end.states().map(|state| state & FINISHED != 0);
        let room = it.check(|end| end.reserve(Record::Bytes(End::MAX_BYTES as u32)));
        match (self.front(it), room) {
            (Err(Errno::ECONNRESET | Errno::EPROTO), _) | (_, Err(_)) => OVER | POLLERR,
            (front, Ok(room)) => {
                bits(front.is_ok(), READABLE)
                    | bits(
                        room.is_some() && !it.end.is_starved()
                            || has_finished
                            || !self.is_heard(it),
                        WRITABLE,
                    )
                    | bits(peer_has_finished, POLLRDHUP)
                    | bits(peer_has_finished && has_finished, POLLHUP)
            }
        }
    }

    fn unread(&self) -> usize {
        let attached = self.attached.borrow();
        let Some(Attached { end, taken, .. }) = &*attached else { return 0 };
        let peek = |at| end.peek(at).ok().flatten();
        let entries = core::iter::successors(peek(None), |entry| peek(Some(entry.next)));
        entries.take(MAX_RECORDS).map(|it| it.record.bytes()).sum::<usize>().saturating_sub(*taken)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let Some(mut it) = self.attached.take() else { return };
        let Exchange { device, physical, connections, .. } = &*self.exchange;
        connections.borrow_mut().retain(|it| it.strong_count() > 0);
        it.notes.inspect(|_| physical.reclaim(it.locate(0..CHUNK)));
        // The line's end wakes the peer.
        _ = it.end.announce(FINISHED | DEAF);
        _ = device.command(Command::Release(it.line));
    }
}
