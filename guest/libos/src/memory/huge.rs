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
        mapped
            .keys()
            .filter(|_| !self.physical.is_strict)
            .for_each(|&start| self.join_image(start));
        // Gathering fills holes, which must not be what makes the program run out of memory.
        let data = mapped.into_keys().filter(|&start| self.is_all_data(start));
        let _ =
            data.take_while(|_| self.physical.is_plentiful()).try_for_each(|it| self.gather(it));
    }

    /// Joins pages that lie as they do in 2 MiB of an image, if nothing else is mapped there.
    /// Constants that share a huge page with code become executable, as they were before linkers
    /// kept the two apart, and addresses that belong to no area show the rest of those 2 MiB.
    fn join_image(&self, start: usize) {
        let (whole, mut pages) = (start..start + HUGE_PAGE, Vec::new());
        let index = |address: usize| ((address - start) / PAGE_SIZE) as u32;
        self.tables.change(whole.clone(), |address, page| {
            pages.push((index(address), page));
            page
        });
        let first = pages[0].1.frame.0 / HUGE_FRAMES * HUGE_FRAMES;
        let is_in_place = |&(index, page): &(u32, Page)| {
            !page.held && page.protection.read && page.frame.0 == first + index
        };
        let areas = self.areas.borrow().within(whole.clone());
        let mut wanted = areas.iter().flat_map(|(part, _)| part.clone().step_by(PAGE_SIZE));
        if pages.iter().all(is_in_place) && wanted.all(|at| self.tables.get(at).is_some()) {
            let execute = pages.iter().any(|(_, page)| page.protection.execute);
            let protection = Protection { execute, ..pages[0].1.protection };
            let page = |index| Page { frame: Frame(first + index), held: false, protection };
            // With its holes filled, whatever is later mapped there splits it again.
            if self.tables.fill(whole, |at, old| Ok(old.or(Some(page(index(at)))))).is_ok() {
                self.tables.make_huge(start, page(0));
            }
        }
    }

    /// Whether all that is mapped in the 2 MiB at `start` is private and writable. The first 2 MiB
    /// never are, since a null pointer must fault.
    pub(super) fn is_all_data(&self, start: usize) -> bool {
        start > 0
            && self.areas.borrow().within(start..start + HUGE_PAGE).iter().all(|(part, area)| {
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

    /// Copies 2 MiB of data onto a huge page. Addresses that belong to no area are holes in
    /// it, which can be read and written.
    pub(super) fn gather(&self, start: usize) -> Result<()> {
        let physical = &self.physical;
        let first = physical.allocate_huge()?;
        let page = |frame| Page { frame, held: true, protection: Protection::DATA };
        let areas = self.areas.borrow().within(start..start + HUGE_PAGE);
        let filled = self.tables.fill(start..start + HUGE_PAGE, |address, old| {
            let frame = Frame(first.0 + ((address - start) / PAGE_SIZE) as u32);
            if areas.iter().any(|(part, _)| part.contains(&address)) {
                physical.occupy(frame);
            }
            if let Some(old) = old {
                physical.copy(old.frame, frame);
                old.held.then(|| physical.release(old.frame));
            }
            Ok(Some(page(frame)))
        });
        // It can fail only for want of a table, and so before its first page.
        filled.inspect_err(|_| {
            (0..HUGE_FRAMES).for_each(|it| physical.release(Frame(first.0 + it)))
        })?;
        self.tables.make_huge(start, page(first));
        Ok(())
    }
}
