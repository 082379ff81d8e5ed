//! Asking about files: `stat` and its kin, links, and listings.

use alloc::vec::Vec;

use linux_raw_sys::general::*;
use zerocopy::{FromZeros, Immutable, IntoBytes};

use super::Call;
use super::descriptors::only;
use super::time::Timespec;
use crate::file::{Fd, File, NodeFile};
use crate::fs::{Kind, Metadata, NAME_MAX, Node};
use crate::memory::PAGE_SIZE;
use crate::{Errno, GID, Result, UID};

/// The unit of `st_blocks`.
const SECTOR: usize = 512;

/// The most that one listing returns.
const MAX_LISTING: usize = 64 * 1024;

#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Stat {
    volume: u64,
    number: u64,
    links: u64,
    mode: u32,
    owner: [u32; 2],
    _padding: u32,
    device: u64,
    size: usize,
    block_size: usize,
    sectors: usize,
    times: [Timespec; 3],
    _unused: [u64; 3],
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Statx {
    mask: u32,
    block_size: u32,
    _attributes: u64,
    links: u32,
    owner: [u32; 2],
    mode: u32,
    number: u64,
    size: usize,
    sectors: usize,
    _attributes_mask: u64,
    accessed: Timespec,
    _born: Timespec,
    changed: Timespec,
    modified: Timespec,
    device: [u32; 2],
    volume: [u32; 2],
    _unused: [u64; 14],
}

#[derive(FromZeros, IntoBytes, Immutable)]
#[repr(C)]
struct Statfs {
    magic: u64,
    block_size: usize,
    blocks: usize,
    free_blocks: [usize; 2],
    _files_and_id: [u64; 3],
    name_max: usize,
    fragment_size: usize,
    flags: u64,
    _unused: [u64; 4],
}

const _: () = assert!(size_of::<Stat>() == size_of::<linux_raw_sys::general::stat>());
const _: () = assert!(size_of::<Statx>() == size_of::<linux_raw_sys::general::statx>());
const _: () = assert!(size_of::<Statfs>() == size_of::<statfs>());

fn owner(metadata: &Metadata) -> [u32; 2] {
    if metadata.owned { [UID, GID] } else { [0, 0] }
}

pub(super) fn stat(c: &Call, m: Metadata, out: usize) -> Result<()> {
    let stat = Stat {
        volume: m.volume.into(),
        number: m.number,
        links: m.links.into(),
        mode: m.kind.bits() | m.permissions,
        owner: owner(&m),
        _padding: 0,
        device: (m.device.0 << 8 | m.device.1).into(),
        size: m.size,
        block_size: PAGE_SIZE,
        sectors: m.stored / SECTOR,
        times: [m.accessed, m.modified, m.changed].map(Timespec::from_signed),
        _unused: [0; 3],
    };
    c.space.write(out, &stat)
}

pub(super) fn statx(c: &Call, m: Metadata, wanted: u32, out: usize) -> Result<()> {
    only(wanted, !STATX__RESERVED)?;
    let statx = Statx {
        mask: STATX_BASIC_STATS,
        block_size: PAGE_SIZE as u32,
        links: m.links,
        owner: owner(&m),
        mode: m.kind.bits() | m.permissions,
        number: m.number,
        size: m.size,
        sectors: m.stored / SECTOR,
        accessed: Timespec::from_signed(m.accessed),
        changed: Timespec::from_signed(m.changed),
        modified: Timespec::from_signed(m.modified),
        device: m.device.into(),
        volume: [0, m.volume],
        ..Statx::new_zeroed()
    };
    c.space.write(out, &statx)
}

pub(super) fn volume(c: &Call, node: &Node, out: usize) -> Result<()> {
    let physical = &c.kernel.physical;
    let (magic, blocks, free, flags) = match node {
        Node::Image(inode) => (EROFS_SUPER_MAGIC_V1, inode.volume_blocks(), 0, MS_RDONLY),
        Node::Generated(_) => (PROC_SUPER_MAGIC, 0, 0, MS_RDONLY),
        Node::Memory(_) => (TMPFS_MAGIC, physical.total_frames(), physical.free_frames(), 0),
    };
    let statfs = Statfs {
        magic: magic.into(),
        block_size: PAGE_SIZE,
        blocks,
        free_blocks: [free; 2],
        name_max: NAME_MAX,
        fragment_size: PAGE_SIZE,
        flags: flags.into(),
        ..Statfs::new_zeroed()
    };
    c.space.write(out, &statfs)
}

pub(super) fn access(c: &Call, at: Fd, path: usize, wanted: u32, flags: u32) -> Result<()> {
    only(wanted, R_OK | W_OK | X_OK)?;
    let place = c.find(at, path, flags)?;
    let metadata = place.node.metadata();
    let allowed = match place.node {
        Node::Image(_) if wanted & W_OK != 0 => return Err(Errno::EROFS),
        // Everything in an image can be read, however its author's umask was set.
        Node::Image(_) => wanted & X_OK == 0 || metadata.permissions & 0o111 != 0,
        Node::Memory(_) | Node::Generated(_) => metadata.allows(wanted),
    };
    if allowed { Ok(()) } else { Err(Errno::EACCES) }
}

pub(super) fn read_link(c: &Call, at: Fd, path: usize, buffer: usize, len: i32) -> Result<usize> {
    let place = c.find(at, path, AT_SYMLINK_NOFOLLOW)?;
    let target = place.node.target().filter(|_| len > 0).ok_or(Errno::EINVAL)?;
    let target = &target[..target.len().min(len as usize)];
    c.space.write_bytes(buffer, target).and(Ok(target.len()))
}

pub(super) fn list(c: &Call, fd: Fd, buffer: usize, len: u32) -> Result<usize> {
    /// A `linux_dirent64`, up to its name.
    #[derive(IntoBytes, Immutable)]
    #[repr(C, packed)]
    struct Record {
        number: u64,
        next: usize,
        len: u16,
        kind: u8,
    }

    let open = c.file(fd)?;
    let directory = open.kind::<NodeFile>().filter(|file| file.metadata().kind == Kind::Directory);
    let directory = directory.ok_or(Errno::ENOTDIR)?;
    let (mut records, mut cursor) = (Vec::new(), directory.position.get());
    while let Some((name, metadata, next)) = directory.place.node.entry(cursor)? {
        let size = (size_of::<Record>() + name.len() + 1).next_multiple_of(8);
        let end = records.len() + size;
        if end > MAX_LISTING.min(len as usize) {
            if records.is_empty() {
                return Err(Errno::EINVAL);
            }
            break;
        }
        let kind = (metadata.kind.bits() >> 12) as u8;
        records.extend(Record { number: metadata.number, next, len: size as u16, kind }.as_bytes());
        records.extend(name);
        records.resize(end, 0);
        cursor = next;
    }
    c.space.write_bytes(buffer, &records)?;
    directory.position.set(cursor);
    Ok(records.len())
}
