//! Shared memory that the program may use. It sees the aperture at [`LENT`], in the kernel's part of
//! every address space, where no call of the `mmap` family reaches.

use core::ops::Range;

use quickmatch_abi::shm::device::APERTURE;

use super::tables::{ADDRESS, ENTRIES, HUGE, LINK, Page, TOP, span};
use super::{HUGE_PAGE, PAGE_SIZE, Physical, Protection};
use crate::machine::{Frame, LENT};
use crate::{Errno, Result};

impl Physical {
    /// Maps offsets of the aperture: whole huge pages, or else pages within one.
    pub fn lend(&self, offsets: Range<usize>, is_writable: bool) -> Result<()> {
        let (level, size) = if offsets.len() >= HUGE_PAGE { (1, HUGE) } else { (0, 0) };
        let protection = Protection { write: is_writable, ..Protection::DATA };
        for offset in offsets.step_by(span(level)) {
            let (table, index) = self.lent_entry(offset, level, true)?;
            let entry =
                Page { frame: Frame::at(APERTURE + offset as u64), held: false, protection }
                    .encode()
                    | size;
            let old = self.machine.entry(table, index);
            if old != entry {
                self.machine.set_entry(table, index, entry);
                self.loaded.update(|loaded| loaded.filter(|_| old == 0));
            }
        }
        Ok(())
    }

    /// Unmaps them, and any pages within them. No thread can reach them again.
    pub fn reclaim(&self, offsets: Range<usize>) {
        for chunk in offsets.clone().step_by(HUGE_PAGE) {
            let Ok((directory, index)) = self.lent_entry(chunk, 1, false) else { continue };
            if self.machine.entry(directory, index) & HUGE != 0 {
                self.machine.set_entry(directory, index, 0);
                self.loaded.take();
                continue;
            }
            let Ok((table, first)) = self.lent_entry(chunk, 0, false) else { continue };
            let pages = (chunk..offsets.end.min(chunk + HUGE_PAGE)).step_by(PAGE_SIZE).zip(first..);
            let mapped = pages.filter(|&(_, index)| self.machine.entry(table, index) != 0);
            let cleared = mapped.inspect(|&(_, index)| self.machine.set_entry(table, index, 0));
            if let Some((last, _)) = cleared.fold(None, |_, page| Some(page)) {
                self.machine.flush(LENT.start + chunk..LENT.start + last + PAGE_SIZE);
            }
        }
    }

    /// The place of the entry at `level` for an offset. Tables are made if it `grows`, and are kept.
    fn lent_entry(&self, offset: usize, level: u32, grows: bool) -> Result<(Frame, usize)> {
        let index = |level| (LENT.start + offset) / span(level) % ENTRIES;
        let mut table = self.kernel_root;
        for above in (level + 1..=TOP).rev() {
            if self.machine.entry(table, index(above)) == 0 {
                let new = if grows { self.allocate_table() } else { Err(Errno::ENOENT) };
                self.machine.set_entry(table, index(above), new?.address() | LINK);
            }
            table = Frame::at(self.machine.entry(table, index(above)) & ADDRESS);
        }
        Ok((table, index(level)))
    }
}
