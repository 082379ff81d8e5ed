//! The ACPI tables of a machine with reduced hardware.

use acpi_tables::aml::{self, Device, EISAName, IO, Interrupt, Name, Path, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, AmlSink};
use quickmatch_abi::shm::device::APERTURE_SIZE;
use vm_memory::{Bytes, GuestAddress, GuestMemoryError};

use crate::map::*;
use crate::memory::Ram;

const OEM: [u8; 6] = *b"QUICKM";
const TABLE: [u8; 8] = *b"MICROVM ";

/// `aperture` is the address of the ivshmem device's, if there is one.
pub fn write(
    ram: &Ram,
    cpus: u8,
    devices: usize,
    aperture: Option<u64>,
) -> Result<(), GuestMemoryError> {
    let mut tables = Vec::new();
    let mut place = |table: &dyn Aml| {
        tables.resize(tables.len().next_multiple_of(16), 0);
        let address = ACPI_TABLES + tables.len() as u64;
        table.to_aml_bytes(&mut tables);
        address
    };
    let mut dsdt = Sdt::new(*b"DSDT", 36, 2, OEM, TABLE, 0);
    dsdt.append_slice(&namespace(devices));
    aperture.inspect(|&address| dsdt.append_slice(&ivshmem(address)));
    let dsdt = place(&dsdt);
    let mut xsdt = XSDT::new(OEM, TABLE, 0);
    xsdt.add_entry(place(&fixed(dsdt).finalize()));
    xsdt.add_entry(place(&interrupt_controllers(cpus)));
    let mut root = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut root);
    ram.write_slice(&tables, GuestAddress(ACPI_TABLES))?;
    ram.write_slice(&root, GuestAddress(RSDP))
}

fn fixed(dsdt: u64) -> FADTBuilder {
    const NO_VGA: u16 = 1 << 2;
    const NO_CMOS_CLOCK: u16 = 1 << 5;
    let mut fadt = FADTBuilder::new(OEM, TABLE, 0).dsdt_64(dsdt);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    let sleep = GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, SLEEP_PORT.into());
    (fadt.sleep_control_reg, fadt.sleep_status_reg) = (sleep, sleep);
    // The last two say that there are no such buttons.
    fadt.flag(Flags::HwReducedAcpi).flag(Flags::PwrButton).flag(Flags::SlpButton)
}

fn interrupt_controllers(cpus: u8) -> MADT {
    let mut madt = MADT::new(OEM, TABLE, 0, LocalInterruptController::Address(LOCAL_APIC));
    madt.add_structure(IoApic::new(0, IO_APIC, 0));
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt
}

fn namespace(devices: usize) -> Vec<u8> {
    let mut code = Vec::new();
    for (index, (address, irq)) in virtio_places(devices).enumerate() {
        let registers = aml::Memory32Fixed::new(true, address as u32, PAGE as u32);
        let names: [&dyn Aml; 2] =
            [&Name::new("_UID".into(), &index), &resources(irq, &[&registers])];
        device(&mut code, &format!("V{index:03}"), &"LNRO0005", &names);
    }

    let ports = |first, count| IO::new(first, first, 1, count);
    let serial = resources(SERIAL_IRQ, &[&ports(SERIAL_PORTS.start, SERIAL_PORTS.len() as u8)]);
    let number = Name::new("_UID".into(), &aml::ZERO);
    device(&mut code, "COM1", &EISAName::new("PNP0501"), &[&number, &serial]);
    let keyboard = resources(KEYBOARD_IRQ, &[&ports(I8042_DATA, 1), &ports(I8042_COMMAND, 1)]);
    device(&mut code, "PS2_", &EISAName::new("PNP0303"), &[&keyboard]);

    generation_counter(&mut code);
    // The sleep type that turns the machine off.
    Name::new("_S5_".into(), &aml::Package::new(vec![&5_u8])).to_aml_bytes(&mut code);
    code
}

fn ivshmem(first: u64) -> Vec<u8> {
    let (mut code, last) = (Vec::new(), first + APERTURE_SIZE as u64 - 1);
    let doorbell = aml::Memory32Fixed::new(true, IVSHMEM_DOORBELL as u32, PAGE as u32);
    let aperture = aml::AddressSpace::new_memory(
        aml::AddressSpaceCacheable::Cacheable,
        true,
        first,
        last,
        None,
    );
    device(&mut code, "SHM_", &"QMSH0001", &[&resources(IVSHMEM_IRQ, &[&doorbell, &aperture])]);
    code
}

/// Microsoft's VM generation counter, and the event device through which it tells of a change.
fn generation_counter(code: &mut Vec<u8>) {
    const CHANGED: u8 = 0x80;
    let names: [&dyn Aml; 3] = [
        &Name::new("_CID".into(), &"VM_Gen_Counter"),
        &Name::new("_DDN".into(), &"VM_Gen_Counter"),
        &Name::new("ADDR".into(), &aml::Package::new(vec![&GENERATION_ID, &aml::ZERO])),
    ];
    device(code, "VGEN", &"VMGENCTR", &names);
    let counter = Path::new("\\_SB_.VGEN");
    let notify = aml::Notify::new(&counter, &CHANGED);
    let on_event = aml::Method::new("_EVT".into(), 1, true, vec![&notify]);
    device(code, "GED_", &"ACPI0013", &[&resources(GENERATION_IRQ, &[]), &on_event]);
}

fn device(code: &mut dyn AmlSink, name: &str, id: &dyn Aml, members: &[&dyn Aml]) {
    let id = Name::new("_HID".into(), id);
    let members = [&[&id as &dyn Aml], members].concat();
    Device::new(Path::new(&format!("_SB_.{name}")), members).to_aml_bytes(code);
}

/// `others`, and an edge-triggered interrupt.
fn resources(irq: u32, others: &[&dyn Aml]) -> Name {
    let interrupt = Interrupt::new(true, true, false, false, irq);
    Name::new("_CRS".into(), &ResourceTemplate::new([others, &[&interrupt]].concat()))
}
