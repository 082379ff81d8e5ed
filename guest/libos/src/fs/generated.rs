//! Files whose contents are worked out when they are asked for, as those of `/proc` are.

use alloc::boxed::Box;
use alloc::rc::Rc;
use alloc::string::String;
use alloc::vec::Vec;
use core::any::Any;
use core::cell::RefCell;

use super::{Kind, Listed, Metadata, Node, Place};
use crate::transfer::Sink;
use crate::{Errno, Result};

/// The volume of all such files.
const VOLUME: u32 = u32::MAX;

pub enum Generated {
    Directory(Box<dyn Fn() -> Vec<(String, Node)>>),
    /// Its maker, and what that made when the file was last read from its start.
    File(Box<dyn Fn() -> Vec<u8>>, RefCell<Vec<u8>>),
    /// Its text, and where it leads if that is not where the text says.
    Link(Vec<u8>, Option<Rc<Place>>),
    /// An open file that has no name, reached through a link to its descriptor.
    Open(Metadata, Rc<dyn Any>),
}

impl Generated {
    pub fn directory(list: impl Fn() -> Vec<(String, Node)> + 'static) -> Node {
        Self::Directory(Box::new(list)).into()
    }

    pub fn file<T: Into<Vec<u8>>>(make: impl Fn() -> T + 'static) -> Node {
        Self::File(Box::new(move || make().into()), RefCell::default()).into()
    }

    pub(super) fn metadata(&self) -> Metadata {
        let (kind, permissions) = match self {
            Self::Directory(_) => (Kind::Directory, 0o555),
            Self::File(..) => (Kind::File, 0o444),
            Self::Link(..) => (Kind::Symlink, 0o777),
            Self::Open(metadata, _) => return *metadata,
        };
        Metadata { volume: VOLUME, permissions, ..Metadata::unnamed(kind, self) }
    }

    fn list(&self) -> Result<Vec<(String, Node)>> {
        if let Self::Directory(list) = self { Ok(list()) } else { Err(Errno::ENOTDIR) }
    }

    pub(super) fn lookup(&self, name: &[u8]) -> Result<Node> {
        let found = self.list()?.into_iter().find(|(other, _)| other.as_bytes() == name);
        found.map(|(_, node)| node).ok_or(Errno::ENOENT)
    }

    /// Names that are numbers are their own cursors, so that closing a descriptor while reading
    /// a list of them, as programs do before `exec`, skips none.
    pub(super) fn entry(&self, cursor: usize) -> Result<Option<Listed<Metadata>>> {
        const NUMBERS: usize = 1 << 16;
        let dots = [".", ".."].map(|name| (name.into(), self.metadata()));
        let named = self.list()?.into_iter().map(|(name, node)| (name, node.metadata()));
        let listed = dots.into_iter().chain(named).enumerate().map(|(index, (name, metadata))| {
            let own = name.parse().map_or(index, |number: usize| NUMBERS + number);
            (name.into_bytes(), metadata, own + 1)
        });
        Ok(listed.filter(|&(_, _, next)| next > cursor).min_by_key(|&(_, _, next)| next))
    }

    pub(super) fn read(&self, offset: usize, to: &mut dyn Sink) -> Result<()> {
        let Self::File(make, contents) = self else { return Err(Errno::EINVAL) };
        if offset == 0 || contents.borrow().is_empty() {
            contents.replace(make());
        }
        let contents = contents.borrow();
        let rest = contents.get(offset..).unwrap_or_default();
        to.put(&rest[..rest.len().min(to.room())])
    }
}

impl From<Generated> for Node {
    fn from(generated: Generated) -> Self {
        Self::Generated(Rc::new(generated))
    }
}
