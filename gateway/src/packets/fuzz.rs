//! Hostile frames, clients and network functions.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddrV4};
use std::rc::Rc;
use std::time::Duration;

use quickmatch_abi::shm::connection::{ACCEPTED, End, FINISHED, Record, Side};
use quickmatch_byway::{Direction, Protocol};
use quickmatch_ivshmem_device::{Mapping, Monitor};
use quickmatch_protocol::Socket;
use smoltcp::wire::{
    ArpPacket, ETHERNET_HEADER_LEN, EthernetProtocol, IPV4_HEADER_LEN, IPV6_HEADER_LEN, Ipv4Packet,
    Ipv6Packet, TcpPacket, UdpPacket,
};

pub use super::byway::fuzz::*;
use super::desk::Desk;
use super::ether::{self, Mac, Meaning};
use super::orders::{Id, Report};
use super::packet::{Packet, datagram};
use super::stack::Stack;
use crate::fuzz::client::{self, Client};
use crate::fuzz::mend;
use crate::orders::Enclosures;
use crate::span::{Shared, Span, Spans};

const MAC: Mac = [2; 6];
const V4: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 5);
const V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 5);
const CLIENT: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(10, 0, 0, 1), 9);
const PORT: SocketAddrV4 = SocketAddrV4::new(V4, 80);

/// A frame, as it is and with its checksums mended. The path, a network function and smoltcp must
/// agree on a packet, and an answer speaks only for the path's own addresses.
pub fn wire_frame(bytes: &[u8]) -> Option<()> {
    let mut mended = bytes.to_vec();
    mended.get_mut(ETHERNET_HEADER_LEN..).and_then(mend);
    let [as_it_is, _] = [bytes, &mended].map(|frame| {
        match ether::read(frame, MAC, &[V4.into(), V6.into()])? {
            Meaning::Packet(packet) => check_packet(&packet, &frame[ETHERNET_HEADER_LEN..]),
            Meaning::Answer(answer) => {
                let (header, payload) = answer.split_at(ETHERNET_HEADER_LEN);
                assert_eq!(header, [&frame[6..12], &MAC, &frame[12..14]].concat());
                match header[12..] {
                    [8, 6] => {
                        let arp = ArpPacket::new_checked(payload).unwrap();
                        assert_eq!(arp.source_protocol_addr(), V4.octets());
                    }
                    _ => assert_eq!(Ipv6Packet::new_checked(payload).unwrap().src_addr(), V6),
                }
            }
        }
        Some(())
    });
    as_it_is
}

fn check_packet(packet: &Packet, sent: &[u8]) {
    let (flow, mut room) = (packet.flow, packet.bytes().to_vec());
    let seen = quickmatch_byway::Packet::new(Direction::ToVm, &mut room, packet.bytes().len());
    let seen = seen.unwrap();
    assert_eq!((seen.source(), seen.destination()), (flow.client, flow.service));
    assert_eq!(seen.protocol() == Protocol::Tcp, flow.is_tcp);
    assert!(sent[..packet.bytes().len()].ends_with(seen.payload()));
    let header = match flow.client.ip() {
        IpAddr::V4(_) => {
            let ip = Ipv4Packet::new_checked(packet.bytes()).unwrap();
            assert!(ip.verify_checksum() && !ip.more_frags() && ip.frag_offset() == 0);
            IPV4_HEADER_LEN
        }
        IpAddr::V6(_) => IPV6_HEADER_LEN,
    };
    let (from, to) = (flow.client.ip().into(), flow.service.ip().into());
    if flow.is_tcp {
        let tcp = TcpPacket::new_checked(&packet.bytes()[header..]).unwrap();
        assert!(tcp.verify_checksum(&from, &to) && tcp.payload() == seen.payload());
    } else {
        let udp = UdpPacket::new_checked(&packet.bytes()[header..]).unwrap();
        assert!(udp.verify_checksum(&from, &to) && udp.payload() == seen.payload());
    }
}

