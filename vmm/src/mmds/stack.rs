//! The metadata service's place on a network card: ARP by hand, and TCP by smoltcp.

use std::collections::VecDeque;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp;
use smoltcp::wire::{HardwareAddress, IpCidr};

use super::Mmds;
use crate::http::{self, Parsed, Response};

/// Firecracker's, which a guest may have in its ARP cache.
const MAC: [u8; 6] = [0x06, 0x01, 0x23, 0x45, 0x67, 0x01];
const PORT: u16 = 80;

const ETHERNET: usize = 14;
const IPV4: [u8; 2] = [0x08, 0x00];
const ARP: [u8; 2] = [0x08, 0x06];
/// The start of an ARP packet for IPv4 on Ethernet, up to the last byte of its operation.
const ARP_HEAD: [u8; 7] = [0, 1, 0x08, 0x00, 6, 4, 0];
/// An ARP frame, which is longer than an IPv4 frame's addresses reach.
const ARP_FRAME: usize = 42;

const MAX_CONNECTIONS: usize = 30;
const MAX_WAITING_FRAMES: usize = 64;
const BUFFER: usize = 4096;
const IDLE: smoltcp::time::Duration = smoltcp::time::Duration::from_secs(10);

pub struct Stack {
    mmds: Arc<Mutex<Mmds>>,
    address: Ipv4Addr,
    epoch: Instant,
    wire: Wire,
    interface: Interface,
    sockets: SocketSet<'static>,
    connections: Vec<Connection>,
}

struct Connection {
    socket: SocketHandle,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    is_last: bool,
}

impl Stack {
    pub fn new(mmds: Arc<Mutex<Mmds>>, address: Ipv4Addr) -> Self {
        let (mut wire, mut config) = (Wire::default(), Config::new(HardwareAddress::Ip));
        // A clone's connections must not be taken for its template's.
        config.random_seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        let mut interface = Interface::new(config, &mut wire, smoltcp::time::Instant::ZERO);
        // A guest may have any address.
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 0)]));
        let (sockets, connections) = (SocketSet::new(Vec::new()), Vec::new());
        Self { mmds, address, epoch: Instant::now(), wire, interface, sockets, connections }
    }

    /// Whether the frame that has this `start` is for the service.
    pub fn wants(&self, start: &[u8; ARP_FRAME]) -> bool {
        let is = |kind: [u8; 2], at: usize| {
            start[12..14] == kind && start[at..at + 4] == self.address.octets()
        };
        is(IPV4, 30) || is(ARP, 38)
    }

    /// Takes a frame that it wants.
    pub fn take(&mut self, frame: &[u8]) {
        let Some((start, _)) = frame.split_first_chunk::<ARP_FRAME>() else { return };
        self.wire.guest.copy_from_slice(&start[6..12]);
        let packet = &frame[ETHERNET..];
        if start[12..14] == IPV4 {
            self.wire.incoming = Some(packet.into());
            self.poll(Instant::now());
        } else if packet[..7] == ARP_HEAD && packet[7] == 1 && self.wire.has_room() {
            let answer = [&ARP_HEAD[..], &[2], &MAC, &self.address.octets(), &packet[8..18]];
            self.wire.send(ARP, &answer.concat());
        }
    }

    pub fn next_frame(&mut self) -> Option<Vec<u8>> {
        self.wire.outgoing.pop_front()
    }

    /// Moves every connection along, and says when to do so again.
    pub fn poll(&mut self, now: Instant) -> Option<Instant> {
        let time = smoltcp::time::Instant::from_micros((now - self.epoch).as_micros() as i64);
        self.keep_listening();
        self.interface.poll(time, &mut self.wire, &mut self.sockets);
        for connection in &mut self.connections {
            connection.converse(self.sockets.get_mut(connection.socket), &self.mmds, now);
        }
        self.interface.poll(time, &mut self.wire, &mut self.sockets);
        // With the wire full it would want a turn at once, but only the guest can make room.
        let delay = self.interface.poll_delay(time, &self.sockets).filter(|_| self.wire.has_room());
        delay.map(|delay| now + std::time::Duration::from(delay))
    }

    fn keep_listening(&mut self) {
        let sockets = &mut self.sockets;
        let is_over = |it: &mut Connection| !sockets.get::<tcp::Socket>(it.socket).is_open();
        let over = Vec::from_iter(self.connections.extract_if(.., is_over));
        over.into_iter().for_each(|it| _ = sockets.remove(it.socket));
        let is_listening = |it: &Connection| sockets.get::<tcp::Socket>(it.socket).is_listening();
        if self.connections.len() < MAX_CONNECTIONS && !self.connections.iter().any(is_listening) {
            let buffer = || tcp::SocketBuffer::new(vec![0; BUFFER]);
            let mut socket = tcp::Socket::new(buffer(), buffer());
            // As on EC2, an answer goes no further than the guest itself.
            socket.set_hop_limit(Some(1));
            socket.set_timeout(Some(IDLE));
            socket.set_nagle_enabled(false);
            socket.listen(PORT).expect("the socket is new, and the port is not zero");
            let (socket, unread, unsent) = (sockets.add(socket), Vec::new(), Vec::new());
            self.connections.push(Connection { socket, unread, unsent, is_last: false });
        }
    }
}

