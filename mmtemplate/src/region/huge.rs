//! Huge pages that are faulted in before a template is known, for its hottest parts.
//!
//! Under shadow paging a start's cost is its faults. To fault a page in and map it takes some
//! 15 µs, and to copy a whole huge page about twenty times that, after which one fault maps it all.

use std::io;
use std::os::fd::OwnedFd;

use rustix::mm::Advice;

use super::mapping::Mapping;
use crate::{HUGE_PAGES, Layout, PageSet, WorkingSet};

/// The hot pages for which a huge page is copied whole.
const DENSE: u32 = 24;

/// Huge pages of zeros. Where the host has none to give they are small ones, which still save
/// the time to allocate and map.
#[derive(Debug)]
pub struct HugePages(Mapping);

impl HugePages {
    /// Faults in `count` of them.
    pub fn new(count: u8) -> io::Result<Self> {
        let pages = Mapping::zeros(u32::from(count) * HUGE_PAGES)?;
        let all = std::iter::once(0..pages.pages()).collect();
        let _ = pages.advise(&all, Advice::LinuxHugepage);
        pages.advise(&all, Advice::LinuxPopulateWrite)?;
        Ok(Self(pages))
    }

    /// Makes the parts of `memory` where `hot` is densest into copies, and returns their pages.
    pub(super) fn spend(
        self,
        memory: &mut Mapping,
        (layout, segments): (&Layout, &[OwnedFd]),
        hot: &WorkingSet,
    ) -> io::Result<PageSet> {
        let Self(mut spare) = self;
        let copied = densest(hot, layout.pages, (spare.pages() / HUGE_PAGES) as usize);
        for run in copied.runs() {
            let mut copy = spare.split_off(run.end - run.start);
            for extent in layout.within(run.clone()) {
                copy.read(extent.page - run.start, &extent, &segments[extent.segment as usize])?;
            }
            memory.adopt(run.start, copy)?;
        }
        Ok(copied)
    }
}

/// The pages of the `count` huge pages, within a region of `pages`, that hold most of `hot`.
fn densest(hot: &WorkingSet, pages: u32, count: usize) -> PageSet {
    let hot = hot.pages();
    let inside = Vec::from_iter(hot.pages().take_while(|&page| page < pages - pages % HUGE_PAGES));
    let mut groups = Vec::from_iter(inside.chunk_by(|a, b| a / HUGE_PAGES == b / HUGE_PAGES));
    groups.retain(|group| group.len() >= DENSE as usize);
    groups.sort_by_key(|group| std::cmp::Reverse(group.len()));
    let starts = groups.iter().take(count).map(|group| group[0] - group[0] % HUGE_PAGES);
    starts.map(|start| start..start + HUGE_PAGES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_densest_whole_huge_pages_are_chosen_and_sparse_ones_never() {
        let read = PageSet::from_iter([0..23, 512..542, 1024..1044, 1536..1600, 2048..2200]);
        let hot = WorkingSet { read, written: (1100..1120).collect() };
        assert_eq!(densest(&hot, 2300, 9).runs(), std::slice::from_ref(&(512..2048)));
        assert_eq!(densest(&hot, 2300, 2).runs(), std::slice::from_ref(&(1024..2048)));
    }
}
