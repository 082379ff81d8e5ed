//! Files and directories in memory. Their data counts towards the function's memory size.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::*;

use super::{Kind, Listed, Metadata, Watcher};
use crate::clock::Clock;
use crate::file::NamedPipe;
use crate::memory::{PAGE_SIZE, Pages};
use crate::{Errno, Result};

/// What all volumes in memory share.
pub struct Store {
    clock: Rc<Clock>,
    next_number: Cell<u64>,
    /// The names that may still be made. They live on the kernel's heap, which is small.
    free_names: Cell<usize>,
    /// Those who watch any of its files.
    watchers: RefCell<Vec<Weak<Watcher>>>,
}

impl Store {
    pub fn new(clock: Rc<Clock>, max_names: usize) -> Rc<Self> {
        Rc::new(Self {
            clock,
            next_number: Cell::new(1),
            free_names: Cell::new(max_names),
            watchers: RefCell::default(),
        })
    }

    fn number(&self) -> u64 {
        self.next_number.replace(self.next_number.get() + 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    Null,
    Zero,
    Full,
    Random,
    Urandom,
}

pub enum Body {
    File(Rc<Pages>),
    Directory(RefCell<Directory>),
    Symlink(Vec<u8>),
    Device(Device),
    Pipe(NamedPipe),
    /// The name of a Unix socket.
    Socket,
}

impl Body {
    pub fn directory() -> Self {
        Self::Directory(RefCell::default())
    }
}

/// Entries by name, and by age so that a listing survives changes made while it is read.
#[derive(Default)]
pub struct Directory {
    parent: Weak<Inode>,
    by_name: BTreeMap<Rc<[u8]>, usize>,
    by_age: BTreeMap<usize, (Rc<[u8]>, Rc<Inode>)>,
}

pub struct Inode {
    store: Rc<Store>,
    pub body: Body,
    metadata: Cell<Metadata>,
}

impl Inode {
    /// The root of a new volume.
    pub fn root(store: &Rc<Store>, volume: u32, permissions: u32) -> Rc<Self> {
        let root = Self::new(store, volume, Body::directory(), permissions);
        root.change(|metadata| (metadata.links, metadata.owned) = (2, false));
        root
    }

    /// A new inode on this one's volume, with no name yet.
    pub fn sibling(&self, body: Body, permissions: u32) -> Rc<Self> {
        Self::new(&self.store, self.metadata.get().volume, body, permissions)
    }

    fn new(store: &Rc<Store>, volume: u32, body: Body, permissions: u32) -> Rc<Self> {
        let (kind, device) = match body {
            Body::File(_) => (Kind::File, (0, 0)),
            Body::Directory(_) => (Kind::Directory, (0, 0)),
            Body::Symlink(_) => (Kind::Symlink, (0, 0)),
            Body::Device(Device::Null) => (Kind::Device, (1, 3)),
            Body::Device(Device::Zero) => (Kind::Device, (1, 5)),
            Body::Device(Device::Full) => (Kind::Device, (1, 7)),
            Body::Device(Device::Random) => (Kind::Device, (1, 8)),
            Body::Device(Device::Urandom) => (Kind::Device, (1, 9)),
            Body::Pipe(_) => (Kind::Pipe, (0, 0)),
            Body::Socket => (Kind::Socket, (0, 0)),
        };
        let now = store.clock.unix() as i64;
        let metadata = Cell::new(Metadata {
            volume,
            number: store.number(),
            kind,
            permissions,
            links: 0,
            owned: true,
            size: 0,
            stored: 0,
            device,
            accessed: now,
            modified: now,
            changed: now,
        });
        Rc::new(Self { store: store.clone(), body, metadata })
    }

    pub fn metadata(&self) -> Metadata {
        let (size, stored) = match &self.body {
            Body::File(pages) => (pages.len(), pages.resident() * PAGE_SIZE),
            Body::Directory(_) => (PAGE_SIZE, 0),
            Body::Symlink(target) => (target.len(), 0),
            Body::Device(_) | Body::Pipe(_) | Body::Socket => (0, 0),
        };
        Metadata { size, stored, ..self.metadata.get() }
    }

    /// Applies a change of metadata, which finds the present time in `changed`.
    pub fn change(&self, change: impl FnOnce(&mut Metadata)) {
        let mut metadata =
            Metadata { changed: self.store.clock.unix() as i64, ..self.metadata.get() };
        change(&mut metadata);
        self.metadata.set(metadata);
    }

    pub fn mark_modified(&self) {
        self.change(|metadata| metadata.modified = metadata.changed);
    }

    pub(super) fn enlist(&self, watcher: &Rc<Watcher>) {
        let mut watchers = self.store.watchers.borrow_mut();
        watchers.retain(|other| other.strong_count() > 0 && other.as_ptr() != Rc::as_ptr(watcher));
        watchers.push(Rc::downgrade(watcher));
    }

    /// Tells those who watch this file of an event of its own, or of its entry `name`.
    pub(super) fn announce(&self, event: u32, cookie: u32, name: &[u8]) {
        for watcher in self.store.watchers.borrow().iter().filter_map(Weak::upgrade) {
            let Metadata { volume, number, .. } = self.metadata.get();
            watcher.tell((volume, number), event, cookie, name);
        }
    }

    /// `event`, marked if it is about a directory.
    pub(super) fn event(&self, event: u32) -> u32 {
        if self.directory().is_ok() { event | IN_ISDIR } else { event }
    }

    fn directory(&self) -> Result<&RefCell<Directory>> {
        match &self.body {
            Body::Directory(directory) => Ok(directory),
            _ => Err(Errno::ENOTDIR),
        }
    }

    fn writable_directory(&self) -> Result<&RefCell<Directory>> {
        let (directory, metadata) = (self.directory()?, self.metadata.get());
        match metadata.links {
            0 => Err(Errno::ENOENT),
            _ if !metadata.allows(W_OK | X_OK) => Err(Errno::EACCES),
            _ => Ok(directory),
        }
    }

    pub fn lookup(&self, name: &[u8]) -> Result<Rc<Self>> {
        let directory = self.directory()?.borrow();
        let age = directory.by_name.get(name).ok_or(Errno::ENOENT)?;
        Ok(directory.by_age[age].1.clone())
    }

    /// The first entry at or after `cursor`, and the cursor that follows it.
    pub fn entry(self: &Rc<Self>, cursor: usize) -> Result<Option<Listed<Rc<Self>>>> {
        let directory = self.directory()?.borrow();
        Ok(match cursor {
            0 => Some((b".".into(), self.clone(), 1)),
            1 => Some((b"..".into(), directory.parent.upgrade().unwrap_or(self.clone()), 2)),
            _ => (directory.by_age.range(cursor..).next())
                .map(|(age, (name, inode))| (name.to_vec(), inode.clone(), age + 1)),
        })
    }

    /// Gives `inode` a name in this directory.
    pub fn link(self: &Rc<Self>, name: &[u8], inode: Rc<Self>) -> Result<()> {
        let event = inode.event(IN_CREATE);
        self.attach(name, inode).map(|()| self.announce(event, 0, name))
    }

    fn attach(self: &Rc<Self>, name: &[u8], inode: Rc<Self>) -> Result<()> {
        if self.writable_directory()?.borrow().by_name.contains_key(name) {
            return Err(Errno::EEXIST);
        }
        if inode.metadata.get().volume != self.metadata.get().volume {
            return Err(Errno::EXDEV);
        }
        let free_names = &self.store.free_names;
        free_names.set(free_names.get().checked_sub(1).ok_or(Errno::ENOSPC)?);
        if let Ok(child) = inode.directory() {
            child.borrow_mut().parent = Rc::downgrade(self);
        }
        self.count_links(&inode, 1);
        let mut directory = self.directory()?.borrow_mut();
        let (name, age) = (Rc::<[u8]>::from(name), self.store.number() as usize + 2);
        directory.by_name.insert(name.clone(), age);
        directory.by_age.insert(age, (name, inode));
        Ok(())
    }

    /// Removes a name, which must be of an empty directory or, if not `directory`, of none.
    pub fn unlink(&self, name: &[u8], directory: bool) -> Result<()> {
        self.remove(name, directory).map(|inode| self.announce(inode.event(IN_DELETE), 0, name))
    }

    fn remove(&self, name: &[u8], directory: bool) -> Result<Rc<Self>> {
        self.writable_directory()?;
        let inode = self.lookup(name)?;
        match (inode.directory(), directory) {
            (Ok(_), false) => Err(Errno::EISDIR),
            (Err(error), true) => Err(error),
            (Ok(child), true) if !child.borrow().by_name.is_empty() => Err(Errno::ENOTEMPTY),
            _ => self.detach(name),
        }?;
        let is_gone = inode.metadata.get().links == 0;
        inode.announce(if is_gone { IN_DELETE_SELF } else { IN_ATTRIB }, 0, b"");
        Ok(inode)
    }

    pub fn rename(&self, name: &[u8], to: &Rc<Self>, new_name: &[u8]) -> Result<()> {
        let inode = self.lookup(name)?;
        if to.metadata.get().volume != self.metadata.get().volume {
            return Err(Errno::EXDEV);
        }
        self.writable_directory()?;
        to.writable_directory()?;
        let parent = |child: &Rc<Self>| child.directory().ok()?.borrow().parent.upgrade();
        if core::iter::successors(Some(to.clone()), parent).any(|up| Rc::ptr_eq(&up, &inode)) {
            return Err(Errno::EINVAL);
        }
        match to.lookup(new_name) {
            Ok(existing) if Rc::ptr_eq(&existing, &inode) => return Ok(()),
            Ok(_) => drop(to.remove(new_name, inode.directory().is_ok())?),
            Err(_) => {}
        }
        self.detach(name)?;
        to.attach(new_name, inode.clone())?;
        let cookie = self.store.number() as u32;
        self.announce(inode.event(IN_MOVED_FROM), cookie, name);
        to.announce(inode.event(IN_MOVED_TO), cookie, new_name);
        inode.announce(IN_MOVE_SELF, 0, b"");
        Ok(())
    }

    fn detach(&self, name: &[u8]) -> Result<()> {
        let mut directory = self.directory()?.borrow_mut();
        let age = directory.by_name.remove(name);
        let (_, inode) = age.and_then(|age| directory.by_age.remove(&age)).ok_or(Errno::ENOENT)?;
        self.store.free_names.update(|free| free + 1);
        self.count_links(&inode, -1);
        Ok(())
    }

    /// Accounts for `child` gaining or losing a name here. A directory brings `.` and `..`.
    fn count_links(&self, child: &Self, step: i32) {
        let dots = if child.directory().is_ok() { step } else { 0 };
        child.change(|metadata| metadata.links = metadata.links.wrapping_add_signed(step + dots));
        self.change(|metadata| {
            metadata.links = metadata.links.wrapping_add_signed(dots);
            metadata.modified = metadata.changed;
        });
    }
}
