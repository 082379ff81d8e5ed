//! The kernel's own mappings, in 2 MiB pages. Every address space shares them.

use core::ops::Range;
use core::sync::atomic::AtomicU64;

use quickmatch_abi::PAGE_SIZE;
use quickmatch_abi::shm::device::{APERTURE, APERTURE_SIZE};
use quickmatch_libos::machine::{Frame, Image};

use crate::layout::{IMAGES, MIB, TABLES, WINDOW, pointer};
use crate::{apic, virtio};

const LARGE_PAGE: u64 = 2 * MIB;
const PAGE: u64 = PAGE_SIZE as u64;

/// Present, open to ring 3, accessed and dirty.
const MAPPED: u64 = 0x65;
pub const WRITABLE: u64 = 1 << 1;
pub const USER: u64 = 1 << 2;
const UNCACHED: u64 = 0b11 << 3;
const LARGE: u64 = 1 << 7;
pub const NO_EXECUTE: u64 = 1 << 63;
const KEY_SHIFT: u32 = 59;

/// The entries with which the stub links its first tables, and maps the first 4 MiB.
pub const BOOT_LINK: u64 = MAPPED | WRITABLE;
pub const BOOT_PAGE: u64 = BOOT_LINK | LARGE;

/// The stub makes three tables: the top one, the window's, and a directory for its first GiB.
const BOOT_TABLES: u64 = 3;

pub struct Window {
    directories: u64,
    spare_tables: Range<u64>,
    next_image: u64,
}

impl Window {
    pub fn new(tables: Range<u64>) -> Self {
        let spare_tables = tables.start + BOOT_TABLES * PAGE..tables.end;
        Self { directories: tables.start + PAGE, spare_tables, next_image: IMAGES }
    }

    pub fn map_ram(&mut self, ram: Range<u64>) {
        let start = ram.start - ram.start % LARGE_PAGE;
        self.map(WINDOW + start, start..ram.end, WRITABLE);
    }

    pub fn map_devices(&mut self) {
        for base in [virtio::BASE, apic::IO_BASE, apic::LOCAL_BASE] {
            self.map(WINDOW + base, base..base + LARGE_PAGE, WRITABLE | UNCACHED);
        }
    }

    pub fn map_aperture(&mut self) -> &'static [AtomicU64] {
        self.map(WINDOW + APERTURE, APERTURE..APERTURE + APERTURE_SIZE as u64, WRITABLE);
        // SAFETY: the range is now mapped for good, and any bits are an atomic's.
        unsafe { core::slice::from_raw_parts(pointer(APERTURE), APERTURE_SIZE / 8) }
    }

    pub fn take_table(&mut self) -> u64 {
        self.spare_tables.start += PAGE;
        self.spare_tables.start - PAGE
    }

    pub fn map_image(&mut self, range: Range<u64>) -> Image {
        let (start, len) = (self.next_image, range.end - range.start);
        assert!(range.start.is_multiple_of(LARGE_PAGE), "an image is not aligned to 2 MiB");
        self.map(start, range.clone(), 0);
        self.next_image += len.next_multiple_of(LARGE_PAGE);
        // SAFETY: the range is now mapped for good, and the device is read-only.
        let bytes = unsafe { core::slice::from_raw_parts(pointer(start - WINDOW), len as usize) };
        Image { bytes, first: Frame::at(range.start) }
    }

    pub fn spare_tables(self) -> Range<u32> {
        Frame::at(self.spare_tables.start).0..Frame::at(self.spare_tables.end).0
    }

    fn map(&mut self, start: u64, physical: Range<u64>, flags: u64) {
        for page in physical.clone().step_by(LARGE_PAGE as usize) {
            let offset = start + (page - physical.start) - WINDOW;
            assert!(offset < 512 << 30, "the kernel's window is full");
            let link = self.directories + (offset >> 30) * 8;
            if entry(link) == 0 {
                set_entry(link, self.take_table() | BOOT_LINK);
            }
            let slot = (entry(link) & !(PAGE - 1)) + offset / LARGE_PAGE % 512 * 8;
            if entry(slot) == 0 {
                set_entry(slot, page | MAPPED | LARGE | NO_EXECUTE | flags);
            }
        }
    }
}

/// Gives all of the window `key`, and makes it data. Its first 2 MiB become small pages in `table`,
/// each with the key and the rights that `small` gives for its physical address.
pub fn restrict(key: u64, table: u64, small: impl Fn(u64) -> (u64, u64)) {
    let slots = |table: u64| (table..table + PAGE).step_by(8).filter(|&slot| entry(slot) != 0);
    let directories = || slots(TABLES + PAGE).map(|link| entry(link) & !(PAGE - 1));
    for (page, slot) in (0..LARGE_PAGE).step_by(PAGE as usize).zip((table..).step_by(8)) {
        let (key, rights) = small(page);
        set_entry(slot, page | MAPPED & !USER | rights | key << KEY_SHIFT);
    }
    let mut large = directories().flat_map(slots);
    large.next().inspect(|&first| set_entry(first, table | BOOT_LINK));
    large.for_each(|slot| set_entry(slot, entry(slot) | NO_EXECUTE | key << KEY_SHIFT));
    // The stub booted at these addresses.
    set_entry(TABLES, 0);
}

/// Reads the entry at a physical address, which must be in the range of page tables.
pub fn entry(address: u64) -> u64 {
    // SAFETY: the window maps all page tables, and no reference to one is ever made.
    unsafe { pointer::<u64>(address).read_volatile() }
}

/// Writes the entry at a physical address, which must be in the range of page tables.
pub fn set_entry(address: u64, entry: u64) {
    // SAFETY: as for `entry`. It must be one integer store: a shadow MMU emulates stores to
    // tables, and cannot emulate the vector stores into which the compiler would merge these.
    unsafe { pointer::<u64>(address).write_volatile(entry) }
}
