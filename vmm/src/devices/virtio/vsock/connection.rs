//! One vsock stream, joined to a host socket, and the credit that each side has.

use std::num::Wrapping;
use std::os::fd::OwnedFd;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown};

/// How many bytes the guest may send ahead of the host's reading them.
pub const BUFFER: u32 = 256 << 10;

/// A flag of the shutdown packet: its sender takes no more.
pub const NO_RECEIVE: u32 = 1;
/// A flag of the shutdown packet: its sender sends no more.
pub const NO_SEND: u32 = 2;

/// The stream cannot go on, and is reset.
pub struct Broken;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The host has dialled, and the guest has not answered.
    Dialling,
    Open,
    /// The host has hung up.
    Closed,
}

/// A stream.
pub struct Connection {
    pub socket: OwnedFd,
    phase: Phase,
    /// The guest's bytes that the socket has had no room for.
    backlog: Vec<u8>,
    /// How many of the guest's bytes have gone to the socket, and how many it has been told of.
    forwarded: Wrapping<u32>,
    announced: Wrapping<u32>,
    /// How many bytes have gone to the guest, how many it has read, and how many it can hold.
    sent: Wrapping<u32>,
    guest_forwarded: Wrapping<u32>,
    guest_buffer: u32,
    guest_shutdown: u32,
    /// Whether the socket has been shut for writing.
    is_shut: bool,
}

impl Connection {
    /// A stream that the host has asked for.
    pub fn dialling(socket: OwnedFd) -> Self {
        Self { phase: Phase::Dialling, ..Self::open(socket) }
    }

    /// A stream that the guest has asked for.
    pub fn open(socket: OwnedFd) -> Self {
        Self {
            socket,
            phase: Phase::Open,
            backlog: Vec::new(),
            forwarded: Wrapping(0),
            announced: Wrapping(0),
            sent: Wrapping(0),
            guest_forwarded: Wrapping(0),
            guest_buffer: 0,
            guest_shutdown: 0,
            is_shut: false,
        }
    }

    /// The guest has accepted: completes the host's handshake.
    pub fn accepted(&mut self, host_port: u32) -> Result<(), Broken> {
        let line = format!("OK {host_port}\n");
        if self.phase != Phase::Dialling || send(&self.socket, line.as_bytes())? < line.len() {
            return Err(Broken);
        }
        self.phase = Phase::Open;
        Ok(())
    }

    /// Notes the credit that every packet from the guest carries.
    pub fn grant(&mut self, buffer: u32, forwarded: u32) {
        (self.guest_buffer, self.guest_forwarded) = (buffer, Wrapping(forwarded));
    }

    /// The count for a packet to the guest to carry.
    pub fn announce(&mut self) -> u32 {
        self.announced = self.forwarded;
        self.forwarded.0
    }

    /// Whether the guest may be about to run out of credit that it in fact has. It may take its
    /// own buffer, where that is smaller than ours, for the most that it can send ahead.
    pub fn owes_credit(&self) -> bool {
        (self.forwarded - self.announced).0 > BUFFER.min(self.guest_buffer) / 4
    }

    /// Takes bytes from the guest.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Broken> {
        let expected = self.phase != Phase::Dialling && self.guest_shutdown & NO_SEND == 0;
        if !expected || self.backlog.len() + bytes.len() > BUFFER as usize {
            return Err(Broken);
        }
        self.backlog.extend_from_slice(bytes);
        self.flush()
    }

    /// Takes the guest's shutdown flags.
    pub fn shut_down(&mut self, flags: u32) -> Result<(), Broken> {
        self.guest_shutdown |= flags & (NO_RECEIVE | NO_SEND);
        self.flush()
    }

    /// Passes on the backlog and then any shutdown. A stream shut both ways ends in a reset.
    pub fn flush(&mut self) -> Result<(), Broken> {
        if !self.backlog.is_empty() {
            let sent = send(&self.socket, &self.backlog)?;
            self.backlog.drain(..sent);
            self.forwarded += sent as u32;
        }
        match self.guest_shutdown {
            _ if !self.backlog.is_empty() => Ok(()),
            0 | NO_RECEIVE => Ok(()),
            // Each shutdown is an event on the socket, which would bring the next turn here again.
            NO_SEND if std::mem::replace(&mut self.is_shut, true) => Ok(()),
            NO_SEND => rustix::net::shutdown(&self.socket, Shutdown::Write).or(Err(Broken)),
            _ => Err(Broken),
        }
    }

    /// How many bytes may go to the guest now.
    pub fn credit(&self) -> usize {
        if self.phase != Phase::Open || self.guest_shutdown & NO_RECEIVE != 0 {
            return 0;
        }
        self.guest_buffer.saturating_sub((self.sent - self.guest_forwarded).0) as usize
    }

    /// Reads for the guest into `buffer`, which is not empty and is within the credit. Gives `None`
    /// if nothing has come, and zero, once, when the host has hung up.
    pub fn read(&mut self, buffer: &mut [u8]) -> Option<usize> {
        let len = match rustix::net::recv(&self.socket, buffer, RecvFlags::DONTWAIT) {
            Err(Errno::AGAIN) => return None,
            received => received.map_or(0, |(len, _)| len),
        };
        if len == 0 {
            self.phase = Phase::Closed;
        }
        self.sent += len as u32;
        Some(len)
    }

    /// What the socket must be polled for.
    pub fn interest(&self) -> PollFlags {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, self.credit() > 0);
        flags.set(PollFlags::OUT, !self.backlog.is_empty());
        flags
    }
}

fn send(socket: &OwnedFd, bytes: &[u8]) -> Result<usize, Broken> {
    match rustix::net::send(socket, bytes, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
        Err(Errno::AGAIN) => Ok(0),
        sent => sent.or(Err(Broken)),
    }
}
