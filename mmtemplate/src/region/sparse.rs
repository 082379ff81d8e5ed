//! A segment that is filled while VMMs use it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::fs::SealFlags;

use super::mapping::Mapping;
use crate::segment::{memory_file, seal};
use crate::{Page, Userfaults};

/// A memory file of holes, each of which can be filled once. Its descriptor is read-only.
///
/// A VMM must map it under [`Userfaults::of_holes`]. To touch a hole otherwise fills it with zeros.
#[derive(Debug)]
pub struct SparseSegment {
    file: File,
    /// Pages arrive through a userfaultfd, since each then appears whole or not at all. A write
    /// could show others the zeros of a huge page around it.
    faults: Userfaults,
    own: Mapping,
}

impl SparseSegment {
    /// One of `pages` holes.
    pub fn new(pages: u32) -> io::Result<Self> {
        let file = memory_file(pages)?;
        let own = Mapping::shared(&file, pages)?;
        let faults = Userfaults::of_idle_pages(own.addresses(0, pages))?;
        Ok(Self { file: seal(&file, SealFlags::FUTURE_WRITE)?, faults, own })
    }

    /// Fills the holes from page `first` on. Panics unless the segment is that long.
    pub fn fill(&self, first: u32, pages: &[Page]) -> io::Result<()> {
        // Nothing waits on this mapping. A VMM's faults are its own to be woken from.
        let start = self.own.addresses(first, pages.len() as u32).start;
        self.faults.supply_quietly(start, pages.as_flattened())
    }
}

impl AsFd for SparseSegment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
