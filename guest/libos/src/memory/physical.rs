//! Physical memory: frames, who holds them, and page tables.

use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::ops::Range;

use quickmatch_abi::frame::Gates;

use super::frames::Frames;
use super::{HUGE_FRAMES, MIB, PAGE_SIZE};
use crate::machine::{Frame, Image, Machine, Resources};
use crate::{Errno, Result};

const SPARE_TABLES: usize = 128;

static ZEROS: [u8; PAGE_SIZE] = [0; PAGE_SIZE];

pub struct Physical {
    pub machine: &'static dyn Machine,
    /// Whether protection keys keep programs out of the kernel.
    pub has_keys: bool,
    /// Whether code is inspected before it runs.
    pub is_strict: bool,
    pub(super) kernel_root: Frame,
    /// The top-level table whose translations the CPU holds, unless they are out of date.
    pub(super) loaded: Cell<Option<Frame>>,
    pub(super) vdso: Frame,
    images: Vec<Image>,
    frames: Frames,
    tables: RefCell<Tables>,
    /// The number of holders of each frame that has ever been handed out.
    holders: RefCell<Vec<u32>>,
    first: u32,
    limit: usize,
    used: Cell<usize>,
    peak: Cell<usize>,
    exhausted: Cell<bool>,
    /// How many of the used frames are holes. The peak leaves them out.
    holes: Cell<usize>,
}

/// Frames for page tables. They hold zeros.
struct Tables {
    returned: Vec<Frame>,
    untouched: Range<u32>,
}

impl Physical {
    pub fn new(
        machine: &'static dyn Machine,
        resources: Resources,
        limit_mib: u32,
        gates: Gates,
    ) -> Self {
        let frames = Frames::new(&resources.frames);
        machine.publish_stale(&frames.stale.0);
        let present = resources.frames.iter().map(Range::len).sum();
        Self {
            machine,
            has_keys: machine.seal(gates),
            is_strict: gates == Gates::Strict,
            kernel_root: resources.kernel_root,
            loaded: Cell::new(None),
            vdso: resources.vdso,
            images: resources.images,
            first: resources.frames.first().map_or(0, |range| range.start),
            frames,
            tables: RefCell::new(Tables { returned: Vec::new(), untouched: resources.tables }),
            holders: RefCell::default(),
            limit: (limit_mib as usize * (MIB / PAGE_SIZE)).min(present),
            used: Cell::new(0),
            peak: Cell::new(0),
            exhausted: Cell::new(false),
            holes: Cell::new(0),
        }
    }

    /// A frame of zeros, with one holder.
    pub fn allocate(&self) -> Result<Frame> {
        if self.free_frames() == 0 {
            return Err(Errno::ENOMEM);
        }
        let frame = self.frames.take().ok_or(Errno::ENOMEM)?;
        self.claim(frame);
        self.occupy(frame);
        Ok(frame)
    }

    /// The first of the frames of a huge page. Each is a hole, with one holder.
    pub(super) fn allocate_huge(&self) -> Result<Frame> {
        if self.free_frames() < HUGE_FRAMES as usize {
            return Err(Errno::ENOMEM);
        }
        let first = self.frames.take_huge().ok_or(Errno::ENOMEM)?;
        for frame in (first.0..first.0 + HUGE_FRAMES).map(Frame) {
            self.claim(frame);
            self.hollow(frame);
        }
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
            self.frames.put_back(frame);
            self.holes.update(|count| count - usize::from(self.frames.holes.remove(frame)));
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

    /// Makes a hole of a frame that is still held, and whose contents are no longer needed.
    pub(super) fn spoil(&self, frame: Frame) {
        if self.hollow(frame) {
            self.frames.stale.insert(frame);
        }
    }

    /// Says whether it was no hole before.
    fn hollow(&self, frame: Frame) -> bool {
        let is_new = self.frames.holes.insert(frame);
        self.holes.update(|count| count + usize::from(is_new));
        is_new
    }

    /// Puts a hole or a new frame to use. It then holds zeros.
    pub(super) fn occupy(&self, frame: Frame) {
        self.freshen(frame);
        self.holes.update(|count| count - usize::from(self.frames.holes.remove(frame)));
        self.peak.update(|peak| peak.max(self.used.get() - self.holes.get()));
    }

    /// Clears a frame, if it has been freed or spoilt since it was last zero.
    fn freshen(&self, frame: Frame) {
        if self.frames.stale.remove(frame) {
            self.zero(frame, 0);
        }
    }

    /// Clears every such frame, so that a template need not store it.
    pub fn scrub(&self) {
        self.frames.stale.frames().for_each(|frame| self.freshen(frame));
    }

    /// Whether frames may be spent on speed.
    pub(super) fn is_plentiful(&self) -> bool {
        self.free_frames() > self.limit / 2
    }

    /// Whether memory has run so low that every address space must now close its holes.
    pub fn recalls_holes(&self) -> bool {
        self.free_frames() < self.limit / 8 * 3 && self.holes.get() > 0
    }

    pub(super) fn allocate_table(&self) -> Result<Frame> {
        let Tables { returned, untouched } = &mut *self.tables.borrow_mut();
        returned.pop().or_else(|| untouched.next().map(Frame)).ok_or(Errno::ENOMEM)
    }

    /// Takes back a table whose entries are all zero.
    pub(super) fn release_table(&self, table: Frame) {
        self.tables.borrow_mut().returned.push(table);
    }

    /// Whether so few page tables are left that they should be kept for the processes there are.
    pub fn is_short_of_tables(&self) -> bool {
        let tables = self.tables.borrow();
        tables.returned.len() + tables.untouched.len() < SPARE_TABLES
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
