//! A function's devices, and the bus that leads each port and address to one.

use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;

use quickmatch_abi::rings::{CMDLINE_FLAG, PORT_AREA, PORT_TABLES_END};
use quickmatch_abi::shm;
use quickmatch_protocol as protocol;
use serde::{Deserialize, Serialize};

use super::console::Console;
use super::rings::{RingState, Rings};
use crate::devices::virtio::{Device, Mmio, MmioState, Pmem, Vsock};
use crate::devices::{Fault, I8042, Uart, UartState, Watch};
use crate::kvm::Vm;
use crate::map::{self, I8042_COMMAND, PAGE, SERIAL_IRQ, SERIAL_PORTS, VIRTIO_IRQS, VIRTIO_START};
use crate::memory::Memory;
use crate::state::StateError;

const SERIAL: u16 = SERIAL_PORTS.start;
const SERIAL_END: u16 = SERIAL_PORTS.end;

/// The device that carries the guest's channel.
pub enum Carrier {
    Rings(Rings),
    Vsock(Mmio),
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
    images: Vec<Mmio>,
    pub carrier: Carrier,
    /// Whether the guest has asked for the machine to end.
    pub reset: bool,
    /// Whether it has rung the ivshmem device's doorbell.
    pub has_rung: bool,
}

impl Bus {
    /// Makes a pmem device for each image, and then the carrier.
    pub fn new(
        vm: &Vm,
        memory: &Memory,
        carrier: protocol::Carrier<OwnedFd>,
        console: File,
    ) -> Result<Self, Fault> {
        let (ram, images) = (memory.ram(), memory.images());
        let mount = |index: usize, device: Box<dyn Device>| {
            Mmio::new(device, ram.clone(), vm.irq(VIRTIO_IRQS.start + index as u32), Watch::Signal)
        };
        let pmem = |(index, image)| mount(index, Box::new(Pmem::new(image, None)));
        Ok(Self {
            uart: Uart::new(vm.irq(SERIAL_IRQ), Console::new(console)),
            carrier: match carrier {
                protocol::Carrier::Rings(channel) => {
                    Carrier::Rings(Rings::new(ram.clone(), channel))
                }
                protocol::Carrier::Vsock(listener) => {
                    Carrier::Vsock(mount(images.len(), Box::new(Vsock::pooled(listener)?))?)
                }
            },
            images: images.into_iter().enumerate().map(pmem).collect::<Result<_, _>>()?,
            reset: false,
            has_rung: false,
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
        words.extend(map::virtio_arguments(count));
        words.join(" ")
    }

    pub fn port_read(&mut self, port: u16, data: &mut [u8]) {
        match (port, data) {
            (SERIAL..SERIAL_END, [byte]) => *byte = self.uart.read((port - SERIAL) as u8),
            (I8042_COMMAND, [status]) => *status = 0,
            (_, data) => data.fill(0xff),
        }
    }

    pub fn port_write(&mut self, port: u16, data: &[u8]) -> Result<(), Fault> {
        match (port, data, &mut self.carrier) {
            (PORT_AREA..=PORT_TABLES_END, &[a, b, c, d], Carrier::Rings(rings)) => {
                rings.write(port, u32::from_le_bytes([a, b, c, d]))?;
            }
            (shm::device::PORT_DOORBELL, ..) => self.has_rung = true,
            (SERIAL..SERIAL_END, &[byte], _) => self.uart.write((port - SERIAL) as u8, byte)?,
            (I8042_COMMAND, [I8042::RESET], _) => self.reset = true,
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
        self.virtio(address).map_or(Ok(()), |device| device.write_and_process(address % PAGE, data))
    }

    fn virtio(&mut self, address: u64) -> Option<&mut Mmio> {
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
        let Self { uart, images, carrier, reset, has_rung } = self;
        (*reset, *has_rung) = (false, false);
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
