//! Frames on their way to a guest.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddrV4};

use quickmatch_abi::flow::{MAX_FLOWS, WINDOW};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame,
    EthernetProtocol, EthernetRepr, IPV4_HEADER_LEN, Icmpv4DstUnreachable, Icmpv4Packet,
    Icmpv4Repr, IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber,
    UDP_HEADER_LEN, UdpPacket, UdpRepr,
};

use super::inbound::Ends;
use super::{GUEST, MTU, ROUTER, ROUTER_MAC};
use crate::engine::Outbox;

/// With this many frames waiting, connections send no more.
const ENOUGH: usize = WINDOW / MTU;

/// With this many, even answers are dropped. A clone may begin with one for each flow.
const MAX_FRAMES: usize = ENOUGH + MAX_FLOWS;

const MAX_DATAGRAM: usize = u16::MAX as usize - IPV4_HEADER_LEN - UDP_HEADER_LEN;

pub struct Outbound {
    pub frames: VecDeque<Vec<u8>>,
    guest: EthernetAddress,
    ident: u16,
}

impl Outbound {
    pub fn new(guest: EthernetAddress) -> Self {
        Self { frames: VecDeque::new(), guest, ident: 0 }
    }

    /// Adds a frame, whose payload `fill` writes.
    pub fn push<T>(
        &mut self,
        ethertype: EthernetProtocol,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> T,
    ) -> T {
        let mut frame = EthernetFrame::new_unchecked(vec![0; ETHERNET_HEADER_LEN + len]);
        EthernetRepr { src_addr: ROUTER_MAC, dst_addr: self.guest, ethertype }.emit(&mut frame);
        let result = fill(frame.payload_mut());
        if self.frames.len() < MAX_FRAMES {
            self.frames.push_back(frame.into_inner());
        }
        result
    }

    pub fn arp_reply(&mut self, asker: Ipv4Addr) {
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: ROUTER_MAC,
            source_protocol_addr: ROUTER,
            target_hardware_addr: self.guest,
            target_protocol_addr: asker,
        };
        let fill = |bytes: &mut [u8]| reply.emit(&mut ArpPacket::new_unchecked(bytes));
        self.push(EthernetProtocol::Arp, reply.buffer_len(), fill);
    }

    /// One that IPv4 cannot carry is dropped.
    pub fn datagram(&mut self, from: SocketAddrV4, to: SocketAddrV4, payload: &[u8]) {
        if payload.len() <= MAX_DATAGRAM {
            self.ip(*from.ip(), *to.ip(), IpProtocol::Udp, &udp(from, to, payload));
        }
    }

    /// Says that nobody takes the guest's datagrams, which its program sees as `ECONNREFUSED`.
    pub fn unreachable(&mut self, Ends { port, peer }: Ends) {
        let data = udp(SocketAddrV4::new(GUEST, port), peer, &[]);
        let icmp = Icmpv4Repr::DstUnreachable {
            reason: Icmpv4DstUnreachable::PortUnreachable,
            header: header(GUEST, *peer.ip(), IpProtocol::Udp, data.len()),
            data: &data,
        };
        let mut bytes = vec![0; icmp.buffer_len()];
        icmp.emit(&mut Icmpv4Packet::new_unchecked(&mut bytes), &ChecksumCapabilities::default());
        self.ip(ROUTER, GUEST, IpProtocol::Icmp, &bytes);
    }

    /// Makes the guest speak on a connection, so that it can be reset. A reset is believed only
    /// with the exact sequence number, and a stray SYN is answered with that (RFC 5961).
    pub fn provoke(&mut self, Ends { port, peer }: Ends) {
        let tcp = TcpRepr {
            src_port: peer.port(),
            dst_port: port,
            control: TcpControl::Syn,
            seq_number: TcpSeqNumber(0),
            ack_number: Some(TcpSeqNumber(0)),
            window_len: 0,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload: &[],
        };
        let (mut bytes, checks) = (vec![0; tcp.buffer_len()], ChecksumCapabilities::default());
        let (from, to) = ((*peer.ip()).into(), GUEST.into());
        tcp.emit(&mut TcpPacket::new_unchecked(&mut bytes), &from, &to, &checks);
        self.ip(*peer.ip(), GUEST, IpProtocol::Tcp, &bytes);
    }

    /// Sends `payload` in as many fragments as it takes.
    fn ip(&mut self, from: Ipv4Addr, to: Ipv4Addr, protocol: IpProtocol, payload: &[u8]) {
        const PIECE: usize = MTU - IPV4_HEADER_LEN;
        self.ident = self.ident.wrapping_add(1);
        let ident = self.ident;
        for (offset, piece) in (0..).step_by(PIECE).zip(payload.chunks(PIECE)) {
            self.push(EthernetProtocol::Ipv4, IPV4_HEADER_LEN + piece.len(), |bytes| {
                let mut packet = Ipv4Packet::new_unchecked(bytes);
                header(from, to, protocol, piece.len())
                    .emit(&mut packet, &ChecksumCapabilities::ignored());
                packet.set_ident(ident);
                packet.set_dont_frag(false);
                packet.set_more_frags(offset + piece.len() < payload.len());
                packet.set_frag_offset(offset as u16);
                packet.payload_mut().copy_from_slice(piece);
                packet.fill_checksum();
            });
        }
    }
}

impl Outbox for Outbound {
    fn has_room(&self) -> bool {
        self.frames.len() < ENOUGH
    }

    fn add<T>(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        self.push(EthernetProtocol::Ipv4, len, fill)
    }

    fn drop_repeat(&mut self) -> bool {
        let mut newest = self.frames.iter().rev();
        newest.next() == newest.next() && self.frames.pop_back().is_some()
    }
}

fn header(from: Ipv4Addr, to: Ipv4Addr, next_header: IpProtocol, payload_len: usize) -> Ipv4Repr {
    Ipv4Repr { src_addr: from, dst_addr: to, next_header, payload_len, hop_limit: 64 }
}

fn udp(from: SocketAddrV4, to: SocketAddrV4, payload: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; UDP_HEADER_LEN + payload.len()];
    UdpRepr { src_port: from.port(), dst_port: to.port() }.emit(
        &mut UdpPacket::new_unchecked(&mut bytes),
        &(*from.ip()).into(),
        &(*to.ip()).into(),
        payload.len(),
        |room| room.copy_from_slice(payload),
        &ChecksumCapabilities::default(),
    );
    bytes
}
