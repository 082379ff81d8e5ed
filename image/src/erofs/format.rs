//! EROFS's on-disk structures, as Linux defines them in `fs/erofs/erofs_fs.h`.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

pub const MAGIC: u32 = 0xE0F5_E1E2;
pub const BLOCK_SIZE: usize = 4096;
pub const SUPERBLOCK_OFFSET: usize = 1024;

/// An inode is named by its *nid*: its offset in the image, in these units.
pub const NID_UNIT: usize = 32;

/// The 64-byte inode, which has an mtime, with its data in consecutive blocks and no inline tail.
pub const EXTENDED_FLAT_PLAIN: u16 = 1;

#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
pub struct Superblock {
    pub magic: U32,
    pub checksum: U32,
    pub compatible_features: U32,
    pub block_size_bits: u8,
    pub extension_slots: u8,
    pub root_nid: U16,
    pub inodes: U64,
    pub build_time: [u8; 12],
    pub blocks: U32,
    /// Zero here means: inodes count from block 0, and there are no optional features.
    pub rest: [u8; 88],
}

#[derive(FromZeros, Immutable, IntoBytes)]
#[repr(C)]
pub struct Inode {
    pub format: U16,
    pub xattr_count: U16,
    pub mode: U16,
    pub reserved: U16,
    pub size: U64,
    pub first_block: U32,
    pub number: U32,
    pub uid: U32,
    pub gid: U32,
    pub mtime: U64,
    pub mtime_ns: U32,
    pub links: U32,
    pub rest: [u8; 16],
}

/// A directory block holds an array of these, then their names with nothing between them.
#[derive(Immutable, IntoBytes)]
#[repr(C)]
pub struct Dirent {
    pub nid: U64,
    pub name_offset: U16,
    pub file_type: FileType,
    pub reserved: u8,
}

#[derive(Clone, Copy, PartialEq, Eq, Immutable, IntoBytes)]
#[repr(u8)]
pub enum FileType {
    File = 1,
    Directory = 2,
    Symlink = 7,
}

impl FileType {
    /// The `S_IFMT` bits of a mode.
    pub const fn mode_bits(self) -> u16 {
        match self {
            Self::File => 0o100_000,
            Self::Directory => 0o040_000,
            Self::Symlink => 0o120_000,
        }
    }
}

const _: () = assert!(size_of::<Superblock>() == 128);
const _: () = assert!(size_of::<Inode>() == 64);
const _: () = assert!(size_of::<Dirent>() == 12);
