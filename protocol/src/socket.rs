//! The control socket: one `postcard` message and its descriptors in each packet.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Grant;
use crate::message::{Mark, Report, Request};

/// The largest encoded message, in bytes.
pub const MAX_MESSAGE: usize = 4096;

/// The most descriptors in one message. It is Linux's limit.
pub const MAX_DESCRIPTORS: usize = 253;

const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS));

/// One end of a `SOCK_SEQPACKET` pair.
///
/// A message is sent or received whole or not at all, so a non-blocking socket suits tokio's
/// `AsyncFd`: a call that gives [`ErrorKind::WouldBlock`] can simply be made again. A closed peer
/// reads as [`ErrorKind::UnexpectedEof`], and a bad message as [`ErrorKind::InvalidData`].
#[derive(Debug)]
pub struct Socket(OwnedFd);

impl Socket {
    /// Two connected, blocking, close-on-exec ends.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let (a, b) = rustix::net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
        Ok((Self(a), Self(b)))
    }

    /// Listens at `path`. Each socket that is accepted there is one of these.
    pub fn listen(path: &Path) -> io::Result<OwnedFd> {
        let listener = Self::unconnected()?;
        rustix::net::bind(&listener, &SocketAddrUnix::new(path)?)?;
        rustix::net::listen(&listener, 64)?;
        Ok(listener)
    }

    /// Connects to such a listener, without waiting. The socket is non-blocking.
    pub fn connect(path: &Path) -> io::Result<Self> {
        let socket = Self(Self::unconnected()?);
        socket.set_nonblocking(true)?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(path)?)?;
        Ok(socket)
    }

    fn unconnected() -> io::Result<OwnedFd> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        Ok(rustix::net::socket_with(AddressFamily::UNIX, kind, flags, None)?)
    }

    /// Makes calls on this end fail where they would wait.
    pub fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        Ok(rustix::io::ioctl_fionbio(&self.0, nonblocking)?)
    }

    /// Whether a message could be sent now, or would fail for some other cause than a full socket.
    pub fn has_room(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], Some(&Timespec::default())) != Ok(0)
    }

    /// Sends a request to the VMM.
    pub fn send_request(&self, request: Request<BorrowedFd<'_>>) -> io::Result<()> {
        self.send_any_request(request)
    }

    /// Sends it a grant, and closes what that held.
    pub fn send_grant(&self, grant: Grant<OwnedFd>) -> io::Result<()> {
        self.send_any_request(Request::Grant(grant))
    }

    fn send_any_request(&self, request: Request<impl AsFd>) -> io::Result<()> {
        let mut fds = Vec::new();
        self.send(&request.map(&mut |fd| Ok(set_aside(&mut fds, fd)))?, &fds)
    }

    /// Sends a report to the server.
    pub fn send_report(&self, report: Report<BorrowedFd<'_>>) -> io::Result<()> {
        let mut fds = Vec::new();
        self.send(&report.map(&mut |fd| Ok(set_aside(&mut fds, fd)))?, &fds)
    }

    /// Receives the server's next request.
    pub fn recv_request(&self) -> io::Result<Request<OwnedFd>> {
        self.recv(|wire: Request<Mark>, next| wire.map(&mut |_| next()))
    }

    /// Receives the VMM's next report.
    pub fn recv_report(&self) -> io::Result<Report<OwnedFd>> {
        self.recv(|wire: Report<Mark>, next| wire.map(&mut |_| next()))
    }

    /// Receives what [`Self::send`] sent.
    pub fn recv_any<M: DeserializeOwned>(&self) -> io::Result<(M, Vec<OwnedFd>)> {
        self.recv(|message, next| Ok((message, std::iter::from_fn(|| next().ok()).collect())))
    }

    /// Sends a message of any other kind, with its descriptors beside it.
    pub fn send(&self, wire: &impl Serialize, fds: &[impl AsFd]) -> io::Result<()> {
        let fds = &Vec::from_iter(fds.iter().map(AsFd::as_fd));
        let too_large = |what| io::Error::new(ErrorKind::InvalidInput, what);
        let mut bytes = [0; MAX_MESSAGE];
        let bytes = postcard::to_slice(wire, &mut bytes)
            .map_err(|_| too_large(format!("a message is over {MAX_MESSAGE} bytes")))?;
        let mut space = [MaybeUninit::uninit(); ANCILLARY];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        let fits = fds.len() <= MAX_DESCRIPTORS
            && (fds.is_empty() || ancillary.push(SendAncillaryMessage::ScmRights(fds)));
        if !fits {
            return Err(too_large(format!("a message has over {MAX_DESCRIPTORS} descriptors")));
        }
        let body = [IoSlice::new(bytes)];
        retry_on_intr(|| {
            rustix::net::sendmsg(&self.0, &body, &mut ancillary, SendFlags::NOSIGNAL)
        })?;
        Ok(())
    }

    /// Receives a wire form `W`, into which `restore` puts the descriptors that came with it.
    fn recv<W: DeserializeOwned, M>(
        &self,
        restore: impl FnOnce(W, &mut dyn FnMut() -> io::Result<OwnedFd>) -> io::Result<M>,
    ) -> io::Result<M> {
        let mut bytes = [0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); ANCILLARY];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let packet = loop {
            let mut body = [IoSliceMut::new(&mut bytes)];
            match rustix::net::recvmsg(&self.0, &mut body, &mut ancillary, RecvFlags::CMSG_CLOEXEC)
            {
                // A peer that closes with requests unread leaves a reset in front of its last words.
                Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => {}
                other => break other?,
            }
        };
        if packet.bytes == 0 {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the control socket is closed"));
        }
        if packet.flags.contains(ReturnFlags::TRUNC) {
            return Err(invalid("a message is too long"));
        }
        if packet.flags.contains(ReturnFlags::CTRUNC) {
            return Err(invalid("a message's descriptors were lost: too many files are open"));
        }
        let Ok((wire, [])) = postcard::take_from_bytes(&bytes[..packet.bytes]) else {
            return Err(invalid("a message is malformed"));
        };
        let rights = ancillary.drain().filter_map(|message| match message {
            RecvAncillaryMessage::ScmRights(fds) => Some(fds),
            _ => None,
        });
        let mut fds = rights.flatten();
        let message =
            restore(wire, &mut || fds.next().ok_or_else(|| invalid("a descriptor is missing")))?;
        match fds.next() {
            Some(_) => Err(invalid("a message has descriptors to spare")),
            None => Ok(message),
        }
    }
}

