//! The virtio-mmio transport, version 2.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;
use virtio_queue::{Queue, QueueState, QueueT};

use super::{Device, QUEUE_SIZE, Queues};
use crate::devices::{Fault, Watch};
use crate::host::{Attempt, HostError};
use crate::kvm::Irq;
use crate::memory::{Ram, Window};
use crate::state::StateError;

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    device_features_word: u32,
    driver_features_word: u32,
    driver_features: u64,
    queue: u32,
}

/// What a driver has set up.
#[derive(Clone, Serialize, Deserialize)]
pub struct MmioState {
    id: u32,
    registers: Registers,
    interrupts: u32,
    queues: Vec<SavedQueue>,
    device: Vec<u8>,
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

/// Why a device has interrupted. A guest reads and clears this without waiting for the device,
/// which may be busy with a slow disk.
pub struct Interrupts {
    causes: AtomicU32,
    irq: Irq,
}

impl Interrupts {
    fn raise(&self, causes: u32) -> Result<(), HostError> {
        self.causes.fetch_or(causes, SeqCst);
        if causes == 0 { Ok(()) } else { self.irq.raise() }
    }

    /// False if the register is not its own.
    pub fn read(&self, offset: u64, data: &mut [u8]) -> bool {
        let is_own = offset == u64::from(VIRTIO_MMIO_INTERRUPT_STATUS) && data.len() == 4;
        is_own.then(|| data.copy_from_slice(&self.causes.load(SeqCst).to_le_bytes())).is_some()
    }

    /// False if the register is not its own.
    pub fn write(&self, offset: u64, data: &[u8]) -> bool {
        let value = data.try_into().ok().filter(|_| offset == u64::from(VIRTIO_MMIO_INTERRUPT_ACK));
        value.map(|value| self.causes.fetch_and(!u32::from_le_bytes(value), SeqCst)).is_some()
    }
}

/// What a write to a register calls for.
pub enum Written {
    Nothing,
    /// A turn for the device, with the queue that was notified.
    Turn(Option<usize>),
}

/// A device behind a page of registers.
pub struct Mmio {
    id: u32,
    features: u64,
    registers: Registers,
    queues: Vec<Queue>,
    /// It changes with the configuration, so that a driver can tell that it read parts of two.
    generation: u32,
    ram: Ram,
    /// Where else a request's buffers may lie.
    pub windows: Vec<Window>,
    pub interrupts: Arc<Interrupts>,
    pub device: Box<dyn Device>,
}

impl Mmio {
    pub fn new(
        mut device: Box<dyn Device>,
        ram: Ram,
        irq: Irq,
        watch: Watch,
    ) -> Result<Self, Fault> {
        device.watch(watch).to("listen for a device")?;
        let identity = device.identity();
        Ok(Self {
            id: identity.id,
            features: identity
                .features
                .iter()
                .fold(1 << VIRTIO_F_VERSION_1, |all, bit| all | 1 << bit),
            registers: Registers::default(),
            queues: (0..identity.queues)
                .map(|_| Queue::new(QUEUE_SIZE))
                .collect::<Result<_, _>>()?,
            generation: 0,
            ram,
            windows: Vec::new(),
            interrupts: Arc::new(Interrupts { causes: AtomicU32::new(0), irq }),
            device,
        })
    }

    pub fn queue_count(&self) -> usize {
        self.queues.len()
    }

    /// The device, if it is a `D`.
    pub fn get<D: Device>(&self) -> Option<&D> {
        (&*self.device as &dyn Any).downcast_ref()
    }

    /// Lets `change` have the device if it is a `D`, and tells the driver of a new configuration.
    pub fn change<D: Device, T>(
        &mut self,
        change: impl FnOnce(&mut D) -> T,
    ) -> Result<Option<T>, HostError> {
        let before = self.device.config();
        let result = (&mut *self.device as &mut dyn Any).downcast_mut().map(change);
        if self.device.config() != before {
            self.generation = self.generation.wrapping_add(1);
            if self.is_running() {
                self.interrupts.raise(VIRTIO_MMIO_INT_CONFIG)?;
            }
        }
        Ok(result)
    }

    fn is_running(&self) -> bool {
        self.registers.status & VIRTIO_CONFIG_S_DRIVER_OK != 0
    }

    /// The features that were both offered and taken.
    fn agreed(&self) -> u64 {
        self.features & self.registers.driver_features
    }

