//! The path's end of a connection in shared memory, as plain bytes. The other is a hostile guest's.

use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;

use quickmatch_abi::shm::connection::{self, ACCEPTED, Entry, FINISHED, Record, Side, Wake};
use quickmatch_ivshmem_device::{Heard, Mapping, Wire};
use quickmatch_protocol::{self as protocol, Share};

use super::super::desk::{Desk, Token};
use super::super::orders::Id;
use crate::span::{Shared, Span, Spans};

type End = connection::End<Shared>;

/// The most messages that one connection gives in a turn.
const BURST: usize = 256;

pub struct Outlet {
    end: End,
    memory: Rc<Mapping>,
    wire: Wire,
    /// The guest's first message, where its bytes are, and which of those are left.
    reading: Option<(Entry, Rc<Mapping>)>,
    /// How many more messages this turn may take.
    budget: usize,
    is_gone: bool,
    /// The guest has said that it has no more, and all of that has been read.
    is_drained: bool,
}

/// Why there is no more to read.
pub enum Ending {
    Finished,
    Broken,
}

impl Outlet {
    pub fn new(
        id: Id,
        (wire, share): (protocol::Wire<OwnedFd>, Share<OwnedFd>),
        desk: &Desk,
    ) -> io::Result<Self> {
        let memory = Rc::new(Mapping::new(share, 1)?);
        desk.watch(&wire.socket, Token::Line(id))?;
        desk.watch(&wire.own_bell, Token::Bell(id))?;
        let end = End::new(Shared(memory.clone()), Side::Caller);
        Ok(Self {
            end,
            memory,
            wire: Wire(wire),
            reading: None,
            budget: BURST,
            is_gone: false,
            is_drained: false,
        })
    }

    pub fn close(self, desk: &Desk) {
        desk.forget(&self.wire.0.socket);
        desk.forget(&self.wire.0.own_bell);
    }

    pub fn lose_guest(&mut self) {
        self.is_gone = true;
    }

    /// Begins a turn, and says whether the guest may have left anything for it.
    pub fn has_news(&mut self) -> bool {
        self.end.has_news() | (std::mem::replace(&mut self.budget, BURST) == 0)
    }

    /// Asks the guest to ring, and says whether it is too late for that.
    pub fn doze(&mut self) -> bool {
        self.end.doze();
        self.has_news()
    }

    pub fn rouse(&self) {
        self.end.rouse();
    }

    /// Says how many of `bytes` the guest had room for, unless it has broken the rules.
    pub fn write(&mut self, bytes: &mut [u8]) -> Option<usize> {
        let len = bytes.len().min(End::MAX_BYTES);
        if len == 0 || self.is_gone {
            return Some(len);
        }
        let record = Record::Bytes(len as u32);
        let Some(pieces) = self.end.reserve(record).ok()? else { return Some(0) };
        Spans::from_iter(pieces.map(|it| Span::of(&self.memory, it))).copy_from(&mut bytes.into());
        let wake = self.end.send(record);
        self.ring(wake);
        Some(len)
    }

    /// Tells the guest that the client has no more.
    pub fn finish(&mut self) {
        if self.end.states()[0] & FINISHED == 0 {
            let wake = self.end.announce(FINISHED);
            self.ring(wake);
        }
    }

    /// Whether the guest has had its whole say.
    pub fn has_finished(&self) -> bool {
        self.is_drained
    }

    /// Fills `room` from the guest's next message, if there is one.
    pub fn read(&mut self, room: &mut [u8]) -> Result<usize, Ending> {
        let next = self.reading.take().map_or_else(|| self.next(), |it| Ok(Some(it)))?;
        let Some((mut entry, memory)) = next else { return Ok(0) };
        let piece = &mut entry.pieces[usize::from(entry.pieces[0].is_empty())];
        let len = piece.len().min(room.len());
        Spans::from(room).copy_from(&mut [Span::of(&memory, piece.clone())].into_iter().collect());
        piece.start += len;
        if entry.pieces.iter().any(|it| !it.is_empty()) {
            self.reading = Some((entry, memory));
            return Ok(len);
        }
        let Wake(mut is_asleep) = self.end.consume(&entry);
        if let Record::Buffer(index, _) = entry.record {
            is_asleep |= self.end.put(index).0;
        }
        self.ring(Wake(is_asleep));
        Ok(len)
    }

    fn next(&mut self) -> Result<Option<(Entry, Rc<Mapping>)>, Ending> {
        let Some(budget) = self.budget.checked_sub(1) else { return Ok(None) };
        // This comes first: whatever was sent before it can then be seen.
        let state = self.end.states()[1];
        let Some(mut entry) = self.end.peek(None).or(Err(Ending::Broken))? else {
            // A guest with no listener finishes too.
            self.is_drained = !state & (ACCEPTED | FINISHED) == 0;
            return match (self.is_drained, self.is_gone) {
                (true, _) => Err(Ending::Finished),
                (false, true) => Err(Ending::Broken),
                (false, false) => Ok(None),
            };
        };
        self.budget = budget;
        let Record::Region(chunks, len) = entry.record else {
            return Ok(Some((entry, self.memory.clone())));
        };
        // A guest passes a region before it says so.
        let Heard::Region(share) = self.wire.hear() else { return Err(Ending::Broken) };
        entry.pieces[0] = 0..len as usize;
        Ok(Some((entry, Mapping::new(share, chunks).or(Err(Ending::Broken))?.into())))
    }

    fn ring(&self, Wake(is_asleep): Wake) {
        if is_asleep {
            self.wire.ring();
        }
    }
}
