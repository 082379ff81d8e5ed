//! An address space, and the operations of the `mmap` family on it.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use super::areas::Areas;
use super::faults::EAGER_LIMIT;
use super::tables::{Page, PageTables};
use super::{
    Access, Area, Backing, HUGE_PAGE, KIB, MIB, PAGE_SIZE, Physical, Protection, page_ceil,
};
use crate::machine::{Frame, USER_END};
use crate::{Errno, Result};

/// The lowest address that may be mapped, so that a null pointer faults.
const MAP_BOTTOM: usize = 64 * KIB;

/// Mappings are placed downwards from here. Above lie the first thread's stack, and room for
/// trampolines, which may have to be up to 2 GiB beyond a library.
pub const MAP_TOP: usize = USER_END - 2048 * MIB - 16 * MIB;
const IMAGE_TOP: usize = MAP_TOP - 128 * MIB;
const DATA_TOP: usize = MAP_TOP - 512 * MIB;
const COLLECTED_TOP: usize = MAP_TOP - (1 << 40);
const COLLECTED_SIZE: usize = 16 << 30;

/// The largest reservation that is placed there. A runtime that counts on its hints reserves more.
pub const MAX_COLLECTED: usize = 8 * MIB;

/// The largest mapping that is moved by copying it, where that keeps huge pages whole.
const MAX_COPIED: usize = 16 * MIB;

/// Where a mapping is placed.
#[derive(Clone, Copy)]
pub enum Zone {
    /// Writable anonymous memory. Kept clear of files and guard pages, it can fill huge pages.
    Data,
    /// A small reservation that is to become data, such as a page of V8's heap. They ask for random
    /// addresses, each of which would take page tables of its own. Side by side they fill huge pages.
    Collected,
    /// Much of a file, from this frame on. It lies in huge pages as it does in its image, and has
    /// them to itself.
    Image(Frame),
    Other,
}

/// The most areas in one address space, which is Linux's default.
const MAX_AREAS: usize = 65_530;

/// How far the heap is mapped beyond its end. Until they are written, such pages cost the host
/// nothing.
const HEAP_SLACK: usize = MIB;

/// A word of memory, the same in every process that maps it: what holds it, and where in that.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FutexKey(usize, usize);

pub struct AddressSpace {
    pub(super) physical: Rc<Physical>,
    pub(super) tables: PageTables,
    pub(super) areas: RefCell<Areas>,
    heap: Cell<Heap>,
    /// Whether it is in a template.
    pub(super) is_settled: Cell<bool>,
}

/// The memory that `brk` gives.
#[derive(Clone, Copy, Default)]
struct Heap {
    start: usize,
    end: usize,
    /// The end of its mapping, which runs ahead.
    mapped: usize,
}

impl AddressSpace {
    pub fn new(physical: Rc<Physical>) -> Result<Self> {
        let tables = PageTables::new(physical.clone())?;
        let (areas, heap, is_settled) = Default::default();
        Ok(Self { physical, tables, areas, heap, is_settled })
    }

    /// A copy, which shares each private page until either writes to it.
    pub fn fork(&self) -> Result<Self> {
        let copy = Self::new(self.physical.clone())?;
        copy.areas.replace(self.areas.borrow().clone());
        copy.heap.set(self.heap.get());
        let mut result = Ok(());
        for (range, area) in self.areas() {
            self.tables.change(range, |address, page| {
                let protection =
                    Protection { write: page.protection.write && area.shared, ..page.protection };
                let page = Page { protection, ..page };
                let pages = address..address + PAGE_SIZE;
                result =
                    result.and_then(|()| copy.tables.fill(pages, |_, _| Ok(Some(self.hold(page)))));
                page
            });
        }
        result.and(Ok(copy))
    }

    pub fn areas(&self) -> Vec<(Range<usize>, Area)> {
        self.areas.borrow().within(0..USER_END)
    }

    /// The pages that are mapped.
    pub fn resident(&self) -> usize {
        let mut count = 0;
        self.tables.change(0..USER_END, |_, page| {
            count += 1;
            page
        });
        count
    }

    pub fn is_resident(&self, address: usize) -> bool {
        self.tables.get(address).is_some()
    }

