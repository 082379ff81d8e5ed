//! Memory: physical frames, page tables, address spaces, and a program's buffers.
//!
//! A guest page fault costs some 60 µs where ring 0 is emulated, and a change to a page table
//! makes the next rewind drop KVM's translations. So mappings are filled ahead of use.

mod areas;
mod buffers;
mod faults;
mod frames;
mod growth;
mod huge;
mod inspection;
mod lent;
mod pages;
mod physical;
mod space;
mod tables;
#[cfg(test)]
mod tests;

pub use areas::{Area, Backing, Protection};
pub use buffers::Buffers;
pub use faults::{Access, Violation};
pub use inspection::{Finding, inspect};
pub use pages::Pages;
pub use physical::Physical;
pub use quickmatch_abi::PAGE_SIZE;
pub use space::{AddressSpace, FutexKey, MAP_TOP, MAX_COLLECTED, Zone};

pub const KIB: usize = 1024;
pub const MIB: usize = 1024 * KIB;

const HUGE_PAGE: usize = 2 * MIB;
const HUGE_FRAMES: u32 = (HUGE_PAGE / PAGE_SIZE) as u32;

pub const fn page_floor(address: usize) -> usize {
    address & !(PAGE_SIZE - 1)
}

/// Rounds up to a page, saturating at a value that no range check accepts.
pub const fn page_ceil(address: usize) -> usize {
    page_floor(address.saturating_add(PAGE_SIZE - 1))
}
