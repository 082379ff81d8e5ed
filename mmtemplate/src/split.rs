//! A large image, of which only what is used is held in a pool.
//!
//! Most of a function's packages are never read after init. They stay in a file on a disk, which a
//! VMM maps like any segment, so the host caches what a rarer path touches and can drop it again.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use crate::contents::read_pages;
use crate::segment::memory_file;
use crate::{Extent, HUGE_PAGES, Layout, PAGE_SIZE, PageSet, Pool, Stored, bytes};

/// The most runs of huge pages that are pooled. Each takes two mappings.
const MAX_RUNS: usize = 64;

/// An image in a file, with a copy of its hot huge pages over it.
#[derive(Debug)]
pub struct Split {
    file: Arc<File>,
    hot: PageSet,
    /// Those pages, back to back.
    pooled: Option<Arc<Stored>>,
    layout: Layout,
}

impl Split {
    /// The size from which an image is worth splitting, in bytes.
    pub const WORTHWHILE: u64 = 16 << 20;

    /// One with nothing in a pool. `file` must be open for reading only, and never change.
    pub fn cold(file: Arc<File>) -> io::Result<Self> {
        let pages = file.metadata()?.len().div_ceil(PAGE_SIZE as u64);
        let layout = Layout::flat(pages.try_into().map_err(io::Error::other)?);
        Ok(Self { file, hot: PageSet::default(), pooled: None, layout })
    }

    /// One with each huge page that has any of `used` in `pool`.
    pub fn new(file: Arc<File>, used: &PageSet, pool: &Pool) -> io::Result<Self> {
        let cold = Self::cold(file)?;
        let hot = cold.hot_for(used);
        if hot.is_empty() {
            return Ok(cold);
        }
        let (mut gathered, mut buffer) = (memory_file(0)?, vec![0; bytes(HUGE_PAGES)]);
        for first in hot.pages().step_by(HUGE_PAGES as usize) {
            read_pages(&cold.file, first, &mut buffer)
                .and_then(|()| gathered.write_all(&buffer))?;
        }
        let pooled = pool.intern(&gathered, 1).map_err(io::Error::other)?;
        // A host with no huge pages is only slower.
        pooled.segments().iter().for_each(|segment| _ = segment.use_huge_pages());

        let rest = PageSet::from(0..cold.layout.pages).difference(&hot);
        let mut extents =
            Vec::from_iter(rest.runs().iter().flat_map(|run| cold.layout.within(run.clone())));
        let mut first = 0;
        for run in hot.runs() {
            let moved = |it: Extent| Extent {
                page: it.page - first + run.start,
                segment: it.segment + 1,
                ..it
            };
            extents.extend(pooled.layout().within(first..first + run.len() as u32).map(moved));
            first += run.len() as u32;
        }
        extents.sort_by_key(|extent| extent.page);
        Ok(Self { hot, pooled: Some(pooled), layout: Layout { extents, ..cold.layout }, ..cold })
    }

    /// Whether it pools just what [`Self::new`] would for `used`.
    pub fn suits(&self, used: &PageSet) -> bool {
        self.hot == self.hot_for(used)
    }

    /// The pages that are in the pool.
    pub fn hot(&self) -> &PageSet {
        &self.hot
    }

    /// Those of them that a VMM can map with huge pages.
    pub fn huge_pages(&self) -> PageSet {
        let is_huge = |pooled: &Arc<Stored>| pooled.segments().iter().all(|it| it.is_huge());
        if self.pooled.as_ref().is_some_and(is_huge) {
            self.hot.clone()
        } else {
            PageSet::default()
        }
    }

    /// All of the image.
    pub fn file(&self) -> &Arc<File> {
        &self.file
    }

    /// What a VMM attaches.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The files that the layout's extents index.
    pub fn segments(&self) -> Vec<BorrowedFd<'_>> {
        let pooled = self.pooled.iter().flat_map(|pooled| pooled.segments()).map(AsFd::as_fd);
        [self.file.as_fd()].into_iter().chain(pooled).collect()
    }

    fn hot_for(&self, used: &PageSet) -> PageSet {
        let whole = PageSet::from(0..self.layout.pages).whole_huge_pages();
        used.huge_pages().intersection(&whole).runs().iter().take(MAX_RUNS).cloned().collect()
    }
}
