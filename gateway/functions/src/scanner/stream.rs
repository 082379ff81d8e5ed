//! The recent bytes of what a client has sent on one connection.
//!
//! Which of two overlapping segments the VM takes, and how much of it, cannot be known here. So no
//! byte is let through in two versions, and none beside bytes that have been forgotten.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::flows::position;

/// The most that is held for one stream, and how far past a gap it may run.
const WINDOW: usize = 4 << 20;
/// What a piece costs beyond its bytes.
const OVERHEAD: usize = 80;

/// Why a segment cannot be vouched for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    /// It differs from what was sent at that place before.
    Differs,
    /// What was sent there is forgotten.
    Old,
    /// There is no room to remember it.
    Ahead,
}

/// Places count from the first byte after the SYN.
pub struct Stream {
    origin: u32,
    /// How far from a segment a match that touches it can extend.
    reach: i64,
    /// They do not overlap.
    pieces: BTreeMap<i64, Box<[u8]>>,
    held: usize,
    /// A segment that starts below this could meet forgotten bytes. There is none if all are.
    floor: Option<i64>,
    /// Where the first gap starts.
    gap: i64,
    /// The VM has acknowledged all below this, and will take no other version of it.
    taken: Option<i64>,
}

impl Stream {
    pub fn new(origin: u32, longest_pattern: usize) -> Self {
        let (reach, floor) = (longest_pattern as i64 - 1, Some(-(WINDOW as i64)));
        Self { origin, reach, pieces: BTreeMap::new(), held: 0, floor, gap: 0, taken: None }
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// Whether a SYN-ACK could be a repeat of this stream's own.
    pub fn is_opening_at(&self, origin: u32) -> bool {
        self.origin == origin && self.taken.is_none_or(|taken| taken <= 0)
    }

    /// Puts what is new in `run`, with its neighbours, and says where the segment is in that.
    pub fn add(
        &mut self,
        seq: u32,
        payload: &[u8],
        run: &mut Vec<u8>,
    ) -> Result<Option<Range<usize>>, Doubt> {
        let sent = position(seq, self.origin, self.gap);
        let (start, end) = (sent.max(self.taken.unwrap_or(sent)), sent + payload.len() as i64);
        if start >= end {
            return Ok(None);
        }
        if start < self.floor.ok_or(Doubt::Ahead)? {
            return Err(Doubt::Old);
        }
        let bytes = |from: i64, to: i64| &payload[(from - sent) as usize..(to - sent) as usize];
        let (mut gaps, mut next) = (Vec::new(), start);
        for (at, known) in self.within(start, end) {
            gaps.extend((next < at).then_some((next, at)));
            next = at + known.len() as i64;
            if known != bytes(at, next) {
                return Err(Doubt::Differs);
            }
        }
        gaps.extend((next < end).then_some((next, end)));
        if gaps.is_empty() {
            return Ok(None);
        }
        // Only a segment that closes the gap may overfill it, as then older pieces can go.
        let closes = (start..end).contains(&self.gap);
        if !closes && (self.held > WINDOW || end > self.gap + WINDOW as i64) {
            return Err(Doubt::Ahead);
        }
        for (from, to) in gaps {
            // No piece lies across the gap's start, though a segment can begin before the SYN.
            let middle = self.gap.clamp(from, to);
            for (from, to) in [(from, middle), (middle, to)].into_iter().filter(|(a, b)| a < b) {
                self.pieces.insert(from, bytes(from, to).into());
                self.held += (to - from) as usize + OVERHEAD;
            }
        }
        if closes {
            for (&at, piece) in self.pieces.range(self.gap..) {
                if at != self.gap {
                    break;
                }
                self.gap += piece.len() as i64;
            }
        }
        let before = self.gather(start, end, run);
        self.shrink(WINDOW / 2);
        Ok(Some(before..before + (end - start) as usize))
    }

    /// Notes the VM's acknowledgement.
    pub fn acknowledge(&mut self, ack: u32) {
        let taken = position(ack, self.origin, self.gap).min(self.gap);
        self.taken = self.taken.max(Some(taken));
        while self.forget_first(taken) {}
    }

    /// Forgets the oldest bytes, but none that a new one could be matched with.
    pub fn shrink(&mut self, size: usize) {
        while self.held > size && self.forget_first(self.gap) {}
    }

    /// Forgets everything, and so doubts whatever follows.
    pub fn abandon(&mut self) {
        (self.pieces, self.held, self.floor) = (BTreeMap::new(), 0, None);
    }

    /// It does so only if segments from `limit` on can still be checked.
    fn forget_first(&mut self, limit: i64) -> bool {
        let Some(first) = self.pieces.first_entry() else { return false };
        let floor = first.key() + first.get().len() as i64 + self.reach;
        if floor <= limit {
            self.held -= first.remove().len() + OVERHEAD;
            self.floor = self.floor.max(Some(floor));
        }
        floor <= limit
    }

    /// Copies the unbroken bytes within reach of a segment, and says how many come before it.
    fn gather(&self, start: i64, end: i64, run: &mut Vec<u8>) -> usize {
        let mut first = start - self.reach;
        run.clear();
        for (at, known) in self.within(first, end + self.reach) {
            if at != first + run.len() as i64 {
                if at > start {
                    break;
                }
                run.clear();
                first = at;
            }
            run.extend_from_slice(known);
        }
        (start - first) as usize
    }

    /// The known bytes from `start` to `end`, in order, with their places.
    fn within(&self, start: i64, end: i64) -> impl Iterator<Item = (i64, &[u8])> {
        let first = self.pieces.range(..=start).next_back().map_or(start, |(&at, _)| at);
        self.pieces.range(first..end).filter_map(move |(&at, piece)| {
            let (from, to) = (at.max(start), end.min(at + piece.len() as i64));
            (from < to).then(|| (from, &piece[(from - at) as usize..(to - at) as usize]))
        })
    }
}
