//! Four-level page tables.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use super::{PAGE_SIZE, Physical, Protection};
use crate::machine::{Frame, USER_END};
use crate::{Errno, Result};

const PRESENT: u64 = 1;
const WRITABLE: u64 = 1 << 1;
const USER: u64 = 1 << 2;
/// Preset in every entry: a shadow MMU prefetches only entries that are accessed, and the CPU
/// then never writes to a table, which a rewind would take for a change.
const ACCESSED_AND_DIRTY: u64 = 0b11 << 5;
pub(super) const HUGE: u64 = 1 << 7;
/// A software bit: the entry is one of its frame's holders. Frames of images have none.
const HOLDS: u64 = 1 << 9;
const NO_EXECUTE: u64 = 1 << 63;
/// An entry that leads to another table, and leaves all else to that.
pub(super) const LINK: u64 = PRESENT | WRITABLE | USER | ACCESSED_AND_DIRTY;
pub(super) const ADDRESS: u64 = 0x000f_ffff_ffff_f000;

pub(super) const ENTRIES: usize = 512;
pub(super) const TOP: u32 = 3;
const KERNEL_INDEX: usize = USER_END / span(TOP);

/// The bytes that one entry of a table at `level` covers.
pub(super) const fn span(level: u32) -> usize {
    PAGE_SIZE << (9 * level)
}

/// A mapped page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Page {
    pub frame: Frame,
    /// Whether this mapping counts among the frame's holders.
    pub held: bool,
    /// What the CPU allows, which is less than the area does while the page is copy-on-write.
    pub protection: Protection,
}

impl Page {
    pub(super) fn encode(self) -> u64 {
        let bit = |on, bit| if on { bit } else { 0 };
        self.frame.address()
            | USER
            | ACCESSED_AND_DIRTY
            | bit(self.held, HOLDS)
            | bit(self.protection.read, PRESENT)
            | bit(self.protection.write, WRITABLE)
            | bit(!self.protection.execute, NO_EXECUTE)
    }

    fn decode(entry: u64) -> Option<Self> {
        (entry != 0).then(|| Self {
            frame: Frame::at(entry & ADDRESS),
            held: entry & HOLDS != 0,
            protection: Protection {
                read: entry & PRESENT != 0,
                write: entry & WRITABLE != 0,
                execute: entry & NO_EXECUTE == 0,
            },
        })
    }
}

/// What a walk does about tables.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Walk {
    /// Makes those that are missing, and so visits every page.
    Grow,
    /// Skips those that are missing.
    Keep,
    /// Frees those that lie wholly in the range, which the visitor has emptied.
    Prune,
}

type Visitor<'a> = dyn FnMut(usize, Option<Page>) -> Result<Option<Page>> + 'a;

pub struct PageTables {
    physical: Rc<Physical>,
    root: Frame,
    /// For each huge page, by address, the table that maps the same frames as small pages. It is
    /// kept true, and takes over at the first change, so that no other code knows of huge pages.
    under_huge: RefCell<BTreeMap<usize, Frame>>,
    /// How many entries have been written.
    changes: Cell<u64>,
}

impl PageTables {
    pub fn new(physical: Rc<Physical>) -> Result<Self> {
        let root = physical.allocate_table()?;
        let kernel = physical.machine.entry(physical.kernel_root, KERNEL_INDEX);
        physical.machine.set_entry(root, KERNEL_INDEX, kernel);
        Ok(Self { physical, root, under_huge: RefCell::default(), changes: Cell::new(0) })
    }

    /// Makes the CPU use these tables as they now are. Flushing here, and not at each change,
    /// lets the changes of one system call share one trip to ring 0.
    pub fn load(&self) {
        if self.physical.loaded.replace(Some(self.root)) != Some(self.root) {
            self.physical.machine.load_tables(self.root);
        }
    }

    /// Makes the next [`Self::load`] drop the CPU's translations.
    fn invalidate(&self) {
        self.physical.loaded.update(|loaded| loaded.filter(|&root| root != self.root));
    }

    pub fn get(&self, address: usize) -> Option<Page> {
        let mut found = None;
        if address < USER_END {
            self.change(address..address + 1, |_, page| *found.insert(page));
        }
        found
    }

    /// Whether no page is mapped in the 2 MiB at `start`.
    pub fn is_empty(&self, start: usize) -> bool {
        let visit = &mut |_, page: Option<_>| page.map_or(Ok(None), |_| Err(Errno::EEXIST));
        self.walk(self.root, TOP, start..start + span(1), Walk::Keep, visit).is_ok()
    }

