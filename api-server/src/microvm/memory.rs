//! Pooled regions, in the form in which a VMM takes them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use quickmatch_mmtemplate::{Stored, Wire};
use quickmatch_protocol::{Memory, blob};

/// The regions of a guest. They are encoded once, and lent to any number of VMMs.
pub(crate) struct PooledMemory<R = Vec<Arc<Stored>>> {
    pub regions: R,
    layouts: OwnedFd,
}

impl<R: AsRef<[Arc<Stored>]>> PooledMemory<R> {
    pub fn new(regions: R) -> io::Result<Self> {
        // Each region's segments follow those of the region before it.
        let mut first_segment = 0;
        let layouts = Vec::from_iter(regions.as_ref().iter().map(|region| {
            let mut layout = region.layout().clone();
            layout.extents.iter_mut().for_each(|extent| extent.segment += first_segment);
            first_segment += region.segments().len() as u32;
            layout
        }));
        Ok(Self { regions, layouts: blob::seal("quickmatch-layout", &layouts.encode())? })
    }

    pub fn lend(&self) -> Memory<BorrowedFd<'_>> {
        let segments = self.regions.as_ref().iter().flat_map(|region| region.segments());
        Memory { layout: self.layouts.as_fd(), segments: segments.map(AsFd::as_fd).collect() }
    }
}
