//! A virtio-vsock device whose streams end in Unix sockets on the host.

mod connection;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod header;
mod switchboard;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::{IntoBytes, transmute};

use self::connection::{BUFFER, Broken, Connection, NO_RECEIVE, NO_SEND};
use self::header::{HEADER, Header};
use self::switchboard::Switchboard;
use super::buffers::Buffers;
use super::{Chain, Device, Identity, Queues};
use crate::devices::{Counts, Fault, Watch};
use crate::host::{Attempt, HostError};
use crate::state::StateError;

const HOST_CID: u64 = 2;

const MAX_CONNECTIONS: usize = 1023;
const MAX_DATA: usize = 64 << 10;
/// With this many packets waiting for the guest, no more of its own are taken.
const MAX_NOTICES: usize = 2 * MAX_CONNECTIONS;
const FIRST_HOST_PORT: u32 = 1 << 30;

const RX: usize = 0;
const TX: usize = 1;
const EVENTS: usize = 2;

const STREAM: u16 = 1;
const TRANSPORT_RESET: u32 = 0;

mod op {
    pub const REQUEST: u16 = 1;
    pub const RESPONSE: u16 = 2;
    pub const RESET: u16 = 3;
    pub const SHUTDOWN: u16 = 4;
    pub const DATA: u16 = 5;
    pub const CREDIT_UPDATE: u16 = 6;
    pub const CREDIT_REQUEST: u16 = 7;
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Ports {
    host: u32,
    guest: u32,
}

/// How far a restored guest is from knowing that its connections are gone.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TransportReset {
    Due,
    /// The guest would take a stream made now for an old one, so it is given no packet.
    Sent,
    Done,
}

/// The device.
pub struct Vsock {
    guest_cid: u64,
    switchboard: Switchboard,
    connections: BTreeMap<Ports, Connection>,
    /// Packets without data, waiting for the guest's buffers.
    notices: VecDeque<(Ports, u16)>,
    /// The stream that was last read, so that the next turn starts after it.
    last_read: Ports,
    calls: u32,
    transport_reset: TransportReset,
    buffer: Vec<u8>,
    counts: Counts,
}

impl Vsock {
    /// The address of a guest in a pool, which the host alone dials.
    const POOLED_CID: u32 = 3;

    /// For a guest that belongs to a server.
    pub fn pooled(listener: OwnedFd) -> Result<Self, HostError> {
        Self::new(listener, Self::POOLED_CID, false)
    }

    /// If the guest `dials_out`, it reaches sockets whose paths are made from the listener's.
    pub fn new(listener: OwnedFd, guest_cid: u32, dials_out: bool) -> Result<Self, HostError> {
        Ok(Self {
            guest_cid: guest_cid.into(),
            switchboard: Switchboard::new(listener, dials_out).to("take the vsock listener")?,
            connections: BTreeMap::new(),
            notices: VecDeque::new(),
            last_read: Ports::default(),
            calls: 0,
            transport_reset: TransportReset::Done,
            buffer: vec![0; MAX_DATA],
            counts: Counts::of(&[
                "rx_bytes_count",
                "rx_packets_count",
                "tx_bytes_count",
                "tx_packets_count",
            ]),
        })
    }

