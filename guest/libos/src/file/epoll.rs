//! `epoll`. A wait scans the set, which a process's 1,024 descriptors keep short.

use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Fd, File, OpenFile, READABLE};
use crate::fs::{Kind, Metadata};
use crate::wait::{Waiters, Waker};
use crate::{Errno, Result};

/// The most files in one set.
const MAX_WATCHES: usize = 4096;

/// An `epoll_event`: what is wanted, or what happened.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub struct Interest {
    events: u32,
    data: u64,
}

struct Watch {
    fd: Fd,
    open: Weak<OpenFile>,
    /// Absent once a one-shot watch has fired.
    interest: Option<Interest>,
    /// The file's count of changes when it was last reported.
    reported: Option<u64>,
}

impl Watch {
    /// What there is to report, and the count of changes that it goes with.
    fn event(&self) -> Option<(Interest, u64)> {
        let (open, Interest { events, data }) = (self.open.upgrade()?, self.interest?);
        let changes = open.file.waiters()?.changes();
        if events & EPOLLET != 0 && self.reported == Some(changes) {
            return None;
        }
        let ready = open.file.readiness() & (events | EPOLLERR | EPOLLHUP);
        (ready != 0).then_some((Interest { events: ready, data }, changes))
    }
}

#[derive(Default)]
pub struct Epoll {
    watches: RefCell<Vec<Watch>>,
    waiters: Waiters,
    /// Whether another set watches this one. Sets nest one deep, so there can be no cycle.
    nested: Cell<bool>,
}

impl Epoll {
    pub fn add(&self, fd: Fd, open: &Rc<OpenFile>, interest: Interest) -> Result<()> {
        open.file.waiters().ok_or(Errno::EPERM)?;
        if self.position(fd, open).is_ok() {
            return Err(Errno::EEXIST);
        }
        if let Some(inner) = open.kind::<Self>() {
            if core::ptr::eq(inner, self) {
                return Err(Errno::EINVAL);
            }
            if self.nested.get() || inner.files().iter().any(|f| f.kind::<Self>().is_some()) {
                return Err(Errno::ELOOP);
            }
            inner.nested.set(true);
        }
        let mut watches = self.watches.borrow_mut();
        watches.retain(|watch| watch.open.strong_count() > 0);
        if watches.len() == MAX_WATCHES {
            return Err(Errno::ENOSPC);
        }
        let (open, interest) = (Rc::downgrade(open), Some(interest));
        watches.push(Watch { fd, open, interest, reported: None });
        self.waiters.notify();
        Ok(())
    }

    pub fn modify(&self, fd: Fd, open: &Rc<OpenFile>, interest: Interest) -> Result<()> {
        let index = self.position(fd, open)?;
        let watch = &mut self.watches.borrow_mut()[index];
        (watch.interest, watch.reported) = (Some(interest), None);
        self.waiters.notify();
        Ok(())
    }

    pub fn remove(&self, fd: Fd, open: &Rc<OpenFile>) -> Result<()> {
        let index = self.position(fd, open)?;
        self.watches.borrow_mut().remove(index);
        Ok(())
    }

    /// Takes up to `max` events.
    pub fn collect(&self, max: usize) -> Vec<Interest> {
        let mut watches = self.watches.borrow_mut();
        let (mut events, mut scanned) = (Vec::new(), 0);
        for watch in watches.iter_mut() {
            if events.len() == max {
                break;
            }
            scanned += 1;
            if let Some((event, changes)) = watch.event() {
                watch.reported = Some(changes);
                watch.interest.take_if(|interest| interest.events & EPOLLONESHOT != 0);
                events.push(event);
            }
        }
        // The next scan starts where this one stopped, so that no file starves.
        watches.rotate_left(scanned);
        events
    }

    fn files(&self) -> Vec<Rc<OpenFile>> {
        self.watches.borrow().iter().filter_map(|watch| watch.open.upgrade()).collect()
    }

    fn position(&self, fd: Fd, open: &Rc<OpenFile>) -> Result<usize> {
        let is_it = |watch: &Watch| watch.fd == fd && watch.open.as_ptr() == Rc::as_ptr(open);
        self.watches.borrow().iter().position(is_it).ok_or(Errno::ENOENT)
    }
}

impl File for Epoll {
    fn readiness(&self) -> u32 {
        if self.watches.borrow().iter().any(|watch| watch.event().is_some()) { READABLE } else { 0 }
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(&self.waiters)
    }

    fn subscribe(&self, waker: &Rc<Waker>) {
        self.waiters.subscribe(waker);
        self.files().iter().for_each(|open| open.file.subscribe(waker));
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Anonymous, self)
    }
}
