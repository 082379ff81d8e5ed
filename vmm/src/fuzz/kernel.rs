//! Kernels and their initrds.

use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD, PT_NOTE};
use linux_loader::loader::bootparam::{XLF_KERNEL_64, boot_params, setup_header};
use linux_loader::loader::start_info::{hvm_modlist_entry, hvm_start_info};
use quickmatch_protocol::blob;
use vm_memory::{ByteValued, Bytes, GuestAddress};

use crate::boot::{self, Entry, Kernel, Lent};
use crate::driver::{self, BUFFERS, is_dirty};
use crate::map::{MIB, PAGE};
use crate::memory::Ram;

const CMDLINE: &[u8] = b"quiet\0";
const INITRD: [u8; 5000] = [0x5a; _];

/// An ELF file or a bzImage. One that is loaded can find its command line and its initrd, which lies
/// over no part of it.
pub fn kernel(bytes: &[u8]) -> Option<()> {
    let place = |initrd: Option<&[u8]>| {
        let lend = |bytes| Lent::new(blob::seal("kernel", bytes).unwrap()).unwrap();
        let kernel =
            Kernel { image: lend(bytes), initrd: initrd.map(lend), cmdline: "quiet".into() };
        let ram = driver::ram();
        boot::place(&ram, kernel).ok().map(|entry| (ram, entry))
    };
    let (ram, entry) = place(Some(&INITRD))?;
    let (cmdline, initrd, len) = match entry {
        Entry::Linux(address) => {
            assert!(address >= MIB);
            let header = read::<boot_params>(&ram, 0x7000).hdr;
            (header.cmd_line_ptr.into(), header.ramdisk_image.into(), header.ramdisk_size.into())
        }
        Entry::Pvh(_) => {
            let info: hvm_start_info = read(&ram, 0x6000);
            let module: hvm_modlist_entry = read(&ram, info.modlist_paddr);
            (info.cmdline_paddr, module.paddr, module.size)
        }
    };
    assert_eq!(read::<[u8; 6]>(&ram, cmdline), CMDLINE);
    assert!(len == INITRD.len() as u64 && initrd + len <= BUFFERS.end);
    let mut found = [0; INITRD.len()];
    ram.read_slice(&mut found, GuestAddress(initrd)).unwrap();
    assert!(found == INITRD);
    let (bare, _) = place(None).unwrap();
    assert!(!(initrd..initrd + len).step_by(PAGE as usize).any(|page| is_dirty(&bare, page)));
    Some(())
}

/// Inputs for [`kernel`].
pub fn kernel_samples() -> Vec<Vec<u8>> {
    let header = setup_header {
        setup_sects: 1,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x20f,
        loadflags: 1,
        code32_start: MIB as u32,
        initrd_addr_max: 0x7fff_ffff,
        xloadflags: XLF_KERNEL_64,
        init_size: MIB as u32,
        ..Default::default()
    };
    let mut packed = [&[0; 0x1f1], header.as_slice()].concat();
    packed.resize(0x480, 0xf4);
    vec![elf(1, MIB), elf(2, BUFFERS.end - 3 * PAGE), packed]
}

fn read<T: ByteValued>(ram: &Ram, address: u64) -> T {
    ram.read_obj(GuestAddress(address)).unwrap()
}

/// Its second segment is the note that asks for PVH.
fn elf(segments: u16, address: u64) -> Vec<u8> {
    let (header_size, segment_size) = (size_of::<Elf64_Ehdr>(), size_of::<Elf64_Phdr>());
    let header = Elf64_Ehdr {
        e_ident: *b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        e_entry: address,
        e_phoff: header_size as u64,
        e_phentsize: segment_size as u16,
        e_phnum: segments,
        ..Default::default()
    };
    let note = [4, 4, 18, u32::from_le_bytes(*b"Xen\0"), address as u32].map(u32::to_le_bytes);
    let [code, notes] = [PT_LOAD, PT_NOTE].map(|p_type| Elf64_Phdr {
        p_type,
        p_offset: (header_size + 2 * segment_size) as u64,
        p_paddr: address,
        p_filesz: size_of_val(&note) as u64,
        p_memsz: PAGE,
        ..Default::default()
    });
    [header.as_slice(), code.as_slice(), notes.as_slice(), note.as_flattened()].concat()
}
