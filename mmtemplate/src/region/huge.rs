//! Huge pages that are faulted in before a template is known, for its hottest parts.
//!
//! Under shadow paging a start's cost is its faults. To fault a page in and map it takes some
//! 15 µs, and to copy a whole huge page about twenty times that, after which one fault maps it all.

use std::io;
use std::os::fd::OwnedFd;

use rustix::mm::Advice;

use super::mapping::Mapping;
use crate::{HUGE_PAGES, Layout, PageSet, WorkingSet, bytes};

/// The hot pages for which a huge page is copied whole.
const DENSE: usize = 24;

/// The most that are taken from one region for the next.
const MAX_RECLAIMED: usize = 16;

/// Huge pages that are faulted in. Where the host has none to give they are small ones, which still
/// save the time to allocate and map. By default there are none, and each is faulted in when needed.
#[derive(Debug, Default)]
pub struct HugePages {
    spare: Vec<Mapping>,
    /// Whether they hold what another region left in them. If not, they hold zeros.
    are_used: bool,
}

impl HugePages {
    /// Faults in `count` of them.
    pub fn new(count: u8) -> io::Result<Self> {
        let pages = untouched(u32::from(count) * HUGE_PAGES)?;
        pages.advise(&(0..pages.pages()).into(), Advice::LinuxPopulateWrite)?;
        Ok(Self { spare: vec![pages], are_used: false })
    }

    /// Takes those that were `copied` into `memory`, which is left with zeros there.
    pub(super) fn reclaim(memory: &Mapping, copied: &PageSet) -> io::Result<Self> {
        let firsts = copied.pages().step_by(HUGE_PAGES as usize).take(MAX_RECLAIMED);
        let spare = firsts.map(|first| memory.surrender(first..first + HUGE_PAGES));
        Ok(Self { spare: spare.collect::<io::Result<_>>()?, are_used: !copied.is_empty() })
    }

    /// How many a region of `pages` copies onto, if `hot` is its working set.
    pub fn needed(hot: &WorkingSet, pages: u32) -> usize {
        dense(hot, pages).len() / HUGE_PAGES as usize
    }

    /// Gives all but `count` of them back to the host.
    pub fn keep(&mut self, count: u8) {
        let mut left = u32::from(count) * HUGE_PAGES;
        self.spare.retain_mut(|spare| {
            let kept = left.min(spare.pages());
            drop(spare.split_off(spare.pages() - kept));
            left -= kept;
            kept > 0
        });
    }

    /// Makes the huge pages of `memory` that are to be `copied` into copies.
    pub(super) fn spend(
        mut self,
        memory: &Mapping,
        (layout, segments): (&Layout, &[OwnedFd]),
        copied: &PageSet,
    ) -> io::Result<()> {
        for mut rest in copied.runs().iter().cloned() {
            while !rest.is_empty() {
                let is_used = self.are_used && !self.spare.is_empty();
                let mut copy = self.take(rest.end - rest.start)?;
                let part = rest.start..rest.start + copy.pages();
                if is_used {
                    clear_unread(
                        &mut copy,
                        layout.within(part.clone()).map(|it| (it.page - part.start, it.pages)),
                    );
                }
                for extent in layout.within(part.clone()) {
                    copy.read(
                        extent.page - part.start,
                        &extent,
                        &segments[extent.segment as usize],
                    )?;
                }
                // If nothing was read into it, it would take a fault of its own.
                copy.advise(&(0..copy.pages()).into(), Advice::LinuxPopulateWrite)?;
                memory.adopt(part.start, copy)?;
                rest.start = part.end;
            }
        }
        Ok(())
    }

    /// At most `pages`.
    fn take(&mut self, pages: u32) -> io::Result<Mapping> {
        let Some(mut spare) = self.spare.pop() else { return untouched(pages) };
        let taken = spare.split_off(pages.min(spare.pages()));
        self.spare.extend(Some(spare).filter(|rest| rest.pages() > 0));
        Ok(taken)
    }
}

/// Clears all of `copy` that reading these runs, each a first page and a count, will not overwrite.
fn clear_unread(copy: &mut Mapping, read: impl Iterator<Item = (u32, u32)>) {
    // A file may end within its last page.
    let read = PageSet::from_iter(read.map(|(first, count)| first..first + count - 1));
    for gap in PageSet::from(0..copy.pages()).difference(&read).runs() {
        copy.as_mut_slice()[bytes(gap.start)..bytes(gap.end)].fill(0);
    }
}

fn untouched(pages: u32) -> io::Result<Mapping> {
    let zeros = Mapping::zeros(pages)?;
    let _ = zeros.advise(&(0..pages).into(), Advice::LinuxHugepage);
    Ok(zeros)
}

/// The pages of the huge pages, within a region of `pages`, that hold much of `hot`.
pub(super) fn dense(hot: &WorkingSet, pages: u32) -> PageSet {
    let hot = hot.pages();
    let inside = Vec::from_iter(hot.pages().take_while(|&page| page < pages - pages % HUGE_PAGES));
    let groups = inside.chunk_by(|a, b| a / HUGE_PAGES == b / HUGE_PAGES);
    PageSet::from_iter(groups.filter(|group| group.len() >= DENSE).map(|group| group[0]))
        .huge_pages()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whole_huge_pages_that_are_dense_are_chosen() {
        let read = PageSet::from_iter([0..23, 512..542, 1024..1044, 1536..1600, 2048..2200]);
        let hot = WorkingSet { read, written: (1100..1120).collect() };
        assert_eq!(dense(&hot, 2300).runs(), std::slice::from_ref(&(512..2048)));
        assert_eq!(HugePages::needed(&hot, 2300), 3);
    }

    #[test]
    fn no_more_are_kept_than_asked_for() {
        let spare = [2, 3, 1].map(|count| untouched(count * HUGE_PAGES).unwrap()).into();
        let mut huge = HugePages { spare, are_used: true };
        for (count, kept) in [(9, &[2, 3, 1][..]), (3, &[2, 1]), (0, &[])] {
            huge.keep(count);
            assert_eq!(Vec::from_iter(huge.spare.iter().map(|it| it.pages() / HUGE_PAGES)), kept);
        }
    }
}
