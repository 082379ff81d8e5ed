//! Turning fault-around off, so that the page tables show exactly what was touched.
//!
//! Linux maps one page a fault in any range that a userfaultfd could write-protect. We register
//! the range and never protect a page, so no fault is ever delivered. A userfaultfd for user mode
//! only needs no privilege.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::mapping::Mapping;
use crate::bytes;

const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
const API_VERSION: u64 = 0xaa;
const FEATURE_WP_SHMEM: u64 = 1 << 12;
const MODE_WP: u64 = 1 << 1;

/// `struct uffdio_api`: version, features, ioctls.
const UFFDIO_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
/// `struct uffdio_register`: start, length, mode, ioctls.
const UFFDIO_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0);

/// Keeps a region's working set exact until it is dropped. See [`crate::Region::observe`].
#[derive(Debug)]
pub struct Observer {
    _registration: OwnedFd,
}

impl Observer {
    pub(super) fn new(memory: &Mapping) -> io::Result<Self> {
        // SAFETY: the descriptor never leaves this value, which changes no page through it.
        let fd = unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC | USER_MODE_ONLY)? };
        let mut api = [API_VERSION, FEATURE_WP_SHMEM, 0];
        let mut range = [memory.page(0).addr() as u64, bytes(memory.pages()) as u64, MODE_WP, 0];
        for (request, words) in [(UFFDIO_API, &mut api[..]), (UFFDIO_REGISTER, &mut range)] {
            // SAFETY: each argument has the size that its request encodes.
            if unsafe { libc::ioctl(fd.as_raw_fd(), request, words.as_mut_ptr()) } < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(Self { _registration: fd })
    }
}
