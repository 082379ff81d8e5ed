//! What a frame from the wire means. One that is malformed, or has a VLAN tag, means nothing.

use std::net::{IpAddr, Ipv6Addr};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame,
    EthernetProtocol, IPV6_HEADER_LEN, Icmpv6Packet, Icmpv6Repr, IpProtocol, Ipv6Packet, Ipv6Repr,
    NdiscNeighborFlags, NdiscRepr,
};

use super::packet::Packet;

pub type Mac = [u8; 6];

const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// Only a neighbour can send a packet that still has this.
const UNROUTED: u8 = 255;

#[derive(Debug, PartialEq, Eq)]
pub enum Meaning {
    Packet(Packet),
    /// A neighbour asks where one of the addresses is, and this frame tells it.
    Answer(Vec<u8>),
}

pub fn read(frame: &[u8], own: Mac, addresses: &[IpAddr]) -> Option<Meaning> {
    let frame = EthernetFrame::new_checked(frame).ok().filter(|it| it.src_addr().is_unicast())?;
    let (kind, from, payload) = (frame.ethertype(), frame.src_addr().0, frame.payload());
    if let Some(mut packet) = Packet::received(payload).filter(|it| kind == kind_of(it)) {
        packet.neighbour = Some(from);
        return Some(Meaning::Packet(packet));
    }
    let answer = match kind {
        EthernetProtocol::Arp => arp(payload, own, addresses),
        EthernetProtocol::Ipv6 => advertisement(payload, own, addresses),
        _ => None,
    };
    Some(Meaning::Answer([&header(from, own, kind)[..], &answer?].concat()))
}

pub fn header(to: Mac, from: Mac, kind: EthernetProtocol) -> [u8; ETHERNET_HEADER_LEN] {
    let mut frame = EthernetFrame::new_unchecked([0; _]);
    frame.set_dst_addr(EthernetAddress(to));
    frame.set_src_addr(EthernetAddress(from));
    frame.set_ethertype(kind);
    frame.into_inner()
}

pub fn kind_of(packet: &Packet) -> EthernetProtocol {
    if packet.flow.service.is_ipv4() { EthernetProtocol::Ipv4 } else { EthernetProtocol::Ipv6 }
}

fn arp(request: &[u8], own: Mac, addresses: &[IpAddr]) -> Option<Vec<u8>> {
    let ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr,
        source_protocol_addr,
        target_protocol_addr,
        ..
    } = ArpRepr::parse(&ArpPacket::new_checked(request).ok()?).ok()?
    else {
        return None;
    };
    let reply = ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Reply,
        source_hardware_addr: EthernetAddress(own),
        source_protocol_addr: target_protocol_addr,
        target_hardware_addr: source_hardware_addr,
        target_protocol_addr: source_protocol_addr,
    };
    let mut bytes = vec![0; reply.buffer_len()];
    reply.emit(&mut ArpPacket::new_unchecked(&mut bytes));
    addresses.contains(&target_protocol_addr.into()).then_some(bytes)
}

/// Answers a neighbour solicitation (RFC 4861, section 7.2.4).
fn advertisement(request: &[u8], own: Mac, addresses: &[IpAddr]) -> Option<Vec<u8>> {
    let (ip, checks) = (Ipv6Packet::new_checked(request).ok()?, ChecksumCapabilities::default());
    (ip.next_header() == IpProtocol::Icmpv6 && ip.hop_limit() == UNROUTED).then_some(())?;
    let icmp = Icmpv6Packet::new_checked(ip.payload()).ok()?;
    let Icmpv6Repr::Ndisc(NdiscRepr::NeighborSolicit { target_addr, .. }) =
        Icmpv6Repr::parse(&ip.src_addr(), &ip.dst_addr(), &icmp, &checks).ok()?
    else {
        return None;
    };
    addresses.contains(&target_addr.into()).then_some(())?;
    let (dst_addr, flags) = match ip.src_addr() {
        Ipv6Addr::UNSPECIFIED => (ALL_NODES, NdiscNeighborFlags::OVERRIDE),
        asker => (asker, NdiscNeighborFlags::OVERRIDE | NdiscNeighborFlags::SOLICITED),
    };
    let lladdr = Some(EthernetAddress(own).into());
    let reply = Icmpv6Repr::Ndisc(NdiscRepr::NeighborAdvert { flags, target_addr, lladdr });
    let (src_addr, next_header, payload_len) =
        (target_addr, IpProtocol::Icmpv6, reply.buffer_len());
    let mut bytes = vec![0; IPV6_HEADER_LEN + payload_len];
    let mut ip = Ipv6Packet::new_unchecked(&mut bytes);
    Ipv6Repr { src_addr, dst_addr, next_header, payload_len, hop_limit: UNROUTED }.emit(&mut ip);
    reply.emit(&src_addr, &dst_addr, &mut Icmpv6Packet::new_unchecked(ip.payload_mut()), &checks);
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::super::packet::datagram;
    use super::*;

    #[test]
    fn a_packet_counts_only_under_its_own_type() {
        let packet = datagram("10.0.0.1:9", "10.0.0.5:80", b"hello");
        let meaning = |kind: u16, tag: &[u8]| {
            read(&[&header([2; 6], [4; 6], kind.into())[..], tag, &packet].concat(), [2; 6], &[])
        };
        assert!(matches!(
            meaning(0x0800, &[]),
            Some(Meaning::Packet(Packet { neighbour: Some([4, ..]), .. }))
        ));
        assert_eq!(meaning(0x86dd, &[]), None);
        assert_eq!(meaning(0x8100, &[0, 7, 8, 0]), None);
    }
}
