//! The regions that this guest has.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::cell::RefCell;
use core::ops::Range;

use quickmatch_abi::shm::device::{CHUNK, Command, Line, REGIONS, SHARED};

use super::device::Device;
use crate::machine::LENT;
use crate::memory::Physical;
use crate::{Errno, Result};

#[derive(Clone, Copy)]
pub struct Region {
    first: u16,
    pub chunks: u16,
    pub is_shared: bool,
}

impl Region {
    fn offsets(self) -> Range<usize> {
        usize::from(self.first) * CHUNK..usize::from(self.first + self.chunks) * CHUNK
    }

    pub fn address(self) -> usize {
        LENT.start + self.offsets().start
    }
}

pub struct Regions {
    device: Device,
    physical: Rc<Physical>,
    /// By their addresses.
    held: RefCell<BTreeMap<usize, Region>>,
}

impl Regions {
    pub fn new(device: Device, physical: Rc<Physical>) -> Self {
        Self { device, physical, held: RefCell::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.held.borrow().is_empty()
    }

    pub fn at(&self, address: usize) -> Result<Region> {
        self.held.borrow().get(&address).copied().ok_or(Errno::EINVAL)
    }

    /// The lowest place for a region of this size.
    pub fn place(&self, chunks: u16) -> Result<u16> {
        let mut first = REGIONS.start;
        for region in self.held.borrow().values() {
            if region.first - first >= chunks {
                break;
            }
            first = region.first + region.chunks;
        }
        Some(first).filter(|first| REGIONS.end - first >= chunks).ok_or(Errno::ENOMEM)
    }

    /// Takes the next region that has come on a line. If that fails, the region is lost.
    pub fn take(&self, from: Line, first: u16, chunks: u16) -> Result<Region> {
        let is_shared = self.device.command(Command::Take { from, first, chunks })? == SHARED;
        self.lend(Region { first, chunks, is_shared })
    }

    /// Gives a region to a line's peer, and has `announce` say so. The host takes away what this guest
    /// may no longer do, so the page tables can wait: they only turn a mistake into a signal.
    pub fn pass(
        &self,
        region: Region,
        line: Line,
        keeps: bool,
        announce: impl FnOnce(),
    ) -> Result<()> {
        let command = if keeps { Command::Share } else { Command::Give };
        let passed = self.device.command(command(line, region.first)).map(|_| announce());
        match passed {
            Ok(()) if !keeps => self.forget(region),
            // It has been sealed, even if the peer has gone.
            _ if keeps => _ = self.lend(Region { is_shared: true, ..region })?,
            _ => {}
        }
        passed
    }

    pub fn destroy(&self, region: Region) -> Result<()> {
        self.forget(region);
        self.device.command(Command::Destroy(region.first)).map(drop)
    }

    fn lend(&self, region: Region) -> Result<Region> {
        self.held.borrow_mut().insert(region.address(), region);
        match self.physical.lend(region.offsets(), !region.is_shared) {
            Ok(()) => Ok(region),
            Err(errno) => self.destroy(region).and(Err(errno)),
        }
    }

    fn forget(&self, region: Region) {
        self.held.borrow_mut().remove(&region.address());
        self.physical.reclaim(region.offsets());
    }
}
