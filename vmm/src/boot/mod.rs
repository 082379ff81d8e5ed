//! Starts a kernel as Firecracker would: an ELF by PVH if it asks for that, and otherwise an ELF or
//! a bzImage by Linux's 64-bit protocol.

mod acpi;
mod cpu;
mod elf;
mod lent;
mod mptable;
mod parameters;

use std::io::{Read, Seek};
use std::ops::Range;

use linux_loader::loader::bootparam::{XLF_KERNEL_64, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader, PvhBootCapability};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, ReadVolatile};

pub use self::cpu::set_up_as_firmware_would;
pub use self::lent::Lent;
use crate::host::{Attempt, HostError};
use crate::kvm::Vcpu;
use crate::map::{MIB, PAGE};
use crate::memory::Ram;

/// The longest command line, in bytes.
const MAX_CMDLINE: usize = 2047;

const CMDLINE: u64 = 0x2_0000;
const KERNEL_FLOOR: u64 = MIB;

/// Why a kernel cannot start.
#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error("the kernel is not an ELF file or a bzImage that fits in RAM above 1 MiB: {0}")]
    Kernel(#[from] linux_loader::loader::Error),
    #[error("the kernel is not an ELF file whose segments fit in RAM together")]
    Segments,
    #[error("the bzImage has no 64-bit entry")]
    NoEntry,
    #[error("the kernel and its initrd need {0} MiB of RAM, below 3 GiB")]
    TooLarge(u64),
    #[error(
        "the command line, with the devices, must be at most {MAX_CMDLINE} printable ASCII characters"
    )]
    Cmdline,
    #[error("the boot tables do not fit in RAM: {0}")]
    Tables(#[from] vm_memory::GuestMemoryError),
    #[error(transparent)]
    Host(#[from] HostError),
}

/// What to start.
pub struct Kernel<F> {
    pub image: F,
    pub initrd: Option<F>,
    pub cmdline: String,
}

/// Where and how a kernel is entered.
#[derive(Clone, Copy)]
pub enum Entry {
    Linux(u64),
    Pvh(u64),
}

pub fn check_cmdline(cmdline: &str) -> Result<(), BootError> {
    let is_plain = cmdline.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\t' | b'\n'));
    if is_plain && cmdline.len() <= MAX_CMDLINE { Ok(()) } else { Err(BootError::Cmdline) }
}

/// Adds `words` to the kernel's part of `cmdline`. As Linux reads it, the rest is for init from the
/// first `--` that is a word and is not in quotes.
pub fn extend_cmdline(cmdline: &str, words: &str) -> String {
    let mut is_quoted = false;
    let all = cmdline.split_inclusive(|it: char| {
        is_quoted ^= it == '"';
        it.is_ascii_whitespace() && !is_quoted
    });
    let len = all.take_while(|word| word.trim_end() != "--").map(str::len).sum();
    let (kernel, init) = cmdline.split_at(len);
    format!("{} {words} {init}", kernel.trim_end()).trim().into()
}

/// Writes the MP and ACPI tables of a machine with so many vCPUs and virtio devices.
pub fn describe(
    ram: &Ram,
    cpus: u8,
    devices: usize,
    aperture: Option<u64>,
) -> Result<(), BootError> {
    mptable::write(ram, cpus)?;
    Ok(acpi::write(ram, cpus, devices, aperture)?)
}

/// Loads `kernel`, and leaves `vcpu` at its entry.
pub fn load(
    ram: &Ram,
    vcpu: &Vcpu,
    kernel: Kernel<impl Read + ReadVolatile + Seek>,
) -> Result<(), BootError> {
    cpu::enter(ram, vcpu, place(ram, kernel)?)?;
    Ok(set_up_as_firmware_would(vcpu)?)
}

/// Puts `kernel` in RAM, with all that it is told as it starts.
pub fn place(
    ram: &Ram,
    mut kernel: Kernel<impl Read + ReadVolatile + Seek>,
) -> Result<Entry, BootError> {
    check_cmdline(&kernel.cmdline)?;
    let (entry, header, end) = load_image(ram, &mut kernel.image)?;
    let initrd = load_initrd(ram, kernel.initrd, end, header)?;
    ram.write_slice(&[kernel.cmdline.as_bytes(), &[0]].concat(), GuestAddress(CMDLINE))?;
    match entry {
        Entry::Linux(_) => parameters::write_zero_page(ram, header, initrd, kernel.cmdline.len()),
        Entry::Pvh(_) => parameters::write_start_info(ram, initrd),
    }?;
    Ok(entry)
}

/// Also gives a bzImage's header, and the end of the RAM that the kernel needs.
fn load_image(
    ram: &Ram,
    image: &mut (impl Read + ReadVolatile + Seek),
) -> Result<(Entry, Option<setup_header>, u64), BootError> {
    const ENTRY_64: u64 = 0x200;
    /// The first version of the header that has `xloadflags`.
    const FLAGGED: u16 = 0x20c;
    let (floor, mut magic) = (Some(GuestAddress(KERNEL_FLOOR)), [0; 4]);
    image.rewind().and_then(|()| image.read(&mut magic)).to("read the kernel")?;
    let (end, loaded) = match &magic {
        b"\x7fELF" => (elf::end(ram, image)?, Elf::load(ram, None, image, floor)?),
        _ => (0, BzImage::load(ram, None, image, floor)?),
    };
    let (start, end) = (loaded.kernel_load.0, loaded.kernel_end.max(end));
    match (loaded.setup_header, loaded.pvh_boot_cap) {
        (Some(header), _) if header.version < FLAGGED || header.xloadflags & XLF_KERNEL_64 == 0 => {
            Err(BootError::NoEntry)
        }
        (Some(header), _) => {
            let unpacked = start.max(header.pref_address).saturating_add(header.init_size.into());
            Ok((Entry::Linux(start + ENTRY_64), Some(header), end.max(unpacked)))
        }
        (None, PvhBootCapability::PvhEntryPresent(entry)) => Ok((Entry::Pvh(entry.0), None, end)),
        (None, _) => Ok((Entry::Linux(start), None, end)),
    }
}

/// Puts it as high as the kernel can reach, and gives its addresses.
fn load_initrd(
    ram: &Ram,
    initrd: Option<impl ReadVolatile + Seek>,
    kernel_end: u64,
    header: Option<setup_header>,
) -> Result<Range<u64>, BootError> {
    let reach = header.map_or(u64::MAX, |header| u64::from(header.initrd_addr_max) + 1);
    let top = ram.iter().next().map_or(0, GuestMemoryRegion::len).min(reach);
    let floor = kernel_end.checked_next_multiple_of(PAGE).unwrap_or(u64::MAX);
    let fit = |len: u64| match floor.saturating_add(len) {
        needed if needed > top => Err(BootError::TooLarge(needed.div_ceil(MIB))),
        _ => Ok((top - len) / PAGE * PAGE),
    };
    let Some(mut initrd) = initrd else { return fit(0).and(Ok(0..0)) };
    let measured = initrd.seek(std::io::SeekFrom::End(0));
    let len = measured.and_then(|len| initrd.rewind().and(Ok(len))).to("read the initrd")?;
    let start = fit(len)?;
    ram.read_exact_volatile_from(GuestAddress(start), &mut initrd, len as usize)?;
    Ok(start..start + len)
}
