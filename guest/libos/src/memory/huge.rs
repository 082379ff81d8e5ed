//! Moving a program onto huge pages, before it becomes a template.
//!
//! Under shadow paging each clone takes a host fault for every few small pages that it touches,
//! but only one for a huge page that the host also backs with one.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use super::space::MAP_TOP;
use super::tables::Page;
use super::{AddressSpace, Backing, HUGE_FRAMES, HUGE_PAGE, PAGE_SIZE, Protection};
use crate::Result;
use crate::machine::Frame;

/// The most huge pages of data. Each is a copy at deployment, and a start can use only a few.
const MAX_GATHERED: usize = 16;

/// The pages of data that must be mapped in 2 MiB for it to become a huge page.
const MIN_MAPPED: usize = 32;

impl AddressSpace {
    pub(super) fn use_huge_pages(&self) {
        let mut mapped = BTreeMap::new();
        self.tables.change(0..MAP_TOP, |address, page| {
            *mapped.entry(address - address % HUGE_PAGE).or_insert(0) += 1;
            page
        });
        mapped.retain(|_, &mut count| count >= MIN_MAPPED);
        mapped.keys().for_each(|&start| self.join_image(start));
        // Gathering fills holes, which must not be what makes the program run out of memory.
        let physical = &self.physical;
        let data = mapped.into_keys().filter(|&start| self.is_all_data(start)).take(MAX_GATHERED);
        let _ = data
            .take_while(|_| physical.free_frames() > physical.total_frames() / 2)
            .try_for_each(|start| self.gather(start));
    }

    /// Joins pages that are an aligned 2 MiB of an image. Constants that share a huge page with
    /// code become executable, as they were before linkers kept the two apart.
    fn join_image(&self, start: usize) {
        let mut pages = Vec::new();
        self.tables.change(start..start + HUGE_PAGE, |_, page| {
            pages.push(page);
            page
        });
        let first = pages[0].frame.0.next_multiple_of(HUGE_FRAMES);
        let in_place = pages.iter().filter(|page| !page.held && page.protection.read);
        if in_place.map(|page| page.frame.0).eq(first..first + HUGE_FRAMES) {
            let execute = pages.iter().any(|page| page.protection.execute);
            let protection = Protection { execute, ..pages[0].protection };
            self.tables.make_huge(start, Page { protection, ..pages[0] });
        }
    }

    /// Whether all that is mapped in the 2 MiB at `start` is private and writable.
    fn is_all_data(&self, start: usize) -> bool {
        self.areas.borrow().within(start..start + HUGE_PAGE).iter().all(|(part, area)| {
            let is_whole =
                || part.clone().step_by(PAGE_SIZE).all(|at| self.tables.get(at).is_some());
            // To gather pages that another process shares would double them.
            let is_forked = || {
                let first = self.tables.get(part.start);
                first.is_some_and(|page| page.held && !self.physical.is_exclusive(page.frame))
            };
            let is_plain = area.protection == Protection::DATA && !area.shared;
            is_plain && !is_forked() && (matches!(area.backing, Backing::Zeros) || is_whole())
        })
    }

    /// Copies 2 MiB of data onto a huge page. Addresses that belong to no area read as zeros
    /// from then on, until something is mapped or unmapped there.
    fn gather(&self, start: usize) -> Result<()> {
        let physical = &self.physical;
        let first = physical.allocate_huge()?;
        let page = |frame| Page { frame, held: true, protection: Protection::DATA };
        self.tables.fill(start..start + HUGE_PAGE, |address, old| {
            let frame = Frame(first.0 + ((address - start) / PAGE_SIZE) as u32);
            if let Some(old) = old {
                physical.copy(old.frame, frame);
                old.held.then(|| physical.release(old.frame));
            }
            Ok(Some(page(frame)))
        })?;
        self.tables.make_huge(start, page(first));
        Ok(())
    }
}
