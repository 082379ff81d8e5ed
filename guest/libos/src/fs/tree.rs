//! Mounts, and the walk from a path to a node.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::RefCell;

use linux_raw_sys::general::{IN_MODIFY, X_OK};
use quickmatch_abi::frame;

use super::tmpfs::Store;
use super::{Body, Device, Generated, Inode, Kind, NAME_MAX, Node, PATH_MAX, erofs};
use crate::clock::Clock;
use crate::machine::Image;
use crate::transfer::Source;
use crate::{Errno, Result};

/// The most symbolic links that one walk follows, which is Linux's limit.
const MAX_LINKS: u32 = 40;

const DEVICES: [(&str, Device); 5] = [
    ("null", Device::Null),
    ("zero", Device::Zero),
    ("full", Device::Full),
    ("random", Device::Random),
    ("urandom", Device::Urandom),
];

const DEVICE_LINKS: [(&str, &str); 4] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
];

/// A node, and the way by which it was reached.
pub struct Place {
    pub node: Node,
    parent: Option<(Rc<Place>, Vec<u8>)>,
    /// The length of its path, which bounds the chain of parents.
    path_len: usize,
}

impl Place {
    /// The root, or a node that no path leads to.
    pub fn detached(node: Node) -> Rc<Self> {
        Rc::new(Self { node, parent: None, path_len: 0 })
    }

    pub fn child(self: &Rc<Self>, name: &[u8], node: Node) -> Result<Rc<Self>> {
        let path_len = self.path_len + 1 + name.len();
        if path_len >= PATH_MAX {
            return Err(Errno::ENAMETOOLONG);
        }
        Ok(Rc::new(Self { node, parent: Some((self.clone(), name.into())), path_len }))
    }

    /// Tells of an `inotify` event those who watch the file or its directory.
    pub fn announce(&self, event: u32) {
        let Ok(inode) = self.node.writable() else { return };
        if let Some((parent, name)) = &self.parent
            && let Ok(directory) = parent.node.writable()
        {
            directory.announce(inode.event(event), 0, name);
        }
        inode.announce(inode.event(event), 0, b"");
    }

    pub fn write(&self, offset: usize, from: &mut dyn Source) -> Result<()> {
        self.node.write(offset, from).map(|()| self.announce(IN_MODIFY))
    }

    pub fn resize(&self, len: usize) -> Result<()> {
        self.node.resize(len).map(|()| self.announce(IN_MODIFY))
    }

    /// Its absolute path, as it was when it was reached.
    pub fn path(&self) -> Vec<u8> {
        let mut path = alloc::vec![b'/'; self.path_len.max(1)];
        let mut place = self;
        while let Some((parent, name)) = &place.parent {
            path[parent.path_len + 1..place.path_len].copy_from_slice(name);
            place = parent;
        }
        path
    }
}

/// Whether a walk follows a symbolic link at its end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Follow {
    Yes,
    No,
}

/// The end of a walk: a name in a directory, which need not exist.
pub struct Entry {
    pub directory: Rc<Place>,
    pub name: Vec<u8>,
    pub found: Option<Rc<Place>>,
}

impl Entry {
    /// Whether the name is one that cannot be made, moved or removed.
    pub fn is_fixed(&self) -> bool {
        let volume = |place: &Place| place.node.metadata().volume;
        matches!(&self.name[..], b"." | b"..")
            || self.found.as_ref().is_some_and(|found| volume(found) != volume(&self.directory))
    }
}

struct Mount {
    /// The volume and number of the directory in which it appears.
    directory: (u32, u64),
    name: Vec<u8>,
    root: Node,
}

pub struct Tree {
    pub root: Rc<Place>,
    mounts: RefCell<Vec<Mount>>,
}

impl Tree {
    /// Makes `mounts` of `images`, the first at the root, and adds `/tmp` and `/dev`. At most
    /// `max_names` files and directories can be made.
    pub fn new(
        images: &[Image],
        mounts: &[frame::Mount],
        clock: Rc<Clock>,
        max_names: usize,
    ) -> Result<Self> {
        let open = |mount: &frame::Mount, volume| {
            let image = images.get(usize::from(mount.image)).ok_or(Errno::ENODEV)?;
            let root = Node::Image(erofs::Inode::root(image.bytes, image.first, volume)?);
            if mount.folder.is_empty() { Ok(root) } else { root.lookup(mount.folder.as_bytes()) }
        };
        let (first, others) = mounts.split_first().ok_or(Errno::ENODEV)?;
        let tree = Self { root: Place::detached(open(first, 1)?), mounts: RefCell::default() };
        for mount in others {
            tree.mount(mount.at, open(mount, tree.next_volume())?)?;
        }

        let store = Store::new(clock, max_names);
        let in_memory = |path| -> Result<Rc<Inode>> {
            let root = Inode::root(&store, tree.next_volume(), 0o1777);
            tree.mount(path, Node::Memory(root.clone())).and(Ok(root))
        };
        in_memory("/tmp")?;
        let dev = in_memory("/dev")?;
        let devices = DEVICES.map(|(name, device)| (name, Body::Device(device), 0o666));
        let links = DEVICE_LINKS.map(|(name, target)| (name, Body::Symlink(target.into()), 0o777));
        let shared = [("shm", Body::directory(), 0o1777)];
        for (name, body, permissions) in devices.into_iter().chain(links).chain(shared) {
            dev.link(name.as_bytes(), dev.sibling(body, permissions))?;
        }
        dev.change(|metadata| metadata.permissions = 0o755);
        Ok(tree)
    }

