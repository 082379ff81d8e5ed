//! Sending and receiving on sockets.

use alloc::vec::Vec;

use linux_raw_sys::net::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::io::Patience;
use super::sockets::socket;
use super::{Call, Reply, Stop, ancillary};
use crate::file::{Fd, OpenFile};
use crate::memory::Buffers;
use crate::net::{Address, Received, Style};
use crate::transfer::Sink;
use crate::{Errno, Result};

/// The most messages in one call, which is Linux's limit.
const MAX_MESSAGES: u32 = 1024;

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
    let mut ancillary = ancillary::read(c, socket, control)?;
    // Files go with the first byte, which an earlier attempt may have sent.
    ancillary.rights.retain(|_| c.progress.get().done == 0);
    let patience = patience(&open, flags, socket.write_timeout.get())?;
    let reply = c.transfer(&open, from, patience, |from| socket.send(from, to, ancillary));
    if flags & MSG_NOSIGNAL == 0 { c.signal_broken_pipe(reply) } else { reply }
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
        if wants_all && to.room() > 0 && received.ancillary.rights.is_empty() {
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

    let room = if m.control == 0 { 0 } else { m.control_len };
    let (control, is_cut) =
        ancillary::encode(c, socket(&*c.file(fd)?)?, received.ancillary, room, flags);
    c.space.write_bytes(m.control, &control)?;
    let bit = |on, bit| if on { bit } else { 0 };
    m.flags = bit(received.cut > 0, MSG_TRUNC) | bit(is_cut, MSG_CTRUNC);
    (m.address_len, m.control_len) = (from.len() as u32, control.len());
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
