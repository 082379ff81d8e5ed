//! A DHCP server with one address to give, and so nothing to remember.

use std::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::wire::{DHCP_CLIENT_PORT, DHCP_SERVER_PORT, DhcpMessageType, DhcpPacket, DhcpRepr};

use super::outbound::Outbound;
use super::{GUEST, NETMASK, ROUTER};

/// A clone's clock jumps, and its lease must outlast that.
const FOR_EVER: u32 = u32::MAX;

/// Some clients drop what is shorter than a BOOTP message.
const MIN_LEN: usize = 300;

pub fn answer(request: &[u8], outbound: &mut Outbound) -> Option<()> {
    let packet = DhcpPacket::new_checked(request).ok()?;
    let request = DhcpRepr::parse(&packet).ok()?;
    let message_type = match request.message_type {
        DhcpMessageType::Discover => DhcpMessageType::Offer,
        DhcpMessageType::Request => match request.requested_ip.unwrap_or(request.client_ip) {
            GUEST => DhcpMessageType::Ack,
            _ => DhcpMessageType::Nak,
        },
        _ => return None,
    };
    let grants = message_type != DhcpMessageType::Nak;
    let reply = DhcpRepr {
        message_type,
        secs: 0,
        your_ip: if grants { GUEST } else { Ipv4Addr::UNSPECIFIED },
        server_ip: Ipv4Addr::UNSPECIFIED,
        server_identifier: Some(ROUTER),
        router: grants.then_some(ROUTER),
        subnet_mask: grants.then_some(NETMASK),
        dns_servers: grants.then(|| [ROUTER].into_iter().collect()),
        lease_duration: grants.then_some(FOR_EVER),
        requested_ip: None,
        parameter_request_list: None,
        max_size: None,
        renew_duration: None,
        rebind_duration: None,
        ..request
    };
    let mut bytes = vec![0; reply.buffer_len().max(MIN_LEN)];
    reply.emit(&mut DhcpPacket::new_unchecked(&mut bytes)).ok()?;
    let from = SocketAddrV4::new(ROUTER, DHCP_SERVER_PORT);
    outbound.datagram(from, SocketAddrV4::new(Ipv4Addr::BROADCAST, DHCP_CLIENT_PORT), &bytes);
    Some(())
}
