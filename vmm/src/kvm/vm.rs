//! A KVM VM: its memory slots and interrupt controllers.

#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use kvm_bindings::{
    KVM_CAP_PMU_CAPABILITY, KVM_CAP_XSAVE2, KVM_MEM_READONLY, KVM_PMU_CAP_DISABLE, kvm_clock_data,
    kvm_enable_cap, kvm_irqchip, kvm_userspace_memory_region, kvm_xsave,
};
use kvm_ioctls::{Kvm, VmFd};
use serde::{Deserialize, Serialize};

use super::{Features, Package, Vcpu};
use crate::host::{Attempt, HostError};
use crate::map::{KVM_TSS, PAGE, RESET_PAGE};

/// A page whose reset vector holds `out 0x80, al`.
#[repr(align(4096))]
struct ResetPage([u8; PAGE as usize]);

static RESET: ResetPage = {
    let mut page = [0; PAGE as usize];
    (page[0xff0], page[0xff1]) = (0xe6, 0x80);
    ResetPage(page)
};

/// Host memory that a guest sees at some address.
#[derive(Clone, Copy, Debug)]
pub struct Slot(kvm_userspace_memory_region);

/// The state of the PICs, the IOAPIC and the paravirtual clock.
#[derive(Clone, Serialize, Deserialize)]
pub struct ChipState {
    chips: [kvm_irqchip; 3],
    clock_ns: u64,
}

impl ChipState {
    /// Moves the clock forward.
    pub fn advance(&mut self, nanoseconds: u64) {
        self.clock_ns = self.clock_ns.wrapping_add(nanoseconds);
    }
}

/// A VM.
pub struct Vm {
    kvm: Kvm,
    fd: Arc<VmFd>,
    next_slot: u32,
    /// The numbers of the slots that have been removed.
    free_slots: Vec<u32>,
}

impl Vm {
    const RESET_SLOT: u32 = 0;

