//! The packets that the path carries: whole TCP and UDP, with nothing between the two headers.
//!
//! A fragment, an option or an extension header could make a firewall and its service read
//! different ports. So none is a [`Packet`], and none gets past the wire.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use quickmatch_byway::layout::MAX_PACKET;
use smoltcp::wire::{
    IPV4_HEADER_LEN, IPV6_HEADER_LEN, IpProtocol, Ipv4Packet, Ipv6Packet, TcpPacket, UdpPacket,
    checksum,
};

use super::ether::Mac;
use crate::link::{GUEST, ROUTER};

/// Where a packet is going. It is also the number of its lane.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    ToVm,
    ToNet,
}

/// What the packets of one conversation share, in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub service: SocketAddr,
    pub client: SocketAddr,
    pub is_tcp: bool,
}

/// An IP packet in the path's own memory, so that it stays as it was when it was checked.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packet {
    bytes: Vec<u8>,
    pub flow: Flow,
    pub way: Way,
    /// The one through which it came, or through which its client is to be answered.
    pub neighbour: Option<Mac>,
    /// A network function made it.
    pub is_own: bool,
}

impl Packet {
    /// Checks all but the checksums. Bytes past the packet's own length are cut off.
    pub fn parse(mut bytes: Vec<u8>, way: Way) -> Option<Self> {
        let (from, to, protocol, header, payload): (IpAddr, IpAddr, _, _, _) =
            match bytes.first()? {
                0x45 => {
                    let ip = Ipv4Packet::new_checked(&bytes[..]).ok()?;
                    (!ip.more_frags() && ip.frag_offset() == 0).then_some(())?;
                    let (from, to) = (ip.src_addr().into(), ip.dst_addr().into());
                    (from, to, ip.next_header(), IPV4_HEADER_LEN, ip.payload())
                }
                0x60..=0x6f => {
                    let ip = Ipv6Packet::new_checked(&bytes[..]).ok()?;
                    let (from, to) = (ip.src_addr().into(), ip.dst_addr().into());
                    (from, to, ip.next_header(), IPV6_HEADER_LEN, ip.payload())
                }
                _ => return None,
            };
        let (from_port, to_port) = match protocol {
            IpProtocol::Tcp => {
                TcpPacket::new_checked(payload).ok().map(|it| (it.src_port(), it.dst_port()))?
            }
            IpProtocol::Udp => {
                let udp = UdpPacket::new_checked(payload).ok();
                udp.filter(|it| usize::from(it.len()) == payload.len())
                    .map(|it| (it.src_port(), it.dst_port()))?
            }
            _ => return None,
        };
        let (from, to) = (SocketAddr::new(from, from_port), SocketAddr::new(to, to_port));
        let (service, client) = if way == Way::ToVm { (to, from) } else { (from, to) };
        bytes.truncate(header + payload.len());
        let flow = Flow { service, client, is_tcp: protocol == IpProtocol::Tcp };
        (bytes.len() <= MAX_PACKET && could_be_a_client(client)).then_some(Self {
            bytes,
            flow,
            way,
            neighbour: None,
            is_own: false,
        })
    }

    /// The same, for one whose maker is not trusted to have summed it.
    pub fn sealed(bytes: Vec<u8>, way: Way) -> Option<Self> {
        let mut packet = Self::parse(bytes, way)?;
        packet.seal();
        Some(packet)
    }

