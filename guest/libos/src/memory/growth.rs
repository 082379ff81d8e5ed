//! The memory that a function takes and gives back while it serves.
//!
//! An allocator maps and unmaps its large blocks in every invocation. Under shadow paging each
//! change of a page table is dear, and so is each small page that is touched after it. So while
//! memory is plentiful, new data gets whole huge pages, and what is unmapped in one stays there as
//! a hole, for the next mapping to take with no change to any table.

use alloc::vec::Vec;
use core::ops::Range;

use super::{AddressSpace, HUGE_PAGE, MIB, PAGE_SIZE, Zone};
use crate::machine::{Frame, USER_END};

/// The most bytes of holes that a template has at each place.
const MAX_RESERVED: usize = 16 * MIB;

impl AddressSpace {
    /// Only a space that is in a template does this, and so only a function's.
    pub(super) fn is_generous(&self) -> bool {
        self.is_settled.get() && self.physical.is_plentiful()
    }

    /// Gives a huge page to each 2 MiB of `range` that has only data, and no page yet.
    pub(super) fn grow(&self, range: Range<usize>) {
        for start in (range.start - range.start % HUGE_PAGE..range.end).step_by(HUGE_PAGE) {
            if self.is_generous() && self.tables.is_empty(start) && self.is_all_data(start) {
                // If no huge page is free, small ones will do.
                let _ = self.gather(start);
            }
        }
    }

    /// Drops the contents of `range`. Its parts of huge pages of data become holes.
    pub(super) fn vacate(&self, range: Range<usize>) {
        let mut rest = range.start;
        if self.is_generous() {
            for (part, frames) in self.huge_parts(range.clone()) {
                self.tables.clear(rest..part.start);
                frames.for_each(|frame| self.physical.spoil(Frame(frame)));
                rest = part.end;
            }
        }
        self.tables.clear(rest..range.end);
    }

    /// Makes `range` read as zeros.
    pub(super) fn renew(&self, range: Range<usize>) {
        self.vacate(range.clone());
        let holes = self.huge_parts(range).into_iter().flat_map(|(_, frames)| frames);
        holes.for_each(|frame| self.physical.occupy(Frame(frame)));
    }

    /// Makes holes where the heap will grow from `heap_end`, and where new data will be placed. They
    /// cost the host nothing, and most invocations then change no page table at all.
    pub(super) fn reserve_holes(&self, heap_end: usize) {
        let room = (self.physical.total_frames() * PAGE_SIZE / 16).min(MAX_RESERVED);
        self.grow(heap_end..heap_end + room);
        self.place(0, room, Zone::Data).into_iter().for_each(|range| self.grow(range));
        if self.collects() {
            self.place(0, room, Zone::Collected).into_iter().for_each(|range| self.grow(range));
        }
    }

    /// Frees the frames of every hole.
    pub fn close_holes(&self) {
        let mut rest = 0;
        for (range, _) in self.areas() {
            self.tables.clear(rest..range.start);
            rest = range.end;
        }
        self.tables.clear(rest..USER_END);
    }

    /// The parts of `range` that lie on huge pages of data, each with its frames.
    fn huge_parts(&self, range: Range<usize>) -> Vec<(Range<usize>, Range<u32>)> {
        let part = |(start, first): (usize, Frame)| {
            let part = range.start.max(start)..range.end.min(start + HUGE_PAGE);
            let frame = |address: usize| first.0 + ((address - start) / PAGE_SIZE) as u32;
            (part.clone(), frame(part.start)..frame(part.end))
        };
        let huge = self.tables.huge_within(range.clone()).into_iter().filter(|(_, page)| page.held);
        huge.map(|(start, page)| part((start, page.frame))).collect()
    }
}
