//! Starts an ELF kernel by Linux's 64-bit boot protocol, with Firecracker's addresses.

use std::io::Cursor;

use kvm_bindings::{kvm_dtable, kvm_fpu, kvm_msr_entry, kvm_regs, kvm_segment};
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{Address, Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use crate::host::{Attempt, HostError};
use crate::kvm::Vcpu;
use crate::map::MIB;
use crate::memory::Ram;

/// The largest kernel file, in bytes.
pub const MAX_KERNEL: usize = 256 << 20;

const GDT: u64 = 0x500;
const IDT: u64 = 0x520;
const ZERO_PAGE: u64 = 0x7000;
const STACK: u64 = 0x8ff0;
const PML4: u64 = 0x9000;
const PDPT: u64 = 0xa000;
const DIRECTORY: u64 = 0xb000;
const CMDLINE: u64 = 0x2_0000;
const SYSTEM_TABLES: std::ops::Range<u64> = 0x9_fc00..0xe_0000;
const KERNEL_FLOOR: u64 = MIB;

/// Null, then flat 64-bit code, data and task segments.
const DESCRIPTORS: [u64; 4] =
    [0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff, 0x008f_8b00_0000_ffff];

/// Why a kernel cannot start.
#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error("the kernel is not an ELF file that fits in RAM above 1 MiB: {0}")]
    Kernel(#[from] linux_loader::loader::Error),
    #[error("the boot tables do not fit in RAM: {0}")]
    Tables(#[from] vm_memory::GuestMemoryError),
    #[error(transparent)]
    Host(#[from] HostError),
}

/// Loads `kernel`, and leaves `vcpu` at its entry.
pub fn load(ram: &Ram, vcpu: &Vcpu, kernel: &[u8], cmdline: &str) -> Result<(), BootError> {
    let floor = Some(GuestAddress(KERNEL_FLOOR));
    let entry = Elf::load(ram, None, &mut Cursor::new(kernel), floor)?.kernel_load;

    ram.write_slice(&[cmdline.as_bytes(), &[0]].concat(), GuestAddress(CMDLINE))?;
    ram.write_obj(zero_page(ram, cmdline), GuestAddress(ZERO_PAGE))?;
    ram.write_obj(DESCRIPTORS, GuestAddress(GDT))?;

    // The first GiB is mapped to itself, in 2 MiB pages.
    const TABLE: u64 = 0b11;
    const LARGE_PAGE: u64 = TABLE | 1 << 7;
    ram.write_obj(PDPT | TABLE, GuestAddress(PML4))?;
    ram.write_obj(DIRECTORY | TABLE, GuestAddress(PDPT))?;
    for index in 0..512 {
        ram.write_obj((index * 2 * MIB) | LARGE_PAGE, GuestAddress(DIRECTORY + 8 * index))?;
    }

    enter_long_mode(vcpu, entry.raw_value())?;
    Ok(set_up_as_firmware_would(vcpu)?)
}

fn zero_page(ram: &Ram, cmdline: &str) -> boot_params {
    const USABLE: u32 = 1;
    const RESERVED: u32 = 2;
    let mut page = boot_params::default();
    page.hdr.boot_flag = 0xaa55;
    page.hdr.header = u32::from_le_bytes(*b"HdrS");
    page.hdr.type_of_loader = 0xff;
    page.hdr.kernel_alignment = 16 << 20;
    page.hdr.cmd_line_ptr = CMDLINE as u32;
    page.hdr.cmdline_size = cmdline.len() as u32 + 1;

    let low = [(0..SYSTEM_TABLES.start, USABLE), (SYSTEM_TABLES, RESERVED)];
    let high = ram.iter().map(|region| {
        let start = region.start_addr().raw_value();
        (start.max(KERNEL_FLOOR)..start + region.len(), USABLE)
    });
    for (index, (range, r#type)) in low.into_iter().chain(high).enumerate() {
        page.e820_table[index] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type };
        page.e820_entries += 1;
    }
    page
}

fn enter_long_mode(vcpu: &Vcpu, entry: u64) -> Result<(), HostError> {
    const CR0_PE_PG: u64 = 1 | 1 << 31;
    const CR4_PAE: u64 = 1 << 5;
    const EFER_LME_LMA: u64 = 1 << 8 | 1 << 10;
    let mut sregs = vcpu.fd().get_sregs().to("read the special registers")?;
    let table = |base, len: usize| kvm_dtable { base, limit: len as u16 - 1, ..Default::default() };
    (sregs.gdt, sregs.idt) = (table(GDT, size_of_val(&DESCRIPTORS)), table(IDT, 8));
    (sregs.cs, sregs.tr) = (segment(1), segment(3));
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [segment(2); 5];
    sregs.cr0 |= CR0_PE_PG;
    sregs.cr3 = PML4;
    sregs.cr4 |= CR4_PAE;
    sregs.efer |= EFER_LME_LMA;
    vcpu.fd().set_sregs(&sregs).to("enter long mode")?;

    let regs = kvm_regs {
        rflags: 2,
        rip: entry,
        rsp: STACK,
        rbp: STACK,
        rsi: ZERO_PAGE,
        ..Default::default()
    };
    vcpu.fd().set_regs(&regs).to("set the entry point")
}

/// What loading the selector of `DESCRIPTORS[index]` would put in a segment register.
fn segment(index: usize) -> kvm_segment {
    let field = |shift: u32, width: u32| (DESCRIPTORS[index] >> shift) as u8 & ((1 << width) - 1);
    kvm_segment {
        limit: u32::MAX,
        selector: 8 * index as u16,
        type_: field(40, 4),
        s: field(44, 1),
        present: field(47, 1),
        l: field(53, 1),
        db: field(54, 1),
        g: field(55, 1),
        ..Default::default()
    }
}

fn set_up_as_firmware_would(vcpu: &Vcpu) -> Result<(), HostError> {
    const FAST_STRINGS: (u32, u64) = (0x1a0, 1);
    const WRITE_BACK_BY_DEFAULT: (u32, u64) = (0x2ff, 1 << 11 | 6);
    let msrs = [FAST_STRINGS, WRITE_BACK_BY_DEFAULT];
    vcpu.write_msrs(&msrs.map(|(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    }))?;

    let fpu = kvm_fpu { fcw: 0x37f, mxcsr: 0x1f80, ..Default::default() };
    vcpu.fd().set_fpu(&fpu).to("reset the FPU")?;

    // Virtual wire mode: the delivery modes of LINT0 and LINT1 are ExtINT and NMI.
    let mut lapic = vcpu.fd().get_lapic().to("read the local APIC")?;
    for (byte, mode) in [(0x351, 7), (0x361, 4)] {
        lapic.regs[byte] = lapic.regs[byte] & !7 | mode;
    }
    vcpu.fd().set_lapic(&lapic).to("wire the local APIC")
}
