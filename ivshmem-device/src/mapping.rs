//! Shared memory in a host process, which stands in for a VM.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use quickmatch_abi::shm::device::CHUNK;
use quickmatch_protocol::Share;
use rustix::fs::{SealFlags, fcntl_add_seals, fcntl_get_seals, fstat};
use rustix::io::Errno;

use crate::window::Window;

/// A connection's memory, or a region. A guest may write to it at any time.
pub struct Mapping {
    window: Window,
    share: Share<OwnedFd>,
    size: usize,
    is_shared: bool,
}

impl Mapping {
    /// Maps `share`, which must have just this size.
    pub fn new(share: Share<OwnedFd>, chunks: u16) -> io::Result<Self> {
        let (size, is_shared) = measure(&share)?;
        if size != usize::from(chunks) * CHUNK {
            return Err(Errno::PROTO.into());
        }
        let mut window = Window::new(size)?;
        window.map(0..size, share.memory.as_fd(), !is_shared)?;
        Ok(Self { window, share, size, is_shared })
    }

    /// Where it lies, for as long as it lives.
    pub fn start(&self) -> *mut u8 {
        self.window.start()
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Whether nobody can write it.
    pub fn is_shared(&self) -> bool {
        self.is_shared
    }

    /// What gives it to a peer. If it is `for_reading`, nobody can map it to write again.
    pub fn share(&self, for_reading: bool) -> io::Result<&Share<OwnedFd>> {
        if for_reading {
            fcntl_add_seals(&self.share.memory, SealFlags::FUTURE_WRITE)?;
        }
        Ok(&self.share)
    }
}

/// The size of some memory, and whether it is read-only. What could shrink under its user is refused.
pub fn measure(share: &Share<OwnedFd>) -> rustix::io::Result<(usize, bool)> {
    let seals = fcntl_get_seals(&share.memory)?;
    let bytes = fstat(&share.memory)?.st_size as usize;
    let is_shared = seals.contains(SealFlags::FUTURE_WRITE);
    seals.contains(SealFlags::SHRINK).then_some((bytes, is_shared)).ok_or(Errno::PROTO)
}
