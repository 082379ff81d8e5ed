//! An address space, and the operations of the `mmap` family on it.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use super::areas::Areas;
use super::tables::{Page, PageTables};
use super::{Area, Backing, KIB, MIB, PAGE_SIZE, Physical, Protection, page_ceil};
use crate::machine::USER_END;
use crate::{Errno, Result};

/// The lowest address that may be mapped, so that a null pointer faults.
const MAP_BOTTOM: usize = 64 * KIB;

/// Mappings are placed downwards from here. The first thread's stack lies above.
const MAP_TOP: usize = USER_END - 16 * MIB;

/// The most areas in one address space, which is Linux's default.
const MAX_AREAS: usize = 65_530;

pub struct AddressSpace {
    pub(super) physical: Rc<Physical>,
    pub(super) tables: PageTables,
    pub(super) areas: RefCell<Areas>,
    /// The start and the end of the heap that `brk` moves.
    heap: Cell<(usize, usize)>,
}

impl AddressSpace {
    pub fn new(physical: Rc<Physical>) -> Result<Self> {
        let tables = PageTables::new(physical.clone())?;
        Ok(Self { physical, tables, areas: RefCell::default(), heap: Cell::default() })
    }

    /// Makes this the address space in which the CPU runs.
    pub fn enter(&self) {
        self.tables.load();
    }

    /// The whole pages from `start`, which must be aligned, that cover `len` bytes.
    pub fn pages(start: usize, len: usize) -> Result<Range<usize>> {
        if !start.is_multiple_of(PAGE_SIZE) {
            return Err(Errno::EINVAL);
        }
        let end = start.checked_add(page_ceil(len)).filter(|&end| end <= USER_END);
        Ok(start..end.ok_or(Errno::ENOMEM)?)
    }

    pub fn is_free(&self, range: Range<usize>) -> bool {
        self.areas.borrow().is_free(range)
    }

    /// Free pages for `len` bytes, at `hint` if they are free there.
    pub fn place(&self, hint: usize, len: usize) -> Result<Range<usize>> {
        let hinted = Self::pages(page_ceil(hint), len).ok();
        match hinted.filter(|range| range.start >= MAP_BOTTOM && self.is_free(range.clone())) {
            Some(range) => Ok(range),
            None => {
                let start = self.areas.borrow().highest_gap(page_ceil(len), MAP_BOTTOM..MAP_TOP);
                Self::pages(start.ok_or(Errno::ENOMEM)?, len)
            }
        }
    }

    /// Maps `area` over `range`, in place of what was there.
    pub fn map(&self, range: Range<usize>, area: Area) -> Result<()> {
        if range.start < MAP_BOTTOM {
            return Err(Errno::EPERM);
        }
        self.unmap(range.clone())?;
        if !range.is_empty() {
            self.areas.borrow_mut().insert(range.clone(), area.clone());
            self.anticipate(range, &area);
        }
        Ok(())
    }

    /// Maps the vDSO, and says where.
    pub fn map_vdso(&self) -> Result<usize> {
        let backing = Backing::Image { first: self.physical.vdso, pages: 1 };
        let protection = Protection { read: true, write: false, execute: true };
        let range = self.place(0, PAGE_SIZE)?;
        let area = Area { may_write: false, ..Area::private(backing, 0, protection) };
        self.map(range.clone(), area).and(Ok(range.start))
    }

    pub fn unmap(&self, range: Range<usize>) -> Result<()> {
        self.check_room()?;
        self.areas.borrow_mut().remove(range.clone());
        self.tables.clear(range);
        Ok(())
    }

    pub fn protect(&self, range: Range<usize>, protection: Protection) -> Result<()> {
        self.check_room()?;
        let parts = self.mapped(range)?;
        if protection.write && parts.iter().any(|(_, area)| !area.may_write) {
            return Err(Errno::EACCES);
        }
        for (part, old) in parts {
            let area = Area { protection, ..old };
            self.tables.change(part.clone(), |_, page| self.page(page.frame, page.held, &area));
            self.areas.borrow_mut().insert(part.clone(), area.clone());
            if !old.protection.read {
                self.anticipate(part, &area);
            }
        }
        Ok(())
    }

    /// Drops the pages of `range`, so that they read as their backing does.
    pub fn discard(&self, range: Range<usize>) -> Result<()> {
        self.mapped(range.clone())?;
        self.tables.clear(range);
        Ok(())
    }

    /// The areas in `range`, which must have no hole.
    pub fn mapped(&self, range: Range<usize>) -> Result<Vec<(Range<usize>, Area)>> {
        let parts = self.areas.borrow().within(range.clone());
        let covered: usize = parts.iter().map(|(part, _)| part.len()).sum();
        if covered == range.len() { Ok(parts) } else { Err(Errno::ENOMEM) }
    }

    /// Makes the mapping at `old`, which lies in one area, the mapping at `new`. The two start
    /// at the same address or do not overlap.
    pub fn remap(&self, old: Range<usize>, new: Range<usize>) -> Result<()> {
        let parts = self.mapped(old.clone()).or(Err(Errno::EFAULT))?;
        let [(_, area)] = &parts[..] else { return Err(Errno::EFAULT) };
        let kept = old.len().min(new.len());
        if new.start != old.start {
            if new.start < MAP_BOTTOM {
                return Err(Errno::EPERM);
            }
            self.unmap(new.clone())?;
            if let Err(error) = self.alias(old.start..old.start + kept, new.start) {
                self.tables.clear(new);
                return Err(error);
            }
            self.areas.borrow_mut().insert(new.start..new.start + kept, area.clone());
        }
        self.map(new.start + kept..new.end, area.skip(kept))?;
        self.unmap(if new.start == old.start { old.start + kept..old.end } else { old })
    }

    /// Maps the pages of `from` at `to` as well.
    fn alias(&self, from: Range<usize>, to: usize) -> Result<()> {
        let mut result = Ok(());
        self.tables.change(from.clone(), |address, page| {
            let target = to + (address - from.start);
            result = result.and_then(|()| {
                self.tables.fill(target..target + PAGE_SIZE, |_, _| Ok(Some(self.hold(page))))
            });
            page
        });
        result
    }

    fn hold(&self, page: Page) -> Page {
        if page.held {
            self.physical.hold(page.frame);
        }
        page
    }

    pub fn start_heap(&self, start: usize) {
        self.heap.set((start, start));
    }

    /// Moves the end of the heap to `end` if it can, and says where the end is.
    pub fn set_break(&self, end: usize) -> usize {
        let (start, old) = self.heap.get();
        let (old_top, top) = (page_ceil(old), page_ceil(end));
        let moved = if end < start || top > MAP_TOP {
            false
        } else if top <= old_top {
            self.unmap(top..old_top).is_ok()
        } else {
            self.could_commit(top - old_top)
                && self.is_free(old_top..top)
                && self.map(old_top..top, Area::anonymous(Protection::DATA)).is_ok()
        };
        if moved {
            self.heap.set((start, end));
        }
        self.heap.get().1
    }

    /// Linux's heuristic: one request for more than all of memory is refused, not left to fault.
    pub fn could_commit(&self, len: usize) -> bool {
        len / PAGE_SIZE <= self.physical.total_frames()
    }

    fn check_room(&self) -> Result<()> {
        if self.areas.borrow().len() < MAX_AREAS { Ok(()) } else { Err(Errno::ENOMEM) }
    }
}
