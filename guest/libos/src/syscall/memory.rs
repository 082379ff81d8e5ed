//! The `mmap` family.

use linux_raw_sys::general::*;
use quickmatch_abi::HUGE_LIBRARY;

use super::Call;
use super::descriptors::only;
use crate::file::{DeviceFile, Fd, File, NodeFile};
use crate::fs::{Device, Kind};
use crate::memory::{
    AddressSpace, Area, Backing, MAX_COLLECTED, PAGE_SIZE, Pages, Protection, Zone, page_ceil,
};
use crate::{Errno, Result};

const RESERVING: u32 = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

pub(super) fn map(
    c: &Call,
    at: usize,
    len: usize,
    access: u32,
    flags: u32,
    fd: Fd,
    offset: usize,
) -> Result<usize> {
    let shared = match flags & MAP_TYPE {
        _ if len == 0 || !offset.is_multiple_of(PAGE_SIZE) => return Err(Errno::EINVAL),
        MAP_PRIVATE => false,
        MAP_SHARED | MAP_SHARED_VALIDATE => true,
        _ => return Err(Errno::EINVAL),
    };
    let protection = Protection::from_bits(access);
    let file = if flags & MAP_ANONYMOUS == 0 { file_backing(c, fd)? } else { None };
    let range = match flags & (MAP_FIXED | MAP_FIXED_NOREPLACE) {
        0 if flags & !MAP_POPULATE == MAP_PRIVATE | MAP_ANONYMOUS
            && protection == Protection::DATA =>
        {
            c.space.place(at, len, Zone::Data)?
        }
        0 if flags == RESERVING && access == PROT_NONE && at != 0 && len <= MAX_COLLECTED => {
            c.space.place(at, len, Zone::Collected)?
        }
        0 => match file {
            Some((Backing::Image { first, .. }, _)) if offset == 0 && len >= HUGE_LIBRARY => {
                c.space.place(at, len, Zone::Image(first))?
            }
            _ => c.space.place(at, len, Zone::Other)?,
        },
        _ => AddressSpace::pages(at, len)?,
    };
    if flags & MAP_FIXED_NOREPLACE != 0 && !c.space.is_free(range.clone()) {
        return Err(Errno::EEXIST);
    }
    let area = match file {
        Some((_, false)) if shared && protection.write => return Err(Errno::EACCES),
        Some((backing, writable)) => {
            let (offset, may_write) = (offset / PAGE_SIZE, writable || !shared);
            Area { backing, offset, protection, shared, may_write, name: c.place(fd).ok() }
        }
        None if protection.write && flags & MAP_NORESERVE == 0 && !c.space.could_commit(len) => {
            return Err(Errno::ENOMEM);
        }
        None if shared => {
            let pages = Pages::new(c.kernel.physical.clone(), range.len());
            Area { shared, ..Area::private(Backing::Memory(pages), 0, protection) }
        }
        None => Area::anonymous(protection),
    };
    if c.kernel.physical.is_strict && area.is_writable_code() {
        return Err(Errno::EACCES);
    }
    c.space.map(range.clone(), area).and(Ok(range.start))
}

/// What backs a mapping of `fd`, and whether it is open for writing. `/dev/zero` has nothing.
fn file_backing(c: &Call, fd: Fd) -> Result<Option<(Backing, bool)>> {
    let open = c.file(fd)?;
    if !open.is_readable() {
        return Err(Errno::EACCES);
    }
    if open.kind::<DeviceFile>().is_some_and(|file| file.device == Device::Zero) {
        return Ok(None);
    }
    let file = open.kind::<NodeFile>().filter(|file| file.metadata().kind == Kind::File);
    Ok(Some((file.ok_or(Errno::ENODEV)?.place.node.backing()?, open.is_writable())))
}

pub(super) fn unmap(c: &Call, at: usize, len: usize) -> Result<()> {
    let range = AddressSpace::pages(at, len).ok().filter(|range| !range.is_empty());
    c.space.unmap(range.ok_or(Errno::EINVAL)?)
}

pub(super) fn protect(c: &Call, at: usize, len: usize, access: u32) -> Result<()> {
    only(access, PROT_READ | PROT_WRITE | PROT_EXEC | PROT_GROWSDOWN)?;
    c.space.protect(AddressSpace::pages(at, len)?, Protection::from_bits(access))
}

pub(super) fn remap(
    c: &Call,
    at: usize,
    len: usize,
    new_len: usize,
    flags: u32,
    to: usize,
) -> Result<usize> {
    const MOVE_TO: u32 = MREMAP_MAYMOVE | MREMAP_FIXED;
    let old = AddressSpace::pages(at, len).or(Err(Errno::EINVAL))?;
    if len == 0 || new_len == 0 {
        return Err(Errno::EINVAL);
    }
    if !c.space.could_commit(page_ceil(new_len).saturating_sub(old.len())) {
        return Err(Errno::ENOMEM);
    }
    let in_place = AddressSpace::pages(at, new_len).ok();
    let in_place = in_place.filter(|new| new.end <= old.end || c.space.is_free(old.end..new.end));
    let new = match (flags, in_place) {
        (0 | MREMAP_MAYMOVE, Some(new)) => new,
        (0, None) => return Err(Errno::ENOMEM),
        (MREMAP_MAYMOVE, None) => c.space.place(0, new_len, Zone::Data)?,
        (MOVE_TO, _) => Some(AddressSpace::pages(to, new_len)?)
            .filter(|new| new.end <= old.start || old.end <= new.start)
            .ok_or(Errno::EINVAL)?,
        _ => return Err(Errno::EINVAL),
    };
    c.space.remap(old, new.clone()).and(Ok(new.start))
}

pub(super) fn advise(c: &Call, at: usize, len: usize, advice: u32) -> Result<()> {
    match advice {
        MADV_DONTNEED | MADV_FREE => c.space.discard(AddressSpace::pages(at, len)?),
        // These are only hints.
        MADV_NORMAL..=MADV_WILLNEED | MADV_MERGEABLE..=MADV_DODUMP | MADV_COLD | MADV_PAGEOUT => {
            check_mapped(c, at, len)
        }
        _ => Err(Errno::EINVAL),
    }
}

pub(super) fn check_mapped(c: &Call, at: usize, len: usize) -> Result<()> {
    c.space.mapped(AddressSpace::pages(at, len)?).map(drop)
}

pub(super) fn residence(c: &Call, at: usize, len: usize, out: usize) -> Result<()> {
    check_mapped(c, at, len)?;
    let mut pages = AddressSpace::pages(at, len)?.step_by(PAGE_SIZE).zip(out..);
    pages.try_for_each(|(page, out)| c.space.write(out, &u8::from(c.space.is_resident(page))))
}

/// Nothing is ever paged out, so locking has only to check its range.
pub(super) fn lock(c: &Call, at: usize, len: usize) -> Result<()> {
    check_mapped(c, at - at % PAGE_SIZE, len.saturating_add(at % PAGE_SIZE))
}