    pub fn read(&self, offset: u64, data: &mut [u8]) {
        if let Some(offset) = offset.checked_sub(VIRTIO_MMIO_CONFIG.into()) {
            let config = self.device.config().into_iter().skip(offset as usize);
            data.iter_mut()
                .zip(config.chain(std::iter::repeat(0)))
                .for_each(|(to, byte)| *to = byte);
            return;
        }
        if self.interrupts.read(offset, data) {
            return;
        }
        let registers = &self.registers;
        let queue = self.queues.get(registers.queue as usize);
        let value = match offset as u32 {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.id,
            VIRTIO_MMIO_DEVICE_FEATURES => match registers.device_features_word {
                word @ 0..2 => (self.features >> (32 * word)) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => queue.map_or(0, |queue| queue.max_size().into()),
            VIRTIO_MMIO_QUEUE_READY => queue.is_some_and(Queue::ready).into(),
            VIRTIO_MMIO_STATUS => registers.status,
            VIRTIO_MMIO_CONFIG_GENERATION => self.generation,
            // A length of all ones says that there is no such shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            _ => 0,
        };
        match data {
            [_, _, _, _] => data.copy_from_slice(&value.to_le_bytes()),
            _ => data.fill(0),
        }
    }

    /// Takes a write, and gives the device any turn that it calls for.
    pub fn write_and_process(&mut self, offset: u64, data: &[u8]) -> Result<(), Fault> {
        match self.write(offset, data) {
            Written::Nothing => Ok(()),
            Written::Turn(notified) => self.process(notified).map(drop),
        }
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Written {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return Written::Nothing };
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
            VIRTIO_MMIO_QUEUE_NOTIFY => return Written::Turn(Some(value as usize)),
            VIRTIO_MMIO_INTERRUPT_ACK => _ = self.interrupts.write(offset, data),
            VIRTIO_MMIO_STATUS => {
                self.set_status(value);
                return Written::Turn(None);
            }
            register @ VIRTIO_MMIO_CONFIG.. => {
                self.device.configure((register - VIRTIO_MMIO_CONFIG).into(), value);
            }
            register => self.set_up_queue(register, value),
        }
        Written::Nothing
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

    fn set_status(&mut self, mut status: u32) {
        if status == 0 {
            self.registers = Registers::default();
            self.interrupts.causes.store(0, SeqCst);
            self.queues.iter_mut().for_each(Queue::reset);
            self.device.reset();
        }
        if self.registers.driver_features != self.agreed() {
            status &= !VIRTIO_CONFIG_S_FEATURES_OK;
        }
        self.registers.status = status;
        let suppresses = self.agreed() >> VIRTIO_RING_F_EVENT_IDX & 1 == 1;
        self.queues.iter_mut().for_each(|queue| queue.set_event_idx(suppresses));
    }

    /// Gives the device a turn if its driver is ready. Says when it must have another.
    pub fn process(&mut self, notified: Option<usize>) -> Result<Option<Instant>, Fault> {
        if !self.is_running() {
            return Ok(None);
        }
        if self.queues.iter().any(|queue| queue.ready() && !queue.is_valid(&self.ram)) {
            return Err(Fault::Buffer("a virtio queue"));
        }
        let features = self.agreed();
        let mut queues = Queues::new(&mut self.queues, &self.ram, &self.windows, features);
        self.device.process(&mut queues, notified)?;
        let (causes, next_turn) = queues.end()?;
        self.interrupts.raise(causes)?;
        Ok(next_turn)
    }

    pub fn save(&self) -> MmioState {
        MmioState {
            id: self.id,
            registers: self.registers,
            interrupts: self.interrupts.causes.load(SeqCst),
            queues: self.queues.iter().map(|queue| SavedQueue(queue.state())).collect(),
            device: self.device.save(),
        }
    }

    pub fn restore(&mut self, state: &MmioState) -> Result<(), StateError> {
        if state.id != self.id {
            return Err(StateError::Mismatch("kind of device"));
        }
        let check = |saved: &SavedQueue| {
            Queue::try_from(saved.0).ok().filter(|queue| queue.max_size() == QUEUE_SIZE)
        };
        self.queues = (state.queues.iter().map(check).collect::<Option<Vec<_>>>())
            .filter(|queues| queues.len() == self.queues.len())
            .ok_or(StateError::Impossible("a virtio queue"))?;
        self.registers = state.registers;
        self.interrupts.causes.store(state.interrupts, SeqCst);
        self.device.restore(&state.device)
    }
}