    /// The same, for one that may have been damaged on its way.
    pub fn received(bytes: &[u8]) -> Option<Self> {
        let mut packet = Self::parse(bytes.into(), Way::ToVm)?;
        let (header, at) = (packet.header(), packet.checksum_at());
        let is_v4 = header == IPV4_HEADER_LEN;
        if is_v4 && checksum::data(&packet.bytes[..header]) != !0 {
            return None;
        }
        let (pseudo, claimed) =
            (packet.pseudo_sum(), u16::from_be_bytes([packet.bytes[at], packet.bytes[at + 1]]));
        if checksum::combine(&[pseudo, checksum::data(&packet.bytes[header..])]) != !0 {
            // A sender on a virtual link leaves the rest of the sum to a card that is not there.
            (claimed == pseudo || claimed == 0 && is_v4 && !packet.flow.is_tcp).then_some(())?;
            packet.seal();
        }
        Some(packet)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// What a function has made of it, if that is still a packet of the same flow.
    pub fn changed(&self, bytes: Vec<u8>) -> Option<Self> {
        let new = Self::sealed(bytes, self.way).filter(|new| new.flow == self.flow)?;
        Some(Self { bytes: new.bytes, ..*self })
    }

    /// Whether it asks for a new TCP connection.
    pub fn opens(&self) -> bool {
        let tcp = TcpPacket::new_unchecked(&self.bytes[self.header()..]);
        self.flow.is_tcp && tcp.syn() && !tcp.ack() && !tcp.rst()
    }

    pub fn resets(&self) -> bool {
        self.flow.is_tcp && TcpPacket::new_unchecked(&self.bytes[self.header()..]).rst()
    }

    /// Gives its service another address. Both must be of IPv4.
    pub fn readdress(mut self, service: SocketAddrV4) -> Option<Self> {
        self.flow.service.is_ipv4().then_some(())?;
        let (ip, port) = if self.way == Way::ToVm { (16, 22) } else { (12, 20) };
        self.bytes[ip..ip + 4].copy_from_slice(&service.ip().octets());
        self.bytes[port..port + 2].copy_from_slice(&service.port().to_be_bytes());
        self.flow.service = service.into();
        self.seal();
        Some(self)
    }

    fn seal(&mut self) {
        let (header, at) = (self.header(), self.checksum_at());
        if header == IPV4_HEADER_LEN {
            Ipv4Packet::new_unchecked(&mut self.bytes).fill_checksum();
        }
        self.bytes[at..at + 2].fill(0);
        let sum =
            match !checksum::combine(&[self.pseudo_sum(), checksum::data(&self.bytes[header..])]) {
                // To UDP, zero means that there is none.
                0 if !self.flow.is_tcp => !0,
                sum => sum,
            };
        self.bytes[at..at + 2].copy_from_slice(&sum.to_be_bytes());
    }

    fn pseudo_sum(&self) -> u16 {
        let Flow { service, client, is_tcp } = self.flow;
        let protocol = if is_tcp { IpProtocol::Tcp } else { IpProtocol::Udp };
        let len = (self.bytes.len() - self.header()) as u32;
        checksum::pseudo_header(&service.ip().into(), &client.ip().into(), protocol, len)
    }

    fn header(&self) -> usize {
        if self.flow.service.is_ipv4() { IPV4_HEADER_LEN } else { IPV6_HEADER_LEN }
    }

    fn checksum_at(&self) -> usize {
        self.header() + if self.flow.is_tcp { 16 } else { 6 }
    }
}

/// A service might trust these as its own, or a rule take them for another family's.
fn could_be_a_client(client: SocketAddr) -> bool {
    let ip = client.ip();
    let is_special = [GUEST, ROUTER, Ipv4Addr::BROADCAST].iter().any(|it| ip == *it);
    let is_unicast = !(ip.is_unspecified() || ip.is_loopback() || ip.is_multicast());
    is_unicast && !is_special && ip == ip.to_canonical() && client.port() != 0
}

/// A datagram, as smoltcp makes one.
#[cfg(any(test, feature = "fuzz"))]
pub fn datagram(from: &str, to: &str, payload: &[u8]) -> Vec<u8> {
    use smoltcp::phy::ChecksumCapabilities;
    use smoltcp::wire::{IpRepr, UdpRepr};

    let [from, to] = [from, to].map(|it| it.parse::<SocketAddr>().unwrap());
    let (source, target, checks) =
        (from.ip().into(), to.ip().into(), ChecksumCapabilities::default());
    let ip = IpRepr::new(source, target, IpProtocol::Udp, 8 + payload.len(), 64);
    let mut bytes = vec![0; ip.buffer_len()];
    ip.emit(&mut bytes, &checks);
    UdpRepr { src_port: from.port(), dst_port: to.port() }.emit(
        &mut UdpPacket::new_unchecked(&mut bytes[ip.header_len()..]),
        &source,
        &target,
        payload.len(),
        |room| room.copy_from_slice(payload),
        &checks,
    );
    bytes
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const ENDS: [[&str; 2]; 2] = [["10.0.0.1:9", "10.0.0.5:80"], ["[fd00::1]:9", "[fd00::5]:80"]];

    #[test]
    fn what_could_hide_a_port_is_no_packet() {
        let [v4, v6] = ENDS.map(|[from, to]| datagram(from, to, &[0; 40]));
        let with = |bytes: &[u8], at: usize, value| {
            let mut bytes = bytes.to_vec();
            bytes[at] = value;
            Packet::parse(bytes, Way::ToVm)
        };
        assert!(with(&v4, 8, 1).is_some() && with(&v6, 7, 1).is_some());
        for (why, at, value) in
            [("options", 0, 0x46), ("first", 6, 0x20), ("later", 7, 1), ("short", 25, 9)]
        {
            assert_eq!(with(&v4, at, value), None, "{why}");
        }
        for extension in [0, 43, 44, 50, 51, 60] {
            assert_eq!(with(&v6, 6, extension), None, "{extension}");
        }
    }

    #[test]
    fn a_client_cannot_pass_for_the_guest_or_for_another_family() {
        for from in ["127.0.0.1:9", "169.254.100.5:9", "224.0.0.1:9", "10.0.0.1:0"] {
            assert_eq!(Packet::received(&datagram(from, ENDS[0][1], b"x")), None, "{from}");
        }
        assert_eq!(Packet::received(&datagram("[::ffff:10.0.0.1]:9", ENDS[1][1], b"x")), None);
    }

    #[test]
    fn a_sum_that_was_left_to_the_card_is_finished() {
        for [from, to] in ENDS {
            let whole = Packet::received(&datagram(from, to, b"hello")).unwrap();
            let (mut partial, at) = (whole.bytes.clone(), whole.checksum_at());
            partial[at..at + 2].copy_from_slice(&whole.pseudo_sum().to_be_bytes());
            assert_eq!(Packet::received(&partial), Some(whole));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn damage_to_a_payload_is_noticed(
            payload in prop::collection::vec(any::<u8>(), 1..200),
            at: prop::sample::Index,
            flip in 1..=u8::MAX,
            family in 0..2usize,
        ) {
            let mut bytes = datagram(ENDS[family][0], ENDS[family][1], &payload);
            prop_assert_eq!(Packet::received(&bytes).unwrap().bytes, &bytes[..]);
            let at = bytes.len() - 1 - at.index(payload.len());
            bytes[at] ^= flip;
            prop_assert_eq!(Packet::received(&bytes), None);
        }

        #[test]
        fn readdressing_gives_what_would_have_been_sent_there(payload: Vec<u8>, port in 1..=u16::MAX) {
            let [client, service] = ENDS[0];
            let other = SocketAddrV4::new(GUEST, port);
            let moved = |bytes, way| Packet::parse(bytes, way)?.readdress(other).map(|it| it.bytes);
            let there = other.to_string();
            prop_assert_eq!(
                moved(datagram(client, service, &payload), Way::ToVm),
                Some(datagram(client, &there, &payload))
            );
            prop_assert_eq!(
                moved(datagram(service, client, &payload), Way::ToNet),
                Some(datagram(&there, client, &payload))
            );
        }

        #[test]
        fn whatever_is_sealed_is_received_as_it_is(
            changes in prop::collection::vec((0..68usize, any::<u8>()), 0..4),
            len in 0..140usize,
            family in 0..2usize,
        ) {
            let mut bytes = datagram(ENDS[family][0], ENDS[family][1], &[0x50; 40]);
            changes.into_iter().for_each(|(at, value)| bytes[at] = value);
            bytes.truncate(len);
            if let Some(packet) = Packet::sealed(bytes, Way::ToVm) {
                prop_assert_eq!(Packet::received(&packet.bytes), Some(packet));
            }
        }
    }
}
