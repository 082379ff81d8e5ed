//! Physical memory. Frames are handed out in a fixed order, so that functions which start alike
//! have templates that are alike.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use super::{HUGE_FRAMES, MIB, PAGE_SIZE};
use crate::machine::{Frame, Image, Machine, Resources};
use crate::{Errno, Result};

const SPARE_TABLES: usize = 128;

static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];

pub struct Physical {
    pub machine: &'static dyn Machine,
    pub(super) kernel_root: Frame,
    /// The top-level table whose translations the CPU holds, unless they are out of date.
    pub(super) loaded: Cell<Option<Frame>>,
    pub(super) vdso: Frame,
    images: Vec<Image>,
    frames: RefCell<Supply>,
    tables: RefCell<Supply>,
    /// Freed frames that still hold data. They are used first: the host has already backed them.
    stale: RefCell<Vec<Frame>>,
    /// The number of holders of each frame that has ever been handed out.
    holders: RefCell<Vec<u32>>,
    first: u32,
    limit: usize,
    used: Cell<usize>,
    peak: Cell<usize>,
    exhausted: Cell<bool>,
}

/// Frames that hold zeros.
struct Supply {
    returned: Vec<Frame>,
    untouched: Vec<Range<u32>>,
}

impl Supply {
    fn take(&mut self) -> Option<Frame> {
        self.returned.pop().or_else(|| self.untouched.iter_mut().find_map(Range::next).map(Frame))
    }

    fn take_huge(&mut self) -> Option<Frame> {
        let aligned = |range: &Range<u32>| range.start.next_multiple_of(HUGE_FRAMES);
        let range = self.untouched.iter_mut().find(|it| aligned(it) + HUGE_FRAMES <= it.end)?;
        let first = aligned(range);
        self.returned.extend((range.start..first).rev().map(Frame));
        range.start = first + HUGE_FRAMES;
        Some(Frame(first))
    }
}

impl Physical {
    pub fn new(machine: &'static dyn Machine, resources: Resources, limit_mib: u32) -> Self {
        let supply = |untouched| RefCell::new(Supply { returned: Vec::new(), untouched });
        let present = resources.frames.iter().map(Range::len).sum();
        Self {
            machine,
            kernel_root: resources.kernel_root,
            loaded: Cell::new(None),
            vdso: resources.vdso,
            images: resources.images,
            first: resources.frames.first().map_or(0, |range| range.start),
            frames: supply(resources.frames),
            tables: supply(alloc::vec![resources.tables]),
            stale: RefCell::default(),
            holders: RefCell::default(),
            limit: (limit_mib as usize * (MIB / PAGE_SIZE)).min(present),
            used: Cell::new(0),
            peak: Cell::new(0),
            exhausted: Cell::new(false),
        }
    }

    /// A frame of zeros, with one holder.
    pub fn allocate(&self) -> Result<Frame> {
        if self.free_frames() == 0 {
            return Err(Errno::ENOMEM);
        }
        let stale = self.stale.borrow_mut().pop().inspect(|&frame| self.zero(frame, 0));
        let frame = stale.or_else(|| self.frames.borrow_mut().take()).ok_or(Errno::ENOMEM)?;
        self.claim(frame);
        Ok(frame)
    }

    /// The first of the frames of a huge page. Each is as [`Self::allocate`] gives it.
    pub(super) fn allocate_huge(&self) -> Result<Frame> {
        if self.free_frames() < HUGE_FRAMES as usize {
            return Err(Errno::ENOMEM);
        }
        let first = self.frames.borrow_mut().take_huge().ok_or(Errno::ENOMEM)?;
        (first.0..first.0 + HUGE_FRAMES).for_each(|frame| self.claim(Frame(frame)));
        Ok(first)
    }

    fn claim(&self, frame: Frame) {
        let mut holders = self.holders.borrow_mut();
        let index = self.index(frame);
        if holders.len() <= index {
            holders.resize(index + 1, 0);
        }
        holders[index] = 1;
        self.used.set(self.used.get() + 1);
        self.peak.set(self.peak.get().max(self.used.get()));
    }

    /// A new frame with the contents of another.
    pub fn duplicate(&self, original: Frame) -> Result<Frame> {
        self.allocate().inspect(|&copy| self.copy(original, copy))
    }

    /// Fills a frame of zeros from another, which may be in an image.
    pub(super) fn copy(&self, original: Frame, copy: Frame) {
        let in_image = self.images.iter().find_map(|image| {
            let offset = original.0.checked_sub(image.first.0)? as usize * PAGE_SIZE;
            image.bytes.get(offset..offset + PAGE_SIZE)
        });
        match in_image {
            Some(bytes) => self.machine.write_frame(copy, 0, bytes),
            None => {
                let mut bytes = [0; PAGE_SIZE];
                self.machine.read_frame(original, 0, &mut bytes);
                self.machine.write_frame(copy, 0, &bytes);
            }
        }
    }

    pub fn hold(&self, frame: Frame) {
        self.holders.borrow_mut()[self.index(frame)] += 1;
    }

    pub fn release(&self, frame: Frame) {
        let holders = &mut self.holders.borrow_mut()[self.index(frame)];
        *holders -= 1;
        if *holders == 0 {
            self.stale.borrow_mut().push(frame);
            self.used.set(self.used.get() - 1);
        }
    }

    pub fn is_exclusive(&self, frame: Frame) -> bool {
        self.holders.borrow()[self.index(frame)] == 1
    }

    /// Clears a frame from `offset` to its end.
    pub fn zero(&self, frame: Frame, offset: usize) {
        self.machine.write_frame(frame, offset, &ZEROS[offset..]);
    }

    /// Clears every free frame, so that a template need not store it.
    pub fn scrub(&self) {
        let stale = self.stale.take();
        stale.iter().for_each(|&frame| self.zero(frame, 0));
        self.frames.borrow_mut().returned.extend(stale);
    }

    pub(super) fn allocate_table(&self) -> Result<Frame> {
        self.tables.borrow_mut().take().ok_or(Errno::ENOMEM)
    }

    /// Takes back a table whose entries are all zero.
    pub(super) fn release_table(&self, table: Frame) {
        self.tables.borrow_mut().returned.push(table);
    }

    /// Whether so few page tables are left that they should be kept for the processes there are.
    pub fn is_short_of_tables(&self) -> bool {
        let tables = self.tables.borrow();
        tables.returned.len() + tables.untouched.iter().map(Range::len).sum::<usize>()
            < SPARE_TABLES
    }

    pub fn total_frames(&self) -> usize {
        self.limit
    }

    pub fn free_frames(&self) -> usize {
        self.limit - self.used.get()
    }

    pub fn peak_mib(&self) -> u32 {
        self.peak.get().div_ceil(MIB / PAGE_SIZE) as u32
    }

    /// Records that a program touched memory for which there was no frame. It cannot go on.
    pub(super) fn exhaust(&self) {
        self.exhausted.set(true);
    }

    pub fn is_exhausted(&self) -> bool {
        self.exhausted.get()
    }

    fn index(&self, frame: Frame) -> usize {
        (frame.0 - self.first) as usize
    }
}