/// TCP, UDP in both families, and a neighbour's question in both.
pub fn wire_frame_samples() -> Vec<Vec<u8>> {
    let arp = [&[0, 1, 8, 0, 6, 4, 0, 1][..], &[4; 6], &[10, 0, 0, 1], &[0; 6], &V4.octets()];
    let mut solicitation = datagram("[fd00::1]:9", "[ff02::1:ff00:5]:9", &V6.octets());
    solicitation[6..8].copy_from_slice(&[58, 255]);
    solicitation[40..48].copy_from_slice(&[135, 0, 0, 0, 0, 0, 0, 0]);
    mend(&mut solicitation);
    let payloads = [
        (EthernetProtocol::Ipv4, Client::new(CLIENT, PORT).segment(&[2, 0, 0, 9, 5, 200, 0, 0])),
        (EthernetProtocol::Ipv4, datagram("10.0.0.1:9", "10.0.0.5:80", b"hello")),
        (EthernetProtocol::Ipv6, datagram("[fd00::1]:9", "[fd00::5]:80", b"hello")),
        (EthernetProtocol::Arp, arp.concat()),
        (EthernetProtocol::Ipv6, solicitation),
    ];
    payloads.map(|(kind, it)| [ether::header(MAC, [4; 6], kind).into(), it].concat()).into()
}

/// A client's script, whose spare bytes move the guest. Each of them gets the other's bytes with none
/// left out, and the stack comes to rest after each step.
pub fn wire_segments(bytes: &[u8]) -> Option<()> {
    let mut desk = Desk::open(Socket::pair().unwrap().0).unwrap();
    let (monitor, domain) = (Monitor::new(0).unwrap(), "a".into());
    let (mut stack, mut client) = (Stack::new(1500), Client::new(CLIENT, PORT));
    let (mut guest, mut now) = (None, Duration::ZERO);
    for step in bytes.as_chunks().0 {
        stack.receive(&Packet::received(&client.segment(step)).unwrap(), &domain, &mut desk);
        if let [Report::Connected(id, _)] = desk.reports()[..] {
            guest = Some(Guest::join(id, &monitor, &mut stack, &desk));
        }
        if let Some(own) = &mut guest {
            let dies = step[7] == u8::MAX;
            own.act(step[7]);
            stack.hear(own.id, dies);
            guest.take_if(|_| dies);
        }
        for wait in client::waits(step) {
            now += wait;
            stack.set_time(now);
            let comes_to_rest = (0..8).any(|_| {
                stack.run(&desk);
                stack.outbox().drain(..).for_each(|packet| client.hear(packet.bytes()));
                stack.doze().is_none_or(|due| due > now)
            });
            assert!(comes_to_rest);
        }
    }
    client.is_served.then_some(())
}

/// Guests that answer and finish, that stream, and that do not read.
pub fn wire_segments_samples() -> Vec<Vec<u8>> {
    [3 << 2 | 3, 20 << 2 | 2, 2 << 2].into_iter().flat_map(client::scripts).collect()
}

struct Guest {
    id: Id,
    end: End<Shared>,
    memory: Rc<Mapping>,
    /// The next byte that it should read, and the next that it sends.
    expected: Option<u8>,
    next: u8,
}

impl Guest {
    fn join(id: Id, monitor: &Monitor, stack: &mut Stack, desk: &Desk) -> Self {
        let [own, other] = monitor.connect().unwrap();
        stack.join(id, Enclosures(Enclosures::of(other).into_iter()), desk);
        let memory = Rc::new(Mapping::new(own.into_parts().1, 1).unwrap());
        let mut end = End::new(Shared(memory.clone()), Side::Callee);
        _ = end.announce(ACCEPTED);
        Self { id, end, memory, expected: None, next: 0 }
    }

    /// The low bits of `ways` say whether it finishes and whether it reads, and the others how much
    /// it sends.
    fn act(&mut self, ways: u8) {
        while ways & 2 != 0
            && let Some(entry) = self.end.peek(None).unwrap()
        {
            let mut bytes = vec![0; entry.record.bytes()];
            let pieces = entry.pieces.clone().map(|it| Span::of(&self.memory, it));
            Spans::from(&mut bytes[..]).copy_from(&mut Spans::from_iter(pieces));
            for byte in bytes {
                assert_eq!(self.expected.replace(byte.wrapping_add(1)).unwrap_or(byte), byte);
            }
            _ = self.end.consume(&entry);
        }
        let len = u32::from(ways >> 2).pow(2);
        if len > 0
            && self.end.states()[0] & FINISHED == 0
            && let Some(pieces) = self.end.reserve(Record::Bytes(len)).unwrap()
        {
            let mut bytes = Vec::from_iter((0..len).map(|at| self.next.wrapping_add(at as u8)));
            let pieces = pieces.map(|it| Span::of(&self.memory, it));
            Spans::from_iter(pieces).copy_from(&mut bytes.as_mut_slice().into());
            self.next = self.next.wrapping_add(len as u8);
            _ = self.end.send(Record::Bytes(len));
        }
        _ = self.end.announce(if ways & 1 != 0 { FINISHED } else { 0 });
    }
}
