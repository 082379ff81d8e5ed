//! A tiny guest that does as it is told, and the ELF file that holds it. It runs in ring 3, as the
//! real guest does, since only there does a shadow-paging host use its translations.

#![allow(unsafe_code)]

use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use quickmatch_abi::rings::{
    PORT_AREA, PORT_DOORBELL, PORT_TABLES_END, PORT_TABLES_START, TO_GUEST, TO_HOST,
};
use vm_memory::ByteValued;

use crate::map::{MIB, PAGE};

const CODE: u64 = MIB;
const GDTR: u64 = CODE + 0x800;
const PRIVILEGED: u64 = CODE + 0x810;
const GDT: u64 = CODE + 0x900;
const TSS: u64 = CODE + 0xa00;
const STACK: u64 = CODE + 0x2000;
const TABLES: u64 = CODE + 0x1_0000;
const TABLES_END: u64 = TABLES + 16 * PAGE;
const SCRIPT: u64 = CODE + 0x2_0000;

/// Sixteen pages that a test may fill in the ELF file.
pub const DATA: u64 = CODE + 0x3_0000;
const _: () = assert!(DATA == crate::driver::QUEUES);
/// The ring area.
pub const AREA: u64 = 2 * MIB;
/// RAM that the puppet itself never touches starts here.
pub const FREE: u64 = 4 * MIB;
/// A virtual page that the entry at [`WINDOW_ENTRY`] maps, at first to [`DATA`].
pub const WINDOW: u64 = 512 * MIB;
pub const WINDOW_ENTRY: u64 = TABLES + 2 * PAGE;
/// Present, writable, for the user, accessed and dirty.
pub const MAPPED: u64 = 0x67;

/// The gibibytes that are mapped to themselves: RAM, devices, high RAM and three images.
const IDENTITY: [u64; 7] = [0, 3, 4, 11, 16, 20, 24];

std::arch::global_asm!(
    include_str!("puppet.s"),
    STACK = const STACK,
    GDTR = const GDTR,
    TABLES = const TABLES,
    SCRIPT = const SCRIPT,
    PRIVILEGED = const PRIVILEGED,
    DOORBELL = const PORT_DOORBELL,
    IN_PRODUCED = const AREA + TO_GUEST.produced as u64,
    IN_CONSUMED = const AREA + TO_GUEST.consumed as u64,
    IN_DATA = const AREA + TO_GUEST.data as u64,
    OUT_PRODUCED = const AREA + TO_HOST.produced as u64,
    OUT_CONSUMED = const AREA + TO_HOST.consumed as u64,
    OUT_DATA = const AREA + TO_HOST.data as u64,
);

// SAFETY: the assembly above defines the symbol, as this many constant bytes.
unsafe extern "C" {
    safe static PUPPET: [u8; 2048];
}

/// What the puppet can do. `Load`s and `Swap`s answer with a word.
#[derive(Clone, Copy)]
pub enum Command {
    Load(u64),
    Load32(u64),
    Store(u64, u64),
    Store32(u64, u32),
    Out8(u16, u8),
    Out32(u16, u32),
    /// Writes this many bytes from an address to the serial port.
    Print(u64, u64),
    /// Sends back this many bytes of the channel.
    Echo(u64),
    /// Spins until the 16 bits at an address have this value.
    Await(u64, u16),
    /// Increments the word at an address for ever.
    Count(u64),
    /// Writes to this many pages from an address.
    Scribble(u64, u64),
    SwapRegister(u64),
    /// Exchanges a word in the upper half of an AVX register.
    SwapVector(u64),
    /// Exchanges the low half of an MSR. It needs [`Puppet::privileged`].
    SwapMsr(u32, u32),
    Crash,
}

impl Command {
    pub fn bytes(self) -> Vec<u8> {
        let words = match self {
            Self::Load(address) => [1, address, 0],
            Self::Load32(address) => [2, address, 0],
            Self::Store(address, value) => [3, address, value],
            Self::Store32(address, value) => [4, address, value.into()],
            Self::Out8(port, value) => [5, port.into(), value.into()],
            Self::Out32(port, value) => [6, port.into(), value.into()],
            Self::Print(address, len) => [7, address, len],
            Self::Echo(len) => [8, len, 0],
            Self::Await(address, value) => [9, address, value.into()],
            Self::Count(address) => [10, address, 0],
            Self::Scribble(address, pages) => [11, address, pages],
            Self::SwapRegister(value) => [12, value, 0],
            Self::SwapVector(value) => [13, value, 0],
            Self::SwapMsr(index, value) => [14, index.into(), value.into()],
            Self::Crash => [15, 0, 0],
        };
        words.map(u64::to_le_bytes).concat()
    }
}

