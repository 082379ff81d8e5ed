//! A function's ivshmem device. A VM that is granted nothing has none, and pays nothing for it.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::os::fd::OwnedFd;

use quickmatch_abi::shm::device::{APERTURE, APERTURE_SIZE};
use quickmatch_ivshmem_device::Device;
use quickmatch_protocol::Grant;

use crate::host::{Attempt, HostError};
use crate::kvm::{Slot, Vm};
use crate::map::{self, PMEM_START, RAM_SIZES};

/// The aperture gets slots of this size as it is used, since they cost kernel memory.
const SLOT_SIZE: usize = 32 << 20;

const _: () = assert!(map::ram_address(*RAM_SIZES.end()) <= APERTURE);
const _: () = assert!(APERTURE + APERTURE_SIZE as u64 <= PMEM_START);

pub struct Shared {
    pub device: Device,
    slots: BTreeMap<usize, Slot>,
}

impl Shared {
    pub fn new(vm: &mut Vm) -> Result<Self, HostError> {
        let device = Device::new().to("make the ivshmem device")?;
        let mut shared = Self { device, slots: BTreeMap::new() };
        shared.show(vm, 0).and(Ok(shared))
    }

    pub fn accept(&mut self, vm: &mut Vm, grant: Grant<OwnedFd>) -> Result<(), HostError> {
        self.device.accept(grant).to("take shared memory")?;
        self.show_mapped(vm)
    }

    pub fn attend(&mut self, vm: &mut Vm) -> Result<(), HostError> {
        self.device.attend().to("serve the ivshmem device")?;
        // The guest is awake, and looks at every line before it next sleeps.
        self.device.take_news();
        self.show_mapped(vm)
    }

    pub fn listen(&mut self) -> Result<(), HostError> {
        self.device.listen().to("hear from peers")
    }

    /// Takes it out of a VM that is to live on.
    pub fn remove(self, vm: &mut Vm) -> Result<(), HostError> {
        self.slots.into_values().try_for_each(|slot| vm.remove(slot))
    }

    fn show_mapped(&mut self, vm: &mut Vm) -> Result<(), HostError> {
        let mapped = self.device.take_mapped().into_iter();
        let mut wanted = mapped.flat_map(|it| it.start / SLOT_SIZE..it.end.div_ceil(SLOT_SIZE));
        wanted.try_for_each(|number| self.show(vm, number))
    }

    fn show(&mut self, vm: &mut Vm, number: usize) -> Result<(), HostError> {
        if let Entry::Vacant(entry) = self.slots.entry(number) {
            let (first, host) = (APERTURE + (number * SLOT_SIZE) as u64, self.device.aperture());
            // SAFETY: the aperture keeps its addresses, and outlives the vCPU or else its slots.
            let slot = unsafe {
                vm.add(first..first + SLOT_SIZE as u64, host.wrapping_add(number * SLOT_SIZE), 0)
            };
            entry.insert(slot?);
        }
        Ok(())
    }
}
