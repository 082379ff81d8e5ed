//! The memory that the path shares with one network function, which may change it at any time.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{MmapOptions, MmapRaw};
use quickmatch_byway::layout::{
    CONTROL_SIZE, Control, MAX_PACKET, Packets, REQUESTS, SLOT, SLOTS, right,
};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};

use super::packet::Way;

pub struct Tray {
    control: MmapRaw,
    lanes: [MmapRaw; 2],
}

impl Tray {
    /// New memory, and the descriptors by which a function with these `rights` maps it.
    pub fn new(rights: u32) -> io::Result<(Self, [OwnedFd; 3])> {
        let lane = |xform| memory(size_of::<Packets>(), rights & xform != 0);
        let ((control, a), (to_vm, b), (to_net, c)) =
            (memory(CONTROL_SIZE, true)?, lane(right::XFORM_VM)?, lane(right::XFORM_NET)?);
        let tray = Self { control, lanes: [to_vm, to_net] };
        tray.control().rights.0.store(rights, Relaxed);
        Ok((tray, [a, b, c]))
    }

    pub fn control(&self) -> &Control {
        // SAFETY: it is mapped, aligned, and made only of atomics, for which any bits are valid.
        unsafe { &*self.control.as_ptr().cast() }
    }

    pub fn write(&self, way: Way, number: u32, packet: &[u8]) {
        assert!(packet.len() <= SLOT);
        // SAFETY: the slot is mapped, and has no reference.
        unsafe { self.slot(way, number).copy_from_nonoverlapping(packet.as_ptr(), packet.len()) };
    }

    /// A copy of a packet in a lane, unless `len` is too great for one.
    pub fn read(&self, way: Way, number: u32, len: usize) -> Option<Vec<u8>> {
        // SAFETY: it is a slot.
        unsafe { copy(self.slot(way, number), len) }
    }

    /// The same for that of a request.
    pub fn read_request(&self, number: u32, len: usize) -> Option<Vec<u8>> {
        let at = size_of::<Control>() + number as usize % REQUESTS * SLOT;
        // SAFETY: the requests' slots follow the control, in its mapping.
        unsafe { copy(self.control.as_ptr().add(at), len) }
    }

    fn slot(&self, way: Way, number: u32) -> *mut u8 {
        self.lanes[way as usize].as_mut_ptr().wrapping_add(number as usize % SLOTS * SLOT)
    }
}

/// # Safety
///
/// A whole [`SLOT`] must be mapped at `slot`.
unsafe fn copy(slot: *const u8, len: usize) -> Option<Vec<u8>> {
    let mut bytes = (len <= MAX_PACKET).then(|| vec![0; len])?;
    // SAFETY: a slot is longer. A function that races with the copy spoils only its own packet,
    // since it is the copy that is checked and sent.
    unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(slot, len) };
    Some(bytes)
}

/// Unless it `is_writable`, no later mapping of it can ever be.
fn memory(len: usize, is_writable: bool) -> io::Result<(MmapRaw, OwnedFd)> {
    let file = memfd_create("packets", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    ftruncate(&file, len as u64)?;
    let map = MmapOptions::new().len(len).map_raw(&file)?;
    let fixed = SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL;
    fcntl_add_seals(&file, if is_writable { fixed } else { fixed | SealFlags::FUTURE_WRITE })?;
    Ok((map, file))
}