/// The puppet's memory, from [`CODE`] on.
pub struct Puppet {
    image: Vec<u8>,
    script_end: u64,
}

impl Puppet {
    /// A puppet with nothing in its script.
    pub fn bare() -> Self {
        let image = vec![0; (DATA + 16 * PAGE - CODE) as usize];
        let mut puppet = Self { image, script_end: SCRIPT }.with(CODE, &PUPPET);

        // Kernel code and data, a TSS whose bitmap allows ports below 0x800, user data and code.
        let tss = 0x168 | (TSS & 0xff_ffff) << 16 | 0x89 << 40;
        let flat = |access: u64, flags: u64| 0x000f_0000_0000_ffff | access << 40 | flags << 52;
        let gdt = [0, flat(0x9b, 0xa), flat(0x93, 0xc), tss, 0, flat(0xf3, 0xc), flat(0xfb, 0xa)];
        puppet = puppet
            .with(GDT, &gdt.map(u64::to_le_bytes).concat())
            .with(GDTR, &(GDT << 16 | 55).to_le_bytes())
            .with(TSS + 0x66, &[0x68, 0]);

        let mut map = |entry: u64, target: u64| puppet.put(entry, &(target | MAPPED).to_le_bytes());
        map(TABLES, TABLES + PAGE);
        for (directory, gib) in (3..).map(|page| TABLES + page * PAGE).zip(IDENTITY) {
            map(TABLES + PAGE + 8 * gib, directory);
            (0..512).for_each(|index| map(directory + 8 * index, gib << 30 | index << 21 | 0x80));
        }
        map(TABLES + 3 * PAGE + 8 * (WINDOW >> 21), WINDOW_ENTRY);
        map(WINDOW_ENTRY, DATA);
        puppet
    }

    /// A puppet that starts the ring device, but keeps quiet about its page tables.
    pub fn secretive() -> Self {
        Self::bare().then(&[Command::Out32(PORT_AREA, (AREA / PAGE) as u32)])
    }

    /// A puppet that starts the ring device and declares its page tables.
    pub fn new() -> Self {
        Self::secretive().then(&[
            Command::Out32(PORT_TABLES_START, (TABLES / PAGE) as u32),
            Command::Out32(PORT_TABLES_END, (TABLES_END / PAGE) as u32),
        ])
    }

    /// Keeps it in ring 0.
    pub fn privileged(self) -> Self {
        self.with(PRIVILEGED, &[1])
    }

    /// Adds to its script.
    pub fn then(mut self, commands: &[Command]) -> Self {
        for bytes in commands.iter().map(|command| command.bytes()) {
            self.put(self.script_end, &bytes);
            self.script_end += bytes.len() as u64;
        }
        self
    }

    /// Puts `bytes` in its memory.
    pub fn with(mut self, address: u64, bytes: &[u8]) -> Self {
        self.put(address, bytes);
        self
    }

    fn put(&mut self, address: u64, bytes: &[u8]) {
        self.image[(address - CODE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }

    /// An executable that is linked high and loaded low.
    pub fn elf(&self) -> Vec<u8> {
        let (header_size, segment_size) = (size_of::<Elf64_Ehdr>(), size_of::<Elf64_Phdr>());
        let header = Elf64_Ehdr {
            e_ident: *b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
            e_entry: CODE,
            e_phoff: header_size as u64,
            e_phentsize: segment_size as u16,
            e_phnum: 1,
            ..Default::default()
        };
        let segment = Elf64_Phdr {
            p_type: PT_LOAD,
            p_offset: (header_size + segment_size) as u64,
            p_vaddr: 0xffff_8000_0000_0000 + CODE,
            p_paddr: CODE,
            p_filesz: self.image.len() as u64,
            p_memsz: self.image.len() as u64,
            ..Default::default()
        };
        [header.as_slice(), segment.as_slice(), &self.image].concat()
    }
}
