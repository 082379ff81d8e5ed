//! The devices: plain state machines that own no thread.

mod i8042;
mod limiter;
mod serial;
pub mod virtio;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use kvm_ioctls::VcpuExit;
use rustix::event::epoll::{self, EventData, EventFlags};

pub use self::i8042::{I8042, I8042State};
pub use self::limiter::{Bucket, Limiter, Limits};
pub use self::serial::{Uart, UartState};
use crate::host::HostError;
use crate::kvm::{Kicks, Vcpu};

/// What stops a VM while it runs: most often a guest that breaks a device's rules.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("the guest put its rings at page {0:#x}, outside RAM")]
    RingArea(u32),
    #[error("the guest's ring cursors are impossible")]
    RingCursors,
    #[error("the guest gave a device an address outside RAM: {0}")]
    Address(#[from] vm_memory::GuestMemoryError),
    #[error("the guest broke a virtio queue: {0}")]
    Queue(#[from] virtio_queue::Error),
    #[error("the guest gave {0} a malformed buffer")]
    Buffer(&'static str),
    #[error("the guest triple-faulted")]
    Shutdown,
    #[error("KVM cannot run the guest: {exit} at {rip:#x}")]
    Unrunnable { exit: String, rip: u64 },
    #[error("the guest is in an instruction that does not end")]
    Unsettled,
    #[error(transparent)]
    Host(#[from] HostError),
}

impl Fault {
    /// The fault that an exit is, if it is not for a port or an address.
    pub fn of(exit: &VcpuExit<'_>) -> Self {
        match exit {
            VcpuExit::Shutdown => Self::Shutdown,
            exit => Self::Unrunnable { exit: format!("{exit:?}"), rip: 0 },
        }
    }

    /// Notes where `vcpu` was.
    pub fn on(mut self, vcpu: &Vcpu) -> Self {
        if let (Self::Unrunnable { rip, .. }, Ok(regs)) = (&mut self, vcpu.fd().get_regs()) {
            *rip = regs.rip;
        }
        self
    }
}

/// How a device hears that a descriptor has gained input or room. It hears once of each change.
#[derive(Clone)]
pub enum Watch {
    /// By a signal to the calling thread.
    Signal,
    /// By an event with this number, in an `epoll` set.
    Event(Arc<OwnedFd>, u64),
}

impl Watch {
    /// Also makes `fd` non-blocking.
    pub fn add(&self, fd: impl AsFd) -> io::Result<()> {
        let Self::Event(set, number) = self else { return Kicks::watch(fd) };
        let changes = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(epoll::add(set, fd, EventData::new_u64(*number), changes)?)
    }
}

/// What has happened since the last report, by the names of Firecracker's metrics.
#[derive(Clone, Default, serde::Serialize)]
pub struct Counts(BTreeMap<&'static str, u64>);

impl Counts {
    /// Counts that are reported even while they are zero.
    pub fn of(names: &[&'static str]) -> Self {
        Self(names.iter().map(|&name| (name, 0)).collect())
    }

    pub fn add(&mut self, name: &'static str, count: usize) {
        *self.0.entry(name).or_default() += count as u64;
    }

    /// Adds these to `total`.
    pub fn add_to(&self, total: &mut Self) {
        self.0.iter().for_each(|(name, &count)| total.add(name, count as usize));
    }

    /// Gives them, and starts again from zero.
    pub fn take(&mut self) -> Self {
        Self(self.0.iter_mut().map(|(&name, count)| (name, std::mem::take(count))).collect())
    }
}
