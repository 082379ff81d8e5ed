//! The devices, and the bus that leads each port and address to one.
//!
//! Devices are plain state machines that never block and own no thread.

mod rings;
mod serial;
pub mod virtio;

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;

use quickmatch_abi::rings::{CMDLINE_FLAG, PORT_AREA, PORT_TABLES_END};
use quickmatch_protocol as protocol;
use serde::{Deserialize, Serialize};

use self::rings::RingState;
pub use self::rings::{Park, Rings};
use self::serial::{Uart, UartState};
use self::virtio::{Device, Mmio, MmioState, Pmem, Vsock};
use crate::host::HostError;
use crate::kvm::Vm;
use crate::map::{PAGE, VIRTIO_IRQS, VIRTIO_START};
use crate::memory::Ram;
use crate::state::StateError;

const SERIAL: u16 = 0x3f8;
const SERIAL_LAST: u16 = SERIAL + 7;
const SERIAL_IRQ: u32 = 4;
const I8042_COMMAND: u16 = 0x64;
const I8042_RESET: u8 = 0xfe;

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
    #[error("the guest sent a bad vsock packet: {0}")]
    Packet(#[from] virtio_vsock::packet::Error),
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

/// The device that carries the guest's channel.
pub enum Carrier {
    Rings(Rings),
    Vsock(Mmio<Vsock>),
}

#[derive(Clone, Serialize, Deserialize)]
enum CarrierState {
    Rings(RingState),
    Vsock(MmioState),
}

/// The state of every device.
#[derive(Clone, Serialize, Deserialize)]
pub struct BusState {
    uart: UartState,
    images: Vec<MmioState>,
    carrier: CarrierState,
}

impl BusState {
    /// The addresses that may hold the guest's page tables, if it has said.
    pub fn page_tables(&self) -> Option<Range<u64>> {
        match &self.carrier {
            CarrierState::Rings(rings) => rings.page_tables(),
            CarrierState::Vsock(_) => None,
        }
    }
}

/// A VM's devices. Where there is none, writes are ignored and reads give all ones.
pub struct Bus {
    uart: Uart,
    images: Vec<Mmio<Pmem>>,
    pub carrier: Carrier,
    /// Whether the guest has asked for the machine to end.
    pub reset: bool,
}

impl Bus {
    /// Makes a pmem device for each of `images`, and then the carrier.
    pub fn new(
        vm: &Vm,
        ram: &Ram,
        images: &[Range<u64>],
        carrier: protocol::Carrier<OwnedFd>,
        console: File,
    ) -> Result<Self, Fault> {
        let irq = |index: usize| vm.irq(VIRTIO_IRQS.start + index as u32);
        let pmem = |(index, image)| Mmio::new(Pmem::new(image), ram.clone(), irq(index));
        Ok(Self {
            uart: Uart::new(vm.irq(SERIAL_IRQ), console),
            images: images.iter().enumerate().map(pmem).collect::<Result<_, _>>()?,
            carrier: match carrier {
                protocol::Carrier::Rings(channel) => {
                    Carrier::Rings(Rings::new(ram.clone(), channel))
                }
                protocol::Carrier::Vsock(listener) => Carrier::Vsock(Mmio::new(
                    Vsock::new(listener)?,
                    ram.clone(),
                    irq(images.len()),
                )?),
            },
            reset: false,
        })
    }

    /// The kernel command line that announces the devices.
    pub fn cmdline(&self) -> String {
        let mut words = vec!["reboot=k panic=1 pci=off".to_owned()];
        let mut count = self.images.len();
        match self.carrier {
            Carrier::Rings(_) => words.push(CMDLINE_FLAG.to_owned()),
            Carrier::Vsock(_) => count += 1,
        }
        words.extend((0..count as u64).zip(VIRTIO_IRQS).map(|(index, irq)| {
            format!("virtio_mmio.device=4K@{:#x}:{irq}", VIRTIO_START + index * PAGE)
        }));
        words.join(" ")
    }

    pub fn port_read(&mut self, port: u16, data: &mut [u8]) {
        match (port, data) {
            (SERIAL..=SERIAL_LAST, [byte]) => *byte = self.uart.read((port - SERIAL) as u8),
            (I8042_COMMAND, [status]) => *status = 0,
            (_, data) => data.fill(0xff),
        }
    }

    pub fn port_write(&mut self, port: u16, data: &[u8]) -> Result<(), Fault> {
        match (port, data, &mut self.carrier) {
            (PORT_AREA..=PORT_TABLES_END, &[a, b, c, d], Carrier::Rings(rings)) => {
                rings.write(port, u32::from_le_bytes([a, b, c, d]))?;
            }
            (SERIAL..=SERIAL_LAST, &[byte], _) => self.uart.write((port - SERIAL) as u8, byte)?,
            (I8042_COMMAND, [I8042_RESET], _) => self.reset = true,
            _ => {}
        }
        Ok(())
    }

    pub fn mmio_read(&mut self, address: u64, data: &mut [u8]) {
        match self.virtio(address) {
            Some(device) => device.read(address % PAGE, data),
            None => data.fill(0xff),
        }
    }

    pub fn mmio_write(&mut self, address: u64, data: &[u8]) -> Result<(), Fault> {
        self.virtio(address).map_or(Ok(()), |device| device.write(address % PAGE, data))
    }

    fn virtio(&mut self, address: u64) -> Option<&mut Mmio<dyn Device>> {
        let index = (address.checked_sub(VIRTIO_START)? / PAGE) as usize;
        match &mut self.carrier {
            Carrier::Vsock(vsock) if index == self.images.len() => Some(vsock),
            _ => Some(self.images.get_mut(index)?),
        }
    }

    pub fn save(&self) -> BusState {
        BusState {
            uart: self.uart.save(),
            images: self.images.iter().map(|image| image.save()).collect(),
            carrier: match &self.carrier {
                Carrier::Rings(rings) => CarrierState::Rings(rings.save()),
                Carrier::Vsock(vsock) => CarrierState::Vsock(vsock.save()),
            },
        }
    }

    /// Puts every device in a saved state. It writes no guest memory.
    pub fn restore(&mut self, state: &BusState) -> Result<(), StateError> {
        let Self { uart, images, carrier, reset } = self;
        *reset = false;
        uart.restore(&state.uart)?;
        if images.len() != state.images.len() {
            return Err(StateError::Mismatch("number of images"));
        }
        images.iter_mut().zip(&state.images).try_for_each(|(image, state)| image.restore(state))?;
        match (carrier, &state.carrier) {
            (Carrier::Rings(rings), CarrierState::Rings(state)) => rings.restore(*state),
            (Carrier::Vsock(vsock), CarrierState::Vsock(state)) => vsock.restore(state),
            _ => Err(StateError::Mismatch("kind of carrier")),
        }
    }
}
