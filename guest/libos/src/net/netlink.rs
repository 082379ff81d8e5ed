//! Routing netlink, as far as listing the interfaces and their addresses.

use alloc::vec::Vec;

use linux_raw_sys::net::{AF_INET, AF_INET6};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Interface;
use crate::Errno;

const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const RTM_NEWLINK: u16 = 16;
const RTM_GETLINK: u16 = 18;
const RTM_NEWADDR: u16 = 20;
const RTM_GETADDR: u16 = 22;
const NLM_F_MULTI: u16 = 2;
const NLM_F_DUMP: u16 = 0x300;

const IFLA_ADDRESS: u16 = 1;
const IFLA_IFNAME: u16 = 3;
const IFLA_MTU: u16 = 4;
const IFA_ADDRESS: u16 = 1;
const IFA_LOCAL: u16 = 2;
const IFA_LABEL: u16 = 3;
const IFA_F_PERMANENT: u8 = 0x80;
const RT_SCOPE_LINK: u8 = 253;
const RT_SCOPE_HOST: u8 = 254;

/// An `nlmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    port: u32,
}

/// The datagram that answers the first message of `request`, which came from `port`.
pub(super) fn answer(request: &[u8], port: u32) -> Option<Vec<u8>> {
    let (asked, body) = Header::read_from_prefix(request).ok()?;
    let message = |kind, flags, body: &[u8]| {
        let len = (size_of::<Header>() + body.len()) as u32;
        [Header { len, kind, flags, sequence: asked.sequence, port }.as_bytes(), body].concat()
    };
    let is_dump = asked.flags & NLM_F_DUMP != 0;
    let (kind, bodies): (_, Vec<_>) = match asked.kind {
        RTM_GETLINK if is_dump => (RTM_NEWLINK, Interface::ALL.iter().map(link).collect()),
        RTM_GETADDR if is_dump => {
            let wanted = body.first().copied().unwrap_or_default();
            let all = Interface::ALL.iter().flat_map(addresses);
            (RTM_NEWADDR, all.filter(|it| wanted == 0 || it[0] == wanted).collect())
        }
        _ => {
            let error = -Errno::EOPNOTSUPP.into_raw();
            return Some(message(NLMSG_ERROR, 0, &[error.as_bytes(), asked.as_bytes()].concat()));
        }
    };
    let listed = bodies.iter().flat_map(|body| message(kind, NLM_F_MULTI, body));
    Some(listed.chain(message(NLMSG_DONE, NLM_F_MULTI, &[0; 4])).collect())
}

/// An `rtattr` and its padded value.
fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [[4 + value.len() as u16, kind].as_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn name(kind: u16, interface: &Interface) -> Vec<u8> {
    attribute(kind, &[interface.name.as_bytes(), &[0]].concat())
}

/// An `ifinfomsg` and its attributes.
fn link(interface: &Interface) -> Vec<u8> {
    [
        [0, interface.hardware].as_bytes(),
        [interface.index, interface.flags, 0].as_bytes(),
        &name(IFLA_IFNAME, interface),
        &attribute(IFLA_MTU, interface.mtu.as_bytes()),
        &attribute(IFLA_ADDRESS, &[0; 6]),
    ]
    .concat()
}

/// An `ifaddrmsg` and its attributes, for each version of IP.
fn addresses(interface: &Interface) -> [Vec<u8>; 2] {
    let Interface { index, v4, v6, .. } = interface;
    let scope = if v4.0.is_loopback() { RT_SCOPE_HOST } else { RT_SCOPE_LINK };
    let address = |family: u32, prefix, ip: &[u8]| {
        let start = [family as u8, prefix, IFA_F_PERMANENT, scope];
        [&start, index.as_bytes(), &attribute(IFA_ADDRESS, ip)].concat()
    };
    let ip = v4.0.octets();
    [
        [address(AF_INET, v4.1, &ip), attribute(IFA_LOCAL, &ip), name(IFA_LABEL, interface)]
            .concat(),
        address(AF_INET6, v6.1, &v6.0.octets()),
    ]
}