    /// The sockets on which the host may have something for the guest.
    pub fn input(&self) -> impl Iterator<Item = PollFd<'_>> {
        let streams = self.connections.values().filter(|connection| connection.credit() > 0);
        let streams = streams.map(|stream| PollFd::new(&stream.socket, PollFlags::IN));
        streams.chain(self.switchboard.interest())
    }

    fn announce_reset(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault> {
        self.transport_reset = TransportReset::Done;
        if let Some(chain) = queues.pop(EVENTS)? {
            queues.finish(
                EVENTS,
                chain.head,
                chain.writable.copy_from(&TRANSPORT_RESET.to_le_bytes()),
            )?;
            self.transport_reset = TransportReset::Sent;
        }
        Ok(())
    }

    fn take_calls(&mut self) {
        for (socket, guest) in self.switchboard.answer(MAX_CONNECTIONS - self.connections.len()) {
            let ports = loop {
                let ports = Ports { host: FIRST_HOST_PORT + self.calls % FIRST_HOST_PORT, guest };
                self.calls = self.calls.wrapping_add(1);
                if !self.connections.contains_key(&ports) {
                    break ports;
                }
            };
            self.connections.insert(ports, Connection::dialling(socket));
            self.notices.push_back((ports, op::REQUEST));
        }
    }

    fn take_packets(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault> {
        while self.notices.len() < MAX_NOTICES
            && let Some(Chain { head, readable, .. }) = queues.pop(TX)?
        {
            let packet: Header =
                transmute!(readable.first::<HEADER>().ok_or(Fault::Buffer("vsock"))?);
            let data = readable.part(HEADER, MAX_DATA.min(packet.len.get() as usize));
            if data.len() < packet.len.get() as usize {
                return Err(Fault::Buffer("vsock"));
            }
            if (packet.from_cid.get(), packet.to_cid.get()) == (self.guest_cid, HOST_CID) {
                let ports = Ports { host: packet.to_port.get(), guest: packet.from_port.get() };
                if self.take_packet(ports, &packet, &data).is_err() {
                    self.break_off(ports);
                }
            }
            self.counts.add("tx_packets_count", 1);
            self.counts.add("tx_bytes_count", data.len());
            queues.finish(TX, head, 0)?;
        }
        Ok(())
    }

    fn take_packet(&mut self, ports: Ports, packet: &Header, data: &Buffers) -> Result<(), Broken> {
        if packet.op == op::RESET {
            // Linux resets a stream 8 s after closing it. A slow host is still owed the backlog.
            let stream = self.connections.get_mut(&ports);
            if stream.is_some_and(|stream| stream.shut_down(NO_RECEIVE | NO_SEND).is_err()) {
                self.connections.remove(&ports);
            }
            return Ok(());
        }
        if packet.kind != STREAM {
            return Err(Broken);
        }
        if packet.op == op::REQUEST {
            if self.connections.len() == MAX_CONNECTIONS || self.connections.contains_key(&ports) {
                return Err(Broken);
            }
            let socket = self.switchboard.dial(ports.host).ok_or(Broken)?;
            self.connections.insert(ports, Connection::open(socket));
        }
        let connection = self.connections.get_mut(&ports).ok_or(Broken)?;
        connection.grant(packet.buffer.get(), packet.forwarded.get());
        match packet.op.get() {
            op::REQUEST => self.notices.push_back((ports, op::RESPONSE)),
            op::RESPONSE => connection.accepted(ports.host)?,
            op::SHUTDOWN => connection.shut_down(packet.flags.get())?,
            op::DATA => {
                let len = data.copy_to(&mut self.buffer);
                connection.write(&self.buffer[..len])?;
            }
            op::CREDIT_UPDATE => {}
            op::CREDIT_REQUEST => self.notices.push_back((ports, op::CREDIT_UPDATE)),
            _ => return Err(Broken),
        }
        Ok(())
    }

    fn break_off(&mut self, ports: Ports) {
        self.connections.remove(&ports);
        self.notices.push_back((ports, op::RESET));
    }

    /// Flushes the streams that have room, and lists those that have input, in their turn.
    fn poll_streams(&mut self) -> Result<VecDeque<Ports>, HostError> {
        let (streams, mut fds): (Vec<Ports>, Vec<_>) = (self.connections.iter())
            .map(|(ports, stream)| {
                (ports, PollFd::from_borrowed_fd(stream.socket.as_fd(), stream.interest()))
            })
            .unzip();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&Timespec::default())))
            .to("poll vsock streams")?;
        let events: Vec<_> = fds.iter().map(PollFd::revents).collect();

        let mut readable = VecDeque::new();
        for (ports, events) in streams.into_iter().zip(events) {
            let Some(stream) = self.connections.get_mut(&ports) else { continue };
            if !events.is_empty() && stream.flush().is_err() {
                self.break_off(ports);
                continue;
            }
            if stream.owes_credit() {
                stream.announce();
                self.notices.push_back((ports, op::CREDIT_UPDATE));
            }
            if events.contains(PollFlags::IN) {
                readable.push_back(ports);
            }
        }
        readable.rotate_left(readable.partition_point(|&ports| ports <= self.last_read));
        Ok(readable)
    }

    /// The next packet for a buffer with `room`: its stream, its kind, and its data's length.
    fn next_packet(
        &mut self,
        readable: &mut VecDeque<Ports>,
        room: usize,
    ) -> Option<(Ports, u16, usize)> {
        if let Some((ports, op)) = self.notices.pop_front() {
            return Some((ports, op, 0));
        }
        loop {
            let ports = readable.pop_front()?;
            let stream = self.connections.get_mut(&ports)?;
            let room = room.min(stream.credit()).min(MAX_DATA);
            match (room > 0).then(|| stream.read(&mut self.buffer[..room])).flatten() {
                None => {}
                Some(0) => return Some((ports, op::SHUTDOWN, 0)),
                Some(len) => {
                    self.last_read = ports;
                    readable.push_back(ports);
                    return Some((ports, op::DATA, len));
                }
            }
        }
    }

    fn give_packets(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault> {
        let mut readable = self.poll_streams()?;
        if self.transport_reset != TransportReset::Done {
            return Ok(());
        }
        while let Some(Chain { head, writable, .. }) = queues.pop(RX)? {
            let room = writable.len().checked_sub(HEADER).ok_or(Fault::Buffer("vsock"))?;
            let Some((ports, op, len)) = self.next_packet(&mut readable, room) else {
                queues.unpop(RX);
                break;
            };
            let packet = Header {
                from_cid: HOST_CID.into(),
                to_cid: self.guest_cid.into(),
                from_port: ports.host.into(),
                to_port: ports.guest.into(),
                len: (len as u32).into(),
                kind: STREAM.into(),
                op: op.into(),
                flags: if op == op::SHUTDOWN { NO_RECEIVE | NO_SEND } else { 0 }.into(),
                buffer: BUFFER.into(),
                forwarded: self.connections.get_mut(&ports).map_or(0, Connection::announce).into(),
            };
            writable.copy_from(packet.as_bytes());
            writable.part(HEADER, len).copy_from(&self.buffer[..len]);
            self.counts.add("rx_packets_count", 1);
            self.counts.add("rx_bytes_count", len);
            queues.finish(RX, head, HEADER + len)?;
        }
        Ok(())
    }
}

