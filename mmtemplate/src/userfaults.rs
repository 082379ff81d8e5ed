//! Linux's userfaultfd.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, ReadWriteFlags};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

const FLAGS: UserfaultfdFlags = UserfaultfdFlags::CLOEXEC.union(UserfaultfdFlags::NONBLOCK);
const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);

const API_VERSION: u64 = 0xaa;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_WP_SHMEM: u64 = 1 << 12;
const MODE_MISSING: u64 = 1;
const MODE_WP: u64 = 1 << 1;
const COPY_DONT_WAKE: u64 = 1;

const EVENT_FAULT: u8 = 0x12;
const EVENT_FORK: u8 = 0x13;
const EVENT_REMOVE: u8 = 0x15;

/// The request of `struct uffdio_copy`: destination, source, length, mode, bytes done.
const COPY: libc::Ioctl = libc::_IOWR::<[u64; 5]>(0xaa, 3);
/// That of `struct uffdio_zeropage`: start, length, mode, bytes done.
const ZERO: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 4);

/// The faults of some of one process's addresses.
#[derive(Debug)]
pub struct Userfaults(OwnedFd);

/// What that process has done.
#[derive(Debug, PartialEq, Eq)]
pub enum Event {
    /// It waits for the page at this address.
    Fault(u64),
    /// It has given these addresses back to the host.
    Remove(Range<u64>),
}

