//! Page pools, and the copy-on-write memory that is made from them.
//!
//! The crate has two halves, which meet in a [`Layout`] and a few read-only descriptors.
//!
//! - The server interns guest RAM and images into a [`Pool`], where pages are found by content.
//!   The result is a [`Stored`] region.
//! - A VMM attaches that layout to a [`Region`] of its address space. There it can learn a
//!   [`WorkingSet`], prepopulate one, rewind to the template, and pack what differs from it.
//!
//! Neither half trusts the other: layouts, page sets and the files to intern are all checked.
//! Nothing here knows of KVM, of the network, or of what the pages mean.

mod contents;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod hash;
mod heap;
mod layout;
mod page_set;
mod placement;
mod plan;
mod pool;
mod region;
mod segment;
mod split;
mod stored;
mod userfaults;
mod wire;

pub use contents::Contents;
pub use hash::{Hash, ZERO, hash_pages};
pub use heap::trim_heap;
pub use layout::{Extent, Layout, LayoutError, MAX_EXTENTS};
pub use page_set::{PageSet, WorkingSet};
pub use plan::{Piece, Source, plan};
pub use pool::{Pool, PoolError, Pools};
pub use region::{AttachError, Deltas, HugePages, Observer, Own, Pagemap, Region, SparseSegment};
pub use segment::Segment;
pub use split::Split;
pub use stored::{Sharing, Stored};
pub use userfaults::{Event, Userfaults};
pub use wire::{MAX_WIRE_BYTES, Wire};

/// The size of a page, in bytes. Page numbers count from the start of their region.
pub const PAGE_SIZE: usize = 4096;

/// The size of the largest region, in pages: 64 GiB.
pub const MAX_PAGES: u32 = 1 << 24;

/// The pages in a huge page.
pub const HUGE_PAGES: u32 = 512;

/// The bytes of a page.
pub type Page = [u8; PAGE_SIZE];

/// A page of zeros.
pub static ZERO_PAGE: Page = [0; PAGE_SIZE];

const fn bytes(pages: u32) -> usize {
    pages as usize * PAGE_SIZE
}
