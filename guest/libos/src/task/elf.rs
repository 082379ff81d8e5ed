//! Mapping an ELF file into an address space.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::{PROT_EXEC, PROT_READ, PROT_WRITE};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::fs::{Node, PATH_MAX, Place};
use crate::machine::USER_END;
use crate::memory::{
    AddressSpace, Area, MAP_TOP, PAGE_SIZE, Protection, Zone, page_ceil, page_floor,
};
use crate::{Errno, Result};

/// The magic number, then: 64 bits, little-endian, version 1.
const IDENTITY: [u8; 7] = *b"\x7fELF\x02\x01\x01";
const X86_64: u16 = 62;
const FIXED: u16 = 2;
const RELOCATABLE: u16 = 3;
const LOAD: u32 = 1;
const INTERPRETER: u32 = 3;
const MAX_SEGMENTS: usize = 256;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct Header {
    identity: [u8; 16],
    kind: u16,
    machine: u16,
    _version: u32,
    entry: usize,
    segments_offset: usize,
    _sections_offset: usize,
    _flags: u32,
    _size: u16,
    segment_size: u16,
    segment_count: u16,
    _sections: [u16; 3],
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Segment {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    _physical_address: usize,
    file_size: usize,
    memory_size: usize,
    _alignment: usize,
}

impl Segment {
    fn is_sound(&self, file_len: usize) -> bool {
        let is_in_file = self.offset.saturating_add(self.file_size) <= file_len
            && self.offset % PAGE_SIZE == self.address % PAGE_SIZE;
        self.file_size <= self.memory_size
            && self.address.saturating_add(self.memory_size) <= USER_END
            && (is_in_file || self.file_size == 0)
    }

    /// The address of a byte of the file, if this maps it.
    fn address_of(&self, offset: usize) -> Option<usize> {
        let within = offset.checked_sub(self.offset).filter(|&within| within < self.file_size);
        within.map(|within| self.address + within)
    }

    fn protection(&self) -> Protection {
        let bits = [(1, PROT_EXEC), (2, PROT_WRITE), (4, PROT_READ)];
        let granted = bits.iter().filter(|(flag, _)| self.flags & flag != 0);
        Protection::from_bits(granted.map(|(_, bit)| bit).sum())
    }
}

/// A file whose headers have been checked.
pub struct Elf {
    place: Rc<Place>,
    header: Header,
    loads: Vec<Segment>,
    pub interpreter: Option<Vec<u8>>,
}

/// Where a file was put.
pub struct Mapped {
    /// What was added to each of its addresses.
    pub bias: usize,
    pub entry: usize,
    pub end: usize,
    /// The address and number of its program headers.
    pub segments: (usize, usize),
}

fn read_exactly(node: &Node, offset: usize, mut bytes: &mut [u8]) -> Result<()> {
    node.read(offset, &mut bytes)?;
    if bytes.is_empty() { Ok(()) } else { Err(Errno::ENOEXEC) }
}

/// Tools that shorten an interpreter's path in place leave padding after it.
fn read_path(node: &Node, segment: &Segment) -> Result<Vec<u8>> {
    if !(2..=PATH_MAX).contains(&segment.file_size) {
        return Err(Errno::ENOEXEC);
    }
    let mut path = alloc::vec![0; segment.file_size];
    read_exactly(node, segment.offset, &mut path)?;
    let end = path.iter().position(|&byte| byte == 0).filter(|_| path.ends_with(&[0]));
    path.truncate(end.ok_or(Errno::ENOEXEC)?);
    Ok(path)
}

impl Elf {
    pub const SEGMENT_SIZE: usize = size_of::<Segment>();

    pub fn parse(place: Rc<Place>) -> Result<Self> {
        let node = &place.node;
        let mut header = Header::new_zeroed();
        read_exactly(node, 0, header.as_mut_bytes())?;
        if !header.identity.starts_with(&IDENTITY)
            || !matches!((header.machine, header.kind), (X86_64, FIXED | RELOCATABLE))
            || usize::from(header.segment_size) != Self::SEGMENT_SIZE
            || usize::from(header.segment_count) > MAX_SEGMENTS
        {
            return Err(Errno::ENOEXEC);
        }
        let mut segments = alloc::vec![Segment::new_zeroed(); header.segment_count.into()];
        read_exactly(node, header.segments_offset, segments.as_mut_bytes())?;

        let named = segments.iter().find(|segment| segment.kind == INTERPRETER);
        let interpreter = named.map(|segment| read_path(node, segment)).transpose()?;

        segments.retain(|segment| segment.kind == LOAD && segment.memory_size > 0);
        let len = node.metadata().size;
        if segments.is_empty()
            || !segments.iter().all(|segment| segment.is_sound(len))
            || !segments.is_sorted_by_key(|segment| segment.address)
        {
            return Err(Errno::ENOEXEC);
        }
        Ok(Self { place, header, loads: segments, interpreter })
    }

    /// Maps the file; at `hint`, or else wherever it fits, if it may be relocated.
    pub fn map(&self, space: &AddressSpace, hint: usize) -> Result<Mapped> {
        let start = page_floor(self.loads[0].address);
        let end = self.loads.iter().fold(start, |end, s| end.max(s.address + s.memory_size));
        let bias = match self.header.kind {
            RELOCATABLE => space.place(hint, end - start, Zone::Other)?.start.wrapping_sub(start),
            _ => 0,
        };
        // The heap starts where the program ends, and is mapped ahead with no check of its own.
        if end.wrapping_add(bias) > MAP_TOP {
            return Err(Errno::ENOMEM);
        }
        for segment in &self.loads {
            self.map_segment(space, segment, segment.address.wrapping_add(bias))?;
        }
        let entry = self.header.entry.wrapping_add(bias);
        if entry >= USER_END {
            return Err(Errno::ENOEXEC);
        }
        let table =
            self.loads.iter().rev().find_map(|it| it.address_of(self.header.segments_offset));
        let segments = (table.unwrap_or(0).wrapping_add(bias), self.header.segment_count.into());
        Ok(Mapped { bias, entry, end: page_ceil(end.wrapping_add(bias)), segments })
    }

    fn map_segment(&self, space: &AddressSpace, segment: &Segment, address: usize) -> Result<()> {
        let protection = segment.protection();
        let (data_end, end) = (address + segment.file_size, address + segment.memory_size);
        let mut zeros_start = page_floor(address);
        if segment.file_size > 0 {
            let area =
                Area::private(self.place.node.backing()?, segment.offset / PAGE_SIZE, protection);
            let area = Area { name: Some(self.place.clone()), ..area };
            zeros_start = page_ceil(data_end);
            space.map(page_floor(address)..zeros_start, area)?;
            if end > data_end && protection.write {
                space.write_bytes(data_end, &alloc::vec![0; zeros_start - data_end])?;
            }
        }
        space.map(zeros_start..page_ceil(end), Area::anonymous(protection))
    }
}