    pub fn futex_key(&self, address: usize) -> FutexKey {
        match self.areas.borrow().find(address) {
            Some((range, Area { backing: Backing::Memory(pages), shared: true, offset, .. })) => {
                FutexKey(Rc::as_ptr(&pages).addr(), offset * PAGE_SIZE + (address - range.start))
            }
            _ => FutexKey(core::ptr::from_ref(self).addr(), address),
        }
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
    pub fn place(&self, hint: usize, len: usize, zone: Zone) -> Result<Range<usize>> {
        let hinted =
            Self::pages(page_ceil(hint), len).ok().filter(|_| !matches!(zone, Zone::Collected));
        if let Some(range) = hinted.filter(|it| it.start >= MAP_BOTTOM && self.is_free(it.clone()))
        {
            return Ok(range);
        }
        let (top, alignment, offset) = match zone {
            Zone::Data => (DATA_TOP, PAGE_SIZE, 0),
            Zone::Collected => (COLLECTED_TOP, PAGE_SIZE, 0),
            Zone::Image(first) => (IMAGE_TOP, HUGE_PAGE, first.address() as usize % HUGE_PAGE),
            // As a large program is in its image.
            Zone::Other if len >= HUGE_PAGE => (MAP_TOP, HUGE_PAGE, 0),
            Zone::Other => (MAP_TOP, PAGE_SIZE, 0),
        };
        let whole = len.saturating_add(offset).checked_next_multiple_of(alignment);
        let padded = whole.ok_or(Errno::ENOMEM)?.saturating_add(alignment - PAGE_SIZE);
        let start = self.areas.borrow().highest_gap(padded, MAP_BOTTOM..top);
        Self::pages(start.ok_or(Errno::ENOMEM)?.next_multiple_of(alignment) + offset, len)
    }

    /// Maps `area` over `range`, in place of what was there.
    pub fn map(&self, range: Range<usize>, area: Area) -> Result<()> {
        if range.start < MAP_BOTTOM {
            return Err(Errno::EPERM);
        }
        self.check_room()?;
        if !range.is_empty() {
            let is_data = area.is_plain() || Self::is_collected(&range, &area);
            if is_data {
                self.renew(range.clone())
            } else {
                self.tables.clear(range.clone())
            }
            self.areas.borrow_mut().insert(range.clone(), area.clone());
            if area.is_plain() && range.len() <= EAGER_LIMIT {
                self.grow(range.clone());
            }
            self.anticipate(range, &area);
        }
        Ok(())
    }

    /// Whether it is a reservation in [`Zone::Collected`]. One that is made in a hole can be touched
    /// before it is made data.
    fn is_collected(range: &Range<usize>, area: &Area) -> bool {
        let is_reserved =
            matches!(area.backing, Backing::Zeros) && !area.protection.read && !area.shared;
        is_reserved
            && range.len() <= MAX_COLLECTED
            && (COLLECTED_TOP - COLLECTED_SIZE..COLLECTED_TOP).contains(&range.start)
    }

    /// Whether anything lies in that zone.
    pub(super) fn collects(&self) -> bool {
        !self.is_free(COLLECTED_TOP - COLLECTED_SIZE..COLLECTED_TOP)
    }

    /// Maps the vDSO, and says where. Strict gates allow none: the kernel keeps writing to its page.
    pub fn map_vdso(&self) -> Result<usize> {
        if self.physical.is_strict {
            return Ok(0);
        }
        let backing = Backing::Image { first: self.physical.vdso, pages: 1 };
        let protection = Protection { read: true, write: false, execute: true };
        let range = self.place(0, PAGE_SIZE, Zone::Other)?;
        let area = Area { may_write: false, ..Area::private(backing, 0, protection) };
        self.map(range.clone(), area).and(Ok(range.start))
    }

    pub fn unmap(&self, range: Range<usize>) -> Result<()> {
        self.check_room()?;
        self.areas.borrow_mut().remove(range.clone());
        self.vacate(range);
        Ok(())
    }

    /// The same with no hole left, for pages whose frames may now be mapped elsewhere.
    fn unmap_whole(&self, range: Range<usize>) -> Result<()> {
        self.check_room()?;
        self.tables.clear(range.clone());
        self.unmap(range)
    }

    pub fn protect(&self, range: Range<usize>, protection: Protection) -> Result<()> {
        self.check_room()?;
        let parts = self.mapped(range)?;
        let is_refused = |area: &Area| {
            protection.write && !area.may_write
                || self.physical.is_strict && Area { protection, ..area.clone() }.is_writable_code()
        };
        if parts.iter().any(|(_, area)| is_refused(area)) {
            return Err(Errno::EACCES);
        }
        for (part, old) in parts {
            let area = Area { protection, ..old.clone() };
            self.tables.change(part.clone(), |_, page| self.page(page.frame, page.held, &area));
            self.areas.borrow_mut().insert(part.clone(), area.clone());
            if !old.protection.read {
                if area.is_plain() && Self::is_collected(&part, &old) {
                    self.grow(part.clone());
                }
                self.anticipate(part, &area);
            }
        }
        Ok(())
    }

    /// Drops the pages of `range`, so that they read as their backing does.
    pub fn discard(&self, range: Range<usize>) -> Result<()> {
        let is_plain = self.mapped(range.clone())?.iter().all(|(_, area)| area.is_plain());
        if is_plain && range.len() < HUGE_PAGE {
            self.renew(range)
        } else {
            self.tables.clear(range)
        }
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
            if area.is_plain() && kept <= MAX_COPIED && self.is_generous() {
                self.map(new.clone(), area.clone())?;
                return self
                    .copy_pages(old.start..old.start + kept, new.start)
                    .and_then(|()| self.unmap(old));
            }
            self.unmap_whole(new.clone())?;
            if let Err(error) = self.alias(old.start..old.start + kept, new.start) {
                self.tables.clear(new);
                return Err(error);
            }
            self.areas.borrow_mut().insert(new.start..new.start + kept, area.clone());
        }
        self.map(new.start + kept..new.end, area.skip(kept))?;
        if new.start == old.start {
            self.unmap(old.start + kept..old.end)
        } else {
            self.unmap_whole(old)
        }
    }