impl Connection {
    /// Reads only while nothing waits to be sent, which bounds both.
    fn converse(&mut self, socket: &mut tcp::Socket<'_>, mmds: &Mutex<Mmds>, now: Instant) {
        while socket.may_send() {
            let sent = socket.send_slice(&self.unsent).unwrap_or(0);
            self.unsent.drain(..sent);
            if !self.unsent.is_empty() {
                return;
            } else if self.is_last {
                return socket.close();
            }
            let answer;
            (answer, self.is_last) = match http::parse(&mut self.unread, BUFFER) {
                Ok(Parsed::Whole(request)) => (mmds.lock().answer(&request, now), request.is_last),
                Err(why) => (Response::text(400, why), true),
                Ok(Parsed::Partial { .. }) => {
                    let mut bytes = [0; BUFFER];
                    match socket.recv_slice(&mut bytes) {
                        Ok(0) => return,
                        Ok(len) => self.unread.extend(&bytes[..len]),
                        Err(_) => self.is_last = true,
                    }
                    continue;
                }
            };
            self.unsent = answer.encode(self.is_last);
        }
    }
}

/// IP packets on smoltcp's side, and Ethernet frames on the guest's.
#[derive(Default)]
struct Wire {
    guest: [u8; 6],
    incoming: Option<Vec<u8>>,
    outgoing: VecDeque<Vec<u8>>,
}

impl Wire {
    fn has_room(&self) -> bool {
        self.outgoing.len() < MAX_WAITING_FRAMES
    }

    fn send(&mut self, kind: [u8; 2], packet: &[u8]) {
        self.outgoing.push_back([&self.guest[..], &MAC, &kind, packet].concat());
    }
}

struct Incoming(Vec<u8>);

impl phy::RxToken for Incoming {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(&self.0)
    }
}

impl phy::TxToken for &mut Wire {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let mut packet = vec![0; len];
        let result = write(&mut packet);
        self.send(IPV4, &packet);
        result
    }
}

impl phy::Device for Wire {
    type RxToken<'a> = Incoming;
    type TxToken<'a> = &'a mut Self;

    fn receive(&mut self, time: smoltcp::time::Instant) -> Option<(Incoming, &mut Self)> {
        self.incoming.take().map(Incoming).zip(self.transmit(time))
    }

    fn transmit(&mut self, _: smoltcp::time::Instant) -> Option<&mut Self> {
        self.has_room().then_some(self)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = 1500;
        // A guest leaves its sums to the card.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}
