//! What the loader of ELF files leaves unchecked.

use std::io::{Read, Seek, SeekFrom};

use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD, PT_NOTE};
use vm_memory::{ByteValued, GuestMemoryBackend, GuestMemoryRegion};

use super::BootError;
use crate::memory::Ram;

/// The end of all that the segments take. The loader's own leaves out those with nothing in the
/// file, and it would read the same bytes for each of 65,535.
pub fn end(ram: &Ram, image: &mut (impl Read + Seek)) -> Result<u64, BootError> {
    let header: Elf64_Ehdr = read(image, SeekFrom::Start(0))?;
    let (mut end, mut room) = (0, ram.iter().map(GuestMemoryRegion::len).sum::<u64>());
    for index in 0..header.e_phnum {
        let place = if index == 0 { SeekFrom::Start(header.e_phoff) } else { SeekFrom::Current(0) };
        let segment: Elf64_Phdr = read(image, place)?;
        if matches!(segment.p_type, PT_LOAD | PT_NOTE) {
            room = room.checked_sub(segment.p_filesz).ok_or(BootError::Segments)?;
        }
        if let (PT_LOAD, len @ 1..) = (segment.p_type, segment.p_memsz.max(segment.p_filesz)) {
            end = segment.p_paddr.saturating_add(len).max(end);
        }
    }
    Ok(end)
}

fn read<T: ByteValued + Default>(
    image: &mut (impl Read + Seek),
    at: SeekFrom,
) -> Result<T, BootError> {
    let mut value = T::default();
    let read = image.seek(at).and_then(|_| image.read_exact(value.as_mut_slice()));
    read.and(Ok(value)).or(Err(BootError::Segments))
}
