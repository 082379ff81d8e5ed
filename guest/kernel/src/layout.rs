//! Where things are.
//!
//! ```text
//! physical   0 boot data │ 1 MiB kernel │ 2 MiB page tables │ heap │ the program's frames …
//! virtual    0 the program … │ WINDOW + physical address │ what it is lent │ IMAGES, one after another
//! ```

use alloc::vec::Vec;
use core::ops::Range;

use quickmatch_libos::machine::{Frame, USER_END};

pub const MIB: u64 = 1 << 20;

/// Where physical address zero is mapped. The linker script has this value too.
pub const WINDOW: u64 = USER_END as u64;

/// Where images are mapped. Their physical addresses may be too high for the window.
pub const IMAGES: u64 = WINDOW + (256 << 30);

/// The first page table, which is the kernel's top-level one.
pub const TABLES: u64 = 2 * MIB;

/// The kernel's share of RAM, which fits in what `quickmatch_abi::ram_mib` adds.
pub struct Layout {
    /// Page tables are kept together, so that a rewind can tell whether any was written.
    pub tables: Range<u64>,
    pub heap: Range<u64>,
}

impl Layout {
    pub fn of(ram: impl Iterator<Item = Range<u64>>) -> Self {
        let size: u64 = ram.map(|range| range.end - range.start).sum();
        let tables_end = (TABLES + 7 * MIB + size / 128).next_multiple_of(MIB / 4);
        let heap_end = (tables_end + 23 * MIB + size / 64).next_multiple_of(MIB / 4);
        assert!(heap_end < size, "the VM has too little memory");
        Self { tables: TABLES..tables_end, heap: tables_end..heap_end }
    }

    /// The frames that are left for the program.
    pub fn frames(&self, ram: impl Iterator<Item = Range<u64>>) -> Vec<Range<u32>> {
        ram.map(|range| Frame::at(range.start.max(self.heap.end)).0..Frame::at(range.end).0)
            .filter(|frames| !frames.is_empty())
            .collect()
    }
}

/// A pointer to a physical address.
pub fn pointer<T>(physical: u64) -> *mut T {
    core::ptr::with_exposed_provenance_mut((WINDOW + physical) as usize)
}

/// The physical address of anything in the kernel's image, stack or heap.
pub fn physical<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64 - WINDOW
}
