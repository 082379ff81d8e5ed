//! What joins two devices: an eventfd each way for rings, and a socket for regions. A ring that
//! went by the socket would take longer, and would draw its sleeper onto the ringer's core.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use quickmatch_protocol::{self as protocol, Share, Socket};
use rustix::event::{EventfdFlags, eventfd};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};

const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(2));
const CUT_SHORT: ReturnFlags = ReturnFlags::TRUNC.union(ReturnFlags::CTRUNC);
const SENDING: SendFlags = SendFlags::DONTWAIT.union(SendFlags::NOSIGNAL);

/// One end of it.
pub struct Wire(pub protocol::Wire<OwnedFd>);

/// What has come on its socket.
pub enum Heard {
    /// As yet.
    Nothing,
    /// It is now the hearer's.
    Region(Share<OwnedFd>),
    /// The peer has left, or has sent what no device would.
    Gone,
}

impl Wire {
    pub(crate) fn pair() -> io::Result<[protocol::Wire<OwnedFd>; 2]> {
        let bell = || eventfd(1, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let ((first, second), a, b) = (Socket::pair()?, bell()?, bell()?);
        Ok([
            protocol::Wire {
                socket: first.into(),
                own_bell: a.try_clone()?,
                peer_bell: b.try_clone()?,
            },
            protocol::Wire { socket: second.into(), own_bell: b, peer_bell: a },
        ])
    }

    /// A bell is always readable, and each write is an edge. It adds nothing, since a peer could
    /// fill the bell and make it blocking, and so stop whoever rings it for good.
    pub fn ring(&self) {
        _ = rustix::io::write(&self.0.peer_bell, &0u64.to_ne_bytes());
    }

    /// Passes a region to the peer.
    pub fn give(&self, Share { memory, lease }: &Share<OwnedFd>) -> rustix::io::Result<()> {
        let (mut space, both) =
            ([MaybeUninit::uninit(); ANCILLARY], [memory.as_fd(), lease.as_fd()]);
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&both));
        match net::sendmsg(&self.0.socket, &[IoSlice::new(&[0])], &mut ancillary, SENDING) {
            Ok(_) => Ok(()),
            Err(Errno::PIPE | Errno::CONNRESET) => Err(Errno::PIPE),
            Err(_) => Err(Errno::NOBUFS),
        }
    }

    /// It does not wait.
    pub fn hear(&self) -> Heard {
        let mut space = [MaybeUninit::uninit(); ANCILLARY];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
        match net::recvmsg(&self.0.socket, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags)
        {
            Ok(message) if message.bytes == 1 && !message.flags.intersects(CUT_SHORT) => {}
            Err(Errno::AGAIN | Errno::INTR) => return Heard::Nothing,
            // A peer that closes with regions unread leaves one reset in front of its last words.
            Err(Errno::CONNRESET) => return self.hear(),
            _ => return Heard::Gone,
        }
        let Some(RecvAncillaryMessage::ScmRights(rights)) = ancillary.drain().next() else {
            return Heard::Gone;
        };
        match <[OwnedFd; 2]>::try_from(Vec::from_iter(rights)) {
            Ok([memory, lease]) => Heard::Region(Share { memory, lease }),
            Err(_) => Heard::Gone,
        }
    }
}

#[cfg(test)]
mod tests {
    use rustix::event::epoll::{self, EventData, EventFlags};

    use super::*;

    #[test]
    fn a_bell_that_its_owner_has_filled_and_made_blocking_still_rings() {
        let [ours, theirs] = Wire::pair().unwrap();
        let events = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let flags = EventFlags::IN | EventFlags::ET;
        epoll::add(&events, &theirs.own_bell, EventData::new_u64(0), flags).unwrap();
        let edges = || {
            let mut list = [MaybeUninit::uninit()];
            epoll::wait(&events, &mut list, Some(&Default::default())).unwrap().0.len()
        };
        rustix::io::write(&theirs.own_bell, &(u64::MAX - 2).to_ne_bytes()).unwrap();
        rustix::io::ioctl_fionbio(&theirs.own_bell, false).unwrap();
        assert_eq!([edges(), edges()], [1, 0]);
        Wire(ours).ring();
        assert_eq!([edges(), edges()], [1, 0]);
    }
}
