//! Giving frames to pages: ahead of use where that is cheap, and in batches on a fault.

use core::ops::Range;

use super::tables::Page;
use super::{AddressSpace, Area, Backing, KIB, MIB, PAGE_SIZE, Protection, page_floor};
use crate::Result;
use crate::machine::Frame;

/// The largest mapping whose frames are all allocated at once. It covers an arena of CPython.
pub(super) const EAGER_LIMIT: usize = MIB + 512 * KIB;

/// The largest area in which any fault takes a huge page. In others it must continue a run.
const DENSE_LIMIT: usize = 32 * MIB;

/// What a fault maps, and what it maps when it continues a run of mapped pages.
const FIRST_BATCH: usize = 64 * KIB;
const RUN_BATCH: usize = 512 * KIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Execute,
}

impl Access {
    fn is_allowed_by(self, protection: Protection) -> bool {
        match self {
            Self::Read => protection.read,
            Self::Write => protection.write,
            Self::Execute => protection.execute,
        }
    }
}

/// Why a fault could not be resolved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    Unmapped,
    Forbidden,
    PastEndOfFile,
    OutOfMemory,
}

impl AddressSpace {
    /// Makes `access` to `address` possible.
    pub fn fault(&self, address: usize, access: Access) -> Result<(), Violation> {
        let (extent, area) = self.areas.borrow().find(address).ok_or(Violation::Unmapped)?;
        if !access.is_allowed_by(area.protection) {
            return Err(Violation::Forbidden);
        }
        let at = page_floor(address);
        let here = area.skip(at - extent.start);
        if access == Access::Execute && self.physical.is_strict {
            return self.admit(at, &here);
        }
        if self.physical.recalls_holes() {
            // One system call can fault many times.
            self.close_holes();
        }
        if area.is_plain() && (self.is_dense(&extent) || self.tables.get(at - PAGE_SIZE).is_some())
        {
            self.grow(at..at + PAGE_SIZE);
        }
        let mut mapped = false;
        let filled = self.tables.fill(at..at + PAGE_SIZE, |_, page| {
            let page = match page {
                Some(page) if access == Access::Write => Some(self.unshare(page, &area)?),
                Some(page) => Some(page),
                None => self.load(&here, 0)?,
            };
            mapped = page.is_some();
            Ok(page)
        });
        if filled.is_err() {
            self.physical.exhaust();
            return Err(Violation::OutOfMemory);
        }
        if !mapped {
            return Err(Violation::PastEndOfFile);
        }
        let batch = self.batch_around(at);
        let batch = batch.start.max(extent.start)..batch.end.min(extent.end);
        // After a fork, pages that the other side has since let go of need no fault of their own.
        self.tables.change(batch.clone(), |_, page| self.page(page.frame, page.held, &area));
        self.anticipate(batch.clone(), &area.skip(batch.start - extent.start));
        Ok(())
    }

    /// Whether an area is likely to be used all over. One above a guard is a stack, and is not.
    fn is_dense(&self, extent: &Range<usize>) -> bool {
        let below = self.areas.borrow().find(extent.start - 1);
        extent.len() <= DENSE_LIMIT && below.is_none_or(|(_, area)| area.protection.read)
    }

    fn batch_around(&self, at: usize) -> Range<usize> {
        let is_mapped = |address| self.tables.get(address).is_some();
        if is_mapped(at - PAGE_SIZE) {
            at..at + RUN_BATCH
        } else if is_mapped(at + PAGE_SIZE) {
            at.saturating_sub(FIRST_BATCH)..at
        } else {
            let start = at - at % FIRST_BATCH;
            start..start + FIRST_BATCH
        }
    }

    /// Maps what it can of `range`, where `area` starts, before the program touches it.
    pub(super) fn anticipate(&self, mut range: Range<usize>, area: &Area) {
        let Protection { read: true, write, .. } = area.protection else { return };
        match area.backing {
            Backing::Image { pages, .. } if !write => {
                let in_file = pages.saturating_sub(area.offset) * PAGE_SIZE;
                range.end = range.end.min(range.start + in_file);
            }
            _ if range.len() > EAGER_LIMIT => return,
            // A frame that is never touched still counts, so guess less as memory runs low.
            _ => {
                let spare = self.physical.free_frames() / 16 * PAGE_SIZE;
                range.end = range.end.min(range.start + spare);
            }
        }
        let start = range.start;
        // Running out is no error here: a page left unmapped will fault if it is ever used.
        let _ = self.tables.fill(range, |address, page| match page {
            None => self.load(area, (address - start) / PAGE_SIZE),
            page => Ok(page),
        });
    }

    /// The first contents of a page of `area`, or `None` past the end of its file.
    fn load(&self, area: &Area, index: usize) -> Result<Option<Page>> {
        let index = area.offset + index;
        let (frame, held) = match &area.backing {
            Backing::Zeros | Backing::Trampolines => {
                return Ok(Some(self.page(self.physical.allocate()?, true, area)));
            }
            Backing::Image { first, pages } if index < *pages => {
                (Frame(first.0 + index as u32), false)
            }
            Backing::Memory(file) if index < file.len().div_ceil(PAGE_SIZE) => {
                (file.frame(index)?, true)
            }
            _ => return Ok(None),
        };
        if area.protection.write && !area.shared {
            return Ok(Some(self.page(self.physical.duplicate(frame)?, true, area)));
        }
        if held {
            self.physical.hold(frame);
        }
        Ok(Some(self.page(frame, held, area)))
    }

    /// Makes a page of a writable area writable, copying it if others can see it.
    fn unshare(&self, page: Page, area: &Area) -> Result<Page> {
        let same = self.page(page.frame, page.held, area);
        if same.protection.write {
            return Ok(same);
        }
        let copy = self.physical.duplicate(page.frame)?;
        if page.held {
            self.physical.release(page.frame);
        }
        Ok(self.page(copy, true, area))
    }

    /// The mapping of `frame` in `area`: read-only while a write must first copy it, and not
    /// executable while it must first be inspected.
    pub(super) fn page(&self, frame: Frame, held: bool, area: &Area) -> Page {
        let own = held && (area.shared || self.physical.is_exclusive(frame));
        let Protection { read, write, execute } = area.protection;
        let (write, execute) = (write && own, execute && !self.physical.is_strict);
        Page { frame, held, protection: Protection { read, write, execute } }
    }
}
