//! A general VM's ivshmem device. None of it is saved, so a restored VM joins as a new peer.

#![allow(unsafe_code)]

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::time::Duration;

use kvm_ioctls::{IoEventAddress, NoDatamatch};
use quickmatch_abi::shm::device::APERTURE_SIZE;
use quickmatch_ivshmem_device::Device;
use quickmatch_protocol::{Request, Socket};
use rustix::event::PollFlags;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::bus::{Bell, Bus, WAKE};
use crate::host::{self, Attempt, HostError};
use crate::kvm::{Irq, Vm};
use crate::map::{IVSHMEM_DOORBELL, IVSHMEM_IRQ};

/// How long a monitor has to welcome a new peer.
const PATIENCE: Duration = Duration::from_secs(5);

/// The most grants that are taken in one turn.
const TURN: usize = 16;

pub struct Shared {
    /// The guest-physical address of the aperture.
    pub address: u64,
    device: Device,
    /// Absent once it has gone. The peers that it introduced stay.
    monitor: Option<Socket>,
    irq: Irq,
    _doorbell: Option<Bell>,
}

impl Shared {
    /// Waits for `monitor`'s welcome. Keep the result for as long as a vCPU may run.
    pub fn join(vm: &mut Vm, address: u64, monitor: Socket) -> Result<Self, HostError> {
        let mut device = Device::new().to("make the ivshmem device")?;
        host::is_ready(&monitor, PollFlags::IN, Some(PATIENCE));
        let welcome = match monitor.recv_request() {
            Ok(Request::Grant(grant)) => device.accept(grant),
            _ => Err(std::io::Error::other("it is full, or is no monitor")),
        };
        welcome.to("join the ivshmem monitor")?;
        // SAFETY: the aperture keeps its addresses, and the machine keeps it until its vCPUs end.
        unsafe { vm.add(address..address + APERTURE_SIZE as u64, device.aperture(), 0) }?;
        Ok(Self {
            address,
            device,
            monitor: Some(monitor),
            irq: vm.irq(IVSHMEM_IRQ),
            _doorbell: None,
        })
    }

    /// Has the doorbell, the peers and the monitor wake the VM's thread.
    pub(super) fn wire(mut self, vm: &Vm, bus: &Bus) -> Result<Self, HostError> {
        let (doorbell, register) = (
            Bell::new(&bus.events, WAKE).to("create an eventfd")?,
            IoEventAddress::Mmio(IVSHMEM_DOORBELL),
        );
        vm.fd().register_ioevent(&doorbell.0, &register, NoDatamatch).to("wire a doorbell")?;
        for fd in self.monitor.iter().map(AsFd::as_fd).chain([self.device.as_fd()]) {
            epoll::add(&bus.events, fd, EventData::new_u64(WAKE), EventFlags::IN)
                .to("watch peers")?;
        }
        self._doorbell = Some(doorbell);
        Ok(self)
    }

    pub(super) fn serve(&mut self) -> Result<(), HostError> {
        for _ in 0..TURN {
            match self.monitor.as_ref().map(Socket::recv_request) {
                Some(Ok(Request::Grant(grant))) => {
                    self.device.accept(grant).to("take shared memory")?
                }
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => break,
                _ => self.monitor = None,
            }
        }
        self.device.listen().and_then(|()| self.device.attend()).to("serve the ivshmem device")?;
        // One slot shows it all.
        self.device.take_mapped();
        if self.device.take_news() && self.device.interrupts() { self.irq.raise() } else { Ok(()) }
    }
}
