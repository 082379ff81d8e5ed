//! The interfaces that a program is told of. No packet crosses them: they name the guest's own
//! addresses, for the libraries that list those.

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use linux_raw_sys::ioctl::*;
use linux_raw_sys::net::net_device_flags::{IFF_LOOPBACK, IFF_NOARP, IFF_RUNNING, IFF_UP};

use super::{Address, Family};
use crate::{Errno, Result};

/// The address from which connections seem to leave. Every clone has it, as none is ever reached.
pub(super) const OWN: Ipv4Addr = Ipv4Addr::new(169, 254, 100, 6);

/// Without one, `getaddrinfo` would leave out the IPv6 addresses that flows can reach.
pub(super) const OWN_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 6);

const ARPHRD_ETHER: u16 = 1;
const ARPHRD_LOOPBACK: u16 = 772;
const WORKING: u32 = IFF_UP as u32 | IFF_RUNNING as u32;

/// The size of the name that starts an `ifreq`.
const NAME_LEN: usize = 16;

/// An `ifreq`.
pub type Request = [u8; 40];

/// Its hardware address is zeros, so that nothing takes it for one that is unique to a clone.
pub struct Interface {
    pub(super) index: u32,
    pub(super) name: &'static str,
    pub(super) hardware: u16,
    pub(super) flags: u32,
    pub(super) mtu: u32,
    /// Each with the length of its prefix.
    pub(super) v4: (Ipv4Addr, u8),
    pub(super) v6: (Ipv6Addr, u8),
}

impl Interface {
    pub const ALL: [Self; 2] = [
        Self {
            index: 1,
            name: "lo",
            hardware: ARPHRD_LOOPBACK,
            flags: WORKING | IFF_LOOPBACK as u32,
            mtu: 65_536,
            v4: (Ipv4Addr::LOCALHOST, 8),
            v6: (Ipv6Addr::LOCALHOST, 128),
        },
        Self {
            index: 2,
            name: "eth0",
            hardware: ARPHRD_ETHER,
            flags: WORKING | IFF_NOARP as u32,
            mtu: 1500,
            v4: (OWN, 30),
            v6: (OWN_V6, 64),
        },
    ];

    /// Answers one of the `SIOCGIF` requests that are about a single interface.
    pub fn ask(command: u32, request: &Request) -> Result<Request> {
        let (name, value) = request.split_at(NAME_LEN);
        let name = name.split(|&byte| byte == 0).next();
        let is_meant = |it: &&Self| match command {
            SIOCGIFNAME => value.starts_with(&it.index.to_le_bytes()),
            _ => name == Some(it.name.as_bytes()),
        };
        Self::ALL.iter().find(is_meant).ok_or(Errno::ENODEV)?.answer(command)
    }

    pub fn answer(&self, command: u32) -> Result<Request> {
        let address =
            |ip: Ipv4Addr| Address::Inet((IpAddr::V4(ip), 0).into()).to_bytes(Family::Inet);
        let value: Vec<u8> = match command {
            SIOCGIFNAME | SIOCGIFINDEX => self.index.to_le_bytes().into(),
            SIOCGIFFLAGS => self.flags.to_le_bytes().into(),
            SIOCGIFMTU => self.mtu.to_le_bytes().into(),
            SIOCGIFHWADDR => self.hardware.to_le_bytes().into(),
            SIOCGIFADDR | SIOCGIFDSTADDR => address(self.v4.0),
            SIOCGIFNETMASK => address((u32::MAX << (32 - self.v4.1)).into()),
            SIOCGIFBRDADDR => address(Ipv4Addr::UNSPECIFIED),
            SIOCGIFMETRIC | SIOCGIFTXQLEN => Vec::new(),
            _ => return Err(Errno::ENOTTY),
        };
        let mut request: Request = [0; _];
        request[..self.name.len()].copy_from_slice(self.name.as_bytes());
        request[NAME_LEN..][..value.len()].copy_from_slice(&value);
        Ok(request)
    }
}
