//! KVM's binary statistics for a vCPU.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::FromRawFd;

use kvm_bindings::KVMIO;
use kvm_ioctls::VcpuFd;
use vmm_sys_util::ioctl::ioctl;
use vmm_sys_util::ioctl_io_nr;

ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);

/// Counts since the vCPU was made. One that this kernel does not keep is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    /// Exits from the guest.
    pub exits: u64,
    /// Page faults that came to KVM.
    pub faults: u64,
    /// Those of them that were the guest's own.
    pub guest_faults: u64,
}

impl Counters {
    pub(super) fn read(vcpu: &VcpuFd) -> io::Result<Self> {
        // SAFETY: the request takes no argument.
        let fd = unsafe { ioctl(vcpu, KVM_GET_STATS_FD()) };
        if fd < 0 {
            let error = io::Error::last_os_error();
            let absent = matches!(error.raw_os_error(), Some(libc::EINVAL | libc::ENOTTY));
            return if absent { Ok(Self::default()) } else { Err(error) };
        }
        let mut bytes = Vec::with_capacity(16 << 10);
        // SAFETY: KVM has just made this descriptor, and nothing else owns it.
        unsafe { File::from_raw_fd(fd) }.read_to_end(&mut bytes)?;
        let count = |name| find(&bytes, name).unwrap_or(0);
        Ok(Self {
            exits: count("exits"),
            faults: count("pf_taken"),
            guest_faults: count("pf_guest"),
        })
    }
}

/// Looks `name` up in a file of `kvm_stats_header`, named `kvm_stats_desc`s, and values.
fn find(file: &[u8], name: &str) -> Option<u64> {
    const DESCRIPTOR: usize = 16;
    let word = |bytes: &[u8], index: usize| {
        Some(u32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?) as usize)
    };
    let (name_size, count) = (word(file, 1)?, word(file, 2)?);
    let (descriptors, values) = (file.get(word(file, 4)?..)?, file.get(word(file, 5)?..)?);
    let descriptor =
        descriptors.chunks_exact(DESCRIPTOR + name_size).take(count).find(|entry| {
            entry[DESCRIPTOR..].split(|&byte| byte == 0).next() == Some(name.as_bytes())
        })?;
    Some(u64::from_ne_bytes(*values.get(word(descriptor, 2)?..)?.first_chunk()?))
}