    fn next_volume(&self) -> u32 {
        self.mounts.borrow().len() as u32 + 2
    }

    pub fn mount(&self, path: &str, root: Node) -> Result<()> {
        let Entry { directory, name, .. } = self.walk(&self.root, path.as_bytes(), Follow::No)?;
        let metadata = directory.node.metadata();
        let directory = (metadata.volume, metadata.number);
        self.mounts.borrow_mut().push(Mount { directory, name, root });
        Ok(())
    }

    /// The node that `path` names, starting from `from` if it is relative.
    pub fn find(&self, from: &Rc<Place>, path: &[u8], follow: Follow) -> Result<Rc<Place>> {
        let follow = if path.ends_with(b"/") { Follow::Yes } else { follow };
        self.walk(from, path, follow)?.found.ok_or(Errno::ENOENT)
    }

    /// Walks to the last name of `path`, which may be missing.
    pub fn walk(&self, from: &Rc<Place>, path: &[u8], follow: Follow) -> Result<Entry> {
        self.walk_within(from, path, follow, &mut { MAX_LINKS })
    }

    fn walk_within(
        &self,
        from: &Rc<Place>,
        path: &[u8],
        follow: Follow,
        links_left: &mut u32,
    ) -> Result<Entry> {
        let mut directory = match path.first() {
            None => return Err(Errno::ENOENT),
            Some(b'/') => self.root.clone(),
            Some(_) => from.clone(),
        };
        let mut names = path.split(|&byte| byte == b'/').filter(|name| !name.is_empty());
        let mut name = names.next().unwrap_or(b".");
        for next in names {
            let entry = self.step(directory, name, Follow::Yes, links_left)?;
            (directory, name) = (entry.found.ok_or(Errno::ENOENT)?, next);
        }
        let entry = self.step(directory, name, follow, links_left)?;
        match &entry.found {
            Some(end) if path.ends_with(b"/") && end.node.metadata().kind != Kind::Directory => {
                Err(Errno::ENOTDIR)
            }
            _ => Ok(entry),
        }
    }

    fn step(
        &self,
        directory: Rc<Place>,
        name: &[u8],
        follow: Follow,
        links_left: &mut u32,
    ) -> Result<Entry> {
        let found = self.lookup(&directory, name)?;
        if let Some(Generated::Link(_, Some(place))) =
            found.as_ref().and_then(|it| it.node.generated())
            && follow == Follow::Yes
        {
            return Ok(Entry { directory, name: name.into(), found: Some(place.clone()) });
        }
        match found.as_ref().and_then(|found| found.node.target()) {
            Some(target) if follow == Follow::Yes => {
                *links_left = links_left.checked_sub(1).ok_or(Errno::ELOOP)?;
                self.walk_within(&directory, target, follow, links_left)
            }
            _ => Ok(Entry { directory, name: name.into(), found }),
        }
    }

    fn lookup(&self, directory: &Rc<Place>, name: &[u8]) -> Result<Option<Rc<Place>>> {
        let metadata = directory.node.metadata();
        match name {
            _ if metadata.kind != Kind::Directory => return Err(Errno::ENOTDIR),
            _ if metadata.owned && !metadata.allows(X_OK) => return Err(Errno::EACCES),
            _ if name.len() > NAME_MAX => return Err(Errno::ENAMETOOLONG),
            b"." => return Ok(Some(directory.clone())),
            b".." => {
                return Ok(Some(directory.parent.as_ref().map_or(directory, |p| &p.0).clone()));
            }
            _ => {}
        }
        let here = (metadata.volume, metadata.number);
        let node = match self.mounts.borrow().iter().find(|m| m.directory == here && m.name == name)
        {
            Some(mount) => mount.root.clone(),
            None => match directory.node.lookup(name) {
                Err(Errno::ENOENT) => return Ok(None),
                node => node?,
            },
        };
        directory.child(name, node).map(Some)
    }
}
