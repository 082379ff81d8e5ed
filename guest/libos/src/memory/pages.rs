//! The sparse contents of a file that lives in memory.

use alloc::collections::BTreeMap;
use alloc::collections::btree_map::Entry;
use alloc::rc::Rc;
use core::cell::{Cell, RefCell};

use super::{PAGE_SIZE, Physical};
use crate::machine::Frame;
use crate::transfer::{Sink, Source};
use crate::{Errno, Result};

/// Files leave this many frames free, so that a program outlives a full `/tmp`.
const RESERVE: usize = 1024;

pub struct Pages {
    physical: Rc<Physical>,
    frames: RefCell<BTreeMap<usize, Frame>>,
    len: Cell<usize>,
}

impl Pages {
    /// The largest size of a file.
    pub const MAX_LEN: usize = 1 << 44;

    pub fn new(physical: Rc<Physical>, len: usize) -> Rc<Self> {
        Rc::new(Self { physical, frames: RefCell::default(), len: Cell::new(len) })
    }

    pub fn len(&self) -> usize {
        self.len.get()
    }

    pub fn resident(&self) -> usize {
        self.frames.borrow().len()
    }

    /// The frame of a page, which is allocated if it was a hole.
    pub fn frame(&self, page: usize) -> Result<Frame> {
        Ok(match self.frames.borrow_mut().entry(page) {
            Entry::Occupied(entry) => *entry.get(),
            Entry::Vacant(entry) => *entry.insert(self.physical.allocate()?),
        })
    }

    pub fn resize(&self, len: usize) -> Result<()> {
        if len > Self::MAX_LEN {
            return Err(Errno::EFBIG);
        }
        let mut frames = self.frames.borrow_mut();
        let cut = frames.split_off(&len.div_ceil(PAGE_SIZE));
        cut.into_values().rev().for_each(|frame| self.physical.release(frame));
        if len < self.len.replace(len)
            && let Some(&last) = frames.get(&(len / PAGE_SIZE))
        {
            self.physical.zero(last, len % PAGE_SIZE);
        }
        Ok(())
    }

    // Both directions go through a buffer, with no borrow held: the program's memory may be a
    // mapping of this very file, and fault.

    pub fn read(&self, mut offset: usize, to: &mut dyn Sink) -> Result<()> {
        let mut buffer = [0; PAGE_SIZE];
        while offset < self.len() && to.room() > 0 {
            let within = offset % PAGE_SIZE;
            let bytes = &mut buffer[..(PAGE_SIZE - within).min(self.len() - offset).min(to.room())];
            match self.frames.borrow().get(&(offset / PAGE_SIZE)) {
                Some(&frame) => self.physical.machine.read_frame(frame, within, bytes),
                None => bytes.fill(0),
            }
            to.put(bytes)?;
            offset += bytes.len();
        }
        Ok(())
    }

    pub fn write(&self, mut offset: usize, from: &mut dyn Source) -> Result<()> {
        if offset.saturating_add(from.left()) > Self::MAX_LEN {
            return Err(Errno::EFBIG);
        }
        let mut buffer = [0; PAGE_SIZE];
        while from.left() > 0 {
            let (page, within) = (offset / PAGE_SIZE, offset % PAGE_SIZE);
            if self.physical.free_frames() <= RESERVE && !self.frames.borrow().contains_key(&page) {
                return Err(Errno::ENOSPC);
            }
            let frame = self.frame(page)?;
            let bytes = &mut buffer[..(PAGE_SIZE - within).min(from.left())];
            from.take(bytes)?;
            self.physical.machine.write_frame(frame, within, bytes);
            offset += bytes.len();
            self.len.set(self.len().max(offset));
        }
        Ok(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        self.frames.get_mut().values().rev().for_each(|&frame| self.physical.release(frame));
    }
}
