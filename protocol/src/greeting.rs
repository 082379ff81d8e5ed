//! Firecracker's handshake with a page server: a list of areas in JSON, and their userfaultfd.

use std::io::{self, ErrorKind, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};

/// The longest greeting, in bytes.
const MAX_LEN: usize = 16 * 1024;

const ANCILLARY: usize = rustix::cmsg_space!(ScmRights(1));

/// Some of a VMM's addresses. All four are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Area {
    /// The first.
    pub address: u64,
    /// How many there are.
    pub size: u64,
    /// Where they lie in the memory file.
    pub offset: u64,
    /// The unit in which they are supplied.
    pub page_size: u64,
}

#[derive(Serialize, Deserialize)]
struct Wire {
    base_host_virt_addr: u64,
    size: u64,
    offset: u64,
    /// Absent before Firecracker 1.11.
    page_size: Option<u64>,
    /// Despite its name, in bytes. Absent before Firecracker 1.7.
    page_size_kib: Option<u64>,
}

/// Greets a page server.
pub fn send(socket: &UnixStream, areas: &[Area], faults: BorrowedFd<'_>) -> io::Result<()> {
    let wire = areas.iter().map(|&Area { address, size, offset, page_size }| Wire {
        base_host_virt_addr: address,
        size,
        offset,
        page_size: Some(page_size),
        page_size_kib: Some(page_size),
    });
    let body = serde_json::to_vec(&Vec::from_iter(wire))?;
    let (mut space, fds) = ([MaybeUninit::uninit(); ANCILLARY], [faults]);
    let mut rights = SendAncillaryBuffer::new(&mut space);
    rights.push(SendAncillaryMessage::ScmRights(&fds));
    if body.len() > MAX_LEN {
        return Err(io::Error::new(ErrorKind::InvalidInput, "a greeting has too many areas"));
    }
    let (parts, flags) = ([IoSlice::new(&body)], SendFlags::NOSIGNAL);
    let sent = retry_on_intr(|| rustix::net::sendmsg(socket, &parts, &mut rights, flags))?;
    // A page server reads once, so the rest cannot follow.
    (sent == body.len()).then_some(()).ok_or(ErrorKind::WriteZero.into())
}

/// Waits for a VMM's greeting. Nothing in it is checked but its form.
pub fn receive(socket: &UnixStream) -> io::Result<(Vec<Area>, OwnedFd)> {
    let (mut bytes, mut space) = (vec![0; MAX_LEN], [MaybeUninit::uninit(); ANCILLARY]);
    let mut rights = RecvAncillaryBuffer::new(&mut space);
    let mut body = [IoSliceMut::new(&mut bytes)];
    let flags = RecvFlags::CMSG_CLOEXEC;
    let heard = retry_on_intr(|| rustix::net::recvmsg(socket, &mut body, &mut rights, flags))?;
    if heard.bytes == 0 {
        return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up with no greeting"));
    }
    let invalid = |why| io::Error::new(ErrorKind::InvalidData, format!("its greeting {why}"));
    let faults = rights.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut fds) => fds.next(),
        _ => None,
    });
    let wire: Vec<Wire> = serde_json::from_slice(&bytes[..heard.bytes])
        .map_err(|_| invalid("is not a list of areas"))?;
    let areas = wire.into_iter().map(|it| Area {
        address: it.base_host_virt_addr,
        size: it.size,
        offset: it.offset,
        page_size: it.page_size.or(it.page_size_kib).unwrap_or(4096),
    });
    let lack = match heard.flags.contains(ReturnFlags::CTRUNC) {
        true => "lost its descriptor: too many files are open",
        false => "has no descriptor",
    };
    Ok((areas.collect(), faults.ok_or_else(|| invalid(lack))?))
}

/// A pidfd of the process at the far end. There is none before Linux 6.5.
#[allow(unsafe_code)]
pub fn peer(socket: &UnixStream) -> Option<OwnedFd> {
    let (mut fd, mut len) = (-1, size_of::<libc::c_int>() as libc::socklen_t);
    let (level, name) = (libc::SOL_SOCKET, libc::SO_PEERPIDFD);
    // SAFETY: the kernel writes one `int`, which on success is a new descriptor.
    unsafe {
        let status =
            libc::getsockopt(socket.as_raw_fd(), level, name, (&raw mut fd).cast(), &mut len);
        (status == 0).then(|| OwnedFd::from_raw_fd(fd))
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn a_greeting_that_could_not_be_read_whole_is_not_sent() {
        let (vmm, server) = UnixStream::pair().unwrap();
        let area = Area { address: u64::MAX, size: 1 << 30, offset: 0, page_size: 4096 };
        let refused = send(&vmm, &[area; 200], vmm.as_fd()).unwrap_err();
        assert_eq!(refused.kind(), ErrorKind::InvalidInput);
        send(&vmm, &[area; 100], vmm.as_fd()).unwrap();
        assert_eq!(receive(&server).unwrap().0, [area; 100]);
    }
}