impl Userfaults {
    /// The request, on `/dev/userfaultfd`, that makes one.
    pub const NEW: libc::Ioctl = libc::_IO(0xaa, 0);
    /// That of `struct uffdio_api`: version, features, ioctls.
    pub const API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
    /// That of `struct uffdio_register`: start, length, mode, ioctls.
    pub const REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0);
    /// That of `struct uffdio_range`: start, length.
    pub const WAKE: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 2);

    /// Opens `/dev/userfaultfd`, with which any process can have KVM's faults held back.
    pub fn device() -> io::Result<File> {
        File::options().read(true).write(true).open("/dev/userfaultfd")
    }

    /// Holds back every first touch of `addresses`, KVM's too, until someone supplies the page.
    /// Ranges that are given back to the host are reported.
    pub fn of_missing_pages(addresses: Range<u64>) -> io::Result<Self> {
        let faults = match Self::device() {
            Ok(device) => Self::from_device(device.as_fd())?,
            // SAFETY: it can only fill pages that nobody has seen yet.
            Err(_) => Self(unsafe { userfaultfd(FLAGS) }?),
        };
        faults.agree(FEATURE_EVENT_REMOVE)?;
        faults.register([addresses], MODE_MISSING)
    }

    /// Holds back every touch of a hole in the memory files that `extents` map, until someone has
    /// filled it. If it is `exact`, and the host can, a page's neighbours are not mapped with it.
    pub fn of_holes(
        device: BorrowedFd<'_>,
        extents: impl IntoIterator<Item = Range<u64>>,
        exact: bool,
    ) -> io::Result<Self> {
        // A kernel that lacks a feature refuses it, and then takes another handshake.
        let faults = Self::from_device(device)?;
        if exact && faults.agree(FEATURE_WP_SHMEM).is_ok() {
            return faults.register(extents, MODE_MISSING | MODE_WP);
        }
        faults.agree(0)?;
        faults.register(extents, MODE_MISSING)
    }

    /// Fails if the host lacks what exact working sets need.
    pub fn probe() -> io::Result<()> {
        Self::unprivileged(FEATURE_WP_SHMEM).map(drop)
    }

    /// Makes `addresses` ones that could be write-protected. This needs no privilege.
    pub(crate) fn of_protected_pages(addresses: Range<u64>) -> io::Result<Self> {
        Self::unprivileged(FEATURE_WP_SHMEM)?.register([addresses], MODE_WP)
    }

    /// Makes `addresses`, which nothing touches, ones that can be supplied. Nor does this.
    pub(crate) fn of_idle_pages(addresses: Range<u64>) -> io::Result<Self> {
        Self::unprivileged(0)?.register([addresses], MODE_MISSING)
    }

    /// Takes one that another process has sent.
    pub fn adopt(fd: OwnedFd) -> io::Result<Self> {
        let kind = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))?;
        if kind.as_os_str() != "anon_inode:[userfaultfd]" {
            return Err(io::Error::other("its descriptor is not a userfaultfd"));
        }
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Self(fd))
    }

    /// The next event, if there is one now.
    pub fn event(&self) -> io::Result<Option<Event>> {
        let mut message = [[0; 8]; 4];
        // The sender can make the descriptor blocking again. Linux 6.10 can be told not to wait.
        let mut into = [IoSliceMut::new(message.as_flattened_mut())];
        let read = match rustix::io::preadv2(self, &mut into, u64::MAX, ReadWriteFlags::NOWAIT) {
            Err(Errno::OPNOTSUPP) => rustix::io::readv(self, &mut into),
            read => read,
        };
        if let Err(Errno::AGAIN | Errno::INTR) = read {
            return Ok(None);
        }
        let [_, first, second, _] = read.map(|_| message.map(u64::from_ne_bytes))?;
        match message[0][0] {
            EVENT_FAULT => Ok(Some(Event::Fault(second))),
            EVENT_REMOVE => Ok(Some(Event::Remove(first..second))),
            other => {
                if other == EVENT_FORK {
                    // SAFETY: the kernel has just given this process the child's descriptor.
                    drop(unsafe { OwnedFd::from_raw_fd(first as i32) });
                }
                Err(io::Error::other(format!("its userfaultfd reports event {other:#x}")))
            }
        }
    }

    /// Puts `bytes` at `address`, up to the first page that is there already, and wakes whoever
    /// waits for them. Gives how many bytes that was. If it was none, the error is
    /// [`io::ErrorKind::AlreadyExists`], or [`io::ErrorKind::WouldBlock`] while an event is unread.
    pub fn supply(&self, address: u64, bytes: &[u8]) -> io::Result<usize> {
        self.copy(address, bytes, 0)
    }

    /// Puts all of `bytes` at `address`, where no page may be yet, and wakes nobody.
    pub fn supply_quietly(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let mut done = 0;
        while done < bytes.len() {
            done += self.copy(address + done as u64, &bytes[done..], COPY_DONT_WAKE)?;
        }
        Ok(())
    }

    /// As [`Self::supply`], for zeros, which take no memory. Reserved huge pages have none such.
    pub fn supply_zeros(&self, address: u64, len: usize) -> io::Result<usize> {
        self.fill(ZERO, &mut [address, len as u64, 0, 0])
    }

    /// Has whoever waits for a page of `addresses` touch it again.
    pub fn wake(&self, addresses: Range<u64>) -> io::Result<()> {
        self.control(Self::WAKE, &mut [addresses.start, addresses.end - addresses.start])
    }

    fn from_device(device: BorrowedFd<'_>) -> io::Result<Self> {
        // SAFETY: the request takes flags, and touches no memory.
        match unsafe { libc::ioctl(device.as_raw_fd(), Self::NEW, FLAGS.bits()) } {
            ..0 => Err(io::Error::last_os_error()),
            // SAFETY: the kernel has just made this descriptor.
            fd => Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) })),
        }
    }

    fn unprivileged(features: u64) -> io::Result<Self> {
        // SAFETY: no page is ever protected, and none that is missing is touched, so nothing waits.
        let faults = Self(unsafe { userfaultfd(FLAGS | USER_MODE_ONLY)? });
        faults.agree(features).and(Ok(faults))
    }

    fn agree(&self, features: u64) -> io::Result<()> {
        self.control(Self::API, &mut [API_VERSION, features, 0])
    }

    fn register(self, ranges: impl IntoIterator<Item = Range<u64>>, mode: u64) -> io::Result<Self> {
        for Range { start, end } in ranges {
            self.control(Self::REGISTER, &mut [start, end - start, mode, 0])?;
        }
        Ok(self)
    }

    fn copy(&self, address: u64, bytes: &[u8], mode: u64) -> io::Result<usize> {
        let source = bytes.as_ptr().expose_provenance() as u64;
        self.fill(COPY, &mut [address, source, bytes.len() as u64, mode, 0])
    }

    /// Makes a request whose last word becomes the bytes done, or an error's negated number.
    fn fill(&self, request: libc::Ioctl, words: &mut [u64]) -> io::Result<usize> {
        let outcome = self.control(request, words);
        match words[words.len() - 1] as i64 {
            done @ 1.. => Ok(done as usize),
            _ => outcome.and(Ok(0)),
        }
    }

    fn control(&self, request: libc::Ioctl, words: &mut [u64]) -> io::Result<()> {
        assert_eq!(request >> 16 & 0x3fff, size_of_val(words) as libc::Ioctl);
        // SAFETY: the argument has the size that the request encodes, and any bytes that it points
        // to are only read.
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{PAGE_SIZE, Region};

    #[test]
    fn a_copy_stops_at_a_page_that_is_there_and_fails_only_if_it_starts_at_one() {
        let region = Region::reserve(4).unwrap();
        let page = |number: usize| (region.as_ptr().addr() + number * PAGE_SIZE) as u64;
        let (faults, bytes) =
            (Userfaults::of_idle_pages(page(0)..page(3)).unwrap(), [1; 3 * PAGE_SIZE]);
        assert_eq!(faults.supply_zeros(page(2), PAGE_SIZE).unwrap(), PAGE_SIZE);
        assert_eq!(faults.supply(page(1), &bytes[PAGE_SIZE..]).unwrap(), PAGE_SIZE);
        let refusals = [
            faults.supply_quietly(page(0), &bytes).unwrap_err(),
            faults.supply(page(0), &bytes).unwrap_err(),
            faults.supply(page(3), &bytes[..PAGE_SIZE]).unwrap_err(),
        ];
        let (there, unregistered) = (io::ErrorKind::AlreadyExists, io::ErrorKind::NotFound);
        assert_eq!(refusals.map(|it| it.kind()), [there, there, unregistered]);
    }

    #[test]
    fn a_feature_that_the_host_lacks_leaves_room_for_another_handshake() {
        // SAFETY: no range is registered.
        let faults = Userfaults(unsafe { userfaultfd(FLAGS | USER_MODE_ONLY) }.unwrap());
        assert!(faults.agree(1 << 62).is_err() && faults.agree(0).is_ok());
    }
}
