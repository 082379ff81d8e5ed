//! The descriptors and the memory that a function is given. Mappings last as long as the process.

use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::{io, ptr};

use crate::layout::{CONTROL_SIZE, Control, Packets, REQUESTS, SLOT, SLOTS};
use crate::packet::Bytes;
use crate::{Direction, Error, Rights};

/// A lane's packets.
pub struct Slots {
    packets: *mut Packets,
    writable: bool,
}

/// The requests' packets.
pub struct RequestSlots(*mut [[u8; SLOT]; REQUESTS]);

/// All of it.
pub struct Shared {
    pub control: &'static Control,
    pub rights: Rights,
    pub requests: RequestSlots,
    /// There is none for a lane that the function may not see.
    pub lanes: [Option<Slots>; 2],
}

impl Shared {
    /// A process must map each memory only once.
    pub fn map(control: RawFd, packets: [RawFd; 2]) -> Result<Self, Error> {
        let start = map(control, CONTROL_SIZE, true).map_err(|error| {
            if error.raw_os_error() == Some(libc::EBADF) { Error::NoByway } else { error.into() }
        })?;
        // SAFETY: the mapping is aligned, long enough and never unmapped. A `Control` is all
        // atomics, so any bits are valid and the gateway may write them at any time.
        let control = unsafe { &*start.cast::<Control>() };
        let requests = RequestSlots(start.wrapping_add(size_of::<Control>()).cast());
        let (rights, mut lanes) = (Rights(control.rights.0.load(Relaxed)), [None, None]);
        for direction in [Direction::ToVm, Direction::ToNet] {
            if rights.has(direction.rx()) {
                let (lane, writable) = (direction as usize, rights.has(direction.xform()));
                let packets = map(packets[lane], size_of::<Packets>(), writable)?.cast();
                lanes[lane] = Some(Slots { packets, writable });
            }
        }
        Ok(Self { control, rights, requests, lanes })
    }
}

impl Slots {
    /// The packet must have been offered, and not yet answered.
    #[inline]
    pub fn get(&mut self, number: u32) -> Bytes<'_> {
        let index = number as usize % SLOTS;
        // SAFETY: the gateway leaves a slot alone from its offer to its answer, and `&mut self`
        // keeps this the one reference here. It is mutable only if the mapping is.
        unsafe {
            if self.writable {
                Bytes::Writable(&mut (*self.packets)[index])
            } else {
                Bytes::ReadOnly(&(*self.packets)[index])
            }
        }
    }
}

impl RequestSlots {
    /// The gateway must have taken the request that last had this slot.
    pub fn get(&mut self, number: u32) -> &mut [u8; SLOT] {
        // SAFETY: the gateway reads a slot only between its request being made and taken, and
        // `&mut self` keeps this the one reference here.
        unsafe { &mut (*self.0)[number as usize % REQUESTS] }
    }
}

/// A descriptor with none of the standard streams' buffering, which would join and split records.
pub fn unbuffered(fd: RawFd) -> ManuallyDrop<File> {
    // SAFETY: callers name descriptors that stay open, and `ManuallyDrop` never closes this one.
    ManuallyDrop::new(unsafe { File::from_raw_fd(fd) })
}

fn map(fd: RawFd, len: usize, writable: bool) -> io::Result<*mut u8> {
    let access = libc::PROT_READ | if writable { libc::PROT_WRITE } else { 0 };
    // SAFETY: the kernel chooses the address, so nothing that is in use is replaced.
    let start = unsafe { libc::mmap(ptr::null_mut(), len, access, libc::MAP_SHARED, fd, 0) };
    if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(start.cast()) }
}
