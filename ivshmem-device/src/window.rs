//! Addresses of this process over which files of shared memory are mapped, and taken away again.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;

use quickmatch_abi::PAGE_SIZE;
use quickmatch_abi::shm::device::CHUNK;
use rustix::mm::{self, MapFlags, ProtFlags};

const RESERVING: MapFlags = MapFlags::PRIVATE.union(MapFlags::NORESERVE);

/// Whole chunks, aligned so that huge pages can map them. Where no file is, any access faults.
pub struct Window {
    /// Up to a chunk before the first.
    reservation: *mut u8,
    len: usize,
}

// SAFETY: it owns its addresses, and the only references that it gives are to atomics.
unsafe impl Send for Window {}

impl Window {
    pub fn new(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks unused addresses.
        let start =
            unsafe { mm::mmap_anonymous(null_mut(), len + CHUNK, ProtFlags::empty(), RESERVING) };
        Ok(Self { reservation: start?.cast(), len })
    }

    pub fn start(&self) -> *mut u8 {
        self.reservation.wrapping_add(self.reservation.addr().wrapping_neg() % CHUNK)
    }

    fn at(&self, offsets: &Range<usize>) -> *mut libc::c_void {
        assert!(offsets.start <= offsets.end && offsets.end <= self.len);
        self.start().wrapping_add(offsets.start).cast()
    }

    /// Puts the start of `file` at `offsets`.
    pub fn map(
        &mut self,
        offsets: Range<usize>,
        file: BorrowedFd,
        is_writable: bool,
    ) -> io::Result<()> {
        let mut access = ProtFlags::READ;
        access.set(ProtFlags::WRITE, is_writable);
        let flags = MapFlags::SHARED | MapFlags::FIXED;
        // SAFETY: the addresses are the window's, and `&mut` shows that nothing refers to them.
        unsafe { mm::mmap(self.at(&offsets), offsets.len(), access, flags, file, 0) }?;
        Ok(())
    }

    /// Once this returns no CPU can reach what was at `offsets`, in a guest or out of one.
    pub fn unmap(&mut self, offsets: Range<usize>) -> io::Result<()> {
        let flags = RESERVING | MapFlags::FIXED;
        // SAFETY: as in `map`.
        unsafe { mm::mmap_anonymous(self.at(&offsets), offsets.len(), ProtFlags::empty(), flags) }?;
        Ok(())
    }

    /// Moves the file that fills the window onto huge pages. Each chunk must have a page already.
    pub fn collapse(&self) -> io::Result<()> {
        // SAFETY: the advice changes no byte.
        match unsafe { libc::madvise(self.start().cast(), self.len, libc::MADV_COLLAPSE) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // SAFETY: these are the addresses that `new` reserved.
        _ = unsafe { mm::munmap(self.reservation.cast(), self.len + CHUNK) };
    }
}

/// A window whose first chunk has a page of registers, and never anything else.
pub struct Aperture(Window);

impl Aperture {
    pub fn new(len: usize) -> io::Result<Self> {
        let window = Window::new(len)?;
        let access = mm::MprotectFlags::READ | mm::MprotectFlags::WRITE;
        // SAFETY: the page is the window's, and holds zeros that nothing has used.
        unsafe { mm::mprotect(window.start().cast(), PAGE_SIZE, access) }?;
        Ok(Self(window))
    }

    pub fn start(&self) -> *mut u8 {
        self.0.start()
    }

    pub fn register(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: the page stays mapped, since `map` and `unmap` keep off the first chunk.
        let page = unsafe { &*self.start().cast::<[AtomicU64; PAGE_SIZE / 8]>() };
        &page[offset / 8]
    }

    pub fn map(
        &mut self,
        offsets: Range<usize>,
        file: BorrowedFd,
        is_writable: bool,
    ) -> io::Result<()> {
        assert!(offsets.start >= CHUNK);
        self.0.map(offsets, file, is_writable)
    }

    pub fn unmap(&mut self, offsets: Range<usize>) -> io::Result<()> {
        assert!(offsets.start >= CHUNK);
        self.0.unmap(offsets)
    }
}
