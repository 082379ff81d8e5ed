//! The virtio-mmio transport, version 2.

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_queue::{Queue, QueueState, QueueT};

use super::{Device, QUEUE_SIZE, Queues};
use crate::devices::Fault;
use crate::kvm::Irq;
use crate::memory::Ram;
use crate::state::StateError;

const FEATURES: u64 = 1 << VIRTIO_F_VERSION_1;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_word: u32,
    driver_features_word: u32,
    driver_features: u64,
    queue: u32,
    interrupts: u32,
}

/// What a driver has set up.
#[derive(Clone, Serialize, Deserialize)]
pub struct MmioState {
    registers: Registers,
    queues: Vec<SavedQueue>,
}

#[derive(Clone, Serialize, Deserialize)]
struct SavedQueue(#[serde(with = "QueueFields")] QueueState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "QueueState")]
struct QueueFields {
    max_size: u16,
    next_avail: u16,
    next_used: u16,
    event_idx_enabled: bool,
    size: u16,
    ready: bool,
    desc_table: u64,
    avail_ring: u64,
    used_ring: u64,
}

/// A device behind a page of registers.
pub struct Mmio<D: ?Sized> {
    registers: Registers,
    queues: Vec<Queue>,
    ram: Ram,
    irq: Irq,
    pub device: D,
}

impl<D: Device> Mmio<D> {
    pub fn new(device: D, ram: Ram, irq: Irq) -> Result<Self, Fault> {
        let queues = (0..device.queue_count()).map(|_| Queue::new(QUEUE_SIZE));
        let queues = queues.collect::<Result<_, _>>()?;
        Ok(Self { registers: Registers::default(), queues, ram, irq, device })
    }
}

impl<D: Device + ?Sized> Mmio<D> {
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            let config = self.device.config().iter().copied().skip(offset as usize);
            data.iter_mut()
                .zip(config.chain(std::iter::repeat(0)))
                .for_each(|(to, byte)| *to = byte);
            return;
        }
        let registers = &self.registers;
        let queue = self.queues.get(registers.queue as usize);
        let value = match offset as u32 {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.device.id(),
            VIRTIO_MMIO_DEVICE_FEATURES => match registers.device_features_word {
                word @ 0..2 => (FEATURES >> (32 * word)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_INTERRUPT_STATUS => registers.interrupts,
            VIRTIO_MMIO_STATUS => registers.status,
            // A length of all ones says that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        };
        match data {
            [_, _, _, _] => data.copy_from_slice(&value.to_le_bytes()),
            _ => data.fill(0),
        }
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), Fault> {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return Ok(()) };
        let registers = &mut self.registers;
        match offset as u32 {
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers.device_features_word = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers.driver_features_word = value,
            VIRTIO_MMIO_DRIVER_FEATURES if registers.driver_features_word < 2 => {
                let shift = 32 * registers.driver_features_word;
                registers.driver_features &= !(u64::from(u32::MAX) << shift);
                registers.driver_features |= u64::from(value) << shift;
            }
            VIRTIO_MMIO_QUEUE_SEL => registers.queue = value,
            VIRTIO_MMIO_QUEUE_NOTIFY => return self.process(Some(value as usize)),
            VIRTIO_MMIO_INTERRUPT_ACK => registers.interrupts &= !value,
            VIRTIO_MMIO_STATUS => return self.set_status(value),
            register => self.set_up_queue(register, value),
        }
        Ok(())
    }

    fn set_up_queue(&mut self, register: u32, value: u32) {
        let Some(queue) = self.queues.get_mut(self.registers.queue as usize) else { return };
        let half = Some(value);
        match register {
            VIRTIO_MMIO_QUEUE_READY => queue.set_ready(value == 1),
            _ if queue.ready() => {}
            VIRTIO_MMIO_QUEUE_NUM => queue.set_size(value.try_into().unwrap_or(0)),
            VIRTIO_MMIO_QUEUE_DESC_LOW => queue.set_desc_table_address(half, None),
            VIRTIO_MMIO_QUEUE_DESC_HIGH => queue.set_desc_table_address(None, half),
            VIRTIO_MMIO_QUEUE_AVAIL_LOW => queue.set_avail_ring_address(half, None),
            VIRTIO_MMIO_QUEUE_AVAIL_HIGH => queue.set_avail_ring_address(None, half),
            VIRTIO_MMIO_QUEUE_USED_LOW => queue.set_used_ring_address(half, None),
            VIRTIO_MMIO_QUEUE_USED_HIGH => queue.set_used_ring_address(None, half),
            _ => {}
        }
    }

    fn set_status(&mut self, mut status: u32) -> Result<(), Fault> {
        if status == 0 {
            self.registers = Registers::default();
            self.queues.iter_mut().for_each(Queue::reset);
            self.device.reset();
        }
        if self.registers.driver_features & !FEATURES != 0 {
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        self.registers.status = status;
        self.process(None)
    }

    /// Gives the device a turn if its driver is ready, and interrupts if it used a buffer.
    pub fn process(&mut self, notified: Option<usize>) -> Result<(), Fault> {
        if self.registers.status & VIRTIO_CONFIG_S_DRIVER_OK == 0 {
            return Ok(());
        }
        if self.queues.iter().any(|queue| queue.ready() && !queue.is_valid(&self.ram)) {
            return Err(Fault::Buffer("a virtio queue"));
        }
        let mut queues = Queues { queues: &mut self.queues, ram: &self.ram, used_any: false };
        self.device.process(&mut queues, notified)?;
        if queues.used_any {
            self.registers.interrupts |= VIRTIO_MMIO_INT_VRING;
            self.irq.raise()?;
        }
        Ok(())
    }

    pub fn save(&self) -> MmioState {
        let queues = self.queues.iter().map(|queue| SavedQueue(queue.state())).collect();
        MmioState { registers: self.registers, queues }
    }

    pub fn restore(&mut self, state: &MmioState) -> Result<(), StateError> {
        let check = |saved: &SavedQueue| {
            let offered = saved.0.max_size == QUEUE_SIZE && !saved.0.event_idx_enabled;
            Queue::try_from(saved.0).ok().filter(|_| offered)
        };
        self.queues = (state.queues.iter().map(check).collect::<Option<Vec<_>>>())
            .filter(|queues| queues.len() == self.device.queue_count())
            .ok_or(StateError::Impossible("a virtio queue"))?;
        self.registers = state.registers;
        self.device.restored();
        Ok(())
    }
}