    /// Copies the pages of `from` that are mapped to `to`, which holds zeros.
    fn copy_pages(&self, from: Range<usize>, to: usize) -> Result<()> {
        for (source, target) in from.step_by(PAGE_SIZE).zip((to..).step_by(PAGE_SIZE)) {
            let Some(page) = self.tables.get(source) else { continue };
            if self.tables.get(target).is_none() {
                self.fault(target, Access::Write).or(Err(Errno::ENOMEM))?;
            }
            self.physical.copy(page.frame, self.tables.get(target).ok_or(Errno::ENOMEM)?.frame);
        }
        Ok(())
    }

    /// Maps the pages of `from` at `to` as well.
    fn alias(&self, from: Range<usize>, to: usize) -> Result<()> {
        let mut result = Ok(());
        self.tables.change(from.clone(), |address, page| {
            let (target, mut moved) = (to + (address - from.start), page);
            // It has new neighbours.
            moved.protection.execute &= !self.physical.is_strict;
            result = result.and_then(|()| {
                self.tables.fill(target..target + PAGE_SIZE, |_, _| Ok(Some(self.hold(moved))))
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
        self.heap.set(Heap { start, end: start, mapped: start });
    }

    /// Moves the end of the heap to `end` if it can, and says where the end is.
    pub fn set_break(&self, end: usize) -> usize {
        let old = self.heap.get();
        let (old_top, top) = (page_ceil(old.end), page_ceil(end));
        if end < old.start || top > MAP_TOP || !self.could_commit(top.saturating_sub(old_top)) {
            return old.end;
        }
        if (top..=top + 2 * HEAP_SLACK).contains(&old.mapped) || self.map_heap(top).is_ok() {
            // The C library counts on pages that it gave back being zero when it takes them again.
            let zeros = [0; PAGE_SIZE];
            let mut kept = (top..old_top.min(self.heap.get().mapped)).step_by(PAGE_SIZE);
            let _ = kept.try_for_each(|page| self.write_bytes(page, &zeros));
            self.heap.update(|heap| Heap { end, ..heap });
        }
        self.heap.get().end
    }

    /// Readies the address space to be a template's: clones are to take few faults, and to change
    /// no page table even if the heap grows. The one that `is_serving` gets more room.
    pub fn settle(&self, is_serving: bool) {
        // Without room for slack the heap still works.
        let _ = self.map_heap(page_ceil(self.heap.get().end));
        self.use_huge_pages();
        self.is_settled.set(true);
        if is_serving {
            self.reserve_holes(self.heap.get().mapped);
        }
    }

    /// Makes the heap's mapping end some way past `top`.
    fn map_heap(&self, top: usize) -> Result<()> {
        let (old, mapped) = (self.heap.get().mapped, top + HEAP_SLACK);
        if mapped <= old {
            self.unmap(mapped..old)?;
        } else if self.is_free(old..mapped) {
            self.map(old..mapped, Area::anonymous(Protection::DATA))?;
        } else {
            return Err(Errno::ENOMEM);
        }
        self.heap.update(|heap| Heap { mapped, ..heap });
        Ok(())
    }

    /// Linux's heuristic: one request for more than all of memory is refused, not left to fault.
    pub fn could_commit(&self, len: usize) -> bool {
        len / PAGE_SIZE <= self.physical.total_frames()
    }

    fn check_room(&self) -> Result<()> {
        if self.areas.borrow().len() < MAX_AREAS { Ok(()) } else { Err(Errno::ENOMEM) }
    }
}
