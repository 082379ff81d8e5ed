//! What one end does to the rings and the buffers.

#[cfg(test)]
mod tests;

use core::ops::Range;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use super::words::{CONSUMED, PRODUCED, RETURNED, SIDE_WORDS, STATE, WAITING, Words};
use super::{BUFFERS, FIRST_RING, RING_SIZE, Record, Side, buffer_at};
use crate::shm::device::MAX_WAITING;

/// Bits of [`WAITING`].
const FOR_NEWS: u64 = 1;
const FOR_ROOM: u64 = 2;

/// The size of a record's word.
const HEADER: u32 = 8;

/// The other end has broken the rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Broken;

/// Whether the other end is asleep, and its doorbell must be rung.
#[must_use]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Wake(pub bool);

/// A place in the ring that an end reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor(u32);

/// Offsets of bytes in the connection's memory. The second range follows where a ring wraps.
pub type Pieces = [Range<usize>; 2];

/// A record that has been checked.
#[derive(Clone, Debug)]
pub struct Entry {
    /// The record.
    pub record: Record,
    /// Its bytes. A region has none here.
    pub pieces: Pieces,
    /// Where the next one starts.
    pub next: Cursor,
}

/// One end's own knowledge of a connection whose rings hold `RING` bytes.
pub struct End<W, const RING: u32 = RING_SIZE> {
    words: W,
    own: usize,
    other: usize,
    produced: u32,
    /// The other end is known to have no use for anything before this.
    floor: u32,
    consumed: u32,
    /// Bits for the buffers that are at home and unused, and for those that the program has.
    free: u64,
    held: u64,
    state: u64,
    /// The other end's `CONSUMED` when the ring was found full.
    stalled_at: Option<u64>,
    wants_buffer: bool,
    /// The other end's `PRODUCED` and `STATE` at the last [`Self::has_news`].
    seen: [u64; 2],
}

impl<W: Words, const RING: u32> End<W, RING> {
    /// The most bytes in one record. A longer write is split, so that its reader can start.
    pub const MAX_BYTES: usize = RING as usize / 4;

    /// An empty ring starts again from its first byte once it has got this far. A connection that
    /// keeps up then touches few pages, and finds them in the cache.
    const LAP: u32 = RING / 64;

    /// An end of a connection whose memory was all zeros.
    pub fn new(words: W, side: Side) -> Self {
        let own = side as usize;
        Self {
            words,
            own,
            other: 1 - own,
            produced: 0,
            floor: 0,
            consumed: 0,
            free: Self::home(own),
            held: 0,
            state: 0,
            stalled_at: None,
            wants_buffer: false,
            seen: [0; 2],
        }
    }

    /// Where the bytes of `record` go, if there is room for it. If not, that becomes news.
    pub fn reserve(&mut self, record: Record) -> Result<Option<Pieces>, Broken> {
        let size = Self::size(record);
        let is_short = |end: &Self| RING - end.produced.wrapping_sub(end.floor) < size;
        if is_short(self) || self.produced % RING >= Self::LAP {
            let consumed = self.words.load(self.other * SIDE_WORDS + CONSUMED, Acquire);
            let unread = self.produced.wrapping_sub(later(self.floor, consumed as u32));
            self.floor =
                self.produced.wrapping_sub(Some(unread).filter(|&it| it <= RING).ok_or(Broken)?);
            if unread == 0 {
                self.produced = self.produced.wrapping_add(self.produced.wrapping_neg() % RING);
                self.floor = self.produced;
            }
            if is_short(self) {
                self.stalled_at.get_or_insert(consumed);
                return Ok(None);
            }
        }
        Ok(Some(Self::pieces(self.own, self.produced, record)))
    }

    /// Sends the record that was just reserved. A buffer in it must be held.
    pub fn send(&mut self, record: Record) -> Wake {
        self.push(record);
        self.publish()
    }

    /// The same, but the other end cannot see it yet, so its bytes may still be written.
    pub fn push(&mut self, record: Record) {
        if let Record::Buffer(index, _) = record {
            self.held &= !(1 << index);
        }
        self.words.store(Self::offset(self.own, self.produced), record.encode(), Relaxed);
        self.produced = self.produced.wrapping_add(Self::size(record));
    }

    /// Shows the other end all that has been pushed.
    pub fn publish(&mut self) -> Wake {
        let cursors = u64::from(self.floor) << 32 | u64::from(self.produced);
        self.words.store(self.own * SIDE_WORDS + PRODUCED, cursors, Release);
        self.wake(FOR_NEWS)
    }

    /// The first record that has not been consumed, or the one at a cursor beyond that.
    pub fn peek(&self, at: Option<Cursor>) -> Result<Option<Entry>, Broken> {
        let cursors = self.words.load(self.other * SIDE_WORDS + PRODUCED, Acquire);
        let first = later(self.consumed, (cursors >> 32) as u32);
        let at = at.map_or(first, |it| it.0);
        let [unread, passed] = [cursors as u32, at].map(|it| it.wrapping_sub(first));
        let left =
            unread.checked_sub(passed).filter(|_| unread <= RING && at.is_multiple_of(HEADER));
        if left.ok_or(Broken)? == 0 {
            return Ok(None);
        }
        let record = Record::decode(self.words.load(Self::offset(self.other, at), Relaxed));
        let record = record.filter(|&record| match record {
            _ if Some(Self::size(record)) > left => false,
            Record::Buffer(index, _) => (self.free | self.held) & 1 << index == 0,
            _ => true,
        });
        let record = record.ok_or(Broken)?;
        let next = Cursor(at.wrapping_add(Self::size(record)));
        Ok(Some(Entry { record, pieces: Self::pieces(self.other, at, record), next }))
    }