    /// The address and the first page of each huge page that `range` overlaps.
    pub fn huge_within(&self, range: Range<usize>) -> Vec<(usize, Page)> {
        let first =
            |(&start, &table)| Some((start, Page::decode(self.physical.machine.entry(table, 0))?));
        let starts = range.start - range.start % span(1)..range.end;
        self.under_huge.borrow().range(starts).filter_map(first).collect()
    }

    /// Sets every page of `range`, mapped or not, to what `fill` makes of it.
    pub fn fill(
        &self,
        range: Range<usize>,
        mut fill: impl FnMut(usize, Option<Page>) -> Result<Option<Page>>,
    ) -> Result<()> {
        self.walk(self.root, TOP, range, Walk::Grow, &mut fill)
    }

    /// Replaces each mapped page of `range`.
    pub fn change(&self, range: Range<usize>, mut change: impl FnMut(usize, Page) -> Page) {
        let visit = &mut |address, page: Option<_>| Ok(page.map(|page| change(address, page)));
        self.walk(self.root, TOP, range, Walk::Keep, visit).expect("nothing is allocated");
    }

    /// Unmaps `range`, and releases its frames.
    pub fn clear(&self, range: Range<usize>) {
        let visit = &mut |_, page: Option<Page>| {
            if let Some(Page { frame, held: true, .. }) = page {
                self.physical.release(frame);
            }
            Ok(None)
        };
        self.walk(self.root, TOP, range, Walk::Prune, visit).expect("nothing is allocated");
    }

    /// Maps the 2 MiB at `address` as `page`, whose frames its small pages must all have in order.
    pub fn make_huge(&self, address: usize, page: Page) {
        let machine = self.physical.machine;
        let index = |level| address / span(level) % ENTRIES;
        let child = |table, level| Frame::at(machine.entry(table, index(level)) & ADDRESS);
        let directory = child(child(self.root, TOP), 2);
        self.under_huge.borrow_mut().entry(address).or_insert(child(directory, 1));
        let old = machine.entry(directory, index(1));
        self.replace(directory, index(1), old, page.encode() | HUGE);
    }

    fn walk(
        &self,
        table: Frame,
        level: u32,
        range: Range<usize>,
        mode: Walk,
        visit: &mut Visitor,
    ) -> Result<()> {
        // A walk writes entries back as a program's, which would take the key off the kernel's.
        assert!(range.end <= USER_END, "a walk has reached the kernel's tables");
        let mut start = range.start;
        while start < range.end {
            let index = start / span(level) % ENTRIES;
            let end = (start + 1).next_multiple_of(span(level)).min(range.end);
            let old = self.physical.machine.entry(table, index);
            if level == 0 {
                let new = visit(start, Page::decode(old))?.map_or(0, Page::encode);
                self.replace(table, index, old, new);
            } else if old != 0 || mode == Walk::Grow {
                self.descend((table, index), level, start..end, mode, visit)?;
            }
            start = end;
        }
        Ok(())
    }

    /// Walks the table under one entry.
    fn descend(
        &self,
        (table, index): (Frame, usize),
        level: u32,
        range: Range<usize>,
        mode: Walk,
        visit: &mut Visitor,
    ) -> Result<()> {
        let entry = || self.physical.machine.entry(table, index);
        let (base, is_huge) = (range.start - range.start % span(level), entry() & HUGE != 0);
        let child = match entry() {
            0 => self.physical.allocate_table()?,
            _ if is_huge => self.under_huge.borrow()[&base],
            link => Frame::at(link & ADDRESS),
        };
        let changes = self.changes.get();
        let walked = self.walk(child, level - 1, range.clone(), mode, visit);
        if !is_huge || self.changes.get() != changes {
            let link = child.address() | LINK;
            let is_emptied = mode == Walk::Prune && range.len() == span(level);
            self.replace(table, index, entry(), if is_emptied { 0 } else { link });
            if is_emptied {
                self.physical.release_table(child);
            }
            if is_huge {
                self.under_huge.borrow_mut().remove(&base);
            }
        }
        walked
    }

    fn replace(&self, table: Frame, index: usize, old: u64, new: u64) {
        if old != new {
            self.physical.machine.set_entry(table, index, new);
            self.changes.update(|changes| changes + 1);
            // A write through a stale read-only translation only faults, and is tried again.
            if old & PRESENT != 0 && new != old | WRITABLE {
                self.invalidate();
            }
        }
    }
}

impl Drop for PageTables {
    fn drop(&mut self) {
        // The kernel itself runs on these tables until others are loaded.
        let Physical { machine, kernel_root, loaded, .. } = &*self.physical;
        machine.load_tables(*kernel_root);
        loaded.set(None);
        self.clear(0..USER_END);
        machine.set_entry(self.root, KERNEL_INDEX, 0);
        self.physical.release_table(self.root);
    }
}
