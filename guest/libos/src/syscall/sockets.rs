//! Sockets.

use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK, O_RDWR};
use linux_raw_sys::net::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::descriptors::only;
use super::io::Patience;
use super::time::Timespec;
use super::{Call, Reply, Stop};
use crate::file::{Fd, File, OpenFile};
use crate::memory::Buffers;
use crate::net::{Address, Family, Socket};
use crate::transfer::Sink;
use crate::{Errno, Result};

const CREATION_FLAGS: u32 = O_CLOEXEC | O_NONBLOCK;
const TCP: u32 = IPPROTO_TCP as u32;
const IP: u32 = IPPROTO_IP as u32;

/// Options are numbered below this at every level, which bounds those remembered.
const OPTION_NAMES: u32 = 80;

/// A `msghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Message {
    address: usize,
    address_len: u64,
    vectors: usize,
    count: usize,
    control: usize,
    control_len: usize,
    flags: u64,
}

fn socket(open: &OpenFile) -> Result<&Socket> {
    open.kind().ok_or(Errno::ENOTSOCK)
}

impl Call<'_> {
    fn read_address(&self, address: usize, len: u32) -> Result<Address> {
        let mut bytes = [0; Address::MAX_LEN];
        let bytes = bytes.get_mut(..len as usize).ok_or(Errno::EINVAL)?;
        self.space.read_bytes(address, bytes)?;
        Address::parse(bytes)
    }

    /// Writes as much of `bytes` as the length at `len` allows, and puts their length there.
    fn write_sized(&self, bytes: &[u8], address: usize, len: usize) -> Result<()> {
        let room = usize::try_from(self.space.read::<i32>(len)?).or(Err(Errno::EINVAL))?;
        self.space.write_bytes(address, &bytes[..bytes.len().min(room)])?;
        self.space.write(len, &(bytes.len() as u32))
    }
}

fn family(family: u32, kind: u32, protocol: u32) -> Result<Family> {
    match (family, kind & !CREATION_FLAGS, protocol) {
        (AF_INET, SOCK_STREAM, 0 | TCP) => Ok(Family::Inet),
        (AF_UNIX, SOCK_STREAM, 0) => Ok(Family::Unix),
        (AF_INET | AF_UNIX, ..) => Err(Errno::EPROTONOSUPPORT),
        _ => Err(Errno::EAFNOSUPPORT),
    }
}

pub(super) fn create(c: &Call, domain: u32, kind: u32, protocol: u32) -> Result<Fd> {
    let socket = Socket::new(&c.kernel.loopback, family(domain, kind, protocol)?);
    c.install(socket, kind & CREATION_FLAGS | O_RDWR)
}

pub(super) fn create_pair(
    c: &Call,
    domain: u32,
    kind: u32,
    protocol: u32,
    out: usize,
) -> Result<()> {
    if family(domain, kind, protocol)? != Family::Unix {
        return Err(Errno::EOPNOTSUPP);
    }
    let flags = kind & CREATION_FLAGS | O_RDWR;
    let pair: [Socket; 2] = Socket::pair(&c.kernel.loopback).into();
    c.install_pair(pair.map(|socket| OpenFile::new(socket, flags)), flags, out)
}

pub(super) fn bind(c: &Call, fd: Fd, address: usize, len: u32) -> Result<()> {
    socket(&*c.file(fd)?)?.bind(c.read_address(address, len)?)
}

pub(super) fn listen(c: &Call, fd: Fd) -> Result<()> {
    socket(&*c.file(fd)?)?.listen()
}

pub(super) fn connect(c: &Call, fd: Fd, address: usize, len: u32) -> Result<()> {
    socket(&*c.file(fd)?)?.connect(c.read_address(address, len)?)
}

pub(super) fn accept(c: &Call, fd: Fd, address: usize, len: usize, flags: u32) -> Result<Fd, Stop> {
    only(flags, CREATION_FLAGS)?;
    let open = c.file(fd)?;
    // Before a connection is taken from the queue.
    c.process.files.lowest_free(0)?;
    let accepted = socket(&open)?.accept().map_err(|errno| match errno {
        Errno::EAGAIN => c.await_file(&open, Patience::of(&open, |s| s.read_timeout.get())),
        _ => errno.into(),
    })?;
    if address != 0 {
        c.write_sized(&accepted.peer_address()?.to_bytes(), address, len)?;
    }
    Ok(c.install(accepted, flags | O_RDWR)?)
}

pub(super) fn shutdown(c: &Call, fd: Fd, how: u32) -> Result<()> {
    if how > SHUT_RDWR {
        return Err(Errno::EINVAL);
    }
    socket(&*c.file(fd)?)?.shutdown(how != SHUT_WR, how != SHUT_RD)
}

pub(super) fn local_address(c: &Call, fd: Fd, address: usize, len: usize) -> Result<()> {
    c.write_sized(&socket(&*c.file(fd)?)?.local_address().to_bytes(), address, len)
}

pub(super) fn peer_address(c: &Call, fd: Fd, address: usize, len: usize) -> Result<()> {
    c.write_sized(&socket(&*c.file(fd)?)?.peer_address()?.to_bytes(), address, len)
}

