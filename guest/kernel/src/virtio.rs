//! Finding virtio devices, which the VMM lists on the command line.

use alloc::alloc::{alloc_zeroed, dealloc, handle_alloc_error};
use alloc::vec::Vec;
use core::alloc::Layout;
use core::ops::Range;
use core::ptr::NonNull;

use quickmatch_abi::PAGE_SIZE;
use virtio_drivers::transport::mmio::MmioTransport;
use virtio_drivers::{BufferDirection, Hal, PhysAddr};

use crate::layout::{MIB, physical, pointer};

/// The 2 MiB in which devices have their registers.
pub const BASE: u64 = 0xc000_0000;

const MAGIC: u64 = 0x00;
const VERSION: u64 = 0x04;
const DEVICE_ID: u64 = 0x08;
const INTERRUPT_ACKNOWLEDGE: u64 = 0x64;
const CONFIGURATION: u64 = 0x100;

const VSOCK: u32 = 19;
const PMEM: u32 = 27;

#[derive(Clone, Copy)]
pub struct Device {
    base: u64,
    pub line: u32,
}

impl Device {
    /// Reads each `virtio_mmio.device=4K@0xADDRESS:LINE`.
    pub fn discover(command_line: &str) -> Vec<Self> {
        let parse = |word: &str| {
            let (base, line) = word.strip_prefix("virtio_mmio.device=4K@0x")?.split_once(':')?;
            Some(Self { base: u64::from_str_radix(base, 16).ok()?, line: line.parse().ok()? })
        };
        let devices = command_line.split(' ').filter_map(parse);
        let mapped = devices.filter(|device| (BASE..BASE + 2 * MIB).contains(&device.base));
        mapped.filter(Self::is_virtio).collect()
    }

    /// Virtio 1.2, section 4.2.2.2, has a driver ignore any other.
    fn is_virtio(&self) -> bool {
        self.read(MAGIC).to_le_bytes() == *b"virt" && self.read(VERSION) == 2
    }

    fn read(&self, offset: u64) -> u32 {
        // SAFETY: `discover` reads and keeps only devices whose registers the window maps.
        unsafe { pointer::<u32>(self.base + offset).read_volatile() }
    }

    /// Where a pmem device's contents lie. Its queue is only for flushing writes, so goes unused.
    pub fn pmem(&self) -> Option<Range<u64>> {
        let word = |offset| u64::from(self.read(CONFIGURATION + offset));
        let field = |offset| word(offset) | word(offset + 4) << 32;
        (self.read(DEVICE_ID) == PMEM).then(|| field(0)).map(|start| start..start + field(8))
    }

    pub fn is_vsock(&self) -> bool {
        self.read(DEVICE_ID) == VSOCK
    }

    /// The transport for this device's driver. There must be only one.
    pub fn transport(&self) -> MmioTransport<'static> {
        let header = NonNull::new(pointer(self.base)).expect("the window is not at zero");
        // SAFETY: the registers are mapped for good, and no reference to them is made elsewhere.
        unsafe { MmioTransport::new(header, PAGE_SIZE) }.expect("the device speaks virtio-mmio")
    }

    pub fn acknowledge_interrupt(&self) {
        // SAFETY: as for `read`.
        unsafe { pointer::<u32>(self.base + INTERRUPT_ACKNOWLEDGE).write_volatile(0b11) }
    }
}

/// Devices see all of RAM, and all kernel memory is contiguous in the window.
pub struct Direct;

fn pages(count: usize) -> Layout {
    Layout::from_size_align(count * PAGE_SIZE, PAGE_SIZE).expect("a queue is a few pages")
}

// SAFETY: allocations are zeroed, aligned and unaliased, and `physical` holds for all of them.
unsafe impl Hal for Direct {
    fn dma_alloc(count: usize, _: BufferDirection) -> (PhysAddr, NonNull<u8>) {
        // SAFETY: the driver never asks for no pages.
        let start = NonNull::new(unsafe { alloc_zeroed(pages(count)) });
        let start = start.unwrap_or_else(|| handle_alloc_error(pages(count)));
        (physical(start.as_ptr()), start)
    }

    unsafe fn dma_dealloc(_: PhysAddr, start: NonNull<u8>, count: usize) -> i32 {
        // SAFETY: the caller passes what `dma_alloc` returned.
        unsafe { dealloc(start.as_ptr(), pages(count)) };
        0
    }

    unsafe fn mmio_phys_to_virt(address: PhysAddr, _: usize) -> NonNull<u8> {
        NonNull::new(pointer(address)).expect("the window is not at zero")
    }

    unsafe fn share(buffer: NonNull<[u8]>, _: BufferDirection) -> PhysAddr {
        physical(buffer.cast::<u8>().as_ptr())
    }

    unsafe fn unshare(_: PhysAddr, _: NonNull<[u8]>, _: BufferDirection) {}
}
