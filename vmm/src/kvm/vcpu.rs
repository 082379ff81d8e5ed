//! A vCPU, and its saved state.

#![allow(unsafe_code)]

use std::arch::x86_64::__cpuid;
use std::io;
use std::ops::Range;

use kvm_bindings::{
    KVM_CAP_PRE_FAULT_MEMORY, KVM_CAP_SYNC_REGS, KVM_SYNC_X86_EVENTS, KVM_SYNC_X86_REGS,
    KVM_SYNC_X86_SREGS, KVM_VCPUEVENT_VALID_NMI_PENDING, KVMIO, Msrs, kvm_debugregs,
    kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_pre_fault_memory, kvm_regs, kvm_sregs,
    kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Kvm, SyncReg, VcpuExit, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::ioctl_iowr_nr;

use super::cpuid::{self, Package, SVM};
use super::{Counters, ExitFlag};
use crate::host::{Attempt, HostError};

ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

/// More exits than one instruction can need. KVM ends a string instruction after 1,024 rounds.
pub const MAX_SETTLING_EXITS: usize = 1 << 14;

const MSR_TSC: u32 = 0x10;
const MSR_KVM_SYSTEM_TIME: u32 = 0x4b56_4d01;
/// State that KVM's own list leaves out: the memory type range registers.
const MTRRS: [Range<u32>; 5] =
    [0x200..0x210, 0x250..0x251, 0x258..0x25a, 0x268..0x270, 0x2ff..0x300];
/// What KVM lists but no guest of ours can write: VMX capabilities, and Hyper-V.
const FOREIGN_MSRS: [Range<u32>; 2] = [0x480..0x4a0, 0x4000_0000..0x4000_0200];

/// MSRs that describe the host, and so change with its microcode or its kernel: `PLATFORM_INFO`,
/// `ARCH_CAPABILITIES` and `PERF_CAPABILITIES`. KVM fixes them at a vCPU's first run.
const HOST_MSRS: [u32; 3] = [0xce, 0x10a, 0x345];

/// More runs than signals could cut short before a vCPU's first instruction.
const MAX_WARM_UP_RUNS: usize = 1000;

/// The APIC timer's registers, from its initial count to its current count.
const TIMER: Range<usize> = 0x380..0x394;
type Timer = [libc::c_char; TIMER.end - TIMER.start];

/// All of a vCPU's architectural state.
#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    regs: kvm_regs,
    sregs: kvm_sregs,
    events: kvm_vcpu_events,
    mp_state: kvm_mp_state,
    xcrs: kvm_xcrs,
    xsave: kvm_xsave,
    debug: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<(u32, u64)>,
}

impl VcpuState {
    /// Whether the guest reads KVM's paravirtual clock.
    pub fn uses_kvm_clock(&self) -> bool {
        self.msrs.iter().any(|&(index, data)| index == MSR_KVM_SYSTEM_TIME && data & 1 == 1)
    }

    /// Moves the time-stamp counter forward.
    pub fn advance(&mut self, cycles: u64) {
        for (_, data) in self.msrs.iter_mut().filter(|msr| msr.0 == MSR_TSC) {
            *data = data.wrapping_add(cycles);
        }
    }
}

/// A vCPU.
pub struct Vcpu {
    fd: VcpuFd,
    /// The MSRs that are saved, as they were last read.
    msrs: Msrs,
    /// Whether registers can travel in `kvm_run`, with no ioctl of their own.
    syncs: bool,
    can_pre_fault: bool,
    /// Whether KVM may hold the root of second-level page tables for it.
    has_root: bool,
    on_svm: bool,
    /// The special registers, from [`Self::settle`] until the next change.
    sregs: Option<kvm_sregs>,
    /// Whether the time-stamp counter has yet to be set from a saved state.
    new: bool,
    /// The APIC timer that the next run restarts.
    stopped_timer: Option<Timer>,
}

