//! Makes a function's own packets, all but their checksums. Each call gives the packet's length.

use std::net::{IpAddr, SocketAddr};

use crate::layout::SLOT;
use crate::packet::{IPV4_HEADER, IPV6_HEADER, TCP_HEADER, UDP_HEADER, set_lengths};
use crate::{Error, MAX_PACKET, Packet, Protocol, Tcp};

const HOPS: u8 = 64;
const DONT_FRAGMENT: u8 = 0x40;

pub fn udp(
    room: &mut [u8; SLOT],
    source: SocketAddr,
    destination: SocketAddr,
    payload: &[u8],
) -> Result<usize, Error> {
    let carried = UDP_HEADER + payload.len();
    let transport = start(room, Protocol::Udp, source, destination, carried)?;
    room[transport + UDP_HEADER..][..payload.len()].copy_from_slice(payload);
    Ok(transport + carried)
}

/// The reset that a closed port answers with (RFC 9293, 3.10.7.1).
pub fn reset(room: &mut [u8; SLOT], packet: &Packet<'_>) -> Result<usize, Error> {
    let tcp = packet.tcp().filter(|tcp| !tcp.has(Tcp::RST)).ok_or(Error::Unsuitable)?;
    let answer = if tcp.has(Tcp::ACK) {
        Tcp { seq: tcp.ack, ack: 0, flags: Tcp::RST }
    } else {
        let len = packet.payload().len() as u32 + (tcp.flags & (Tcp::SYN | Tcp::FIN)).count_ones();
        Tcp { seq: 0, ack: tcp.seq.wrapping_add(len), flags: Tcp::RST | Tcp::ACK }
    };
    let transport = start(room, Protocol::Tcp, packet.destination(), packet.source(), TCP_HEADER)?;
    room[transport + 12] = (TCP_HEADER as u8 / 4) << 4;
    answer.write(&mut room[transport..]);
    Ok(transport + TCP_HEADER)
}

/// Writes the IP header, the ports and the lengths, and says where the IP header ends.
fn start(
    room: &mut [u8; SLOT],
    protocol: Protocol,
    source: SocketAddr,
    destination: SocketAddr,
    carried: usize,
) -> Result<usize, Error> {
    room[..IPV6_HEADER + TCP_HEADER].fill(0);
    let transport = match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => {
            (room[0], room[6], room[8], room[9]) = (0x45, DONT_FRAGMENT, HOPS, protocol as u8);
            room[12..20].copy_from_slice([from.octets(), to.octets()].as_flattened());
            IPV4_HEADER
        }
        (IpAddr::V6(from), IpAddr::V6(to)) => {
            (room[0], room[6], room[7]) = (0x60, protocol as u8, HOPS);
            room[8..40].copy_from_slice([from.octets(), to.octets()].as_flattened());
            IPV6_HEADER
        }
        _ => return Err(Error::Unsuitable),
    };
    let packet = room[..MAX_PACKET].get_mut(..transport + carried).ok_or(Error::TooLong)?;
    let ports = [source.port(), destination.port()].map(u16::to_be_bytes);
    packet[transport..][..4].copy_from_slice(ports.as_flattened());
    set_lengths(packet, protocol, transport);
    Ok(transport)
}
