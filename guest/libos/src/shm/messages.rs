//! A connection's messages: buffers and regions, which are passed and not copied.
//!
//! Where keys guard the kernel, the program can reach a buffer only while it has it. That costs a
//! change of page tables each way, so a small message is copied through a note. With no keys
//! nothing could keep the program out, and it is lent the connection's memory whole.

use core::ops::Range;

use quickmatch_abi::shm::connection::*;
use quickmatch_abi::shm::device::{CHUNK, memory_of};

use super::Connection;
use super::connection::Attached;
use crate::machine::LENT;
use crate::memory::{AddressSpace, Buffers, page_ceil};
use crate::{Errno, Result};

/// With no keys, the longest message that is quicker to copy: it is on its record's cache line.
const TINY: usize = 56;

/// What has been received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    End,
    /// An address, and a length.
    Buffer(usize, usize),
    Region {
        address: usize,
        len: usize,
        is_shared: bool,
    },
}

/// What the program has.
#[derive(Clone, Copy)]
enum Loan {
    Note(u8),
    Buffer(u8),
}

impl Connection {
    /// The address of room for `len` bytes.
    pub fn get(&self, len: usize) -> Result<usize> {
        let it = &mut *self.open()?;
        let small = if self.exchange.physical.has_keys { NOTE_SIZE } else { TINY };
        match len {
            0 => return Err(Errno::EINVAL),
            _ if len > BUFFER_SIZE => return Err(Errno::EMSGSIZE),
            _ => self.begin_lending(it)?,
        }
        if len <= small
            && let Ok(note) = self.take_note(it)
        {
            return Ok(self.address(it, note));
        }
        let Some(index) = it.end.get() else {
            return self.check_writable(it).and(Err(Errno::EAGAIN));
        };
        self.lend(it, index, len)
    }

    pub fn put(&self, address: usize) -> Result<()> {
        let it = &mut *self.open()?;
        self.find(it, address).map(|loan| self.give_back(it, loan))
    }

    /// Sends the first `len` bytes of what [`Self::get`] or [`Self::next`] gave. After an error the
    /// program still has it.
    pub fn send_buffer(&self, space: &AddressSpace, address: usize, len: usize) -> Result<()> {
        let it = &mut *self.open()?;
        match (self.find(it, address)?, len) {
            (note @ Loan::Note(_), 1..=NOTE_SIZE) => {
                self.write(it, &mut Buffers::one(space, address, len), len)?;
                self.give_back(it, note);
            }
            (Loan::Buffer(index), 1..=BUFFER_SIZE) => {
                let record = Record::Buffer(index, len as u32);
                self.reserve(it, record)?;
                self.reclaim(it, index);
                self.exchange.ring(it.line, it.end.send(record));
            }
            _ => return Err(Errno::EINVAL),
        }
        Ok(())
    }

    /// Sends the first `len` bytes of a region. If the program `keeps` it, nobody can write it again.
    pub fn send_region(&self, address: usize, len: usize, keeps: bool) -> Result<()> {
        let (it, regions) = (&mut *self.open()?, &self.exchange.regions);
        let region = regions.at(address)?;
        if !(1..=usize::from(region.chunks) * CHUNK).contains(&len) {
            return Err(Errno::EINVAL);
        }
        let record = Record::Region(region.chunks, len as u32);
        self.reserve(it, record)?;
        regions.pass(region, it.line, keeps, || self.exchange.ring(it.line, it.end.send(record)))
    }

    /// Takes the next message. What a socket wrote comes in pieces of up to a note.
    pub fn next(&self, space: &AddressSpace) -> Result<Message> {
        let (it, exchange) = (&mut *self.open()?, &self.exchange);
        let Some(entry) = self.front(it)? else { return Ok(Message::End) };
        let len = entry.record.bytes();
        let consume = |it: &mut Attached| self.exchange.ring(it.line, it.end.consume(&entry));
        match entry.record {
            Record::Region(chunks, _) => {
                let region =
                    exchange.regions.take(it.line, exchange.regions.place(chunks)?, chunks);
                consume(it);
                let region = region.or(Err(Errno::EPROTO))?;
                Ok(Message::Region { address: region.address(), len, is_shared: region.is_shared })
            }
            Record::Buffer(index, _) if it.taken == 0 => {
                self.begin_lending(it)?;
                consume(it);
                self.lend(it, index, len).map(|address| Message::Buffer(address, len))
            }
            Record::Bytes(_) | Record::Buffer(..) => {
                self.begin_lending(it)?;
                let note = self.take_note(it)?;
                let mut to = Buffers::one(space, self.address(it, note), NOTE_SIZE);
                match self.read(it, &entry, it.taken, &mut to)? {
                    done if done < len => it.taken = done,
                    _ => self.discard(it, &entry),
                }
                Ok(Message::Buffer(self.address(it, note), to.done()))
            }
        }
    }

    fn begin_lending(&self, it: &mut Attached) -> Result<()> {
        if it.notes.is_none() {
            let physical = &self.exchange.physical;
            let notes = note_at(self.side, 0)..note_at(self.side, NOTES);
            physical.lend(it.locate(if physical.has_keys { notes } else { 0..CHUNK }), true)?;
            it.notes = Some(0);
        }
        Ok(())
    }

    fn take_note(&self, it: &mut Attached) -> Result<Loan> {
        let notes = it.notes.get_or_insert(0);
        let index =
            Some(notes.trailing_ones() as u8).filter(|&it| it < NOTES).ok_or(Errno::ENOBUFS)?;
        *notes |= 1 << index;
        Ok(Loan::Note(index))
    }

    /// It cannot fail once the notes are lent, since they have the same page table.
    fn lend(&self, it: &Attached, index: u8, len: usize) -> Result<usize> {
        if self.exchange.physical.has_keys {
            self.exchange.physical.lend(it.locate(buffer(index, page_ceil(len))), true)?;
        }
        Ok(self.address(it, Loan::Buffer(index)))
    }

    fn reclaim(&self, it: &Attached, index: u8) {
        if self.exchange.physical.has_keys {
            self.exchange.physical.reclaim(it.locate(buffer(index, BUFFER_SIZE)));
        }
    }

    fn give_back(&self, it: &mut Attached, loan: Loan) {
        match loan {
            Loan::Note(index) => it.notes = it.notes.map(|notes| notes & !(1 << index)),
            Loan::Buffer(index) => {
                self.reclaim(it, index);
                self.exchange.ring(it.line, it.end.put(index));
            }
        }
    }

    fn address(&self, it: &Attached, loan: Loan) -> usize {
        let offset = match loan {
            Loan::Note(index) => note_at(self.side, index),
            Loan::Buffer(index) => buffer_at(index),
        };
        LENT.start + memory_of(it.line) + offset
    }

    fn find(&self, it: &Attached, address: usize) -> Result<Loan> {
        let index = |first, size: usize| {
            (address.wrapping_sub(self.address(it, first)) / size).min(u8::MAX.into()) as u8
        };
        let (note, buffer) = (index(Loan::Note(0), NOTE_SIZE), index(Loan::Buffer(0), BUFFER_SIZE));
        let loan = match it.notes {
            Some(notes) if note < NOTES && notes & 1 << note != 0 => Some(Loan::Note(note)),
            _ => it.end.holds(buffer).then_some(Loan::Buffer(buffer)),
        };
        loan.filter(|&loan| self.address(it, loan) == address).ok_or(Errno::EINVAL)
    }
}

fn buffer(index: u8, len: usize) -> Range<usize> {
    buffer_at(index)..buffer_at(index) + len
}
