//! Memory for a VM that belongs to no pool: RAM of its own, and files that it maps in place.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use kvm_bindings::{KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY};
use quickmatch_mmtemplate::{Layout, Region};
use rustix::mm::{MapFlags, ProtFlags};
use serde::{Deserialize, Serialize};

use super::{Memory, MemoryError, Reservation, Window, describe, show};
use crate::host::{Attempt, HostError};
use crate::kvm::Vm;
use crate::map::{self, MIB, PAGE, PMEM_ALIGN};

/// The pages behind RAM, by Firecracker's names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum HugePageUse {
    #[default]
    None,
    Transparent,
    #[serde(rename = "2M")]
    Reserved,
}

impl HugePageUse {
    /// The unit in which RAM is faulted in.
    pub fn page_size(self) -> u64 {
        if self == Self::Reserved { 2 * MIB } else { PAGE }
    }
}

/// What RAM is to be like.
#[derive(Clone, Copy)]
pub struct Plan {
    pub mib: u32,
    pub huge_pages: HugePageUse,
    /// Whether to keep a record of the pages that are written.
    pub tracked: bool,
}

/// What RAM holds at first.
pub enum Backing {
    Zeros,
    /// A snapshot's memory, mapped copy-on-write.
    File(File),
}

impl Memory {
    pub fn lone(vm: &mut Vm, plan: Plan, backing: Backing) -> Result<Self, MemoryError> {
        let size = u64::from(plan.mib) * MIB;
        let pages = u32::try_from(size / PAGE).unwrap_or(u32::MAX);
        let mut region = Region::reserve(pages).to("reserve addresses")?;
        if let Backing::File(file) = backing {
            region.attach(Layout::flat(pages), Arc::new([file.into()]))?;
        }
        match plan.huge_pages {
            HugePageUse::None => {}
            HugePageUse::Transparent => region.prefer_huge_pages(),
            HugePageUse::Reserved => region.use_reserved_huge_pages().to("map huge pages")?,
        }
        let (ram, regions) = (describe(&region, plan.tracked)?, [region]);
        let flags = if plan.tracked { KVM_MEM_LOG_DIRTY_PAGES } else { 0 };
        let slots = map::ram_pieces(0..size).map(|piece| show(vm, &regions, 0, piece, flags));
        let mut logged = slots.collect::<Result<Vec<_>, _>>()?;
        logged.retain(|_| plan.tracked);
        let reservation = Reservation { regions: regions.into(), slots: Vec::new() }.into();
        Ok(Self { reservation, count: 1, ram, logged })
    }
}

/// A file that a guest sees as memory, padded with zeros.
pub struct MappedFile {
    pub addresses: Range<u64>,
    pub window: Window,
    _region: Region,
}

impl MappedFile {
    /// Shows `file` at `address`. Writes reach it if it is `writable`, and are otherwise ignored.
    ///
    /// Keep the result for as long as a vCPU may run.
    pub fn new(vm: &mut Vm, address: u64, file: &File, writable: bool) -> Result<Self, HostError> {
        let len = crate::host::length(file).to("measure a pmem file")?;
        let padded = len.next_multiple_of(PMEM_ALIGN);
        let map = || -> io::Result<Region> {
            let region = Region::reserve(u32::try_from(padded / PAGE).unwrap_or(u32::MAX))?;
            let mut access = ProtFlags::READ;
            access.set(ProtFlags::WRITE, writable);
            let (start, flags) = (region.as_ptr().cast(), MapFlags::SHARED | MapFlags::FIXED);
            // SAFETY: this replaces zeros that nothing has used, and the region still unmaps them.
            unsafe { rustix::mm::mmap(start, len as usize, access, flags, file, 0) }?;
            Ok(region)
        };
        let (region, addresses) = (map().to("map a pmem file")?, address..address + padded);
        let flags = if writable { 0 } else { KVM_MEM_READONLY };
        // SAFETY: the region keeps its addresses, and the machine keeps it until its vCPUs end.
        unsafe { vm.add(addresses.clone(), region.as_ptr(), flags) }?;
        let window = Window::new(&region, addresses.clone(), writable)?;
        Ok(Self { addresses, window, _region: region })
    }
}