impl Vcpu {
    pub(super) fn new(kvm: &Kvm, vm: &VmFd, id: u8, package: Package) -> Result<Self, HostError> {
        let fd = vm.create_vcpu(id.into()).to("create a vCPU")?;
        fd.set_cpuid2(&cpuid::describe(kvm, id, package)?).to("set CPUID")?;
        let wanted = KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS | KVM_SYNC_X86_EVENTS;
        Ok(Self {
            msrs: readable_msrs(kvm, &fd)?,
            fd,
            syncs: vm.check_extension_raw(KVM_CAP_SYNC_REGS.into()) as u32 & wanted == wanted,
            can_pre_fault: vm.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0,
            has_root: false,
            on_svm: __cpuid(0x8000_0001).ecx & SVM != 0,
            sregs: None,
            new: true,
            stopped_timer: None,
        })
    }

    /// Runs the port write at the reset vector. The first run starts KVM's worker task and fills
    /// its caches, which no invocation should wait for.
    pub fn warm_up(&mut self) -> Result<(), HostError> {
        for _ in 0..MAX_WARM_UP_RUNS {
            if self.run()?.is_some() {
                return self.settle().map(drop);
            }
        }
        // Each run gives this for as long as a limit on threads keeps that task from starting.
        Err(io::Error::from_raw_os_error(libc::EAGAIN)).to("start KVM's worker task")
    }

    /// The means to take it out of its guest.
    pub fn exit_flag(&self) -> Result<ExitFlag, HostError> {
        ExitFlag::new(&self.fd)
    }

    /// The descriptor, to set the registers that a kernel starts with.
    pub fn fd(&self) -> &VcpuFd {
        &self.fd
    }

    /// KVM's counters for this vCPU.
    pub fn counters(&self) -> Result<Counters, HostError> {
        Counters::read(&self.fd).to("read KVM's counters")
    }

