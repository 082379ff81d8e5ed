//! RAM whose pages another process supplies, by Firecracker's userfaultfd handshake.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use quickmatch_mmtemplate::Userfaults;
use rustix::event::PollFlags;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde_json::json;

use super::{Memory, size};
use crate::host::{Attempt, HostError, is_ready, readiness};
use crate::map;

/// A server that has hung up is given up for dead once it leaves faults unread at this many looks
/// in a row.
const PATIENCE: u32 = 200;
const GLANCE: Duration = Duration::from_millis(10);

/// The process that serves a VM's pages.
pub struct PageServer {
    /// If this closed too, missing pages would silently read as zeros.
    faults: Userfaults,
    socket: UnixStream,
    /// Absent before Linux 6.5.
    process: Option<OwnedFd>,
    ram: Range<u64>,
}

impl PageServer {
    /// Hands the untouched RAM of `memory` to whoever listens at `path`.
    pub fn connect(path: &Path, memory: &Memory, page_size: u64) -> Result<Self, HostError> {
        let (start, len) = (memory.regions[0].as_ptr().addr() as u64, size(&memory.regions[0]));
        let ram = start..start + len;
        let faults =
            Userfaults::of_missing_pages(ram.clone()).to("register RAM with a userfaultfd")?;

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
        Ok(Self { faults, socket, process, ram })
    }

    /// Returns once the server is dead. To hang up is not enough: some do after the handshake.
    pub fn outlive(&self) {
        while !is_ready(&self.socket, PollFlags::RDHUP, None) {}
        let has_exited = |process| is_ready(process, PollFlags::IN, Some(Duration::ZERO));
        let mut ignored = 0;
        while ignored < PATIENCE && !self.process.as_ref().is_some_and(has_exited) {
            // A fault that the server took and never answered comes again, and so can be seen.
            if !is_ready(&self.faults, PollFlags::IN, Some(PATIENCE * GLANCE / 4)) {
                let _ = self.faults.wake(self.ram.clone());
            }
            std::thread::sleep(GLANCE);
            // Once a server has made the descriptor blocking, it polls as an error and tells nothing.
            let is_unread =
                readiness(&self.faults, PollFlags::IN, Some(Duration::ZERO)) == PollFlags::IN;
            ignored = if is_unread { ignored + 1 } else { 0 };
        }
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
