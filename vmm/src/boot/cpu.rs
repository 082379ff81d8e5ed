//! The registers with which a kernel is entered.

use kvm_bindings::{kvm_dtable, kvm_fpu, kvm_msr_entry, kvm_regs, kvm_segment};
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

use super::parameters::{START_INFO, ZERO_PAGE};
use super::{BootError, Entry};
use crate::host::{Attempt, HostError};
use crate::kvm::Vcpu;
use crate::map::MIB;
use crate::memory::Ram;

const GDT: u64 = 0x500;
const IDT: u64 = 0x520;
const STACK: u64 = 0x8ff0;
const PML4: u64 = 0x9000;
const PDPT: u64 = 0xa000;
const DIRECTORY: u64 = 0xb000;

/// Null, then flat code, data and task segments.
const LONG_MODE: [u64; 4] =
    [0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff, 0x008f_8b00_0000_ffff];
const PROTECTED_MODE: [u64; 4] =
    [0, 0x00cf_9b00_0000_ffff, 0x00cf_9300_0000_ffff, 0x0000_8b00_0000_0067];

pub(super) fn enter(ram: &Ram, vcpu: &Vcpu, entry: Entry) -> Result<(), BootError> {
    const CR0_PE: u64 = 1;
    const CR0_ET: u64 = 1 << 4;
    const CR0_PG: u64 = 1 << 31;
    const CR4_PAE: u64 = 1 << 5;
    const EFER_LME_LMA: u64 = 1 << 8 | 1 << 10;
    let mut sregs = vcpu.fd().get_sregs().to("read the special registers")?;
    let mut regs = kvm_regs { rflags: 2, ..Default::default() };
    sregs.cr0 = CR0_PE | CR0_ET;
    let descriptors = match entry {
        Entry::Pvh(address) => {
            (regs.rip, regs.rbx) = (address, START_INFO);
            PROTECTED_MODE
        }
        Entry::Linux(address) => {
            map_first_gibibyte(ram)?;
            (regs.rip, regs.rsi, regs.rsp, regs.rbp) = (address, ZERO_PAGE, STACK, STACK);
            (sregs.cr3, sregs.cr4, sregs.efer) = (PML4, CR4_PAE, EFER_LME_LMA);
            sregs.cr0 |= CR0_PG;
            LONG_MODE
        }
    };
    ram.write_obj(descriptors, GuestAddress(GDT))?;
    let table = |base, len: usize| kvm_dtable { base, limit: len as u16 - 1, ..Default::default() };
    (sregs.gdt, sregs.idt) = (table(GDT, size_of_val(&descriptors)), table(IDT, 8));
    let [code, data, task] = [1, 2, 3].map(|index| segment(descriptors[index], index));
    (sregs.cs, sregs.tr) = (code, task);
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    vcpu.fd().set_sregs(&sregs).to("set the CPU's mode")?;
    Ok(vcpu.fd().set_regs(&regs).to("set the entry point")?)
}

/// To itself, in 2 MiB pages.
fn map_first_gibibyte(ram: &Ram) -> Result<(), GuestMemoryError> {
    const TABLE: u64 = 0b11;
    const LARGE_PAGE: u64 = TABLE | 1 << 7;
    ram.write_obj(PDPT | TABLE, GuestAddress(PML4))?;
    ram.write_obj(DIRECTORY | TABLE, GuestAddress(PDPT))?;
    (0..512).try_for_each(|index| {
        ram.write_obj((index * 2 * MIB) | LARGE_PAGE, GuestAddress(DIRECTORY + 8 * index))
    })
}

/// What loading the selector of the `descriptor` at `index` would put in a segment register.
fn segment(descriptor: u64, index: usize) -> kvm_segment {
    let field = |shift: u32, width: u32| (descriptor >> shift) as u8 & ((1 << width) - 1);
    kvm_segment {
        limit: if field(55, 1) == 1 { u32::MAX } else { (descriptor as u16).into() },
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

/// Every vCPU needs this before a boot.
pub fn set_up_as_firmware_would(vcpu: &Vcpu) -> Result<(), HostError> {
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
