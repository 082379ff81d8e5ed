//! The table of Intel's MultiProcessor Specification 1.4, for kernels that read no ACPI.

use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

use crate::map::{GENERATION_IRQ, IO_APIC, LOCAL_APIC, SYSTEM_TABLES};
use crate::memory::Ram;

const REVISION: u8 = 4;
const APIC_VERSION: u8 = 0x14;
const POINTER_SIZE: u32 = 16;
const HEADER_SIZE: usize = 44;

pub fn write(ram: &Ram, cpus: u8) -> Result<(), GuestMemoryError> {
    let entries = entries(cpus);
    let (count, entries) = (entries.len() as u16, entries.concat());
    let table = [
        &b"PCMP"[..],
        &((HEADER_SIZE + entries.len()) as u16).to_le_bytes(),
        &[REVISION, 0],
        b"QUICKMATMICROVM     ",
        &[0; 6],
        &count.to_le_bytes(),
        &LOCAL_APIC.to_le_bytes(),
        &[0; 4],
        &entries,
    ];
    let address = SYSTEM_TABLES.start as u32 + POINTER_SIZE;
    let pointer = [&b"_MP_"[..], &address.to_le_bytes(), &[1, REVISION, 0], &[0; 5]];
    let bytes = [balance(pointer.concat(), 10), balance(table.concat(), 7)].concat();
    ram.write_slice(&bytes, GuestAddress(SYSTEM_TABLES.start))
}

/// Each starts with its type, and they are in that order.
fn entries(cpus: u8) -> Vec<Vec<u8>> {
    const ENABLED: u8 = 1;
    const BOOTS: u8 = 2;
    const FAMILY_6: u32 = 0x600;
    const FPU_AND_APIC: u32 = 0x201;
    let io_apic = cpus + 1;
    let processor = |id: u8| {
        let head = [0, id, APIC_VERSION, if id == 0 { ENABLED | BOOTS } else { ENABLED }];
        [head, FAMILY_6.to_le_bytes(), FPU_AND_APIC.to_le_bytes(), [0; 4], [0; 4]].concat()
    };
    let mut entries = Vec::from_iter((0..cpus).map(processor));
    entries.push(b"\x01\0ISA   ".into());
    entries.push([[2, io_apic, APIC_VERSION, ENABLED], IO_APIC.to_le_bytes()].concat());
    // Each line of the bus goes to the pin with its number.
    entries.extend((0..=GENERATION_IRQ as u8).map(|line| vec![3, 0, 0, 0, 0, line, io_apic, line]));
    // The PIC is on the first CPU's LINT0, and NMI on every CPU's LINT1.
    entries.extend([vec![4, 3, 0, 0, 0, 0, 0, 0], vec![4, 1, 0, 0, 0, 0, 0xff, 1]]);
    entries
}

/// Sets the byte at `checksum` so that all of them add up to zero.
fn balance(mut bytes: Vec<u8>, checksum: usize) -> Vec<u8> {
    bytes[checksum] = bytes.iter().fold(0, |sum: u8, &byte| sum.wrapping_sub(byte));
    bytes
}