    /// Gives back the room of the first record. A buffer in it is now held.
    pub fn consume(&mut self, first: &Entry) -> Wake {
        if let Record::Buffer(index, _) = first.record {
            self.held |= 1 << index;
        }
        self.consumed = first.next.0;
        self.words.store(self.own * SIDE_WORDS + CONSUMED, self.consumed.into(), Release);
        self.wake(FOR_ROOM)
    }

    /// Takes a buffer to hold, if one is free. If not, that becomes news.
    pub fn get(&mut self) -> Option<u8> {
        if self.free == 0 {
            let returned = self.words.take(self.own * SIDE_WORDS + RETURNED, AcqRel);
            self.free = returned & Self::home(self.own) & !self.held;
        }
        self.wants_buffer |= self.free == 0;
        let index = (self.free != 0).then(|| self.free.trailing_zeros())?;
        (self.free, self.held) = (self.free ^ 1 << index, self.held | 1 << index);
        Some(index as u8)
    }

    /// Whether [`Self::get`] has failed, and would again.
    pub fn is_starved(&self) -> bool {
        let returned = || self.words.load(self.own * SIDE_WORDS + RETURNED, Relaxed);
        self.wants_buffer && self.free | returned() == 0
    }

    /// Whether the program has a buffer.
    pub fn holds(&self, index: u8) -> bool {
        index < BUFFERS && self.held & 1 << index != 0
    }

    /// Sends a buffer that is held home.
    pub fn put(&mut self, index: u8) -> Wake {
        self.held &= !(1 << index);
        if Self::home(self.own) & 1 << index != 0 {
            self.free |= 1 << index;
            return Wake(false);
        }
        self.words.set(self.other * SIDE_WORDS + RETURNED, 1 << index, Release);
        self.wake(FOR_ROOM)
    }

    /// Adds to this end's state.
    pub fn announce(&mut self, bits: u64) -> Wake {
        self.state |= bits;
        self.words.store(self.own * SIDE_WORDS + STATE, self.state, Release);
        self.wake(FOR_NEWS)
    }

    /// This end's state, and the other's. All that the other sent before it can then be read.
    pub fn states(&self) -> [u64; 2] {
        [self.state, self.words.load(self.other * SIDE_WORDS + STATE, Acquire)]
    }

    /// Whether anything that could be waited for has happened since the last call.
    pub fn has_news(&mut self) -> bool {
        let theirs = |word| self.words.load(self.other * SIDE_WORDS + word, Relaxed);
        let now = [PRODUCED, STATE].map(theirs);
        let has_room = self.stalled_at.is_some_and(|then| then != theirs(CONSUMED));
        let has_buffer = self.wants_buffer && !self.is_starved();
        self.stalled_at.take_if(|_| has_room);
        self.wants_buffer &= !has_buffer;
        core::mem::replace(&mut self.seen, now) != now || has_room || has_buffer
    }

    /// Asks to be woken by news. Sleep only if there is none after this.
    pub fn doze(&self) {
        let room = if self.stalled_at.is_some() || self.wants_buffer { FOR_ROOM } else { 0 };
        self.words.store(self.own * SIDE_WORDS + WAITING, FOR_NEWS | room, Relaxed);
        self.words.fence();
    }

    /// Takes that back.
    pub fn rouse(&self) {
        self.words.store(self.own * SIDE_WORDS + WAITING, 0, Relaxed);
    }

    /// With the fence in [`Self::doze`], either the sleeper sees the change or this sees the sleeper.
    fn wake(&self, cause: u64) -> Wake {
        let waiting = self.other * SIDE_WORDS + WAITING;
        self.words.fence();
        Wake(
            self.words.load(waiting, Relaxed) & cause != 0
                && self.words.take(waiting, Relaxed) != 0,
        )
    }

    fn home(side: usize) -> u64 {
        ((1 << (BUFFERS / 2)) - 1) << (side * usize::from(BUFFERS / 2))
    }

    /// A region's record is padded, so that no more can be on their way than the device will keep.
    fn size(record: Record) -> u32 {
        match record {
            Record::Bytes(len) => HEADER + len.next_multiple_of(HEADER),
            Record::Buffer(..) => HEADER,
            Record::Region(..) => (RING / MAX_WAITING as u32).max(HEADER),
        }
    }

    fn offset(side: usize, cursor: u32) -> usize {
        FIRST_RING + side * RING as usize + (cursor % RING) as usize
    }

    fn pieces(side: usize, at: u32, record: Record) -> Pieces {
        let (ring, len) = (Self::offset(side, 0), record.bytes());
        match record {
            Record::Bytes(_) => {
                let start = Self::offset(side, at.wrapping_add(HEADER));
                let first = len.min(ring + RING as usize - start);
                [start..start + first, ring..ring + len - first]
            }
            Record::Buffer(index, _) => [buffer_at(index)..buffer_at(index) + len, 0..0],
            Record::Region(..) => [0..0, 0..0],
        }
    }
}

/// The later of two cursors, which wrap.
fn later(a: u32, b: u32) -> u32 {
    if b.wrapping_sub(a).cast_signed() > 0 { b } else { a }
}
