//! Control messages: passed descriptors, and the marks of an IPv6 datagram.

use alloc::vec::Vec;

use linux_raw_sys::net::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Call;
use crate::file::Fd;
use crate::net::{Ancillary, Family, Right, Socket, Style};
use crate::{Errno, Result};

/// Linux's limits on the descriptors in one message, and on all its control data.
const MAX_RIGHTS: usize = 253;
const MAX_CONTROL: usize = 20 * 1024;

const IPV6: u32 = IPPROTO_IPV6 as u32;

/// For each mark: its kind of message, the option that asks for it, and its usual value.
const MARKS: [(u32, u32, i32); 2] =
    [(IPV6_HOPLIMIT, IPV6_RECVHOPLIMIT, 64), (IPV6_TCLASS, IPV6_RECVTCLASS, 0)];

/// A `cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: usize,
    level: u32,
    kind: u32,
}

const HEADER: usize = size_of::<Header>();

pub(super) fn read(c: &Call, socket: &Socket, (address, len): (usize, usize)) -> Result<Ancillary> {
    if len > MAX_CONTROL {
        return Err(Errno::ENOBUFS);
    }
    let (bytes, mut ancillary) = (c.space.read_array::<u8>(address, len)?, Ancillary::default());
    let mut rest = &bytes[..];
    while let Ok((header, _)) = Header::read_from_prefix(rest) {
        let data = rest.get(HEADER..header.len).ok_or(Errno::EINVAL)?;
        let mark = MARKS.iter().position(|&(kind, ..)| kind == header.kind);
        match (socket.family, header.level, header.kind, mark) {
            (Family::Unix, SOL_SOCKET, SCM_RIGHTS, _)
                if ancillary.rights.len() + data.len() / 4 <= MAX_RIGHTS =>
            {
                for &fd in data.as_chunks().0 {
                    let open = c.file(Fd::from_le_bytes(fd))?;
                    ancillary.rights.push(Right::new(open, &c.kernel.network)?);
                }
            }
            (Family::Unix, SOL_SOCKET, ..) => return Err(Errno::EINVAL),
            (Family::Inet6, IPV6, _, Some(mark)) => match i32::read_from_bytes(data) {
                Ok(value @ -1..=255) => ancillary.marks[mark] = Some(value).filter(|&it| it >= 0),
                _ => return Err(Errno::EINVAL),
            },
            _ => {}
        }
        rest = rest.get(header.len.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(ancillary)
}

/// The messages that fit in `room`, and whether anything was left out. Files that fit are given
/// descriptors, and the others are closed.
pub(super) fn encode(
    c: &Call,
    socket: &Socket,
    ancillary: Ancillary,
    room: usize,
    flags: u32,
) -> (Vec<u8>, bool) {
    let passed = ancillary.rights.len();
    let add = |right: Right| c.process.files.add(right.open, flags & MSG_CMSG_CLOEXEC != 0).ok();
    let fitting = ancillary.rights.into_iter().take(room.saturating_sub(HEADER) / size_of::<Fd>());
    let fds: Vec<Fd> = fitting.map_while(add).collect();
    let (mut bytes, mut is_cut) = (Vec::new(), fds.len() < passed);
    let mut push = |level, kind, data: &[u8]| {
        let (start, len) = (bytes.len(), (HEADER + data.len()).min(room - bytes.len()));
        is_cut |= len < HEADER + data.len();
        if len >= HEADER {
            bytes.extend([Header { len, level, kind }.as_bytes(), &data[..len - HEADER]].concat());
            bytes.resize((start + len).next_multiple_of(8).min(room), 0);
        }
    };
    if !fds.is_empty() {
        push(SOL_SOCKET, SCM_RIGHTS, fds.as_bytes());
    }
    for ((kind, option, usual), value) in MARKS.into_iter().zip(ancillary.marks) {
        let is_wanted = socket.options.borrow().get(&(IPV6, option)).is_some_and(|&on| on != 0);
        if is_wanted && socket.style == Style::Datagrams {
            push(IPV6, kind, value.unwrap_or(usual).as_bytes());
        }
    }
    (bytes, is_cut)
}
