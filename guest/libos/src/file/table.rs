//! A process's descriptors.

use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::RangeInclusive;

use super::OpenFile;
use crate::{Errno, Result};

pub type Fd = i32;

#[derive(Clone)]
struct Descriptor {
    open: Rc<OpenFile>,
    close_on_exec: bool,
}

#[derive(Clone)]
pub struct Descriptors {
    slots: RefCell<Vec<Option<Descriptor>>>,
    /// `RLIMIT_NOFILE`.
    pub limit: Cell<usize>,
}

impl Descriptors {
    /// The most descriptors in one process, which is Lambda's limit.
    pub const MAX: usize = 1024;

    pub fn new() -> Self {
        Self { slots: RefCell::default(), limit: Cell::new(Self::MAX) }
    }

    pub fn get(&self, fd: Fd) -> Result<Rc<OpenFile>> {
        self.with(fd, |descriptor| descriptor.open.clone())
    }

    pub fn closes_on_exec(&self, fd: Fd) -> Result<bool> {
        self.with(fd, |descriptor| descriptor.close_on_exec)
    }

    pub fn set_close_on_exec(&self, fd: Fd, on: bool) -> Result<()> {
        self.with(fd, |descriptor| descriptor.close_on_exec = on)
    }

    /// The lowest free descriptor that is at least `floor`.
    pub fn lowest_free(&self, floor: usize) -> Result<Fd> {
        let slots = self.slots.borrow();
        let free = (floor..self.limit.get()).find(|&fd| slots.get(fd).is_none_or(Option::is_none));
        free.map(|fd| fd as Fd).ok_or(Errno::EMFILE)
    }

    pub fn add(&self, open: Rc<OpenFile>, close_on_exec: bool) -> Result<Fd> {
        self.set(self.lowest_free(0)?, open, close_on_exec)
    }

    /// Makes `fd` refer to `open`, closing what it referred to.
    pub fn set(&self, fd: Fd, open: Rc<OpenFile>, close_on_exec: bool) -> Result<Fd> {
        let index = usize::try_from(fd).ok().filter(|&index| index < self.limit.get());
        let index = index.ok_or(Errno::EBADF)?;
        let mut slots = self.slots.borrow_mut();
        if slots.len() <= index {
            slots.resize(index + 1, None);
        }
        slots[index] = Some(Descriptor { open, close_on_exec });
        Ok(fd)
    }

    /// Gives what `fd` referred to.
    pub fn close(&self, fd: Fd) -> Result<Rc<OpenFile>> {
        let mut slots = self.slots.borrow_mut();
        slots.get_mut(fd as usize).and_then(Option::take).map(|it| it.open).ok_or(Errno::EBADF)
    }

    /// Closes each descriptor for whose close-on-exec flag `chosen` holds.
    pub fn close_all(&self, chosen: impl Fn(bool) -> bool) -> Vec<Rc<OpenFile>> {
        let mut slots = self.slots.borrow_mut();
        let closed =
            slots.iter_mut().filter_map(|slot| slot.take_if(|it| chosen(it.close_on_exec)));
        closed.map(|descriptor| descriptor.open).collect()
    }

    /// The open descriptors in `range`.
    pub fn within(&self, range: RangeInclusive<usize>) -> Vec<Fd> {
        let slots = self.slots.borrow();
        let open = slots.iter().enumerate().filter(|(fd, s)| s.is_some() && range.contains(fd));
        open.map(|(fd, _)| fd as Fd).collect()
    }

    fn with<T>(&self, fd: Fd, action: impl FnOnce(&mut Descriptor) -> T) -> Result<T> {
        let mut slots = self.slots.borrow_mut();
        slots.get_mut(fd as usize).and_then(Option::as_mut).map(action).ok_or(Errno::EBADF)
    }
}
