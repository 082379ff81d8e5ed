//! Socket addresses, and their `sockaddr` form.

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use linux_raw_sys::net::{AF_INET, AF_INET6, AF_NETLINK, AF_UNIX};

use super::Family;
use crate::{Errno, Result};

/// The size of `sun_path`.
const MAX_UNIX_NAME: usize = 108;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    /// An IPv4 address is held as such, even if it came mapped into IPv6.
    Inet(SocketAddr),
    Unix {
        /// Empty for a socket with no name, and starting with a zero for an abstract one.
        name: Vec<u8>,
        /// For a path, the volume and number of the file that it names, once that is known.
        file: Option<(u32, u64)>,
    },
    /// A port, which is zero for the kernel. No group ever has news, so they are not kept.
    Netlink(u32),
}

impl Address {
    /// The size of `sockaddr_storage`.
    pub const MAX_LEN: usize = 128;

    pub const UNNAMED: Self = Self::Unix { name: Vec::new(), file: None };

    /// Reads an address that was given to a socket of `family`.
    pub fn parse(bytes: &[u8], family: Family) -> Result<Self> {
        let (stated, rest) = bytes.split_first_chunk().ok_or(Errno::EINVAL)?;
        let inet = |ip: Option<IpAddr>| {
            let port = rest.first_chunk().map(|&port| u16::from_be_bytes(port));
            ip.zip(port)
                .map(|(ip, port)| Self::Inet((ip.to_canonical(), port).into()))
                .ok_or(Errno::EINVAL)
        };
        match (family, u16::from_le_bytes(*stated).into()) {
            (Family::Unix, AF_UNIX) if rest.len() <= MAX_UNIX_NAME => {
                let end = rest.iter().position(|&byte| byte == 0).filter(|&end| end > 0);
                Ok(Self::Unix { name: rest[..end.unwrap_or(rest.len())].into(), file: None })
            }
            (Family::Netlink, AF_NETLINK) if rest.len() >= 10 => {
                field(rest, 2).map(u32::from_le_bytes).map(Self::Netlink).ok_or(Errno::EINVAL)
            }
            (Family::Unix | Family::Netlink, _) => Err(Errno::EINVAL),
            (Family::Inet, AF_INET) => {
                inet(field::<4>(rest, 2).filter(|_| rest.len() >= 14).map(Into::into))
            }
            (Family::Inet6, AF_INET6) => inet(field::<16>(rest, 6).map(Into::into)),
            _ => Err(Errno::EAFNOSUPPORT),
        }
    }

    /// The path, if it is that of a file.
    pub fn path(&self) -> Option<&[u8]> {
        match self {
            Self::Unix { name, .. } if name.first().is_some_and(|&first| first != 0) => Some(name),
            _ => None,
        }
    }

    /// As a socket of `family` shows it.
    pub fn to_bytes(&self, family: Family) -> Vec<u8> {
        let tag = |family: u32| (family as u16).to_le_bytes();
        let address = match self {
            Self::Inet(address) => address,
            Self::Netlink(port) => return [AF_NETLINK, *port, 0].map(u32::to_le_bytes).concat(),
            Self::Unix { name, .. } => {
                let end: &[u8] = if self.path().is_some() { &[0] } else { &[] };
                return [&tag(AF_UNIX), &name[..], end].concat();
            }
        };
        let port = address.port().to_be_bytes();
        let v6 =
            |ip: Ipv6Addr| [&tag(AF_INET6)[..], &port, &[0; 4], &ip.octets(), &[0; 4]].concat();
        match address.ip() {
            IpAddr::V4(ip) if family == Family::Inet6 => v6(ip.to_ipv6_mapped()),
            IpAddr::V4(ip) => [&tag(AF_INET)[..], &port, &ip.octets(), &[0; 8]].concat(),
            IpAddr::V6(ip) => v6(ip),
        }
    }
}

fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
    bytes.get(offset..)?.first_chunk().copied()
}
