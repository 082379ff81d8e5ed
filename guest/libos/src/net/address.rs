//! Socket addresses, and their `sockaddr` form.

use alloc::vec::Vec;
use core::net::SocketAddrV4;

use linux_raw_sys::net::{AF_INET, AF_UNIX};

use crate::{Errno, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Inet(SocketAddrV4),
    /// A Unix socket. None has a name.
    Unix,
}

impl Address {
    /// The size of `sockaddr_storage`.
    pub const MAX_LEN: usize = 128;

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (family, rest) = bytes.split_first_chunk().ok_or(Errno::EINVAL)?;
        match (u16::from_le_bytes(*family).into(), rest.first_chunk::<14>()) {
            (AF_UNIX, _) => Ok(Self::Unix),
            (AF_INET, Some(&[high, low, a, b, c, d, ..])) => {
                let port = u16::from_be_bytes([high, low]);
                Ok(Self::Inet(SocketAddrV4::new([a, b, c, d].into(), port)))
            }
            (AF_INET, None) => Err(Errno::EINVAL),
            _ => Err(Errno::EAFNOSUPPORT),
        }
    }

    pub fn to_bytes(self) -> Vec<u8> {
        match self {
            Self::Unix => (AF_UNIX as u16).to_le_bytes().into(),
            Self::Inet(address) => {
                let (family, port) = ((AF_INET as u16).to_le_bytes(), address.port().to_be_bytes());
                [&family[..], &port, &address.ip().octets(), &[0; 8]].concat()
            }
        }
    }
}
