//! Quickmatch's own calls, on which the SDKs are built. `docs/shared-memory.md` lists them.

use quickmatch_abi::shm::MAX_NAME;
use quickmatch_abi::shm::sidecar::Direction;

use super::io::Patience;
use super::sockets::socket;
use super::{Call, IntoReply, Reply, Stop};
use crate::file::Fd;
use crate::shm::{Connection, Message};
use crate::task::Progress;
use crate::{Errno, Result};

/// The number of the first. It is far above any of Linux's.
pub(super) const FIRST: usize = 0x51_4d00;

pub(super) const NAMES: [&str; 10] = [
    "gate",
    "address",
    "peer",
    "buffer_get",
    "buffer_put",
    "send",
    "recv",
    "region_alloc",
    "region_send",
    "region_destroy",
];

pub(super) fn dispatch(c: &Call, number: usize, [a, b, len, flags, ..]: [usize; 6]) -> Reply {
    let (fd, regions) = (a as Fd, &c.kernel.network.exchange.regions);
    match number.wrapping_sub(FIRST) {
        0 => Ok(c.kernel.gate),
        1 => address(c, a, b).into_reply(),
        2 => peer(c, fd, b, len).into_reply(),
        3 => get(c, fd, b),
        4 => socket(&*c.file(fd)?)?.shared()?.0.put(b).into_reply(),
        5 => send(c, fd, len, |it| it.send_buffer(c.space, b, len)),
        6 => receive(c, fd, b),
        7 => allocate(c, a),
        8 if flags <= 1 => send(c, fd, len, |it| it.send_region(b, len, flags == 1)),
        8 => Err(Errno::EINVAL.into()),
        9 => regions.destroy(regions.at(a)?).into_reply(),
        _ => Err(Stop::Unsupported),
    }
}

fn address(c: &Call, name: usize, len: usize) -> Result<u32> {
    let mut bytes = [0; MAX_NAME];
    let bytes = bytes.get_mut(..len).ok_or(Errno::EINVAL)?;
    c.space.read_bytes(name, bytes)?;
    c.kernel.network.exchange.names.address(bytes).map(Into::into)
}

fn peer(c: &Call, fd: Fd, out: usize, room: usize) -> Result<usize> {
    let open = c.file(fd)?;
    let name = socket(&open)?.shared()?.1.peer.as_bytes();
    c.space.write_bytes(out, Some(name).filter(|it| it.len() <= room).ok_or(Errno::ERANGE)?)?;
    Ok(name.len())
}

fn get(c: &Call, fd: Fd, len: usize) -> Reply {
    attempt(c, fd, Direction::Send, false, |it| (0, it.get(len)))
}

fn send(c: &Call, fd: Fd, len: usize, step: impl FnOnce(&Connection) -> Result<()>) -> Reply {
    attempt(c, fd, Direction::Send, true, |it| {
        step(it).map_or_else(|errno| (0, Err(errno)), |()| (len, Ok(0)))
    })
}

/// Writes an address and a length at `out`, and gives the kind of message.
fn receive(c: &Call, fd: Fd, out: usize) -> Reply {
    // Before anything is taken, so that a bad pointer loses no message.
    c.space.write(out, &[0usize; 2])?;
    attempt(c, fd, Direction::Receive, true, |it| {
        let (kind, address, len) = match it.next(c.space) {
            Ok(Message::End) => (0, 0, 0),
            Ok(Message::Buffer(address, len)) => (1, address, len),
            Ok(Message::Region { address, len, is_shared }) => {
                (2 + usize::from(is_shared), address, len)
            }
            Err(errno) => return (0, Err(errno)),
        };
        (len, c.space.write(out, &[address, len]).and(Ok(kind)))
    })
}

/// Takes a step that may have to wait, as a read or a write of the socket would. If it
/// `is_a_message`, the sidecar is shown the bytes that it says it moved.
fn attempt(
    c: &Call,
    fd: Fd,
    way: Direction,
    is_a_message: bool,
    step: impl FnOnce(&Connection) -> (usize, Result<usize>),
) -> Reply {
    let open = c.file(fd)?;
    let (connection, watch) = socket(&open)?.shared()?;
    let result =
        if is_a_message { watch.pass(way, || step(connection)) } else { step(connection).1 };
    result.map_err(|errno| match (errno, way) {
        (Errno::EAGAIN, Direction::Send) => {
            c.await_file(&open, Patience::of(&open, |it| it.write_timeout.get()))
        }
        (Errno::EAGAIN, Direction::Receive) => {
            c.await_file(&open, Patience::of(&open, |it| it.read_timeout.get()))
        }
        _ => errno.into(),
    })
}

/// No signal interrupts it, since nobody would then know of the region.
fn allocate(c: &Call, len: usize) -> Reply {
    let exchange = &c.kernel.network.exchange;
    let id = if c.resumed { c.progress.get().done as u64 } else { exchange.allocate(len)? };
    if let Some(region) = exchange.collect(id) {
        return Ok(region?.address());
    }
    c.progress.set(Progress { done: id as usize, deadline: None });
    exchange.waiters.subscribe(&c.thread.waker);
    Err(Stop::Blocked)
}
