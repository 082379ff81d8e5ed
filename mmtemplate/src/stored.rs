//! A region as a pool holds it, and what that costs.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;

use crate::{Contents, Extent, HUGE_PAGES, Layout, PAGE_SIZE, Page, PageSet, Segment};

/// One region of a template. It keeps its segments alive.
#[derive(Debug)]
pub struct Stored {
    pub(crate) contents: Contents,
    pub(crate) layout: Layout,
    pub(crate) segments: Vec<Arc<Segment>>,
    pub(crate) sharing: Sharing,
}

/// How a region's bytes were placed when it entered its pool. It added `unique + cache` to the
/// host's memory. But for the gaps that align huge pages, the four add up to its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sharing {
    /// Mapped from segments that were already there.
    pub shared: u64,
    /// Pages that the pool had not seen.
    pub unique: u64,
    /// Zero, and held nowhere.
    pub zero: u64,
    /// Second copies and short stretches of zeros, held to save mappings, and those gaps.
    pub cache: u64,
}

impl Stored {
    /// The hashes of its pages.
    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    /// What a VMM attaches.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The segments that the layout's extents index. There are at most 16.
    pub fn segments(&self) -> &[Arc<Segment>] {
        &self.segments
    }

    /// Copies out one of its pages.
    pub fn read(&self, number: u32, page: &mut Page) -> io::Result<()> {
        match self.layout.locate(number) {
            Some((segment, offset)) => self.segments[segment].read(offset, page)?,
            None => page.fill(0),
        }
        Ok(())
    }

    /// The pages that a VMM can map with huge pages, for as long as it only reads them.
    pub fn huge_pages(&self) -> PageSet {
        let is_in_place = |it: &&Extent| {
            it.page % HUGE_PAGES == it.offset % HUGE_PAGES
                && self.segments[it.segment as usize].is_huge()
        };
        let extents = self.layout.extents.iter().filter(is_in_place);
        let whole = extents.map(|it| PageSet::from(it.page..it.page + it.pages).whole_huge_pages());
        whole.fold(PageSet::default(), |all, more| all.union(&more))
    }

    /// How its bytes were placed.
    pub fn sharing(&self) -> Sharing {
        self.sharing
    }

    /// The bytes in its pages that are not zero.
    pub fn nonzero_bytes(&self) -> u64 {
        (self.contents.nonzero.len() * PAGE_SIZE) as u64
    }

    /// How many of [`Self::nonzero_bytes`] are the very memory that `other` maps. Pages that are
    /// merely equal do not count.
    pub fn bytes_in_common(&self, other: &Self) -> u64 {
        let theirs: HashSet<_> = other.places().collect();
        (self.places().filter(|place| theirs.contains(place)).count() * PAGE_SIZE) as u64
    }

    fn places(&self) -> impl Iterator<Item = (*const Segment, u32)> {
        let places = self.contents.nonzero.iter().filter_map(|&(page, _)| self.layout.locate(page));
        places.map(|(segment, offset)| (Arc::as_ptr(&self.segments[segment]), offset))
    }
}
