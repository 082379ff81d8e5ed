//! Making, naming, connecting and tuning sockets.

use alloc::rc::Rc;

use linux_raw_sys::general::{O_CLOEXEC, O_NONBLOCK, O_RDWR};
use linux_raw_sys::ioctl::{SIOCGIFADDR, SIOCGIFCONF};
use linux_raw_sys::net::*;
use zerocopy::IntoBytes;

use super::descriptors::only;
use super::io::Patience;
use super::paths::CWD;
use super::time::Timespec;
use super::{Call, Stop};
use crate::file::{Fd, File, OpenFile};
use crate::fs::Place;
use crate::net::{Address, Family, Interface, Socket, Style};
use crate::{Errno, GID, Result, UID};

const CREATION_FLAGS: u32 = O_CLOEXEC | O_NONBLOCK;
const TCP: u32 = IPPROTO_TCP as u32;
const UDP: u32 = IPPROTO_UDP as u32;
const IPV6: u32 = IPPROTO_IPV6 as u32;
const IP: u32 = IPPROTO_IP as u32;
const NETLINK_ROUTE: u32 = 0;

/// Options are numbered below this at every level, which bounds those remembered.
const OPTION_NAMES: u32 = 80;

pub(super) fn socket(open: &OpenFile) -> Result<&Socket> {
    open.kind().ok_or(Errno::ENOTSOCK)
}

impl Call<'_> {
    /// The address of another socket, with the file that it names looked up.
    pub(super) fn read_peer(&self, socket: &Socket, address: usize, len: u32) -> Result<Address> {
        with_file(self.read_address(socket, address, len)?, |path| self.resolve(CWD, path, 0))
    }

    fn read_address(&self, socket: &Socket, address: usize, len: u32) -> Result<Address> {
        let mut bytes = [0; Address::MAX_LEN];
        let bytes = bytes.get_mut(..len as usize).ok_or(Errno::EINVAL)?;
        self.space.read_bytes(address, bytes)?;
        Address::parse(bytes, socket.family)
    }

    /// Writes as much of `bytes` as the length at `len` allows, and puts their length there.
    pub(super) fn write_sized(&self, bytes: &[u8], address: usize, len: usize) -> Result<()> {
        let room = usize::try_from(self.space.read::<i32>(len)?).or(Err(Errno::EINVAL))?;
        self.space.write_bytes(address, &bytes[..bytes.len().min(room)])?;
        self.space.write(len, &(bytes.len() as u32))
    }
}

fn with_file(address: Address, find: impl FnOnce(&[u8]) -> Result<Rc<Place>>) -> Result<Address> {
    let Some(path) = address.path() else { return Ok(address) };
    let metadata = find(path)?.node.metadata();
    Ok(Address::Unix { name: path.into(), file: Some((metadata.volume, metadata.number)) })
}

fn classify(family: u32, kind: u32, protocol: u32) -> Result<(Family, Style)> {
    let family = match family {
        AF_INET => Family::Inet,
        AF_INET6 => Family::Inet6,
        AF_UNIX => Family::Unix,
        AF_NETLINK => match (kind & !CREATION_FLAGS, protocol) {
            (SOCK_RAW | SOCK_DGRAM, NETLINK_ROUTE) => {
                return Ok((Family::Netlink, Style::Datagrams));
            }
            _ => return Err(Errno::EPROTONOSUPPORT),
        },
        _ => return Err(Errno::EAFNOSUPPORT),
    };
    match (family == Family::Unix, kind & !CREATION_FLAGS, protocol) {
        (_, SOCK_STREAM, 0) | (false, SOCK_STREAM, TCP) => Ok((family, Style::Stream)),
        (_, SOCK_DGRAM, 0) | (false, SOCK_DGRAM, UDP) => Ok((family, Style::Datagrams)),
        (true, SOCK_SEQPACKET, 0) => Ok((family, Style::Packets)),
        (false, SOCK_RAW, _) => Err(Errno::EPERM),
        _ => Err(Errno::EPROTONOSUPPORT),
    }
}

pub(super) fn create(c: &Call, domain: u32, kind: u32, protocol: u32) -> Result<Fd> {
    let (family, style) = classify(domain, kind, protocol)?;
    c.install(Socket::new(&c.kernel.network, family, style), kind & CREATION_FLAGS | O_RDWR)
}

pub(super) fn create_pair(
    c: &Call,
    domain: u32,
    kind: u32,
    protocol: u32,
    out: usize,
) -> Result<()> {
    let (Family::Unix, style) = classify(domain, kind, protocol)? else {
        return Err(Errno::EOPNOTSUPP);
    };
    let (pair, flags) = (Socket::pair(&c.kernel.network, style)?, kind & CREATION_FLAGS | O_RDWR);
    c.install_pair(pair.map(|socket| OpenFile::new(socket, flags)), flags, out)
}

