//! Watching files for changes.

use alloc::rc::Rc;

use linux_raw_sys::general::{AT_SYMLINK_NOFOLLOW, IN_DONT_FOLLOW, O_CLOEXEC, O_NONBLOCK};

use super::Call;
use super::descriptors::only;
use super::paths::CWD;
use crate::file::Fd;
use crate::fs::Watcher;
use crate::{Errno, Result};

fn watcher(c: &Call, fd: Fd) -> Result<Rc<Watcher>> {
    c.file(fd)?.kind().cloned().ok_or(Errno::EINVAL)
}

pub(super) fn create(c: &Call, flags: u32) -> Result<Fd> {
    c.install(Rc::<Watcher>::default(), only(flags, O_CLOEXEC | O_NONBLOCK)?)
}

pub(super) fn add(c: &Call, fd: Fd, path: usize, mask: u32) -> Result<i32> {
    let flags = if mask & IN_DONT_FOLLOW == 0 { 0 } else { AT_SYMLINK_NOFOLLOW };
    watcher(c, fd)?.add(&c.find(CWD, path, flags)?.node, mask)
}

pub(super) fn remove(c: &Call, fd: Fd, id: i32) -> Result<()> {
    watcher(c, fd)?.remove(id)
}
