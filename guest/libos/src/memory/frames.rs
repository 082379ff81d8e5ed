//! Which frames are free, and which hold data that nothing needs.
//!
//! The lowest free frame is taken first. So functions that start alike have templates that are
//! alike, and what an invocation takes lies close together.

use alloc::boxed::Box;
use alloc::vec;
use core::cell::Cell;
use core::ops::Range;

use super::HUGE_FRAMES;
use crate::machine::Frame;

/// A set of frames.
pub struct Bitmap(pub Box<[Cell<u64>]>);

pub struct Frames {
    free: Bitmap,
    /// No word of `free` before this has a frame.
    lowest: Cell<usize>,
    /// Frames that must be cleared before they are used. Until then the host may do as it likes
    /// with them. Any other free frame holds zeros.
    pub stale: Bitmap,
    /// Frames of huge pages that lie in no area.
    pub holes: Bitmap,
}

impl Bitmap {
    fn new(end: u32) -> Self {
        Self(vec![Cell::new(0); end.div_ceil(u64::BITS) as usize].into())
    }

    /// Says whether it is new.
    pub fn insert(&self, frame: Frame) -> bool {
        let bits = &self.0[word(frame)];
        bits.replace(bits.get() | bit(frame)) & bit(frame) == 0
    }

    /// Says whether it was there.
    pub fn remove(&self, frame: Frame) -> bool {
        let bits = &self.0[word(frame)];
        let is_there = bits.get() & bit(frame) != 0;
        if is_there {
            bits.update(|bits| bits & !bit(frame));
        }
        is_there
    }

    pub fn frames(&self) -> impl Iterator<Item = Frame> {
        let words = (0..).step_by(64).zip(&self.0).filter(|(_, bits)| bits.get() != 0);
        words.flat_map(|(first, bits)| {
            (first..first + 64).map(Frame).filter(|&it| bits.get() & bit(it) != 0)
        })
    }
}

impl Frames {
    pub fn new(ranges: &[Range<u32>]) -> Self {
        let end = ranges.iter().map(|range| range.end).max().unwrap_or(0);
        let [free, stale, holes] = [end; 3].map(Bitmap::new);
        ranges.iter().cloned().flatten().for_each(|frame| _ = free.insert(Frame(frame)));
        Self { free, lowest: Cell::new(0), stale, holes }
    }

    pub fn take(&self) -> Option<Frame> {
        let mut words = self.free.0.iter().enumerate().skip(self.lowest.get());
        let (index, bits) = words.find(|(_, bits)| bits.get() != 0)?;
        let frame = Frame(index as u32 * u64::BITS + bits.get().trailing_zeros());
        self.lowest.set(index);
        self.free.remove(frame).then_some(frame)
    }

    /// The first of the frames of a huge page.
    pub fn take_huge(&self) -> Option<Frame> {
        const WORDS: usize = (HUGE_FRAMES / u64::BITS) as usize;
        let mut pages = self.free.0.chunks_exact(WORDS).enumerate().skip(self.lowest.get() / WORDS);
        let (index, words) =
            pages.find(|(_, words)| words.iter().all(|it| it.get() == u64::MAX))?;
        words.iter().for_each(|bits| bits.set(0));
        Some(Frame(index as u32 * HUGE_FRAMES))
    }

    pub fn put_back(&self, frame: Frame) {
        self.stale.insert(frame);
        self.free.insert(frame);
        self.lowest.update(|lowest| lowest.min(word(frame)));
    }
}

fn word(frame: Frame) -> usize {
    (frame.0 / u64::BITS) as usize
}

fn bit(frame: Frame) -> u64 {
    1 << (frame.0 % u64::BITS)
}