pub(super) fn bind(c: &Call, fd: Fd, address: usize, len: u32) -> Result<()> {
    let open = c.file(fd)?;
    let socket = socket(&open)?;
    let mut address = c.read_address(socket, address, len)?;
    if socket.is_bound() {
        return Err(Errno::EINVAL);
    }
    if address == Address::UNNAMED {
        let name = alloc::format!("\0{:05x}", socket.metadata().number >> 4 & 0xfffff);
        address = Address::Unix { name: name.into(), file: None };
    }
    let in_use = |errno| if errno == Errno::EEXIST { Errno::EADDRINUSE } else { errno };
    socket.bind(with_file(address, |path| c.make_socket(path).map_err(in_use))?)
}

pub(super) fn listen(c: &Call, fd: Fd) -> Result<()> {
    socket(&*c.file(fd)?)?.listen()
}

pub(super) fn connect(c: &Call, fd: Fd, address: usize, len: u32) -> Result<(), Stop> {
    let open = c.file(fd)?;
    let socket = socket(&open)?;
    if socket.style == Style::Datagrams && c.space.read::<u16>(address)? == AF_UNSPEC as u16 {
        socket.disconnect();
        return Ok(());
    }
    let outcome = match c.resumed {
        true => socket.connection(),
        false => socket.connect(c.read_peer(socket, address, len)?),
    };
    let Err(errno @ (Errno::EINPROGRESS | Errno::EALREADY)) = outcome else { return Ok(outcome?) };
    match c.await_file(&open, Patience::of(&open, |socket| socket.write_timeout.get())) {
        Stop::Failed(Errno::EAGAIN) => {
            Err(if c.resumed { Errno::EINPROGRESS } else { errno }.into())
        }
        Stop::Interrupted => Err(Errno::EINTR.into()),
        stop => Err(stop),
    }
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
        c.write_sized(&accepted.peer_address()?.to_bytes(accepted.family), address, len)?;
    }
    Ok(c.install(accepted, flags | O_RDWR)?)
}

pub(super) fn shutdown(c: &Call, fd: Fd, how: u32) -> Result<()> {
    if how > SHUT_RDWR {
        return Err(Errno::EINVAL);
    }
    socket(&*c.file(fd)?)?.shutdown(how != SHUT_WR, how != SHUT_RD)
}

/// `getsockname` and `getpeername`.
pub(super) fn name(
    c: &Call,
    fd: Fd,
    which: fn(&Socket) -> Result<Address>,
    out: usize,
    len: usize,
) -> Result<()> {
    let open = c.file(fd)?;
    let socket = socket(&open)?;
    c.write_sized(&which(socket)?.to_bytes(socket.family), out, len)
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
        (_, (SOL_SOCKET, ..OPTION_NAMES)) => Ok(()),
        (Family::Unix, _) => Err(Errno::EOPNOTSUPP),
        (Family::Netlink, _) => Err(Errno::ENOPROTOOPT),
        (_, (IP | TCP, ..OPTION_NAMES)) | (Family::Inet6, (IPV6, ..OPTION_NAMES)) => Ok(()),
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
    let is_inet = matches!(socket.family, Family::Inet | Family::Inet6);
    let value = match option {
        (SOL_SOCKET, SO_TYPE) => match socket.style {
            Style::Stream => SOCK_STREAM,
            Style::Datagrams => SOCK_DGRAM,
            Style::Packets => SOCK_SEQPACKET,
        },
        (SOL_SOCKET, SO_ERROR) => socket.take_error().map_or(0, |errno| errno.into_raw() as u32),
        (SOL_SOCKET, SO_PEERCRED) => {
            return c.write_sized([c.process.pid, UID, GID].as_bytes(), out, len);
        }
        (SOL_SOCKET, SO_DOMAIN) => match socket.family {
            Family::Inet => AF_INET,
            Family::Inet6 => AF_INET6,
            Family::Unix => AF_UNIX,
            Family::Netlink => AF_NETLINK,
        },
        (SOL_SOCKET, SO_PROTOCOL) if is_inet && socket.style == Style::Stream => TCP,
        (SOL_SOCKET, SO_PROTOCOL) if is_inet => UDP,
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
            socket.tune();
        }
        _ => return Err(Errno::EINVAL),
    }
    Ok(())
}

/// The `ioctl`s that ask about interfaces.
pub(super) fn interfaces(c: &Call, command: u32, argument: usize) -> Result<()> {
    if command != SIOCGIFCONF {
        return c.space.write(argument, &Interface::ask(command, &c.space.read(argument)?)?);
    }
    // An `ifconf`. With no buffer, it asks how large one must be.
    let [room, buffer] = c.space.read::<[usize; 2]>(argument)?;
    let (room, mut len) = ((room as i32).max(0) as usize, 0);
    for interface in &Interface::ALL {
        let entry = interface.answer(SIOCGIFADDR)?;
        match buffer {
            0 => {}
            _ if len + entry.len() > room => break,
            _ => c.space.write(buffer.wrapping_add(len), &entry)?,
        }
        len += entry.len();
    }
    c.space.write(argument, &(len as u32))
}
