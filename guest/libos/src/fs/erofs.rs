//! A reader of EROFS images with 4 KiB blocks, whose files are stored whole and uncompressed.
//!
//! Nothing is cached: directories are searched, and files mapped, where they lie in the image.

use linux_raw_sys::general::{S_IFDIR, S_IFLNK, S_IFMT, S_IFREG};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, KnownLayout, Unaligned};

use super::{Kind, Metadata, PATH_MAX};
use crate::clock::NS_PER_SECOND;
use crate::machine::Frame;
use crate::memory::{Backing, PAGE_SIZE};
use crate::{Errno, Result};

const SUPERBLOCK_OFFSET: usize = 1024;
const MAGIC: u32 = 0xe0f5_e1e2;
const INODE_SLOT: usize = 32;

/// The incompatible features that change only such inodes as are refused one by one: compressed,
/// in chunks, or with extended attributes. These bits are EROFS's version.
const HARMLESS_FEATURES: u32 = 0x7f;

/// Bits of an inode's `format`. Any other is compression or chunking.
const EXTENDED: u16 = 1;
/// The last, partial block follows the inode. A file like that could not be mapped in place.
const INLINE_TAIL: u16 = 2 << 1;

#[derive(FromBytes)]
#[repr(C)]
struct Superblock {
    magic: U32,
    _checksum_and_features: [u8; 8],
    block_bits: u8,
    _extension_slots: u8,
    root: U16,
    _inodes: U64,
    build_time: U64,
    _build_time_ns_and_blocks: [u8; 8],
    inode_block: U32,
    _attributes_and_names: [u8; 36],
    incompatible_features: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct CompactInode {
    format: U16,
    xattrs: U16,
    mode: U16,
    links: U16,
    size: U32,
    _reserved: U32,
    block: U32,
}

#[derive(FromBytes)]
#[repr(C)]
struct ExtendedInode {
    _as_compact: [u8; 8],
    size: U64,
    _block_number_and_owner: [u8; 16],
    modified: U64,
    modified_ns: U32,
    links: U32,
}

/// A directory block starts with these, sorted by name. The names follow them.
#[derive(FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct DirectoryEntry {
    inode: U64,
    name_offset: U16,
    _kind_and_reserved: [u8; 2],
}

const _: () = assert!(size_of::<Superblock>() == 84 && size_of::<DirectoryEntry>() == 12);

fn read<T: FromBytes>(bytes: &[u8], offset: usize) -> Result<T> {
    let found = bytes.get(offset..).and_then(|bytes| T::read_from_prefix(bytes).ok());
    found.map(|(value, _)| value).ok_or(Errno::EIO)
}

#[derive(Clone, Copy)]
struct Volume<'a> {
    bytes: &'a [u8],
    first: Frame,
    id: u32,
    inodes: usize,
    build_time: u64,
}

impl<'a> Volume<'a> {
    fn inode(self, number: u64) -> Result<Inode<'a>> {
        let offset = (number as usize).saturating_mul(INODE_SLOT).saturating_add(self.inodes);
        let compact: CompactInode = read(self.bytes, offset)?;
        let format = compact.format.get();
        let (size, links, seconds, nanoseconds) = if format & EXTENDED == 0 {
            (compact.size.get().into(), compact.links.into(), self.build_time, 0)
        } else {
            let wide: ExtendedInode = read(self.bytes, offset)?;
            (wide.size.get(), wide.links.get(), wide.modified.get(), wide.modified_ns.get())
        };
        let mode = u32::from(compact.mode.get());
        let kind = match mode & S_IFMT {
            S_IFREG => Kind::File,
            S_IFDIR => Kind::Directory,
            S_IFLNK if size < PATH_MAX as u64 => Kind::Symlink,
            _ => return Err(Errno::EIO),
        };
        let tail_len = match format & !EXTENDED {
            0 => 0,
            INLINE_TAIL if kind != Kind::File && compact.xattrs == 0 => size as usize % PAGE_SIZE,
            _ => return Err(Errno::EIO),
        };
        let slice = |start: usize, len| {
            let rest = self.bytes.get(start..);
            rest.and_then(|rest| rest.get(..len)).ok_or(Errno::EIO)
        };
        let len = size as usize - tail_len;
        let block = if len == 0 { 0 } else { compact.block.get() };
        let data = slice(block as usize * PAGE_SIZE, len)?;
        let tail = slice(offset + (INODE_SLOT << (format & EXTENDED)), tail_len)?;
        let modified = seconds.wrapping_mul(NS_PER_SECOND).wrapping_add(nanoseconds.into()) as i64;
        Ok(Inode { volume: self, number, kind, mode, links, modified, block, data, tail })
    }
}

#[derive(Clone)]
pub struct Inode<'a> {
    volume: Volume<'a>,
    number: u64,
    kind: Kind,
    mode: u32,
    links: u32,
    modified: i64,
    block: u32,
    pub data: &'a [u8],
    tail: &'a [u8],
}