    /// Runs the guest until it needs the VMM, or until a signal, which gives `None`.
    pub fn run(&mut self) -> Result<Option<VcpuExit<'_>>, HostError> {
        (self.sregs, self.has_root) = (None, true);
        self.restart_timer()?;
        self.fd.clear_sync_valid_reg(SyncReg::SystemRegister);
        enter(&mut self.fd)
    }

    /// Finishes the instruction that last exited, and runs no other. Until then its second half is
    /// hidden in KVM, where it would be missed by a save or applied on top of a restore.
    ///
    /// An instruction may need the VMM again: serve that exit and call again, until `None`.
    pub fn settle(&mut self) -> Result<Option<VcpuExit<'_>>, HostError> {
        if self.syncs {
            self.fd.set_sync_valid_reg(SyncReg::SystemRegister);
        }
        self.fd.set_kvm_immediate_exit(1);
        let sregs = &raw const self.fd.sync_regs_mut().sregs;
        let exit = enter(&mut self.fd)?;
        if exit.is_none() && self.syncs {
            // SAFETY: it points into `kvm_run`, which `fd` keeps mapped, and no exit borrows it.
            self.sregs = Some(unsafe { sregs.read() });
        }
        Ok(exit)
    }

    /// Stops the APIC timer until the next run, as the host would otherwise keep it ticking.
    pub fn stop_timer(&mut self) -> Result<(), HostError> {
        let mut lapic = self.lapic()?;
        self.stopped_timer = take_timer(&mut lapic);
        if self.stopped_timer.is_some() {
            self.fd.set_lapic(&lapic).to("stop the timer")?;
        }
        Ok(())
    }

    fn restart_timer(&mut self) -> Result<(), HostError> {
        if self.stopped_timer.is_some() {
            self.fd.set_lapic(&self.lapic()?).to("restart the timer")?;
            self.stopped_timer = None;
        }
        Ok(())
    }

    /// The local APIC as the guest knows it.
    fn lapic(&self) -> Result<kvm_lapic_state, HostError> {
        let mut lapic = self.fd.get_lapic().to("read the local APIC")?;
        if let Some(timer) = &self.stopped_timer {
            lapic.regs[TIMER].copy_from_slice(timer);
        }
        Ok(lapic)
    }

    /// Reads the state of a settled vCPU.
    pub fn save(&mut self) -> Result<VcpuState, HostError> {
        // Reading the run state can deliver an INIT, which changes the rest.
        let mp_state = self.fd.get_mp_state().to("save the run state")?;
        self.read_msrs()?;
        Ok(VcpuState {
            mp_state,
            regs: self.fd.get_regs().to("save the registers")?,
            sregs: self.fd.get_sregs().to("save the special registers")?,
            xcrs: self.fd.get_xcrs().to("save XCR0")?,
            xsave: self.fd.get_xsave().to("save the vector registers")?,
            debug: self.fd.get_debug_regs().to("save the debug registers")?,
            lapic: self.lapic()?,
            msrs: self.msrs.as_slice().iter().map(|msr| (msr.index, msr.data)).collect(),
            events: self.fd.get_vcpu_events().to("save pending events")?,
        })
    }

    /// Overwrites the state of a settled vCPU. KVM checks each part, the last two as it next runs.
    ///
    /// The order matters: the special registers give the APIC its mode, the APIC decides whether
    /// the deadline MSR can be set, and setting the registers clears pending exceptions.
    pub fn restore(&mut self, state: &VcpuState) -> Result<(), HostError> {
        if self.sregs.take() != Some(state.sregs) {
            self.set_sregs(state.sregs).to("restore the special registers")?;
        }
        self.fd.set_mp_state(state.mp_state).to("restore the run state")?;
        self.fd.set_xcrs(&state.xcrs).to("restore XCR0")?;
        // SAFETY: `Vm::new` has seen that KVM reads no more than the structure holds.
        unsafe { self.fd.set_xsave(&state.xsave) }.to("restore the vector registers")?;
        self.fd.set_debug_regs(&state.debug).to("restore the debug registers")?;
        let mut lapic = state.lapic;
        self.stopped_timer = take_timer(&mut lapic);
        self.fd.set_lapic(&lapic).to("restore the local APIC")?;
        self.restore_msrs(&state.msrs)?;

        let mut events = state.events;
        events.flags |= KVM_VCPUEVENT_VALID_NMI_PENDING;
        if self.syncs {
            let synced = self.fd.sync_regs_mut();
            (synced.regs, synced.events) = (state.regs, events);
            self.fd.set_sync_dirty_reg(SyncReg::Register);
            self.fd.set_sync_dirty_reg(SyncReg::VcpuEvents);
            Ok(())
        } else {
            self.fd.set_regs(&state.regs).to("restore the registers")?;
            self.fd.set_vcpu_events(&events).to("restore pending events")
        }
    }

    /// As [`Self::restore`], but leaves nothing for the next run: by then another vCPU may have
    /// interrupted this one, or the state may have been saved again.
    pub fn restore_now(&mut self, state: &VcpuState) -> Result<(), HostError> {
        self.syncs = false;
        self.restore(state)?;
        self.restart_timer()
    }

    /// Makes the time-stamp counter run at the rate that a saved guest knows, unless it nearly does.
    pub fn match_tsc_rate(&self, khz: u32) -> Result<(), HostError> {
        /// KVM's own tolerance, 250 parts in a million.
        const NEARLY: u32 = 4000;
        if self.fd.get_tsc_khz().to("read the TSC's rate")?.abs_diff(khz) <= khz / NEARLY {
            return Ok(());
        }
        self.fd.set_tsc_khz(khz).to("run the TSC at the snapshot's rate")
    }

    /// Flushes the guest's TLB before a restore. There is no ioctl for it, but KVM flushes whenever
    /// a control register is given a new value, and the restore undoes the change.
    pub fn flush_tlb(&mut self, state: &VcpuState) -> Result<(), HostError> {
        self.sregs = None;
        self.set_sregs(with_other_cr3(state.sregs)).to("flush the TLB")
    }

    /// On SVM, KVM adds a busy bit to the task register as it reads it, and this takes it off again.
    /// AMD's processors ignore the bit, but QEMU's emulation of them closes every port to ring 3.
    fn set_sregs(&self, mut sregs: kvm_sregs) -> Result<(), kvm_ioctls::Error> {
        const TASK_BUSY: u8 = 1 << 1;
        if self.on_svm {
            sregs.tr.type_ &= !TASK_BUSY;
        }
        self.fd.set_sregs(&sregs)
    }

    fn read_msrs(&mut self) -> Result<(), HostError> {
        let done = self.fd.get_msrs(&mut self.msrs).map_err(io::Error::from);
        done.and_then(|done| all_done(&self.msrs, done)).to("read the MSRs")
    }

    /// Writes only the MSRs that differ, as many writes have dear side effects. The time-stamp
    /// counter runs on through a rewind; a guest that sets it also moves `IA32_TSC_ADJUST`.
    fn restore_msrs(&mut self, saved: &[(u32, u64)]) -> Result<(), HostError> {
        let new = std::mem::take(&mut self.new);
        if !new {
            self.read_msrs()?;
        }
        // Another host's list may differ. To lack an MSR is no loss if the guest left it at zero.
        let ours = self.msrs.as_slice();
        let present = |place: usize, index| {
            let mut candidates = ours.get(place).into_iter().chain(ours);
            candidates.find(|msr| msr.index == index).map_or(0, |msr| msr.data)
        };
        let changed: Vec<_> = (saved.iter().enumerate())
            .filter(|&(place, &(index, data))| index == MSR_TSC || present(place, index) != data)
            .filter(|(_, (index, _))| !HOST_MSRS.contains(index))
            .map(|(_, &(index, data))| kvm_msr_entry { index, data, ..Default::default() })
            .collect();
        if !new && changed.iter().all(|msr| msr.index == MSR_TSC) {
            return Ok(());
        }
        self.write_msrs(&changed)
    }

    /// Writes every one of `entries`.
    pub fn write_msrs(&self, entries: &[kvm_msr_entry]) -> Result<(), HostError> {
        let write = || {
            let msrs = Msrs::from_entries(entries).map_err(io::Error::other)?;
            all_done(&msrs, self.fd.set_msrs(&msrs)?)
        };
        write().to("write the MSRs")
    }

    /// Must come before each series of [`Self::pre_fault`]. Deleting a slot makes KVM's root obsolete.
    /// On Linux 6.12 only a run replaces that, and mapping ahead would retry until it was killed.
    pub fn renew_root(&mut self) -> Result<(), HostError> {
        if self.can_pre_fault && std::mem::replace(&mut self.has_root, true) {
            let sregs = self.fd.get_sregs().to("read the special registers")?;
            let changed = self.set_sregs(with_other_cr3(sregs));
            changed.and_then(|()| self.set_sregs(sregs)).to("renew KVM's page tables")?;
        }
        Ok(())
    }

    /// Has KVM map `addresses` ahead of the guest, where the host can.
    pub fn pre_fault(&mut self, addresses: Range<u64>) -> Result<(), HostError> {
        let (gpa, size) = (addresses.start, addresses.end - addresses.start);
        let mut request = kvm_pre_fault_memory { gpa, size, ..Default::default() };
        while self.can_pre_fault && request.size > 0 {
            // SAFETY: KVM reads and updates `request`, and changes no byte of guest memory.
            if unsafe { ioctl_with_mut_ref(&self.fd, KVM_PRE_FAULT_MEMORY(), &mut request) } < 0 {
                let error = io::Error::last_os_error();
                match error.raw_os_error() {
                    Some(libc::EINTR | libc::EAGAIN) => {}
                    Some(libc::EOPNOTSUPP) => self.can_pre_fault = false,
                    _ => return Err(error).to("map the working set"),
                }
            }
        }
        Ok(())
    }

    /// Whether [`Self::pre_fault`] does anything.
    pub fn can_pre_fault(&self) -> bool {
        self.can_pre_fault
    }
}

