//! The guest-physical address map. Below 4 GiB it is Firecracker's.

use std::ops::{Range, RangeInclusive};

/// The size of a page, in bytes.
pub const PAGE: u64 = quickmatch_abi::PAGE_SIZE as u64;
/// A mebibyte.
pub const MIB: u64 = 1 << 20;
/// A gibibyte.
pub const GIB: u64 = 1 << 30;

/// The sizes that RAM may have in a pooled VM. A kernel is loaded at 1 MiB.
pub const RAM_SIZES: RangeInclusive<u64> = 2 * MIB..=11 * GIB;

/// Addresses that RAM skips, for devices.
const HOLE: Range<u64> = 3 * GIB..4 * GIB;

/// What firmware would keep below 1 MiB. It starts with the MP table.
pub const SYSTEM_TABLES: Range<u64> = 0x9_fc00..0xe_0000;
/// The ACPI tables.
pub const ACPI_TABLES: u64 = 0xa_1000;
/// The 16 bytes that tell a guest its generation.
pub const GENERATION_ID: u64 = 0xd_fff0;
/// The root of the ACPI tables.
pub const RSDP: u64 = 0xe_0000;

pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;

pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub const I8042_DATA: u16 = 0x60;
pub const I8042_COMMAND: u16 = 0x64;
/// ACPI's sleep control and status register.
pub const SLEEP_PORT: u16 = 0x600;

pub const KEYBOARD_IRQ: u32 = 1;
pub const IVSHMEM_IRQ: u32 = 3;
pub const SERIAL_IRQ: u32 = 4;
pub const GENERATION_IRQ: u32 = 23;

/// Where a guest says that it has booted.
pub const BOOT_TIMER: u64 = 0xc000_0000;
/// The first virtio-mmio device. Each takes a page.
pub const VIRTIO_START: u64 = 0xc000_1000;
/// The interrupts of the virtio devices, in their order.
pub const VIRTIO_IRQS: Range<u32> = 5..GENERATION_IRQ;

/// A general VM's ivshmem doorbell.
pub const IVSHMEM_DOORBELL: u64 = 0xc010_0000;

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

/// The address and the interrupt of each of the first `count` virtio devices.
pub fn virtio_places(count: usize) -> impl Iterator<Item = (u64, u32)> {
    (VIRTIO_START..).step_by(PAGE as usize).zip(VIRTIO_IRQS).take(count)
}

/// The words that announce them on a kernel's command line.
pub fn virtio_arguments(count: usize) -> impl Iterator<Item = String> {
    virtio_places(count).map(|(address, irq)| format!("virtio_mmio.device=4K@{address:#x}:{irq}"))
}

/// The address of the byte at `offset` in RAM.
pub const fn ram_address(offset: u64) -> u64 {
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
