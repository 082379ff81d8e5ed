//! Socket addresses, and their `sockaddr` form.

use alloc::vec::Vec;
use core::net::SocketAddrV4;

use linux_raw_sys::net::{AF_INET, AF_UNIX};

use crate::{Errno, Result};

/// The size of `sun_path`.
const MAX_UNIX_NAME: usize = 108;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Address {
    Inet(SocketAddrV4),
    Unix {
        /// Empty for a socket with no name, and starting with a zero for an abstract one.
        name: Vec<u8>,
        /// For a path, the volume and number of the file that it names, once that is known.
        file: Option<(u32, u64)>,
    },
}

impl Address {
    /// The size of `sockaddr_storage`.
    pub const MAX_LEN: usize = 128;

    pub const UNNAMED: Self = Self::Unix { name: Vec::new(), file: None };

    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let (family, rest) = bytes.split_first_chunk().ok_or(Errno::EINVAL)?;
        match (u16::from_le_bytes(*family).into(), rest.first_chunk::<14>()) {
            (AF_UNIX, _) if rest.len() > MAX_UNIX_NAME => Err(Errno::EINVAL),
            (AF_UNIX, _) => {
                let end = rest.iter().position(|&byte| byte == 0).filter(|&end| end > 0);
                Ok(Self::Unix { name: rest[..end.unwrap_or(rest.len())].into(), file: None })
            }
            (AF_INET, Some(&[high, low, a, b, c, d, ..])) => {
                let port = u16::from_be_bytes([high, low]);
                Ok(Self::Inet(SocketAddrV4::new([a, b, c, d].into(), port)))
            }
            (AF_INET, None) => Err(Errno::EINVAL),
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

    pub fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Unix { name, .. } => {
                let end: &[u8] = if self.path().is_some() { &[0] } else { &[] };
                [&(AF_UNIX as u16).to_le_bytes(), &name[..], end].concat()
            }
            Self::Inet(address) => {
                let (family, port) = ((AF_INET as u16).to_le_bytes(), address.port().to_be_bytes());
                [&family[..], &port, &address.ip().octets(), &[0; 8]].concat()
            }
        }
    }
}