/// KVM drops a vCPU's roots when it is given these.
fn with_other_cr3(sregs: kvm_sregs) -> kvm_sregs {
    const WRITE_THROUGH: u64 = 1 << 3;
    kvm_sregs { cr3: sregs.cr3 ^ WRITE_THROUGH, ..sregs }
}

/// Clears the timer's counts, and gives them if it was counting.
fn take_timer(lapic: &mut kvm_lapic_state) -> Option<Timer> {
    let mut timer = Timer::default();
    lapic.regs[TIMER].swap_with_slice(&mut timer);
    Some(timer).filter(|timer| *timer != Timer::default())
}

fn enter(fd: &mut VcpuFd) -> Result<Option<VcpuExit<'_>>, HostError> {
    match fd.run() {
        Err(error) if matches!(error.errno(), libc::EINTR | libc::EAGAIN) => Ok(None),
        Err(error) if error.errno() == libc::EFAULT => {
            Err(error).to("give the guest a page, as when it writes to an image, or uses shared memory that is not its own")
        }
        other => other.map(Some).to("run the vCPU"),
    }
}

/// KVM stops at the first MSR that it refuses, and says how many came before it.
fn all_done(msrs: &Msrs, done: usize) -> io::Result<()> {
    match msrs.as_slice().get(done) {
        Some(refused) => Err(io::Error::other(format!("KVM refuses MSR {:#x}", refused.index))),
        None => Ok(()),
    }
}

