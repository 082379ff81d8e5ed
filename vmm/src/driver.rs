//! A virtio driver that works a device's registers and queues directly, with no VM.

use std::ops::Range;

use rustix::event::epoll;
use virtio_bindings::virtio_mmio::*;
use vm_memory::bitmap::{AtomicBitmap, Bitmap};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};

use crate::devices::virtio::{Device, Mmio};
use crate::devices::{Fault, Watch};
use crate::kvm::Irq;
use crate::map::{MIB, PAGE};
use crate::memory::Ram;

pub const ENTRIES: u16 = 16;
pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;

pub const QUEUES: u64 = MIB + 0x3_0000;
pub const BUFFERS: Range<u64> = 2 * MIB..8 * MIB;

/// Where a queue's parts lie. Each queue has a page.
pub fn descriptors(queue: u64) -> u64 {
    QUEUES + queue * PAGE
}

pub fn available(queue: u64) -> u64 {
    descriptors(queue) + 0x400
}

pub fn used(queue: u64) -> u64 {
    descriptors(queue) + 0x800
}

pub fn descriptor(address: u64, len: u32, flags: u16, next: u16) -> Vec<u8> {
    [&address.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()]
        .concat()
}

/// The register writes that start a device with `queues` queues.
pub fn start_up(queues: u64) -> Vec<(u32, u32)> {
    let features = [(VIRTIO_MMIO_DRIVER_FEATURES_SEL, 1), (VIRTIO_MMIO_DRIVER_FEATURES, 1)];
    let queues = (0..queues).flat_map(|queue| {
        [
            (VIRTIO_MMIO_QUEUE_SEL, queue as u32),
            (VIRTIO_MMIO_QUEUE_NUM, ENTRIES.into()),
            (VIRTIO_MMIO_QUEUE_DESC_LOW, descriptors(queue) as u32),
            (VIRTIO_MMIO_QUEUE_AVAIL_LOW, available(queue) as u32),
            (VIRTIO_MMIO_QUEUE_USED_LOW, used(queue) as u32),
            (VIRTIO_MMIO_QUEUE_READY, 1),
        ]
    });
    let status = |bits| [(VIRTIO_MMIO_STATUS, bits)];
    status(3)
        .into_iter()
        .chain(features)
        .chain(status(11))
        .chain(queues)
        .chain(status(15))
        .collect()
}

/// RAM whose writes are tracked.
pub fn ram() -> Ram {
    let (len, page) = (BUFFERS.end as usize, (PAGE as usize).try_into().unwrap());
    let mapping = MmapRegionBuilder::new_with_bitmap(len, Some(AtomicBitmap::new(len, page)))
        .with_mmap_prot(libc::PROT_READ | libc::PROT_WRITE)
        .with_mmap_flags(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    let region = GuestRegionMmap::new(mapping.build().unwrap(), GuestAddress(0));
    Ram::from_regions(vec![region.unwrap()]).unwrap()
}

pub fn is_dirty(ram: &Ram, address: u64) -> bool {
    GuestMemoryRegion::bitmap(ram.iter().next().unwrap()).dirty_at(address as usize)
}

/// A started device.
pub struct Driver {
    pub mmio: Mmio,
    pub ram: Ram,
    /// How many used buffers of each queue have been collected.
    collected: [u16; 5],
}

impl Driver {
    pub fn new(device: impl Device) -> Self {
        let (ram, events) = (ram(), epoll::create(epoll::CreateFlags::CLOEXEC).unwrap());
        let watch = Watch::Event(events.into(), 0);
        let mmio = Mmio::new(Box::new(device), ram.clone(), Irq::default(), watch).unwrap();
        let mut driver = Self { mmio, ram, collected: [0; 5] };
        driver.restart();
        driver
    }

    /// Takes every feature of the device's own, and none of the rings'.
    pub fn restart(&mut self) {
        self.restart_with(0xff_ffff);
    }

    /// Takes those of the first 32 `features` that are offered.
    pub fn restart_with(&mut self, features: u32) {
        self.write(VIRTIO_MMIO_STATUS, 0).unwrap();
        self.put(QUEUES, &[0; 5 * PAGE as usize]);
        self.collected = [0; 5];
        let features = features & self.read(VIRTIO_MMIO_DEVICE_FEATURES);
        self.write(VIRTIO_MMIO_DRIVER_FEATURES, features).unwrap();
        for (register, value) in start_up(self.mmio.queue_count() as u64) {
            self.write(register, value).unwrap();
        }
    }

    pub fn write(&mut self, register: u32, value: u32) -> Result<(), Fault> {
        self.mmio.write_and_process(register.into(), &value.to_le_bytes())
    }

    pub fn read(&self, register: u32) -> u32 {
        let mut value = [0; 4];
        self.mmio.read(register.into(), &mut value);
        u32::from_le_bytes(value)
    }

    pub fn put(&self, address: u64, bytes: &[u8]) {
        self.ram.write_slice(bytes, GuestAddress(address)).unwrap();
    }

    pub fn get(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.ram.read_slice(&mut bytes, GuestAddress(address)).unwrap();
        bytes
    }

    fn index(&self, ring: u64) -> u16 {
        self.ram.read_obj(GuestAddress(ring + 2)).unwrap()
    }

    /// Writes `table` from descriptor `head` on, offers that one, and notifies.
    pub fn offer(&mut self, queue: u64, head: u16, table: &[u8]) -> Result<(), Fault> {
        self.put(descriptors(queue) + 16 * u64::from(head), table);
        let index = self.index(available(queue));
        self.put(available(queue) + 4 + 2 * u64::from(index % ENTRIES), &head.to_le_bytes());
        self.put(available(queue) + 2, &index.wrapping_add(1).to_le_bytes());
        self.write(VIRTIO_MMIO_QUEUE_NOTIFY, queue as u32)
    }

    /// The head of the next used buffer, and how much was written to it.
    pub fn collect(&mut self, queue: u64) -> Option<(u16, usize)> {
        let next = self.collected[queue as usize];
        if next == self.index(used(queue)) {
            return None;
        }
        self.collected[queue as usize] = next.wrapping_add(1);
        let entry = GuestAddress(used(queue) + 4 + 8 * u64::from(next % ENTRIES));
        let [head, len]: [u32; 2] = self.ram.read_obj(entry).unwrap();
        Some((head as u16, len as usize))
    }
}