impl Device for Vsock {
    fn identity(&self) -> Identity {
        // With no event index, since the answer to a transport reset is a notification.
        Identity { id: VIRTIO_ID_VSOCK, queues: 3, features: Vec::new() }
    }

    fn config(&self) -> Vec<u8> {
        self.guest_cid.to_le_bytes().into()
    }

    fn watch(&mut self, watch: Watch) -> io::Result<()> {
        self.switchboard.watch(watch)
    }

    fn process(&mut self, queues: &mut Queues<'_>, notified: Option<usize>) -> Result<(), Fault> {
        match (self.transport_reset, notified) {
            (TransportReset::Due, _) => self.announce_reset(queues)?,
            (TransportReset::Sent, Some(EVENTS)) => self.transport_reset = TransportReset::Done,
            _ => {}
        }
        if notified.is_none() {
            self.take_calls();
        }
        self.take_packets(queues)?;
        self.give_packets(queues)
    }

    fn reset(&mut self) {
        self.connections.clear();
        self.notices.clear();
        self.transport_reset = TransportReset::Done;
    }

    /// Linux keeps a closed stream's ports for some seconds, and resets a call that has the same.
    fn save(&self) -> Vec<u8> {
        self.calls.to_le_bytes().into()
    }

    fn restore(&mut self, saved: &[u8]) -> Result<(), StateError> {
        self.reset();
        self.calls = saved.try_into().map_or(0, u32::from_le_bytes);
        self.transport_reset = TransportReset::Due;
        Ok(())
    }

    fn counts(&mut self) -> &mut Counts {
        &mut self.counts
    }
}
