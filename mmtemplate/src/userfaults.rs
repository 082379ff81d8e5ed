//! Linux's userfaultfd.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::mm::{UserfaultfdFlags, userfaultfd};

const FLAGS: UserfaultfdFlags = UserfaultfdFlags::CLOEXEC.union(UserfaultfdFlags::NONBLOCK);
const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);

const API_VERSION: u64 = 0xaa;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_WP_SHMEM: u64 = 1 << 12;
const MODE_MISSING: u64 = 1;
const MODE_WP: u64 = 1 << 1;

/// On `/dev/userfaultfd`.
const NEW: libc::Ioctl = libc::_IO(0xaa, 0);

/// The faults of some of one process's addresses.
#[derive(Debug)]
pub struct Userfaults(OwnedFd);

impl Userfaults {
    /// The request of `struct uffdio_api`: version, features, ioctls.
    pub const API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
    /// That of `struct uffdio_register`: start, length, mode, ioctls.
    pub const REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0);
    /// That of `struct uffdio_range`: start, length.
    pub const WAKE: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 2);

    /// Holds back every first touch of `addresses`, KVM's too, until someone supplies the page.
    /// Ranges that are given back to the host are reported.
    pub fn of_missing_pages(addresses: Range<u64>) -> io::Result<Self> {
        Self(open()?).register(addresses, FEATURE_EVENT_REMOVE, MODE_MISSING)
    }

    /// Makes `addresses` ones that could be write-protected. This needs no privilege.
    pub(crate) fn of_protected_pages(addresses: Range<u64>) -> io::Result<Self> {
        // SAFETY: no page is ever protected, so nothing waits and no byte changes.
        let fd = unsafe { userfaultfd(FLAGS | USER_MODE_ONLY)? };
        Self(fd).register(addresses, FEATURE_WP_SHMEM, MODE_WP)
    }

    /// Has whoever waits for a page of `addresses` touch it again.
    pub fn wake(&self, addresses: Range<u64>) -> io::Result<()> {
        self.control(Self::WAKE, &mut [addresses.start, addresses.end - addresses.start])
    }

    fn register(self, addresses: Range<u64>, features: u64, mode: u64) -> io::Result<Self> {
        self.control(Self::API, &mut [API_VERSION, features, 0])?;
        let len = addresses.end - addresses.start;
        self.control(Self::REGISTER, &mut [addresses.start, len, mode, 0]).and(Ok(self))
    }

    fn control(&self, request: libc::Ioctl, words: &mut [u64]) -> io::Result<()> {
        assert_eq!(request >> 16 & 0x3fff, size_of_val(words) as libc::Ioctl);
        // SAFETY: the argument has the size that the request encodes.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), request, words.as_mut_ptr()) } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}

impl AsFd for Userfaults {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The device needs no privilege, and the system call no device.
fn open() -> io::Result<OwnedFd> {
    let Ok(device) = File::options().read(true).write(true).open("/dev/userfaultfd") else {
        // SAFETY: it can only fill pages that nobody has seen yet.
        return Ok(unsafe { userfaultfd(FLAGS) }?);
    };
    // SAFETY: the request takes flags, and touches no memory.
    match unsafe { libc::ioctl(device.as_raw_fd(), NEW, FLAGS.bits()) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just made this descriptor.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}