/// The MSRs that hold state on this vCPU, with their present values.
fn readable_msrs(kvm: &Kvm, fd: &VcpuFd) -> Result<Msrs, HostError> {
    let find = || -> io::Result<Msrs> {
        let listed = kvm.get_msr_index_list()?;
        let entries: Vec<_> = (listed.as_slice().iter().copied())
            .filter(|index| !FOREIGN_MSRS.iter().any(|foreign| foreign.contains(index)))
            .chain(MTRRS.into_iter().flatten())
            .map(|index| kvm_msr_entry { index, ..Default::default() })
            .collect();
        let mut msrs = Msrs::from_entries(&entries).map_err(io::Error::other)?;
        loop {
            let done = fd.get_msrs(&mut msrs)?;
            let Some(&refused) = msrs.as_slice().get(done) else { return Ok(msrs) };
            msrs.retain(|msr| msr.index != refused.index);
        }
    };
    find().to("list the MSRs")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kvm::Vm;

    const LSTAR: u32 = 0xc000_0082;

    /// A vCPU that has run, as a sandbox's has, and its state.
    fn warm() -> (Vm, Vcpu, VcpuState) {
        let vm = Vm::new(std::fs::File::open("/dev/kvm").unwrap().into()).unwrap();
        let mut vcpu = vm.add_vcpu(0, Package::SINGLE).unwrap();
        vcpu.warm_up().unwrap();
        let state = vcpu.save().unwrap();
        (vm, vcpu, state)
    }

    #[test]
    fn a_state_from_a_host_with_other_microcode_is_restored() {
        let (_vm, mut vcpu, mut state) = warm();
        state.msrs.retain(|msr| ![0xce, 0x10a, 0x345, LSTAR].contains(&msr.0));
        state.msrs.extend([(0xce, 1), (0x10a, 1 << 63), (0x345, 1 << 63), (LSTAR, 0x1000)]);
        vcpu.restore_now(&state).unwrap();
        assert!(vcpu.save().unwrap().msrs.contains(&(LSTAR, 0x1000)));
    }

    #[test]
    fn an_msr_that_kvm_refuses_after_taking_others_is_named() {
        let (_vm, mut vcpu, mut state) = warm();
        // The memory types have no such value.
        state.msrs = vec![(LSTAR, 0x1000), (0x2ff, u64::MAX)];
        let refusal = vcpu.restore_now(&state).unwrap_err().to_string();
        assert!(refusal.ends_with("KVM refuses MSR 0x2ff"), "{refusal}");
    }
}
