//! Pooled regions, in the form in which a VMM takes them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use quickmatch_mmtemplate::{Stored, Wire};
use quickmatch_protocol::{Memory, blob};

/// The `N` regions of a guest. They are encoded once, and lent to any number of VMMs.
pub(super) struct PooledMemory<const N: usize> {
    pub regions: [Arc<Stored>; N],
    layouts: OwnedFd,
}

impl<const N: usize> PooledMemory<N> {
    pub fn new(regions: [Arc<Stored>; N]) -> io::Result<Self> {
        // Each region's segments follow those of the region before it.
        let mut first_segment = 0;
        let layouts = Vec::from_iter(regions.iter().map(|region| {
            let mut layout = region.layout().clone();
            layout.extents.iter_mut().for_each(|extent| extent.segment += first_segment);
            first_segment += region.segments().len() as u32;
            layout
        }));
        Ok(Self { regions, layouts: blob::seal("quickmatch-layout", &layouts.encode())? })
    }

    pub fn lend(&self) -> Memory<BorrowedFd<'_>> {
        let segments = self.regions.iter().flat_map(|region| region.segments());
        Memory { layout: self.layouts.as_fd(), segments: segments.map(AsFd::as_fd).collect() }
    }
}
