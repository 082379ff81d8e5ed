//! Turning fault-around off, so that the page tables show exactly what was touched.
//!
//! Linux maps one page a fault in any range that a userfaultfd could write-protect. We register
//! the range and never protect a page, so no fault is ever delivered. A userfaultfd for user mode
//! only needs no privilege.

use std::io;

use super::mapping::Mapping;
use crate::Userfaults;

/// Keeps a region's working set exact until it is dropped. See [`crate::Region::observe`].
#[derive(Debug)]
pub struct Observer {
    _registration: Userfaults,
}

impl Observer {
    pub(super) fn new(memory: &Mapping) -> io::Result<Self> {
        let registration = Userfaults::of_protected_pages(memory.addresses(0, memory.pages()))?;
        Ok(Self { _registration: registration })
    }
}