fn patience(open: &OpenFile, flags: u32, timeout: Option<u64>) -> Result<Patience> {
    match flags {
        _ if flags & MSG_OOB != 0 => Err(Errno::EOPNOTSUPP),
        _ if flags & MSG_DONTWAIT != 0 => Ok(Patience::None),
        _ => Ok(Patience::of(open, |_| timeout)),
    }
}

pub(super) fn send(c: &Call, fd: Fd, from: Buffers, flags: u32) -> Reply {
    let open = c.file(fd)?;
    let socket = socket(&open)?;
    let patience = patience(&open, flags, socket.write_timeout.get())?;
    let reply = c.transfer(&open, from, patience, |from| socket.write(from));
    if flags & MSG_NOSIGNAL == 0 { c.signal_broken_pipe(reply) } else { reply }
}

pub(super) fn send_message(c: &Call, fd: Fd, message: usize, flags: u32) -> Reply {
    let message: Message = c.space.read(message)?;
    if message.control_len != 0 {
        return Err(Errno::EOPNOTSUPP.into());
    }
    send(c, fd, Buffers::many(c.space, message.vectors, message.count)?, flags)
}

fn receive(c: &Call, fd: Fd, to: Buffers, flags: u32) -> Reply {
    let open = c.file(fd)?;
    let socket = socket(&open)?;
    c.transfer(&open, to, patience(&open, flags, socket.read_timeout.get())?, |to| {
        if flags & MSG_PEEK != 0 {
            return socket.peek(to);
        }
        socket.read(to)?;
        // Reading again finds either the end of the stream or `EAGAIN`.
        if flags & MSG_WAITALL != 0 && to.room() > 0 { socket.read(to) } else { Ok(()) }
    })
}

/// A stream names no sender, so the length of its address is zero.
pub(super) fn receive_from(
    c: &Call,
    fd: Fd,
    to: Buffers,
    flags: u32,
    from: usize,
    len: usize,
) -> Reply {
    let received = receive(c, fd, to, flags)?;
    if from != 0 {
        c.space.write(len, &0u32)?;
    }
    Ok(received)
}

pub(super) fn receive_message(c: &Call, fd: Fd, address: usize, flags: u32) -> Reply {
    let message: Message = c.space.read(address)?;
    let received = receive(c, fd, Buffers::many(c.space, message.vectors, message.count)?, flags)?;
    c.space.write(address, &Message { address_len: 0, control_len: 0, flags: 0, ..message })?;
    Ok(received)
}

fn timeout_option(socket: &Socket, option: (u32, u32)) -> Option<&core::cell::Cell<Option<u64>>> {
    match option {
        (SOL_SOCKET, SO_RCVTIMEO_OLD) => Some(&socket.read_timeout),
        (SOL_SOCKET, SO_SNDTIMEO_OLD) => Some(&socket.write_timeout),
        _ => None,
    }
}

fn check_option(socket: &Socket, option: (u32, u32)) -> Result<()> {
    match (socket.family, option) {
        (_, (SOL_SOCKET, ..OPTION_NAMES)) | (Family::Inet, (IP | TCP, ..OPTION_NAMES)) => Ok(()),
        (Family::Unix, (IP | TCP, _)) => Err(Errno::EOPNOTSUPP),
        _ => Err(Errno::ENOPROTOOPT),
    }
}

pub(super) fn option(c: &Call, fd: Fd, option: (u32, u32), out: usize, len: usize) -> Result<()> {
    let open = c.file(fd)?;
    let socket = socket(&open)?;
    if let Some(timeout) = timeout_option(socket, option) {
        let timeval = Timespec::from_ns(timeout.get().unwrap_or(0)).in_microseconds();
        return c.write_sized(timeval.as_bytes(), out, len);
    }
    check_option(socket, option)?;
    let is_inet = socket.family == Family::Inet;
    let value = match option {
        (SOL_SOCKET, SO_TYPE) => SOCK_STREAM,
        (SOL_SOCKET, SO_DOMAIN) if is_inet => AF_INET,
        (SOL_SOCKET, SO_DOMAIN) => AF_UNIX,
        (SOL_SOCKET, SO_PROTOCOL) if is_inet => TCP,
        (SOL_SOCKET, SO_ACCEPTCONN) => socket.is_listening().into(),
        (SOL_SOCKET, SO_SNDBUF | SO_RCVBUF) => Socket::CAPACITY as u32,
        _ => socket.options.borrow().get(&option).map_or(0, |&value| value as u32),
    };
    c.write_sized(value.as_bytes(), out, len)
}

pub(super) fn set_option(
    c: &Call,
    fd: Fd,
    option: (u32, u32),
    value: usize,
    len: u32,
) -> Result<()> {
    let open = c.file(fd)?;
    let socket = socket(&open)?;
    check_option(socket, option)?;
    match timeout_option(socket, option) {
        Some(timeout) if len as usize >= size_of::<Timespec>() => {
            let ns = c.space.read::<Timespec>(value)?.of_microseconds().to_ns()?;
            timeout.set(Some(ns).filter(|&ns| ns > 0));
        }
        None if len as usize >= size_of::<i32>() => {
            socket.options.borrow_mut().insert(option, c.space.read(value)?);
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(())
}
