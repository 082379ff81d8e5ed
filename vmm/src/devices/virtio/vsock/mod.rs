//! A virtio-vsock device whose streams end in Unix sockets on the host.

mod connection;
mod switchboard;

use std::collections::{BTreeMap, VecDeque};
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use virtio_vsock::packet::{PKT_HEADER_SIZE, VsockPacket};
use vm_memory::bitmap::BitmapSlice;

use self::connection::{BUFFER, Broken, Connection, NO_RECEIVE, NO_SEND};
use self::switchboard::Switchboard;
use super::{Device, QUEUE_SIZE, Queues};
use crate::devices::Fault;
use crate::host::{Attempt, HostError};

const HOST_CID: u64 = 2;
const GUEST_CID: u64 = 3;
const CONFIG: [u8; 8] = GUEST_CID.to_le_bytes();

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
    switchboard: Switchboard,
    connections: BTreeMap<Ports, Connection>,
    /// Packets without data, waiting for the guest's buffers.
    notices: VecDeque<(Ports, u16)>,
    /// The stream that was last read, so that the next turn starts after it.
    last_read: Ports,
    calls: u32,
    transport_reset: TransportReset,
    buffer: Vec<u8>,
}

impl Vsock {
    pub fn new(listener: OwnedFd) -> Result<Self, HostError> {
        Ok(Self {
            switchboard: Switchboard::new(listener).to("take the vsock listener")?,
            connections: BTreeMap::new(),
            notices: VecDeque::new(),
            last_read: Ports::default(),
            calls: 0,
            transport_reset: TransportReset::Done,
            buffer: vec![0; MAX_DATA],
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
            let head = chain.head_index();
            let event = TRANSPORT_RESET.to_le_bytes();
            chain.writer(queues.ram)?.write_all(&event).or(Err(Fault::Buffer("vsock")))?;
            queues.finish(EVENTS, head, event.len())?;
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
        for _ in 0..QUEUE_SIZE {
            if self.notices.len() >= MAX_NOTICES {
                break;
            }
            let Some(mut chain) = queues.pop(TX)? else { break };
            let packet = VsockPacket::from_tx_virtq_chain(queues.ram, &mut chain, MAX_DATA as u32)?;
            if (packet.src_cid(), packet.dst_cid()) == (GUEST_CID, HOST_CID) {
                let ports = Ports { host: packet.dst_port(), guest: packet.src_port() };
                if self.take_packet(ports, &packet).is_err() {
                    self.break_off(ports);
                }
            }
            queues.finish(TX, chain.head_index(), 0)?;
        }
        Ok(())
    }

    fn take_packet(
        &mut self,
        ports: Ports,
        packet: &VsockPacket<'_, impl BitmapSlice>,
    ) -> Result<(), Broken> {
        if packet.op() == op::RESET {
            self.connections.remove(&ports);
            return Ok(());
        }
        if packet.type_() != STREAM {
            return Err(Broken);
        }
        if packet.op() == op::REQUEST {
            if self.connections.len() == MAX_CONNECTIONS || self.connections.contains_key(&ports) {
                return Err(Broken);
            }
            let socket = self.switchboard.dial(ports.host).ok_or(Broken)?;
            self.connections.insert(ports, Connection::open(socket));
        }
        let connection = self.connections.get_mut(&ports).ok_or(Broken)?;
        connection.grant(packet.buf_alloc(), packet.fwd_cnt());
        match packet.op() {
            op::REQUEST => self.notices.push_back((ports, op::RESPONSE)),
            op::RESPONSE => connection.accepted(ports.host)?,
            op::SHUTDOWN => connection.shut_down(packet.flags())?,
            op::DATA => {
                let len = packet.data_slice().map_or(0, |data| data.copy_to(&mut self.buffer));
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
        for _ in 0..QUEUE_SIZE {
            let Some(mut chain) = queues.pop(RX)? else { break };
            let mut packet = VsockPacket::from_rx_virtq_chain(queues.ram, &mut chain, u32::MAX)?;
            let room = packet.data_slice().map_or(0, |data| data.len());
            let Some((ports, op, len)) = self.next_packet(&mut readable, room) else {
                queues.unpop(RX);
                break;
            };
            if let Some(data) = packet.data_slice() {
                data.copy_from(&self.buffer[..len]);
            }
            packet
                .set_src_cid(HOST_CID)
                .set_dst_cid(GUEST_CID)
                .set_src_port(ports.host)
                .set_dst_port(ports.guest)
                .set_len(len as u32)
                .set_type(STREAM)
                .set_op(op)
                .set_flags(if op == op::SHUTDOWN { NO_RECEIVE | NO_SEND } else { 0 })
                .set_buf_alloc(BUFFER)
                .set_fwd_cnt(self.connections.get_mut(&ports).map_or(0, Connection::announce));
            queues.finish(RX, chain.head_index(), PKT_HEADER_SIZE + len)?;
        }
        Ok(())
    }
}

impl Device for Vsock {
    fn id(&self) -> u32 {
        VIRTIO_ID_VSOCK
    }

    fn queue_count(&self) -> usize {
        3
    }

    fn config(&self) -> &[u8] {
        &CONFIG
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

    fn restored(&mut self) {
        self.reset();
        self.transport_reset = TransportReset::Due;
    }
}
