//! Sending and receiving on sockets, with addresses and passed descriptors.

use alloc::vec::Vec;

use linux_raw_sys::net::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::io::Patience;
use super::sockets::socket;
use super::{Call, Reply, Stop};
use crate::file::{Fd, OpenFile};
use crate::memory::Buffers;
use crate::net::{Address, Family, Received, Rights, Style};
use crate::transfer::Sink;
use crate::{Errno, Result};

/// Linux's limits on the descriptors in one message, and on the messages in one call.
const MAX_RIGHTS: usize = 253;
const MAX_MESSAGES: u32 = 1024;
const MAX_CONTROL: usize = 20 * 1024;

/// A `msghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    address: usize,
    address_len: u32,
    _padding: u32,
    vectors: usize,
    count: usize,
    control: usize,
    control_len: usize,
    flags: u32,
    _end_padding: u32,
}

/// A `cmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Control {
    len: usize,
    level: u32,
    kind: u32,
}

fn patience(open: &OpenFile, flags: u32, timeout: Option<u64>) -> Result<Patience> {
    match flags {
        _ if flags & MSG_OOB != 0 => Err(Errno::EOPNOTSUPP),
        _ if flags & MSG_DONTWAIT != 0 => Ok(Patience::None),
        _ => Ok(Patience::of(open, |_| timeout)),
    }
}

fn send(
    c: &Call,
    fd: Fd,
    from: Buffers,
    flags: u32,
    to: (usize, u32),
    control: (usize, usize),
) -> Reply {
    let open = c.file(fd)?;
    let socket = socket(&open)?;
    let is_addressed = socket.style == Style::Datagrams && to.0 != 0 && to.1 != 0;
    let to = is_addressed.then(|| c.read_peer(socket, to.0, to.1)).transpose()?;
    // They go with the first byte, which an earlier attempt may have sent.
    let passes = socket.family == Family::Unix && c.progress.get().done == 0;
    let rights = if passes { read_rights(c, control)? } else { Rights::new() };
    let patience = patience(&open, flags, socket.write_timeout.get())?;
    let reply = c.transfer(&open, from, patience, |from| socket.send(from, to, rights));
    if flags & MSG_NOSIGNAL == 0 { c.signal_broken_pipe(reply) } else { reply }
}

fn read_rights(c: &Call, (address, len): (usize, usize)) -> Result<Rights> {
    if len > MAX_CONTROL {
        return Err(Errno::ENOBUFS);
    }
    let (bytes, mut rights) = (c.space.read_array::<u8>(address, len)?, Rights::new());
    let mut rest = &bytes[..];
    while let Ok((control, _)) = Control::read_from_prefix(rest) {
        let data = rest.get(size_of::<Control>()..control.len).ok_or(Errno::EINVAL)?;
        if control.level == SOL_SOCKET {
            let fds = data.as_chunks().0;
            if control.kind != SCM_RIGHTS || rights.len() + fds.len() > MAX_RIGHTS {
                return Err(Errno::EINVAL);
            }
            fds.iter()
                .try_for_each(|&fd| c.file(Fd::from_le_bytes(fd)).map(|it| rights.push(it)))?;
        }
        rest = rest.get(control.len.next_multiple_of(8)..).unwrap_or_default();
    }
    Ok(rights)
}

pub(super) fn send_to(c: &Call, fd: Fd, from: Buffers, flags: u32, to: usize, len: u32) -> Reply {
    send(c, fd, from, flags, (to, len), (0, 0))
}

pub(super) fn send_message(c: &Call, fd: Fd, message: usize, flags: u32) -> Reply {
    let m: Message = c.space.read(message)?;
    let from = Buffers::many(c.space, m.vectors, m.count)?;
    send(c, fd, from, flags, (m.address, m.address_len), (m.control, m.control_len))
}

/// Gives the count, the `sockaddr` of the sender if it has a name, and the rest.
fn receive(c: &Call, fd: Fd, to: Buffers, flags: u32) -> Result<(usize, Vec<u8>, Received), Stop> {
    let open = c.file(fd)?;
    let (socket, mut received) = (socket(&open)?, Received::default());
    let wants_all =
        flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL && socket.style == Style::Stream;
    let len = c.transfer(&open, to, patience(&open, flags, socket.read_timeout.get())?, |to| {
        received = socket.receive(to, flags & MSG_PEEK != 0)?;
        if wants_all && to.room() > 0 && received.rights.is_empty() {
            // Reading again finds either the end of the stream or `EAGAIN`.
            socket.receive(to, false)?;
        }
        Ok(())
    })?;
    let sender = received.from.take().filter(|from| *from != Address::UNNAMED);
    let sender = sender.map(|from| from.to_bytes(socket.family)).unwrap_or_default();
    Ok((if flags & MSG_TRUNC == 0 { len } else { len + received.cut }, sender, received))
}

pub(super) fn receive_from(
    c: &Call,
    fd: Fd,
    to: Buffers,
    flags: u32,
    from: usize,
    len: usize,
) -> Reply {
    let (count, sender, _) = receive(c, fd, to, flags)?;
    if from != 0 {
        c.write_sized(&sender, from, len)?;
    }
    Ok(count)
}

pub(super) fn receive_message(c: &Call, fd: Fd, address: usize, flags: u32) -> Reply {
    let mut m: Message = c.space.read(address)?;
    let (count, sender, received) =
        receive(c, fd, Buffers::many(c.space, m.vectors, m.count)?, flags)?;
    let from = if m.address == 0 { Vec::new() } else { sender };
    c.space.write_bytes(m.address, &from[..from.len().min(m.address_len as usize)])?;

    let (passed, room) =
        (received.rights.len(), m.control_len.saturating_sub(size_of::<Control>()));
    let add = |open| c.process.files.add(open, flags & MSG_CMSG_CLOEXEC != 0).ok();
    let fds: Vec<Fd> =
        received.rights.into_iter().take(room / size_of::<Fd>()).map_while(add).collect();
    let len = if fds.is_empty() { 0 } else { size_of::<Control>() + size_of_val(&fds[..]) };
    let control = Control { len, level: SOL_SOCKET, kind: SCM_RIGHTS };
    c.space.write_bytes(m.control, &[control.as_bytes(), fds.as_bytes()].concat()[..len])?;

    let bit = |on, bit| if on { bit } else { 0 };
    m.flags = bit(received.cut > 0, MSG_TRUNC) | bit(fds.len() < passed, MSG_CTRUNC);
    (m.address_len, m.control_len) =
        (from.len() as u32, len.next_multiple_of(8).min(m.control_len));
    Ok(c.space.write(address, &m).and(Ok(count))?)
}

/// `sendmmsg` and `recvmmsg`. Only the first message is waited for.
pub(super) fn many(
    c: &Call,
    one: fn(&Call, Fd, usize, u32) -> Reply,
    fd: Fd,
    list: usize,
    count: u32,
    flags: u32,
) -> Reply {
    /// The size of an `mmsghdr`: a message, and then its length.
    const STRIDE: usize = size_of::<Message>() + 8;
    let count = count.min(MAX_MESSAGES) as usize;
    for index in 0..count {
        let message = list.wrapping_add(index * STRIDE);
        match one(c, fd, message, if index == 0 { flags } else { flags | MSG_DONTWAIT }) {
            Ok(len) => c.space.write(message + size_of::<Message>(), &(len as u32))?,
            Err(stop) if index == 0 => return Err(stop),
            Err(_) => return Ok(index),
        }
        c.progress.take();
    }
    Ok(count)
}
