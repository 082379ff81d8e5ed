//! The guest-physical address map. Below 4 GiB it is Firecracker's.

use std::ops::{Range, RangeInclusive};

/// The size of a page, in bytes.
pub const PAGE: u64 = quickmatch_abi::PAGE_SIZE as u64;
/// A mebibyte.
pub const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// The sizes that RAM may have. A kernel is loaded at 1 MiB.
pub const RAM_SIZES: RangeInclusive<u64> = 2 * MIB..=11 * GIB;

/// Addresses that RAM skips, for devices.
pub const HOLE: Range<u64> = 3 * GIB..4 * GIB;

/// The first virtio-mmio device. Each takes a page.
pub const VIRTIO_START: u64 = 0xc000_1000;
/// The interrupts of the virtio devices, in their order.
pub const VIRTIO_IRQS: Range<u32> = 5..24;

/// Three pages that KVM needs on Intel hosts.
pub const KVM_TSS: u64 = 0xfffb_d000;
/// A read-only page that holds the reset vector.
pub const RESET_PAGE: u64 = 0xffff_f000;

/// The first image. It is above the largest RAM.
pub const PMEM_START: u64 = 16 * GIB;
/// The distance between images, and so the size of the largest.
pub const PMEM_STRIDE: u64 = 4 * GIB;
/// The most images. They end within the 36 address bits that every CPU has.
pub const MAX_IMAGES: usize = 12;
/// The alignment of each image's size.
pub const PMEM_ALIGN: u64 = 2 * MIB;

/// The address of the byte at `offset` in RAM.
pub fn ram_address(offset: u64) -> u64 {
    if offset < HOLE.start { offset } else { offset + (HOLE.end - HOLE.start) }
}

/// The offset in RAM of the first byte of RAM at or after `address`.
pub fn ram_offset(address: u64) -> u64 {
    address - (address.clamp(HOLE.start, HOLE.end) - HOLE.start)
}

/// Splits offsets in RAM into the pieces that have contiguous addresses.
pub fn ram_pieces(offsets: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    [offsets.start..offsets.end.min(HOLE.start), offsets.start.max(HOLE.start)..offsets.end]
        .into_iter()
        .filter(|piece| !piece.is_empty())
}
