//! The host's end of a network card.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use super::HEADER;

/// A descriptor that takes and gives one frame a call.
pub struct Link {
    pub(super) fd: OwnedFd,
    /// Only a TAP's frames have virtio's header, and so can be left to it to sum and to cut up.
    pub(super) is_tap: bool,
}

impl Link {
    /// A packet socket of plain Ethernet frames.
    pub fn frames(fd: OwnedFd) -> Self {
        Self { fd, is_tap: false }
    }

    /// The TAP called `name`, which is made if it is missing and the process may.
    pub fn tap(name: &str) -> io::Result<Self> {
        /// `struct ifreq`.
        #[repr(C)]
        struct Request([u8; libc::IFNAMSIZ], libc::c_short, [u8; 22]);

        if name.len() >= libc::IFNAMSIZ || name.contains('\0') {
            return Err(io::Error::other("its name must be at most 15 bytes"));
        }
        let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR;
        let mut request = Request([0; _], flags as libc::c_short, [0; _]);
        request.0[..name.len()].copy_from_slice(name.as_bytes());
        let fd = OwnedFd::from(File::options().read(true).write(true).open("/dev/net/tun")?);
        // SAFETY: the first request reads and writes an `ifreq`, and the second reads an `int`.
        let failed = unsafe {
            libc::ioctl(fd.as_raw_fd(), libc::TUNSETIFF, &raw mut request) < 0
                || libc::ioctl(fd.as_raw_fd(), libc::TUNSETVNETHDRSZ, &(HEADER as libc::c_int)) < 0
        };
        if failed { Err(io::Error::last_os_error()) } else { Ok(Self { fd, is_tap: true }) }
    }

    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { fd: self.fd.try_clone()?, is_tap: self.is_tap })
    }

    /// Tells a TAP, in `TUN_F_*` flags, what work it may leave to the guest.
    pub(super) fn offload(&self, flags: libc::c_uint) -> io::Result<()> {
        // SAFETY: the request takes its flags by value.
        match unsafe {
            libc::ioctl(self.fd.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(flags))
        } {
            ..0 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }
}
