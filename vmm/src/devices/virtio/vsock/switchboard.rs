//! The host's side of vsock: Unix sockets, with Firecracker's handshakes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SocketAddrUnix, SocketFlags, SocketType};

use crate::devices::Watch;

/// The longest `CONNECT <port>\n`.
const MAX_GREETING: usize = 32;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// A listener, and the callers that have yet to say which port they want.
pub struct Switchboard {
    listener: OwnedFd,
    callers: Vec<(OwnedFd, Vec<u8>)>,
    dials_out: bool,
    watch: Watch,
}

impl Switchboard {
    pub fn new(listener: OwnedFd, dials_out: bool) -> io::Result<Self> {
        if !rustix::net::sockopt::socket_acceptconn(&listener)? {
            return Err(io::Error::other("the socket is not listening"));
        }
        Ok(Self { listener, callers: Vec::new(), dials_out, watch: Watch::Signal })
    }

    pub fn watch(&mut self, watch: Watch) -> io::Result<()> {
        self.watch = watch;
        self.watch.add(&self.listener)
    }

    /// The sockets on which a call can get further.
    pub fn interest(&self) -> impl Iterator<Item = PollFd<'_>> {
        let sockets = self.callers.iter().map(|(socket, _)| socket).chain([&self.listener]);
        sockets.map(|socket| PollFd::from_borrowed_fd(socket.as_fd(), PollFlags::IN))
    }

    /// The callers that have now named a guest port. Those beyond `room` are turned away.
    pub fn answer(&mut self, room: usize) -> Vec<(OwnedFd, u32)> {
        for _ in 0..=super::MAX_CONNECTIONS {
            let Ok(socket) = rustix::net::accept_with(&self.listener, FLAGS) else { break };
            if self.callers.len() < room && self.watch.add(&socket).is_ok() {
                self.callers.push((socket, Vec::new()));
            }
        }
        let mut calls = Vec::new();
        for (socket, mut greeting) in std::mem::take(&mut self.callers) {
            match read_greeting(&socket, &mut greeting) {
                Ok(port) if calls.len() < room => calls.push((socket, port)),
                Err(Errno::AGAIN) => self.callers.push((socket, greeting)),
                _ => {}
            }
        }
        calls
    }

    /// Connects to whoever listens at the listener's path followed by `_<port>`.
    pub fn dial(&self, port: u32) -> Option<OwnedFd> {
        self.dials_out.then_some(())?;
        let own = SocketAddrUnix::try_from(rustix::net::getsockname(&self.listener).ok()?).ok()?;
        let path = [own.path_bytes()?, format!("_{port}").as_bytes()].concat();
        let socket =
            rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None).ok()?;
        rustix::net::connect(&socket, &SocketAddrUnix::new(path).ok()?).ok()?;
        self.watch.add(&socket).ok().map(|()| socket)
    }
}

/// Reads a byte at a time, since what follows the line is the guest's.
fn read_greeting(socket: &OwnedFd, line: &mut Vec<u8>) -> Result<u32, Errno> {
    while line.last() != Some(&b'\n') {
        let mut byte = [0];
        if line.len() == MAX_GREETING
            || rustix::net::recv(socket, &mut byte, RecvFlags::DONTWAIT)?.0 == 0
        {
            return Err(Errno::PROTO);
        }
        line.extend(byte);
    }
    let mut words = str::from_utf8(line).or(Err(Errno::PROTO))?.split_whitespace();
    match (words.next(), words.next().map(str::parse)) {
        (Some(verb), Some(Ok(port))) if verb.eq_ignore_ascii_case("connect") => Ok(port),
        _ => Err(Errno::PROTO),
    }
}
