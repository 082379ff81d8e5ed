//! A monitor for VMs that run alone. All who join have one region in common, and a line to each of
//! the others, whose number is that one's id.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use quickmatch_abi::shm::device::Line;
use quickmatch_protocol::{Grant, Request, Share, Socket};
use rustix::fs::{SealFlags, fcntl_add_seals};

use crate::Monitor;
use crate::wire::Wire;

/// The peers that have joined.
pub struct Lobby {
    common: Share<OwnedFd>,
    peers: BTreeMap<Line, Socket>,
    last: Line,
}

impl Lobby {
    /// The most peers at once.
    const MAX_PEERS: usize = 64;

    /// Ids are given in turn, from 1 to this.
    const LAST_ID: Line = 255;

    /// An empty one, whose region has this many chunks.
    pub fn new(chunks: u16) -> io::Result<Self> {
        let common = Monitor::new(u64::MAX)?.allocate(chunks)?;
        // Or one peer could make it read-only for all who come later.
        fcntl_add_seals(&common.memory, SealFlags::SEAL)?;
        Ok(Self { common, peers: BTreeMap::new(), last: 0 })
    }

    /// Introduces a device that has connected, and gives its id.
    pub fn admit(&mut self, newcomer: Socket) -> io::Result<Line> {
        // A device sends nothing, so anything to read is the end.
        self.peers.retain(|_, it| {
            it.recv_report().is_err_and(|it| it.kind() == io::ErrorKind::WouldBlock)
        });
        let mut ids = (self.last + 1..=Self::LAST_ID).chain(1..);
        let peer = ids
            .find(|id| !self.peers.contains_key(id))
            .filter(|_| self.peers.len() < Self::MAX_PEERS);
        let peer = peer.ok_or_else(|| {
            io::Error::other(format!("there are {} peers already", Self::MAX_PEERS))
        })?;
        let common = Share { memory: self.common.memory.as_fd(), lease: self.common.lease.as_fd() };
        newcomer.set_nonblocking(true)?;
        newcomer.send_request(Request::Grant(Grant::Welcome { peer, common }))?;
        for (&id, elder) in &self.peers {
            let [first, second] = Wire::pair()?;
            // One that has stopped reading never meets the newcomer.
            if elder.send_grant(Grant::Line { line: peer, wire: first, memory: None }).is_ok() {
                newcomer.send_grant(Grant::Line { line: id, wire: second, memory: None })?;
            }
        }
        self.peers.insert(peer, newcomer);
        self.last = peer;
        Ok(peer)
    }
}
