//! The socket of a line. Each message is one byte: a ring, or a region if it has descriptors.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use quickmatch_protocol::Share;
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(2));
const SENDING: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

pub struct Wire(pub OwnedFd);

pub enum Heard {
    Nothing,
    Ring,
    Region(Share<OwnedFd>),
    /// The peer has left, or has sent what no device would.
    Gone,
}

impl Wire {
    /// A peer whose socket is full will wake anyway.
    pub fn ring(&self) {
        _ = net::send(&self.0, &[0], SENDING);
    }

    pub fn give(&self, Share { memory, lease }: &Share<OwnedFd>) -> rustix::io::Result<()> {
        let (mut space, both) =
            ([MaybeUninit::uninit(); ANCILLARY], [memory.as_fd(), lease.as_fd()]);
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&both));
        match net::sendmsg(&self.0, &[IoSlice::new(&[0])], &mut ancillary, SENDING) {
            Ok(_) => Ok(()),
            Err(Errno::PIPE | Errno::CONNRESET) => Err(Errno::PIPE),
            Err(_) => Err(Errno::NOBUFS),
        }
    }

    pub fn hear(&self) -> Heard {
        let mut space = [MaybeUninit::uninit(); ANCILLARY];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        match net::recvmsg(&self.0, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags) {
            Ok(message) if message.bytes == 1 => {}
            Err(Errno::AGAIN | Errno::INTR) => return Heard::Nothing,
            // A peer that closes with rings unread leaves a reset in front of its last words.
            Err(Errno::CONNRESET) => return Heard::Ring,
            _ => return Heard::Gone,
        }
        let Some(RecvAncillaryMessage::ScmRights(rights)) = ancillary.drain().next() else {
            return Heard::Ring;
        };
        match <[OwnedFd; 2]>::try_from(Vec::from_iter(rights)) {
            Ok([memory, lease]) => Heard::Region(Share { memory, lease }),
            Err(_) => Heard::Gone,
        }
    }
}
