//! A hostile guest with a network card.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::task::{Context, Waker};
use std::time::Duration;

use quickmatch_abi::flow::RESOLVER;
use quickmatch_protocol::GUEST_MAC;
use smoltcp::wire::{
    ArpPacket, DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpPacket, DhcpRepr, ETHERNET_HEADER_LEN,
    EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, TcpPacket, UdpPacket,
};
use tokio::task::yield_now;

use super::outbound::Outbound;
use super::router::Router;
use super::{GUEST, MAX_FRAME, ROUTER, ROUTER_MAC};
use crate::engine::Outbox;
use crate::fuzz::client::{self, Client};
use crate::fuzz::mend;
use crate::fuzz::peer::{PEER, sealed, with_peer};

const OWN: SocketAddrV4 = SocketAddrV4::new(GUEST, 40_000);

/// Frames, each after its length. A guest that may reach nothing gets only its address and refusals.
pub fn link_frames(mut bytes: &[u8]) -> Option<()> {
    let mut router = Router::new(sealed().into(), EthernetAddress(GUEST_MAC));
    let mut is_answered = false;
    while let Some((&len, rest)) = bytes.split_first_chunk() {
        let len = rest.len().min(MAX_FRAME).min(u16::from_le_bytes(len).into());
        let mut frame = rest[..len].to_vec();
        bytes = &rest[len..];
        if let [_, _, _, _, _, _, _, _, _, _, _, _, 8, 0, packet @ ..] = &mut frame[..] {
            mend(packet);
        }
        router.receive(&frame);
        settle(&mut router, Duration::ZERO, |kind, payload| {
            is_answered = true;
            match kind {
                EthernetProtocol::Arp => {
                    let reply = ArpPacket::new_checked(payload).unwrap();
                    assert_eq!(reply.source_protocol_addr(), ROUTER.octets());
                }
                _ => check_refusal(Ipv4Packet::new_checked(payload).unwrap()),
            }
        });
        assert_eq!(router.held().count(), 0);
    }
    is_answered.then_some(())
}

fn check_refusal(ip: Ipv4Packet<&[u8]>) {
    assert!(ip.verify_checksum());
    match ip.next_header() {
        IpProtocol::Udp => {
            let udp = UdpPacket::new_checked(ip.payload()).unwrap();
            assert_eq!((ip.src_addr(), udp.src_port()), (ROUTER, DHCP_SERVER_PORT));
            let reply = DhcpPacket::new_checked(udp.payload()).unwrap();
            let given = DhcpRepr::parse(&reply).unwrap().your_ip;
            assert!(given == GUEST || given.is_unspecified());
        }
        IpProtocol::Tcp => {
            assert!(ip.dst_addr() == GUEST && TcpPacket::new_checked(ip.payload()).unwrap().rst());
        }
        other => assert_eq!((other, ip.dst_addr()), (IpProtocol::Icmp, GUEST)),
    }
}

/// ARP, DHCP, a datagram in fragments, and TCP.
pub fn link_frames_samples() -> Vec<Vec<u8>> {
    let dhcp = |guest: &mut Outbound, options: &[u8]| {
        let request = [&[1, 1, 6][..], &[0; 233], &[99, 130, 83, 99], options, &[255]].concat();
        let from = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, DHCP_CLIENT_PORT);
        guest.datagram(from, SocketAddrV4::new(Ipv4Addr::BROADCAST, DHCP_SERVER_PORT), &request);
    };
    let mut guests = [(); 4].map(|()| Outbound::new(ROUTER_MAC));
    let arp = [&[0, 1, 8, 0, 6, 4, 0, 1][..], &GUEST_MAC, &GUEST.octets(), &[0; 6]].concat();
    let arp = [arp, ROUTER.octets().into()].concat();
    guests[0].push(EthernetProtocol::Arp, arp.len(), |room| room.copy_from_slice(&arp));
    dhcp(&mut guests[1], &[53, 1, 1, 55, 3, 1, 3, 6]);
    dhcp(&mut guests[1], &[&[53, 1, 3, 50, 4][..], &GUEST.octets()].concat());
    guests[2].datagram(OWN, RESOLVER, &[7; 1600]);
    for step in client::scripts(0)[1].as_chunks().0 {
        add(&mut guests[3], &Client::new(OWN, PEER).segment(step));
    }
    let measured = |frame: Vec<u8>| [(frame.len() as u16).to_le_bytes().into(), frame].concat();
    guests.map(|guest| guest.frames.into_iter().flat_map(measured).collect()).into()
}

/// A byte that chooses the peer's ways, and then a client's script. The guest gets only what the peer
/// sent, and the link comes to rest after each step.
pub fn link_segments(bytes: &[u8]) -> Option<()> {
    let (&ways, script) = bytes.split_first()?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.block_on(async {
        let mut router = Router::new(with_peer(ways).into(), EthernetAddress(GUEST_MAC));
        let (mut client, mut now) = (Client::new(OWN, PEER), Duration::ZERO);
        for step in script.as_chunks().0 {
            let mut guest = Outbound::new(ROUTER_MAC);
            add(&mut guest, &client.segment(step));
            router.receive(&guest.frames[0]);
            for wait in client::waits(step) {
                now += wait;
                yield_now().await;
                settle(&mut router, now, |_, packet| client.hear(packet));
            }
        }
        client.is_served.then_some(())
    })
}

/// Peers that say a little or much, and that read or do not.
pub fn link_segments_samples() -> Vec<Vec<u8>> {
    let with = |ways| client::scripts(0).map(|script| [vec![ways], script].concat());
    [3 << 2 | 3, 20 << 2].into_iter().flat_map(with).collect()
}

fn add(guest: &mut Outbound, packet: &[u8]) {
    guest.add(packet.len(), |room| room.copy_from_slice(packet));
}

/// Gives `hear` the payload of each frame, until nothing more is due.
fn settle(router: &mut Router, now: Duration, mut hear: impl FnMut(EthernetProtocol, &[u8])) {
    router.set_time(now);
    let comes_to_rest = (0..100).any(|_| {
        let due = router.advance(&mut Context::from_waker(Waker::noop()));
        for frame in router.outbound.frames.drain(..) {
            assert!((ETHERNET_HEADER_LEN..=MAX_FRAME).contains(&frame.len()));
            let frame = EthernetFrame::new_unchecked(&frame[..]);
            assert_eq!((frame.src_addr(), frame.dst_addr().0), (ROUTER_MAC, GUEST_MAC));
            hear(frame.ethertype(), frame.payload());
        }
        due.is_none_or(|due| due > now)
    });
    assert!(comes_to_rest);
}
