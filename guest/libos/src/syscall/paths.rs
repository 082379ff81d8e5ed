//! Finding files, and changing the names in directories.

use alloc::rc::Rc;
use alloc::vec::Vec;

use linux_raw_sys::general::*;

use super::Call;
use super::descriptors::only;
use crate::file::{Fd, NamedPipe, NodeFile};
use crate::fs::{Body, Entry, Follow, Inode, Kind, Metadata, Node, PATH_MAX, Place};
use crate::memory::Pages;
use crate::{Errno, Result};

pub(super) const CWD: Fd = AT_FDCWD;

/// The descriptor that a path is relative to, and the path's address.
type At = (Fd, usize);

pub(super) fn follow_unless(no_follow: bool) -> Follow {
    if no_follow { Follow::No } else { Follow::Yes }
}

impl Call<'_> {
    /// What a descriptor, or the working directory, refers to.
    pub(super) fn place(&self, fd: Fd) -> Result<Rc<Place>> {
        match fd {
            CWD => Ok(self.process.cwd.borrow().clone()),
            _ => Ok(self.file(fd)?.kind::<NodeFile>().ok_or(Errno::ENOTDIR)?.place.clone()),
        }
    }

    pub(super) fn path(&self, address: usize) -> Result<Vec<u8>> {
        self.space.read_string(address, PATH_MAX)
    }

    fn origin(&self, at: Fd, path: &[u8]) -> Result<Rc<Place>> {
        self.place(if path.starts_with(b"/") { CWD } else { at })
    }

    /// What a path names. `flags` may have `AT_SYMLINK_NOFOLLOW` and `AT_EMPTY_PATH`.
    pub(super) fn find(&self, at: Fd, path: usize, flags: u32) -> Result<Rc<Place>> {
        self.resolve(at, &self.path(path)?, flags)
    }

    pub(super) fn resolve(&self, at: Fd, path: &[u8], flags: u32) -> Result<Rc<Place>> {
        let origin = self.origin(at, path)?;
        if path.is_empty() && flags & AT_EMPTY_PATH != 0 {
            return Ok(origin);
        }
        self.kernel.tree.find(&origin, path, follow_unless(flags & AT_SYMLINK_NOFOLLOW != 0))
    }

    /// As [`Self::find`], but an empty path may stand for a descriptor of any kind.
    pub(super) fn metadata(&self, at: Fd, path: usize, flags: u32) -> Result<Metadata> {
        let path = self.path(path)?;
        if path.is_empty() && flags & AT_EMPTY_PATH != 0 && at != CWD {
            return Ok(self.file(at)?.file.metadata());
        }
        Ok(self.resolve(at, &path, flags)?.node.metadata())
    }

    pub(super) fn entry(&self, (at, path): At, follow: Follow) -> Result<Entry> {
        self.walk(at, &self.path(path)?, follow)
    }

    fn walk(&self, at: Fd, path: &[u8], follow: Follow) -> Result<Entry> {
        self.kernel.tree.walk(&self.origin(at, path)?, path, follow)
    }

    /// Makes the file that names a Unix socket.
    pub(super) fn make_socket(&self, path: &[u8]) -> Result<Rc<Place>> {
        self.create(&self.walk(CWD, path, Follow::No)?, Body::Socket, self.permissions(0o777))
    }

    /// Makes a file under the name of `entry`.
    pub(super) fn create(&self, entry: &Entry, body: Body, permissions: u32) -> Result<Rc<Place>> {
        let directory = vacant(entry)?;
        let inode = directory.sibling(body, permissions);
        let place = entry.directory.child(&entry.name, Node::Memory(inode.clone()))?;
        directory.link(&entry.name, inode).and(Ok(place))
    }

    pub(super) fn permissions(&self, mode: u32) -> u32 {
        mode & 0o7777 & !self.process.umask.get()
    }

    pub(super) fn empty_file(&self) -> Body {
        Body::File(Pages::new(self.kernel.physical.clone(), 0))
    }
}

/// The directory in which `entry` can be made.
fn vacant(entry: &Entry) -> Result<&Rc<Inode>> {
    if entry.found.is_some() { Err(Errno::EEXIST) } else { entry.directory.node.writable() }
}

/// The directory in which `entry` can be removed or replaced.
fn changeable(entry: &Entry) -> Result<&Rc<Inode>> {
    if entry.is_fixed() { Err(Errno::EBUSY) } else { entry.directory.node.writable() }
}

pub(super) fn make_node(c: &Call, at: Fd, path: usize, mode: u32) -> Result<()> {
    let body = match mode & S_IFMT {
        0 | S_IFREG => c.empty_file(),
        S_IFIFO => Body::Pipe(NamedPipe::default()),
        S_IFSOCK => Body::Socket,
        _ => return Err(Errno::EPERM),
    };
    c.create(&c.entry((at, path), Follow::No)?, body, c.permissions(mode)).map(drop)
}

pub(super) fn make_directory(c: &Call, at: Fd, path: usize, mode: u32) -> Result<()> {
    c.create(&c.entry((at, path), Follow::No)?, Body::directory(), c.permissions(mode)).map(drop)
}

pub(super) fn make_symlink(c: &Call, target: usize, at: Fd, path: usize) -> Result<()> {
    let target = Some(c.path(target)?).filter(|target| !target.is_empty()).ok_or(Errno::ENOENT)?;
    c.create(&c.entry((at, path), Follow::No)?, Body::Symlink(target), 0o777).map(drop)
}

pub(super) fn link(c: &Call, (at, old): At, new: At, flags: u32) -> Result<()> {
    only(flags, AT_SYMLINK_FOLLOW | AT_EMPTY_PATH)?;
    let no_follow = if flags & AT_SYMLINK_FOLLOW == 0 { AT_SYMLINK_NOFOLLOW } else { 0 };
    let (old, new) = (c.find(at, old, flags | no_follow)?, c.entry(new, Follow::No)?);
    let directory = vacant(&new)?;
    if old.node.metadata().kind == Kind::Directory {
        return Err(Errno::EPERM);
    }
    directory.link(&new.name, old.node.writable().or(Err(Errno::EXDEV))?.clone())
}

pub(super) fn unlink(c: &Call, at: Fd, path: usize, flags: u32) -> Result<()> {
    let directory = only(flags, AT_REMOVEDIR)? != 0;
    let entry = c.entry((at, path), Follow::No)?;
    changeable(&entry)?.unlink(&entry.name, directory)
}

pub(super) fn rename(c: &Call, old: At, new: At, flags: u32) -> Result<()> {
    let keep = only(flags, RENAME_NOREPLACE)? != 0;
    let (old, new) = (c.entry(old, Follow::No)?, c.entry(new, Follow::No)?);
    if old.directory.node.metadata().volume != new.directory.node.metadata().volume {
        return Err(Errno::EXDEV);
    }
    let to = if keep { vacant(&new)? } else { changeable(&new)? };
    changeable(&old)?.rename(&old.name, to, &new.name)
}

pub(super) fn change_directory(c: &Call, place: Rc<Place>) -> Result<()> {
    let place = c.kernel.tree.find(&place, b".", Follow::Yes)?;
    c.process.cwd.replace(place);
    Ok(())
}

pub(super) fn working_directory(c: &Call, buffer: usize, len: usize) -> Result<usize> {
    let cwd = c.place(CWD)?;
    let mut path = cwd.path();
    path.push(0);
    match path.len() {
        _ if cwd.node.metadata().links == 0 => Err(Errno::ENOENT),
        needed if needed > len => Err(Errno::ERANGE),
        needed => c.space.write_bytes(buffer, &path).and(Ok(needed)),
    }
}
