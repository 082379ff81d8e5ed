//! `inotify`: a queue of the changes to chosen files.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::*;
use zerocopy::IntoBytes;

use super::{Kind, Metadata, Node};
use crate::file::{File, READABLE};
use crate::transfer::Sink;
use crate::wait::Waiters;
use crate::{Errno, Result};

const MAX_WATCHES: usize = 8192;
const MAX_EVENTS: usize = 4096;

/// The size of an `inotify_event`, to a multiple of which its name is padded.
const HEADER: usize = 16;

#[derive(Clone, Copy)]
struct Watch {
    id: i32,
    mask: u32,
}

#[derive(Default)]
pub struct Watcher {
    /// By volume and number.
    watches: RefCell<BTreeMap<(u32, u64), Watch>>,
    last_id: Cell<i32>,
    events: RefCell<VecDeque<Vec<u8>>>,
    waiters: Waiters,
}

impl Watcher {
    /// A file that is not in memory never changes, so has a watch and no events.
    pub fn add(self: &Rc<Self>, node: &Node, mask: u32) -> Result<i32> {
        let (Metadata { volume, number, kind, .. }, has) = (node.metadata(), |bit| mask & bit != 0);
        let mut watches = self.watches.borrow_mut();
        let watch = match watches.get(&(volume, number)) {
            _ if !has(IN_ALL_EVENTS) => return Err(Errno::EINVAL),
            _ if has(IN_ONLYDIR) && kind != Kind::Directory => return Err(Errno::ENOTDIR),
            Some(_) if has(IN_MASK_CREATE) => return Err(Errno::EEXIST),
            Some(&old) if has(IN_MASK_ADD) => Watch { mask: old.mask | mask, ..old },
            Some(&old) => Watch { mask, ..old },
            None if watches.len() == MAX_WATCHES => return Err(Errno::ENOSPC),
            None => {
                self.last_id.set(self.last_id.get().checked_add(1).ok_or(Errno::ENOSPC)?);
                Watch { id: self.last_id.get(), mask }
            }
        };
        watches.insert((volume, number), watch);
        if let Ok(inode) = node.writable() {
            inode.enlist(self);
        }
        Ok(watch.id)
    }

    pub fn remove(&self, id: i32) -> Result<()> {
        let mut watches = self.watches.borrow_mut();
        watches.extract_if(.., |_, watch| watch.id == id).next().ok_or(Errno::EINVAL)?;
        self.push(id, IN_IGNORED, 0, b"");
        Ok(())
    }

    /// Takes news of `file`, or of the entry `name` in it.
    pub(super) fn tell(&self, file: (u32, u64), event: u32, cookie: u32, name: &[u8]) {
        let mut watches = self.watches.borrow_mut();
        let Some(&Watch { id, mask }) = watches.get(&file) else { return };
        let is_wanted = mask & event & IN_ALL_EVENTS != 0;
        if is_wanted {
            self.push(id, event, cookie, name);
        }
        if event == IN_DELETE_SELF || is_wanted && mask & IN_ONESHOT != 0 {
            watches.remove(&file);
            self.push(id, IN_IGNORED, 0, b"");
        }
    }

    fn push(&self, id: i32, event: u32, cookie: u32, name: &[u8]) {
        let mut events = self.events.borrow_mut();
        let (id, event, cookie, name) = match events.len() {
            ..MAX_EVENTS => (id, event, cookie, name),
            _ => (-1, IN_Q_OVERFLOW, 0, &[][..]),
        };
        let len = if name.is_empty() { 0 } else { (name.len() + 1).next_multiple_of(HEADER) };
        let mut record = [[id as u32, event, cookie, len as u32].as_bytes(), name].concat();
        record.resize(HEADER + len, 0);
        // Repeats are merged, which also keeps an overflow to one event.
        if events.back() != Some(&record) {
            events.push_back(record);
            self.waiters.notify();
        }
    }
}

impl File for Rc<Watcher> {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        let mut events = self.events.borrow_mut();
        if events.front().ok_or(Errno::EAGAIN)?.len() > to.room() {
            return Err(Errno::EINVAL);
        }
        while let Some(record) = events.front().filter(|record| record.len() <= to.room()) {
            to.put(record)?;
            events.pop_front();
        }
        Ok(())
    }

    fn readiness(&self) -> u32 {
        if self.events.borrow().is_empty() { 0 } else { READABLE }
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(&self.waiters)
    }

    fn unread(&self) -> Result<usize> {
        Ok(self.events.borrow().iter().map(Vec::len).sum())
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Anonymous, self)
    }
}
