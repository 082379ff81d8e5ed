//! Entry points for fuzzing. Each panics if the input breaks a promise, and has valid samples.

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::fmt::Debug;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use crate::frame::samples::{self, encoded};
use crate::frame::{self, FrameError, MAX_FRAME, ToGuest, ToHost};
use crate::rings::{RING_SIZE, Span, TO_GUEST, TO_HOST};
use crate::shm::connection::{self, BUFFER_SIZE, Broken, End, Pieces, Record, Side};
use crate::shm::device::{CHUNK, Command};

/// A frame from a guest: as it is, and as the body behind a true length.
pub fn frame_to_host(bytes: &[u8]) -> Option<()> {
    let [as_it_is, _] = [bytes, &with_true_length(bytes)].map(|bytes| {
        let (message, again) = read_frame::<ToHost>(bytes)?;
        assert_eq!(frame::decode(&again), Ok(Some((message, again.len()))));
        Some(())
    });
    as_it_is
}

/// One of each kind.
pub fn frame_to_host_samples() -> Vec<Vec<u8>> {
    samples::to_host().iter().map(encoded).collect()
}

/// The same for a frame from the host.
pub fn frame_to_guest(bytes: &[u8]) -> Option<()> {
    let [as_it_is, _] = [bytes, &with_true_length(bytes)].map(|bytes| {
        let (message, again) = read_frame::<ToGuest>(bytes)?;
        assert_eq!(frame::decode(&again), Ok(Some((message, again.len()))));
        Some(())
    });
    as_it_is
}

/// One of each kind.
pub fn frame_to_guest_samples() -> Vec<Vec<u8>> {
    samples::to_guest().iter().map(encoded).collect()
}

fn with_true_length(bytes: &[u8]) -> Vec<u8> {
    let body = bytes.get(4..).unwrap_or_default();
    [&(body.len() as u32).to_le_bytes(), body].concat()
}

/// The message, if there is one, and its frame as it is written again.
fn read_frame<'a, T>(bytes: &'a [u8]) -> Option<(T, Vec<u8>)>
where
    T: Serialize + Deserialize<'a> + PartialEq + Debug,
{
    let stated = bytes.first_chunk().map(|prefix| u32::from_le_bytes(*prefix) as usize);
    let is_whole = stated.is_some_and(|len| 4 + len <= bytes.len());
    match frame::decode::<T>(bytes) {
        Ok(Some((message, size))) => {
            assert_eq!(Some(size - 4), stated);
            assert_eq!(frame::decode::<T>(&bytes[..size - 1]), Ok(None));
            let again = encoded(&message);
            assert!(again.len() <= size);
            return Some((message, again));
        }
        Ok(None) => assert!(!is_whole && stated <= Some(MAX_FRAME)),
        Err(FrameError::TooLong(len)) => assert!(stated == Some(len) && len > MAX_FRAME),
        Err(FrameError::Malformed) => assert!(is_whole),
    }
    None
}

/// The cursors of the channel's rings: the count consumed and the count produced, and then steps of
/// four bytes that move either.
pub fn rings(bytes: &[u8]) -> Option<()> {
    let mut words = bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
    let (mut consumed, mut produced) = (words.next()?, words.next()?);
    let (mut used, mut has_drained) = (produced.wrapping_sub(consumed) as usize, false);
    for step in words.chain([0]) {
        let ring = if step & 2 == 0 { TO_HOST } else { TO_GUEST };
        let spans = (ring.filled(produced, consumed), ring.vacant(produced, consumed));
        if used > RING_SIZE {
            assert_eq!(spans, (None, None));
            return None;
        }
        let (Some(filled), Some(vacant)) = spans else { panic!("true cursors were refused") };
        for (Span { offset, len }, cursor, most) in
            [(filled, consumed, used), (vacant, produced, RING_SIZE - used)]
        {
            let room = ring.data + RING_SIZE - offset;
            assert_eq!(offset - ring.data, cursor as usize % RING_SIZE);
            assert!(len <= most && len <= room && (len == most || len == room));
        }
        let wanted = step as usize >> 2;
        if step & 1 == 0 {
            let len = wanted.min(vacant.len);
            (produced, used) = (produced.wrapping_add(len as u32), used + len);
        } else {
            let len = wanted.min(filled.len);
            (consumed, used) = (consumed.wrapping_add(len as u32), used - len);
            has_drained |= len > 0;
        }
    }
    has_drained.then_some(())
}

/// A ring that fills and drains, from zero and as its cursors wrap.
pub fn rings_samples() -> Vec<Vec<u8>> {
    let steps = |start| [start, start, 100 << 2, 60 << 2 | 1, 1 << 30, 1 << 30 | 2, u32::MAX];
    [0, u32::MAX - 70].map(|start| steps(start).map(u32::to_le_bytes).concat()).into()
}

/// A word in the ivshmem device's register of commands.
pub fn device_command(bytes: &[u8]) -> Option<()> {
    let mut has_decoded = false;
    for word in bytes.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word)) {
        let Some(command) = Command::decode(word) else { continue };
        assert_eq!(command.encode(), word);
        has_decoded = true;
    }
    has_decoded.then_some(())
}

/// One of each kind.
pub fn device_command_samples() -> Vec<Vec<u8>> {
    use Command::*;
    [Release(1), Take { from: 1, first: 512, chunks: 2 }, Give(1, 512), Share(1, 512), Destroy(512)]
        .map(|command| command.encode().to_le_bytes().into())
        .into()
}

/// Small enough that a short input fills a ring and goes round it.
const SMALL_RING: u32 = 512;

