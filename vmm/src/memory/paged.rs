//! RAM whose pages another process supplies, by Firecracker's userfaultfd handshake.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use quickmatch_mmtemplate::Userfaults;
use quickmatch_protocol::greeting::{self, Area};
use rustix::event::PollFlags;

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
        let (start, len) = (memory.regions()[0].as_ptr().addr() as u64, size(&memory.regions()[0]));
        let ram = start..start + len;
        let faults =
            Userfaults::of_missing_pages(ram.clone()).to("register RAM with a userfaultfd")?;

        let socket = UnixStream::connect(path).to("connect to the page server")?;
        let process = greeting::peer(&socket);
        let areas = Vec::from_iter(map::ram_pieces(0..len).map(|piece| Area {
            address: start + piece.start,
            size: piece.end - piece.start,
            offset: piece.start,
            page_size,
        }));
        greeting::send(&socket, &areas, faults.as_fd()).to("greet the page server")?;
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