fn set_aside<F>(fds: &mut Vec<F>, fd: F) -> Mark {
    fds.push(fd);
    Mark::default()
}

fn invalid(why: &'static str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

impl From<OwnedFd> for Socket {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl From<Socket> for OwnedFd {
    fn from(socket: Socket) -> Self {
        socket.0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Attach, Carrier, Difference, Memory, WorkingSet, blob};

    #[test]
    fn each_descriptor_arrives_in_its_own_field() {
        let blobs: Vec<_> = (0..6).map(|n| blob::seal("test", &[n]).unwrap()).collect();
        let fd = |n: usize| blobs[n].as_fd();
        let sent = Request::Attach(Attach {
            memory: Memory { layout: fd(0), segments: vec![fd(1), fd(2)], tether: None },
            state: fd(3),
            working_set: WorkingSet::Prepopulate(fd(4)),
            rewindable: true,
            lean: false,
            carrier: Carrier::Rings(fd(5)),
        });
        let (server, vmm) = Socket::pair().unwrap();
        server.send_request(sent.clone()).unwrap();
        let received = vmm.recv_request().unwrap();
        assert_eq!(
            received.map(&mut |fd| blob::read(fd, 1)).unwrap(),
            sent.map(&mut |fd| blob::read(fd, 1)).unwrap()
        );
    }

    #[test]
    fn the_wrong_number_of_descriptors_is_refused() {
        let (server, vmm) = Socket::pair().unwrap();
        server.send(&Request::<Mark>::Rewind(Carrier::Rings(0)), &[] as &[OwnedFd]).unwrap();
        server.send(&Request::<Mark>::Stats, &[server.as_fd()]).unwrap();
        assert_eq!(vmm.recv_request().unwrap_err().to_string(), "a descriptor is missing");
        assert!(vmm.recv_request().unwrap_err().to_string().contains("to spare"));
    }

    #[test]
    fn oversized_messages_are_refused_by_the_sender() {
        let (server, vmm) = Socket::pair().unwrap();
        let long = vmm.send_report(Report::Failed("x".repeat(MAX_MESSAGE)));
        let many = server.send(&Request::<Mark>::Stats, &[vmm.as_fd(); MAX_DESCRIPTORS + 1]);
        assert_eq!([long, many].map(|sent| sent.unwrap_err().kind()), [ErrorKind::InvalidInput; 2]);
    }

    #[test]
    fn the_most_descriptors_that_linux_allows_all_arrive() {
        let ((server, vmm), file) = (Socket::pair().unwrap(), blob::seal("test", b"").unwrap());
        server.send(&0u8, &[file.as_fd(); MAX_DESCRIPTORS]).unwrap();
        assert_eq!(vmm.recv_any::<u8>().unwrap().1.len(), 253);
    }

    #[test]
    fn the_descriptors_of_a_refused_message_are_closed() {
        let ((server, vmm), (kept, sent)) = (Socket::pair().unwrap(), Socket::pair().unwrap());
        server.send(&u64::MAX, &[sent]).unwrap();
        assert_eq!(vmm.recv_request().unwrap_err().kind(), ErrorKind::InvalidData);
        kept.set_nonblocking(true).unwrap();
        assert_eq!(kept.recv_report().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }

    #[test]
    fn the_longest_difference_fits_in_a_message() {
        let difference =
            Difference { count: u64::MAX, pages: vec![u64::MAX; Difference::MAX_LISTED] };
        let (server, vmm) = Socket::pair().unwrap();
        vmm.send_report(Report::Verified(difference.clone())).unwrap();
        assert!(matches!(server.recv_report(), Ok(Report::Verified(got)) if got == difference));
    }

    #[test]
    fn last_words_outlive_a_peer_that_left_requests_unread() {
        let (server, vmm) = Socket::pair().unwrap();
        server.set_nonblocking(true).unwrap();
        assert_eq!(server.recv_report().unwrap_err().kind(), ErrorKind::WouldBlock);
        server.send_request(Request::Stats).unwrap();
        vmm.send_report(Report::Failed("why".into())).unwrap();
        drop(vmm);
        assert!(matches!(server.recv_report(), Ok(Report::Failed(why)) if why == "why"));
        assert_eq!(server.recv_report().unwrap_err().kind(), ErrorKind::UnexpectedEof);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn noise_does_not_disturb_the_next_message(noise in prop::collection::vec(any::<u8>(), 1..16)) {
            let (server, vmm) = Socket::pair().unwrap();
            rustix::net::send(&server, &noise, SendFlags::empty()).unwrap();
            server.send_request(Request::Drain).unwrap();
            if let Err(error) = vmm.recv_request() {
                prop_assert_eq!(error.kind(), ErrorKind::InvalidData);
            }
            prop_assert!(matches!(vmm.recv_request(), Ok(Request::Drain)));
        }
    }
}
