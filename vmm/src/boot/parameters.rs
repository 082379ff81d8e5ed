//! What a kernel is told as it starts: where RAM, its command line and its initrd are.

use std::ops::Range;

use linux_loader::loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::start_info::{
    XEN_HVM_START_MAGIC_VALUE, hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryError, GuestMemoryRegion};

use super::{CMDLINE, KERNEL_FLOOR};
use crate::map::{RSDP, SYSTEM_TABLES};
use crate::memory::Ram;

pub const ZERO_PAGE: u64 = 0x7000;
pub const START_INFO: u64 = 0x6000;
const MODULES: u64 = 0x6040;
const MEMORY_MAP: u64 = 0x7000;

/// Each range of addresses, with its type. Both protocols number those alike.
fn memory_map(ram: &Ram) -> impl Iterator<Item = (Range<u64>, u32)> {
    const USABLE: u32 = 1;
    const RESERVED: u32 = 2;
    let high = ram.iter().map(|piece| {
        let start = piece.start_addr().0;
        (start.max(KERNEL_FLOOR)..start + piece.len(), USABLE)
    });
    [(0..SYSTEM_TABLES.start, USABLE), (SYSTEM_TABLES, RESERVED)].into_iter().chain(high)
}

/// For Linux's own protocol. A bzImage brings a `header`.
pub fn write_zero_page(
    ram: &Ram,
    header: Option<setup_header>,
    initrd: Range<u64>,
    cmdline_len: usize,
) -> Result<(), GuestMemoryError> {
    let usual = setup_header { kernel_alignment: 16 << 20, ..Default::default() };
    let mut page = boot_params { hdr: header.unwrap_or(usual), ..Default::default() };
    page.acpi_rsdp_addr = RSDP;
    page.hdr.boot_flag = 0xaa55;
    page.hdr.header = u32::from_le_bytes(*b"HdrS");
    page.hdr.type_of_loader = 0xff;
    page.hdr.cmd_line_ptr = CMDLINE as u32;
    page.hdr.cmdline_size = cmdline_len as u32 + 1;
    page.hdr.ramdisk_image = initrd.start as u32;
    page.hdr.ramdisk_size = (initrd.end - initrd.start) as u32;
    for (index, (range, r#type)) in memory_map(ram).enumerate() {
        page.e820_table[index] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type };
        page.e820_entries += 1;
    }
    ram.write_obj(page, GuestAddress(ZERO_PAGE))
}

/// For PVH.
pub fn write_start_info(ram: &Ram, initrd: Range<u64>) -> Result<(), GuestMemoryError> {
    let mut info = hvm_start_info {
        magic: XEN_HVM_START_MAGIC_VALUE,
        version: 1,
        nr_modules: (!initrd.is_empty()).into(),
        modlist_paddr: MODULES,
        cmdline_paddr: CMDLINE,
        rsdp_paddr: RSDP,
        memmap_paddr: MEMORY_MAP,
        ..Default::default()
    };
    let (paddr, size) = (initrd.start, initrd.end - initrd.start);
    ram.write_obj(hvm_modlist_entry { paddr, size, ..Default::default() }, GuestAddress(MODULES))?;
    let places = (MEMORY_MAP..).step_by(size_of::<hvm_memmap_table_entry>());
    for (place, (range, type_)) in places.zip(memory_map(ram)) {
        let (addr, size) = (range.start, range.end - range.start);
        ram.write_obj(
            hvm_memmap_table_entry { addr, size, type_, reserved: 0 },
            GuestAddress(place),
        )?;
        info.memmap_entries += 1;
    }
    ram.write_obj(info, GuestAddress(START_INFO))
}