/// The words of both sides, then both rings.
const WORDS: usize = (crate::PAGE_SIZE + 2 * SMALL_RING as usize) / 8;

/// An end, and what it is known to have done.
struct Party<'a> {
    end: End<&'a [AtomicU64], SMALL_RING>,
    side: Side,
    held: Vec<u8>,
    unread: VecDeque<(Record, Pieces)>,
    has_received: bool,
}

impl Party<'_> {
    fn hold(&mut self, buffer: u8) {
        assert!(!self.held.contains(&buffer), "a buffer was handed out twice");
        self.held.push(buffer);
    }

    fn send(&mut self, record: Record) -> Result<(), Broken> {
        if let Some(pieces) = self.end.reserve(record)? {
            assert_fits(self.side, record, &pieces);
            self.held.pop_if(|_| matches!(record, Record::Buffer(..)));
            self.unread.push_back((record, pieces));
            _ = self.end.send(record);
        }
        Ok(())
    }

    fn receive(&mut self, from: Side) -> Result<Option<(Record, Pieces)>, Broken> {
        let Some(entry) = self.end.peek(None)? else { return Ok(None) };
        assert_fits(from, entry.record, &entry.pieces);
        if let Some(next) = self.end.peek(Some(entry.next))? {
            assert_fits(from, next.record, &next.pieces);
        }
        _ = self.end.consume(&entry);
        self.has_received = true;
        if let Record::Buffer(buffer, _) = entry.record {
            self.hold(buffer);
        }
        Ok(Some((entry.record, entry.pieces)))
    }
}

/// A record's bytes lie in its sender's ring, or in its own buffer.
fn assert_fits(sender: Side, record: Record, pieces: &Pieces) {
    let (start, room, len) = match record {
        Record::Bytes(len) => {
            let size = SMALL_RING as usize;
            (crate::PAGE_SIZE + sender as usize * size, size, len as usize)
        }
        Record::Buffer(index, len) => (connection::buffer_at(index), BUFFER_SIZE, len as usize),
        Record::Region(chunks, len) => {
            assert!(len as usize <= usize::from(chunks) * CHUNK);
            (0, 0, 0)
        }
    };
    assert!(record.bytes() > 0 && start + room <= CHUNK);
    assert_eq!(pieces[0].len() + pieces[1].len(), len);
    assert!(pieces.iter().all(|it| it.is_empty() || start <= it.start && it.end <= start + room));
}

/// Steps of four bytes, in which either end of a connection keeps the rules, or any byte of its words
/// and rings is overwritten. Until that happens, each end must get just what the other sent.
pub fn shm_connection(bytes: &[u8]) -> Option<()> {
    let words = Vec::from_iter((0..WORDS).map(|_| AtomicU64::new(0)));
    let [mut caller, mut callee] = [Side::Caller, Side::Callee].map(|side| Party {
        end: End::new(&words[..], side),
        side,
        held: Vec::new(),
        unread: VecDeque::new(),
        has_received: false,
    });
    let mut is_honest = true;
    for &[step, low, high, byte] in bytes.as_chunks().0 {
        let (own, other) =
            if step & 1 == 0 { (&mut caller, &mut callee) } else { (&mut callee, &mut caller) };
        let number = u32::from(u16::from_le_bytes([low, high]));
        let result = match (step >> 1) % 8 {
            0 => own.send(Record::Bytes(1 + number % (SMALL_RING / 4))),
            1 => own.send(Record::Region(1 + u16::from(byte), 1 + number)),
            2 => match own.held.last() {
                Some(&buffer) => own.send(Record::Buffer(buffer, 1 + number)),
                None => Ok(()),
            },
            3 => {
                own.end.get().into_iter().for_each(|buffer| own.hold(buffer));
                Ok(())
            }
            4 => {
                _ = own.held.pop().map(|buffer| own.end.put(buffer));
                Ok(())
            }
            5 | 6 => own
                .receive(other.side)
                .map(|got| assert!(got == other.unread.pop_front() || !is_honest)),
            _ => {
                // Half of these go to the few words that the sides use, which are 128 bytes apart.
                let at = match number as usize {
                    at if step & 1 == 0 => at % 8 * 128 + at / 8 % 16,
                    at => crate::PAGE_SIZE + at % (2 * SMALL_RING as usize),
                };
                let mut word = words[at / 8].load(Relaxed).to_le_bytes();
                word[at % 8] = byte;
                words[at / 8].store(u64::from_le_bytes(word), Relaxed);
                is_honest = false;
                Ok(())
            }
        };
        assert!(result.is_ok() || !is_honest, "an honest peer was taken for a broken one");
        assert!((0..64).all(|buffer| own.end.holds(buffer) == own.held.contains(&buffer)));
        assert!(own.held.iter().all(|buffer| !other.held.contains(buffer)) || !is_honest);
    }
    (caller.has_received && callee.has_received).then_some(())
}

/// Each kind of message there and back, round the rings, and then with a byte overwritten.
pub fn shm_connection_samples() -> Vec<Vec<u8>> {
    let step = |kind: u8, side: u8| [kind << 1 | side, 90, 0, 2];
    let there =
        [step(0, 0), step(1, 0), step(3, 0), step(2, 0), step(5, 1), step(5, 1), step(5, 1)];
    let back = [step(2, 1), step(0, 1), step(5, 0), step(5, 0), step(4, 0)];
    let trip = [there.concat(), back.concat()].concat();
    vec![trip.repeat(6), [&trip[..], &step(7, 0), &step(7, 1), &trip].concat()]
}
