//! Changing a file's mode, owner, times and size.

use alloc::rc::Rc;

use linux_raw_sys::general::{IN_ATTRIB, UTIME_NOW, UTIME_OMIT, W_OK};

use super::Call;
use super::io::unsigned;
use super::paths::CWD;
use super::time::Timespec;
use crate::file::{Fd, NodeFile};
use crate::fs::{Metadata, Place};
use crate::{Errno, GID, Result, UID};

/// Changes the metadata of a file that the program owns.
fn change(place: &Place, change: impl FnOnce(&mut Metadata)) -> Result<()> {
    let inode = place.node.writable()?;
    inode.metadata().owned.then(|| inode.change(change)).ok_or(Errno::EPERM)?;
    place.announce(IN_ATTRIB);
    Ok(())
}

pub(super) fn set_mode(place: Rc<Place>, mode: u32) -> Result<()> {
    change(&place, |metadata| metadata.permissions = mode & 0o7777)
}

pub(super) fn set_owner(place: Rc<Place>, uid: u32, gid: u32) -> Result<()> {
    match (uid, gid) {
        (UID | u32::MAX, GID | u32::MAX) => change(&place, |_| ()),
        _ => Err(Errno::EPERM),
    }
}

pub(super) fn set_times(c: &Call, at: Fd, path: usize, times: usize, flags: u32) -> Result<()> {
    stamp(c, at, path, c.space.read_optional(times)?, flags)
}

/// `utimes` and `futimesat`, whose fractions are microseconds.
pub(super) fn set_coarse_times(c: &Call, at: Fd, path: usize, times: usize) -> Result<()> {
    let given = c.space.read_optional::<[Timespec; 2]>(times)?;
    stamp(c, at, path, given.map(|times| times.map(Timespec::of_microseconds)), 0)
}

fn stamp(c: &Call, at: Fd, path: usize, given: Option<[Timespec; 2]>, flags: u32) -> Result<()> {
    let place = if path == 0 { c.place(at)? } else { c.find(at, path, flags)? };
    let now = c.kernel.clock.unix() as i64;
    let time = |index: usize| match given.map(|times| times[index]) {
        Some(time) if time.fraction == UTIME_OMIT.into() => Ok(None),
        Some(time) if time.fraction != UTIME_NOW.into() => time.to_signed().map(Some),
        _ => Ok(Some(now)),
    };
    let (accessed, modified) = (time(0)?, time(1)?);
    change(&place, |metadata| {
        metadata.accessed = accessed.unwrap_or(metadata.accessed);
        metadata.modified = modified.unwrap_or(metadata.modified);
    })
}

pub(super) fn truncate(c: &Call, path: usize, len: i64) -> Result<()> {
    let place = c.find(CWD, path, 0)?;
    if !place.node.writable()?.metadata().allows(W_OK) {
        return Err(Errno::EACCES);
    }
    place.resize(unsigned(len)?)
}

pub(super) fn truncate_open(c: &Call, fd: Fd, len: i64) -> Result<()> {
    let open = c.file(fd)?;
    let file = open.kind::<NodeFile>().filter(|_| open.is_writable()).ok_or(Errno::EINVAL)?;
    file.place.resize(unsigned(len)?)
}

pub(super) fn set_umask(c: &Call, mask: u32) -> u32 {
    c.process.umask.replace(mask & 0o777)
}

/// No volume has extended attributes.
pub(super) fn extended(_: Rc<Place>) -> Result<()> {
    Err(Errno::EOPNOTSUPP)
}

/// Makes the file long enough. Its pages still get their frames when they are written.
pub(super) fn allocate(c: &Call, fd: Fd, mode: u32, offset: i64, len: i64) -> Result<()> {
    let (open, end) = (c.file(fd)?, unsigned(offset)? + unsigned(len)?);
    match open.kind::<NodeFile>() {
        _ if len == 0 => Err(Errno::EINVAL),
        _ if !open.is_writable() => Err(Errno::EBADF),
        _ if mode != 0 => Err(Errno::EOPNOTSUPP),
        Some(file) => file.place.resize(end.max(open.file.metadata().size)),
        None => Err(Errno::ESPIPE),
    }
}
