//! A file or directory, on either kind of volume.

use alloc::rc::Rc;

use super::{Body, Generated, Listed, Metadata, erofs, tmpfs};
use crate::memory::{Backing, Pages};
use crate::transfer::{Sink, Source};
use crate::{Errno, Result};

#[derive(Clone)]
pub enum Node {
    Image(erofs::Inode<'static>),
    Memory(Rc<tmpfs::Inode>),
    Generated(Rc<Generated>),
}

impl Node {
    pub fn metadata(&self) -> Metadata {
        match self {
            Self::Image(inode) => inode.metadata(),
            Self::Memory(inode) => inode.metadata(),
            Self::Generated(file) => file.metadata(),
        }
    }

    /// The inode, if it is one that can be changed.
    pub fn writable(&self) -> Result<&Rc<tmpfs::Inode>> {
        match self {
            Self::Image(_) | Self::Generated(_) => Err(Errno::EROFS),
            Self::Memory(inode) => Ok(inode),
        }
    }

    pub(super) fn lookup(&self, name: &[u8]) -> Result<Self> {
        match self {
            Self::Image(inode) => inode.lookup(name).map(Self::Image),
            Self::Memory(inode) => inode.lookup(name).map(Self::Memory),
            Self::Generated(directory) => directory.lookup(name),
        }
    }

    /// A directory's first entry at or after `cursor`, and the cursor that follows it.
    pub fn entry(&self, cursor: usize) -> Result<Option<Listed<Metadata>>> {
        Ok(match self {
            Self::Generated(directory) => directory.entry(cursor)?,
            Self::Image(inode) => inode
                .entry(cursor)?
                .map(|(name, child, next)| (name.into(), child.metadata(), next)),
            Self::Memory(inode) => {
                inode.entry(cursor)?.map(|(name, child, next)| (name, child.metadata(), next))
            }
        })
    }

    /// What a symbolic link points to.
    pub fn target(&self) -> Option<&[u8]> {
        match self {
            Self::Image(inode) => inode.target(),
            Self::Generated(file) => match &**file {
                Generated::Link(target, _) => Some(target),
                _ => None,
            },
            Self::Memory(inode) => match &inode.body {
                Body::Symlink(target) => Some(target),
                _ => None,
            },
        }
    }

    pub fn generated(&self) -> Option<&Generated> {
        if let Self::Generated(file) = self { Some(file) } else { None }
    }

    /// Reads a regular file.
    pub fn read(&self, offset: usize, to: &mut dyn Sink) -> Result<()> {
        match self {
            Self::Image(inode) => {
                let rest = inode.data.get(offset..).unwrap_or_default();
                to.put(&rest[..rest.len().min(to.room())])
            }
            Self::Memory(inode) => pages(inode)?.read(offset, to),
            Self::Generated(file) => file.read(offset, to),
        }
    }

    pub fn write(&self, offset: usize, from: &mut dyn Source) -> Result<()> {
        self.modify(|pages| pages.write(offset, from))
    }

    pub fn resize(&self, len: usize) -> Result<()> {
        self.modify(|pages| pages.resize(len))
    }

    fn modify(&self, modify: impl FnOnce(&Pages) -> Result<()>) -> Result<()> {
        let inode = self.writable()?;
        let pages = pages(inode)?;
        inode.mark_modified();
        modify(pages)
    }

    /// What a mapping of a regular file is made of.
    pub fn backing(&self) -> Result<Backing> {
        match self {
            Self::Image(inode) => Ok(inode.backing()),
            Self::Memory(inode) => Ok(Backing::Memory(pages(inode)?.clone())),
            Self::Generated(_) => Err(Errno::ENODEV),
        }
    }
}

fn pages(inode: &tmpfs::Inode) -> Result<&Rc<Pages>> {
    match &inode.body {
        Body::File(pages) => Ok(pages),
        Body::Directory(_) => Err(Errno::EISDIR),
        _ => Err(Errno::EINVAL),
    }
}