impl<'a> Inode<'a> {
    /// The root of the image that starts at the frame `first`. Its files will report `id` as their device.
    pub fn root(bytes: &'a [u8], first: Frame, id: u32) -> Result<Self> {
        let superblock: Superblock = read(bytes, SUPERBLOCK_OFFSET)?;
        if superblock.magic != MAGIC || u32::from(superblock.block_bits) != PAGE_SIZE.ilog2() {
            return Err(Errno::EIO);
        }
        if superblock.incompatible_features.get() & !HARMLESS_FEATURES != 0 {
            return Err(Errno::EMEDIUMTYPE);
        }
        let inodes = superblock.inode_block.get() as usize * PAGE_SIZE;
        let volume = Volume { bytes, first, id, inodes, build_time: superblock.build_time.get() };
        volume.inode(superblock.root.get().into())
    }

    pub fn metadata(&self) -> Metadata {
        Metadata {
            volume: self.volume.id,
            // The root is usually inode 0, which `readdir` takes for an empty slot.
            number: self.number + 1,
            kind: self.kind,
            permissions: self.mode & !S_IFMT,
            links: self.links,
            owned: false,
            size: self.len(),
            stored: self.data.len().next_multiple_of(PAGE_SIZE),
            device: (0, 0),
            accessed: self.modified,
            modified: self.modified,
            changed: self.modified,
        }
    }

    fn len(&self) -> usize {
        self.data.len() + self.tail.len()
    }

    /// What a symbolic link points to.
    pub fn target(&self) -> Option<&'a [u8]> {
        (self.kind == Kind::Symlink).then_some(if self.tail.is_empty() {
            self.data
        } else {
            self.tail
        })
    }

    pub fn volume_blocks(&self) -> usize {
        self.volume.bytes.len() / PAGE_SIZE
    }

    pub fn backing(&self) -> Backing {
        let first = Frame(self.volume.first.0 + self.block);
        Backing::Image { first, pages: self.data.len().div_ceil(PAGE_SIZE) }
    }

    pub fn lookup(&self, name: &[u8]) -> Result<Self> {
        let blocks = self.len().div_ceil(PAGE_SIZE);
        let block = last_not_after(name, blocks, |block| Ok(self.block(block)?.entry(0)?.0))?;
        let block = self.block(block)?;
        let index = last_not_after(name, block.entries.len(), |index| Ok(block.entry(index)?.0))?;
        match block.entry(index)? {
            (found, inode) if found == name => self.volume.inode(inode),
            _ => Err(Errno::ENOENT),
        }
    }

    /// The first entry at or after `cursor`, and the cursor that follows it.
    pub fn entry(&self, cursor: usize) -> Result<Option<(&'a [u8], Self, usize)>> {
        if cursor >= self.len() {
            return Ok(None);
        }
        let (block, index) = (self.block(cursor / PAGE_SIZE)?, cursor % PAGE_SIZE);
        let (name, inode) = block.entry(index)?;
        let last = index + 1 == block.entries.len();
        let next = if last { cursor - index + PAGE_SIZE } else { cursor + 1 };
        Ok(Some((name, self.volume.inode(inode)?, next)))
    }

    fn block(&self, index: usize) -> Result<DirectoryBlock<'a>> {
        let bytes = self.data.chunks(PAGE_SIZE).nth(index).unwrap_or(self.tail);
        let first: DirectoryEntry = read(bytes, 0)?;
        let entries = bytes.get(..first.name_offset.get().into());
        let entries = entries.and_then(|table| FromBytes::ref_from_bytes(table).ok());
        Ok(DirectoryBlock { bytes, entries: entries.ok_or(Errno::EIO)? })
    }
}

struct DirectoryBlock<'a> {
    bytes: &'a [u8],
    entries: &'a [DirectoryEntry],
}

impl<'a> DirectoryBlock<'a> {
    fn entry(&self, index: usize) -> Result<(&'a [u8], u64)> {
        let entry = self.entries.get(index).ok_or(Errno::EIO)?;
        let next = self.entries.get(index + 1);
        let end = next.map_or(self.bytes.len(), |next| next.name_offset.get().into());
        let padded = self.bytes.get(entry.name_offset.get().into()..end).ok_or(Errno::EIO)?;
        let len = padded.iter().position(|&byte| byte == 0).unwrap_or(padded.len());
        Ok((&padded[..len], entry.inode.get()))
    }
}

/// The index of the last of `count` sorted names that is not after `name`.
fn last_not_after<'a>(
    name: &[u8],
    count: usize,
    name_at: impl Fn(usize) -> Result<&'a [u8]>,
) -> Result<usize> {
    let (mut low, mut high) = (0, count);
    while low < high {
        let middle = low.midpoint(high);
        if name_at(middle)? <= name { low = middle + 1 } else { high = middle }
    }
    low.checked_sub(1).ok_or(Errno::ENOENT)
}
