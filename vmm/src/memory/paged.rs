//! RAM whose pages another process supplies, by Firecracker's userfaultfd handshake.

use std::fs::File;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::mm::UserfaultfdFlags;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::json;

use super::{Memory, size};
use crate::host::{Attempt, HostError, is_ready, readiness};
use crate::map;

const FLAGS: UserfaultfdFlags = UserfaultfdFlags::CLOEXEC.union(UserfaultfdFlags::NONBLOCK);
const API_VERSION: u64 = 0xaa;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const MODE_MISSING: u64 = 1;

const USERFAULTFD_IOC_NEW: libc::Ioctl = libc::_IO(0xaa, 0);
/// `struct uffdio_api`: version, features, ioctls.
const UFFDIO_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(0xaa, 0x3f);
/// `struct uffdio_register`: start, length, mode, ioctls.
const UFFDIO_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(0xaa, 0);
/// `struct uffdio_range`: start, length.
const UFFDIO_WAKE: libc::Ioctl = libc::_IOR::<[u64; 2]>(0xaa, 2);

/// A server that has hung up is given up for dead once it leaves faults unread at this many looks
/// in a row.
const PATIENCE: u32 = 200;
const GLANCE: Duration = Duration::from_millis(10);

/// The process that serves a VM's pages.
pub struct PageServer {
    /// If this closed too, missing pages would silently read as zeros.
    faults: OwnedFd,
    socket: UnixStream,
    /// Absent before Linux 6.5.
    process: Option<OwnedFd>,
    ram: [u64; 2],
}

impl PageServer {
    /// Hands the untouched RAM of `memory` to whoever listens at `path`.
    pub fn connect(path: &Path, memory: &Memory, page_size: u64) -> Result<Self, HostError> {
        let (start, len) = (memory.regions[0].as_ptr().addr() as u64, size(&memory.regions[0]));
        let faults = open().to("create a userfaultfd")?;
        control(&faults, UFFDIO_API, &mut [API_VERSION, FEATURE_EVENT_REMOVE, 0])
            .and_then(|()| control(&faults, UFFDIO_REGISTER, &mut [start, len, MODE_MISSING, 0]))
            .to("register RAM with a userfaultfd")?;

        let socket = UnixStream::connect(path).to("connect to the page server")?;
        let process = peer(&socket);
        let pieces = map::ram_pieces(0..len).map(|piece| {
            json!({
                "base_host_virt_addr": start + piece.start,
                "size": piece.end - piece.start,
                "offset": piece.start,
                "page_size": page_size,
                // Despite its name, in bytes.
                "page_size_kib": page_size,
            })
        });
        let greeting = serde_json::Value::from_iter(pieces).to_string();
        let (mut space, fds) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [faults.as_fd()]);
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&fds));
        let body = [IoSlice::new(greeting.as_bytes())];
        rustix::net::sendmsg(&socket, &body, &mut rights, SendFlags::NOSIGNAL)
            .to("greet the page server")?;
        Ok(Self { faults, socket, process, ram: [start, len] })
    }

    /// Returns once the server is dead. To hang up is not enough: some do after the handshake.
    pub fn outlive(&self) {
        while !is_ready(&self.socket, PollFlags::RDHUP, None) {}
        let has_exited = |process| is_ready(process, PollFlags::IN, Some(Duration::ZERO));
        let mut ignored = 0;
        while ignored < PATIENCE && !self.process.as_ref().is_some_and(has_exited) {
            // A fault that the server took and never answered comes again, and so can be seen.
            if !is_ready(&self.faults, PollFlags::IN, Some(PATIENCE * GLANCE / 4)) {
                let _ = control(&self.faults, UFFDIO_WAKE, &mut { self.ram });
            }
            std::thread::sleep(GLANCE);
            // Once a server has made the descriptor blocking, it polls as an error and tells nothing.
            let is_unread =
                readiness(&self.faults, PollFlags::IN, Some(Duration::ZERO)) == PollFlags::IN;
            ignored = if is_unread { ignored + 1 } else { 0 };
        }
    }
}

/// The device needs no privilege, and the system call no device.
fn open() -> io::Result<OwnedFd> {
    let Ok(device) = File::options().read(true).write(true).open("/dev/userfaultfd") else {
        // SAFETY: only guest RAM is registered, which is reached by volatile copies alone.
        return Ok(unsafe { rustix::mm::userfaultfd(FLAGS) }?);
    };
    // SAFETY: the request takes flags, and touches no memory.
    match unsafe { libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, FLAGS.bits()) } {
        ..0 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just made this descriptor.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd) }),
    }
}

fn peer(socket: &UnixStream) -> Option<OwnedFd> {
    let (mut fd, mut len) = (-1, size_of::<libc::c_int>() as libc::socklen_t);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERPIDFD);
    // SAFETY: the kernel writes one `int`, which on success is a new descriptor.
    unsafe {
        let status =
            libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut fd).cast(), &mut len);
        (status == 0).then(|| OwnedFd::from_raw_fd(fd))
    }
}

fn control(faults: &OwnedFd, request: libc::Ioctl, words: &mut [u64]) -> io::Result<()> {
    assert_eq!(request >> 16 & 0x3fff, size_of_val(words) as libc::Ioctl);
    // SAFETY: the argument has the size that the request encodes.
    match unsafe { libc::ioctl(faults.as_raw_fd(), request, words.as_mut_ptr()) } {
        ..0 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