    /// An empty VM. Add what slots you can before [`Self::add_vcpu`]: it starts an SRCU grace
    /// period of several milliseconds, and a change of slots waits for that to end.
    pub fn new(kvm: OwnedFd) -> Result<Self, HostError> {
        // SAFETY: the descriptor is given up. If it is not KVM's, every call on it fails.
        let kvm = unsafe { Kvm::from_raw_fd(kvm.into_raw_fd()) };
        let fd = loop {
            match kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                other => break other.to("create a VM")?,
            }
        };
        // They take more only in a process that has asked for AMX, which this one never does.
        if fd.check_extension_raw(KVM_CAP_XSAVE2.into()) > size_of::<kvm_xsave>() as i32 {
            return Err(io::ErrorKind::Unsupported).to("save vector registers of over 4 KiB");
        }
        // Performance counters would be one more thing that outlives a rewind.
        if fd.check_extension_raw(KVM_CAP_PMU_CAPABILITY.into()) > 0 {
            let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
            fd.enable_cap(&kvm_enable_cap {
                cap: KVM_CAP_PMU_CAPABILITY,
                args,
                ..Default::default()
            })
            .to("hide performance counters")?;
        }
        fd.set_tss_address(KVM_TSS as usize).to("place KVM's TSS")?;
        let vm =
            Self { kvm, fd: Arc::new(fd), next_slot: Self::RESET_SLOT + 1, free_slots: Vec::new() };
        vm.set(Self::reset_slot()).map(|()| vm)
    }

    /// Makes a vCPU, and with the first one the interrupt controllers.
    pub fn add_vcpu(&self, id: u8, package: Package) -> Result<Vcpu, HostError> {
        if id == 0 {
            self.fd.create_irq_chip().to("create the interrupt controllers")?;
        }
        Vcpu::new(&self.kvm, &self.fd, id, package)
    }

    /// The descriptor, for what only a general VM has.
    pub fn fd(&self) -> &VmFd {
        &self.fd
    }

    /// What this host's vCPUs can do.
    pub fn features(&self) -> Result<Features, HostError> {
        Features::of(&self.kvm)
    }

    /// Makes KVM forget every translation, as it does whenever a slot is deleted.
    pub fn drop_translations(&self) -> Result<(), HostError> {
        self.delete(Self::reset_slot())?;
        self.set(Self::reset_slot())
    }

    fn reset_slot() -> Slot {
        Slot(kvm_userspace_memory_region {
            slot: Self::RESET_SLOT,
            flags: KVM_MEM_READONLY,
            guest_phys_addr: RESET_PAGE,
            memory_size: PAGE,
            userspace_addr: RESET.0.as_ptr() as u64,
        })
    }

    /// Shows the guest the bytes of `host` at `addresses`. The `flags` are KVM's for a slot.
    ///
    /// # Safety
    ///
    /// Whenever the vCPU runs, the bytes must still be set aside for this guest.
    pub unsafe fn add(
        &mut self,
        addresses: Range<u64>,
        host: *mut u8,
        flags: u32,
    ) -> Result<Slot, HostError> {
        let number = self.free_slots.pop().unwrap_or(self.next_slot);
        self.next_slot = self.next_slot.max(number + 1);
        let slot = Slot(kvm_userspace_memory_region {
            slot: number,
            flags,
            guest_phys_addr: addresses.start,
            memory_size: addresses.end - addresses.start,
            userspace_addr: host as u64,
        });
        self.set(slot).map(|()| slot)
    }

    /// Takes a slot away from the guest.
    pub fn remove(&mut self, slot: Slot) -> Result<(), HostError> {
        self.delete(slot).map(|()| self.free_slots.push(slot.0.slot))
    }

    /// Takes it away for a while, or gives it back.
    pub fn set_shown(&self, slot: Slot, is_shown: bool) -> Result<(), HostError> {
        if is_shown { self.set(slot) } else { self.delete(slot) }
    }

    fn delete(&self, slot: Slot) -> Result<(), HostError> {
        self.set(Slot(kvm_userspace_memory_region { memory_size: 0, ..slot.0 }))
    }

    /// A bit for each page of a logged slot that the guest has written since the last call.
    pub fn take_dirty_log(&self, Slot(slot): Slot) -> Result<Vec<u64>, HostError> {
        self.fd.get_dirty_log(slot.slot, slot.memory_size as usize).to("read the dirty log")
    }

    fn set(&self, slot: Slot) -> Result<(), HostError> {
        // SAFETY: a `Slot` is either the static, read-only reset page, or comes from `add`, whose
        // caller vouches for the memory.
        unsafe { self.fd.set_user_memory_region(slot.0) }.to("set a memory slot")
    }

    /// A device's interrupt line.
    pub fn irq(&self, line: u32) -> Irq {
        Irq { vm: Some(Arc::clone(&self.fd)), line }
    }

    /// Reads the state that belongs to no vCPU.
    pub fn save(&self) -> Result<ChipState, HostError> {
        let mut chips = [0, 1, 2].map(|chip_id| kvm_irqchip { chip_id, ..Default::default() });
        for chip in &mut chips {
            self.fd.get_irqchip(chip).to("save an interrupt controller")?;
        }
        Ok(ChipState { chips, clock_ns: self.fd.get_clock().to("save the clock")?.clock })
    }

    /// Writes that state back. The clock is dear to set, and is left alone unless the guest uses it.
    pub fn restore(&self, state: &ChipState, clock_used: bool) -> Result<(), HostError> {
        for (chip_id, chip) in (0..).zip(state.chips) {
            let chip = kvm_irqchip { chip_id, ..chip };
            self.fd.set_irqchip(&chip).to("restore an interrupt controller")?;
        }
        if clock_used {
            let clock = kvm_clock_data { clock: state.clock_ns, ..Default::default() };
            self.fd.set_clock(&clock).to("restore the clock")?;
        }
        Ok(())
    }
}

/// An edge-triggered interrupt line. Unlike an irqfd it costs nothing to set up.
#[derive(Clone)]
#[cfg_attr(any(test, feature = "fuzz"), derive(Default))]
pub struct Irq {
    /// Absent only for a device that is tried out with no VM.
    vm: Option<Arc<VmFd>>,
    line: u32,
}

impl Irq {
    /// Sends one edge.
    pub fn raise(&self) -> Result<(), HostError> {
        let Some(vm) = &self.vm else { return Ok(()) };
        [true, false]
            .into_iter()
            .try_for_each(|level| vm.set_irq_line(self.line, level))
            .to("raise an interrupt")
    }
}
