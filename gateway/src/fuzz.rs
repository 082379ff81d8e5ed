//! Entry points for fuzzing. None opens a socket that leads out of the process.

pub(crate) mod client;
pub(crate) mod peer;

use smoltcp::wire::{IPV6_HEADER_LEN, IpAddress, IpProtocol, Ipv4Packet, Ipv6Packet, checksum};

pub use crate::gateway::fuzz::*;
pub use crate::link::fuzz::*;
pub use crate::packets::fuzz::*;
pub use crate::worker::fuzz::*;

/// Makes the checksums of an IP packet right, as far as its lengths allow.
pub(crate) fn mend(packet: &mut [u8]) -> Option<()> {
    let (from, to, protocol, payload): (IpAddress, IpAddress, _, _) = if packet.first()? >> 4 == 6 {
        let ip = Ipv6Packet::new_checked(&*packet).ok()?;
        let payload = IPV6_HEADER_LEN..ip.total_len();
        (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), payload)
    } else {
        let mut ip = Ipv4Packet::new_checked(&mut *packet).ok()?;
        ip.fill_checksum();
        (!ip.more_frags() && ip.frag_offset() == 0).then_some(())?;
        let payload = ip.header_len().into()..ip.total_len().into();
        (ip.src_addr().into(), ip.dst_addr().into(), ip.next_header(), payload)
    };
    let at = match protocol {
        IpProtocol::Tcp => 16,
        IpProtocol::Udp => 6,
        IpProtocol::Icmpv6 => 2,
        _ => return None,
    };
    let payload = &mut packet[payload];
    payload.get_mut(at..at + 2)?.fill(0);
    let pseudo = checksum::pseudo_header(&from, &to, protocol, payload.len() as u32);
    let sum = !checksum::combine(&[pseudo, checksum::data(payload)]);
    payload[at..at + 2].copy_from_slice(&sum.to_be_bytes());
    Some(())
}
