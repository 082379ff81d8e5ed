//! What a guest's frames mean. Anything that is malformed, or not for us, means nothing.

use std::net::{Ipv4Addr, SocketAddrV4};

use quickmatch_abi::flow::MAX_DATA;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, DHCP_SERVER_PORT, EthernetFrame, EthernetProtocol,
    IpProtocol, Ipv4Packet, TcpControl, TcpPacket, TcpRepr, UdpPacket, UdpRepr,
};

use super::{GUEST, ROUTER};

/// The two ends of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ends {
    /// The guest's port.
    pub port: u16,
    pub peer: SocketAddrV4,
}

pub enum Message<'a> {
    /// The guest, calling itself this, asks for the router's Ethernet address.
    Arp(Ipv4Addr),
    Dhcp(&'a [u8]),
    Datagram(Ends, &'a [u8]),
    Segment(Segment<'a>),
}

pub struct Segment<'a> {
    pub ends: Ends,
    /// It asks for a new connection.
    pub opens: bool,
    pub resets: bool,
    /// The whole IP packet.
    pub packet: &'a [u8],
}

/// Reads frames. It puts together one fragmented datagram at a time, whose pieces must come in
/// order, as they do on a link that has one sender and no switch.
#[derive(Default)]
pub struct Inbound {
    ident: u16,
    pieces: Vec<u8>,
}

impl Inbound {
    pub fn read<'a>(&'a mut self, frame: &'a [u8]) -> Option<Message<'a>> {
        let frame = EthernetFrame::new_checked(frame).ok()?;
        match frame.ethertype() {
            EthernetProtocol::Arp => arp(frame.payload()),
            EthernetProtocol::Ipv4 => self.ip(frame.payload()),
            _ => None,
        }
    }

    fn ip<'a>(&'a mut self, packet: &'a [u8]) -> Option<Message<'a>> {
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        if ip.version() != 4 || !ip.verify_checksum() {
            return None;
        }
        let (from, to, checks) = (ip.src_addr(), ip.dst_addr(), ChecksumCapabilities::default());
        let is_unicast = !(to.is_broadcast() || to.is_multicast() || to.is_unspecified());
        let ends = |port, peer_port| {
            let peer = SocketAddrV4::new(to, peer_port);
            (from == GUEST && is_unicast && port != 0).then_some(Ends { port, peer })
        };
        let is_whole = !ip.more_frags() && ip.frag_offset() == 0;
        match ip.next_header() {
            IpProtocol::Tcp if is_whole => {
                let tcp = TcpPacket::new_checked(ip.payload()).ok()?;
                let tcp = TcpRepr::parse(&tcp, &from.into(), &to.into(), &checks).ok()?;
                Some(Message::Segment(Segment {
                    ends: ends(tcp.src_port, tcp.dst_port)?,
                    opens: tcp.control == TcpControl::Syn && tcp.ack_number.is_none(),
                    resets: tcp.control == TcpControl::Rst,
                    packet,
                }))
            }
            IpProtocol::Udp => {
                let bytes = if is_whole { ip.payload() } else { self.reassemble(&ip)? };
                let udp = UdpPacket::new_checked(bytes).ok()?;
                let ports = UdpRepr::parse(&udp, &from.into(), &to.into(), &checks).ok()?;
                if ports.dst_port == DHCP_SERVER_PORT && (to.is_broadcast() || to == ROUTER) {
                    return Some(Message::Dhcp(udp.payload()));
                }
                Some(Message::Datagram(ends(ports.src_port, ports.dst_port)?, udp.payload()))
            }
            _ => None,
        }
    }

    fn reassemble(&mut self, ip: &Ipv4Packet<&[u8]>) -> Option<&[u8]> {
        if ip.frag_offset() == 0 {
            self.ident = ip.ident();
            self.pieces.clear();
        }
        let is_next = (ip.ident(), ip.frag_offset().into()) == (self.ident, self.pieces.len());
        if !is_next || self.pieces.len() + ip.payload().len() > MAX_DATA {
            return None;
        }
        self.pieces.extend(ip.payload());
        (!ip.more_frags()).then_some(&self.pieces)
    }
}

fn arp(packet: &[u8]) -> Option<Message<'static>> {
    match ArpRepr::parse(&ArpPacket::new_checked(packet).ok()?).ok()? {
        ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Request,
            source_protocol_addr,
            target_protocol_addr: ROUTER,
            ..
        } => Some(Message::Arp(source_protocol_addr)),
        _ => None,
    }
}
