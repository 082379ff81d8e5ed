//! A vCPU, and its saved state.

#![allow(unsafe_code)]

use std::arch::x86_64::__cpuid;
use std::io;
use std::ops::Range;

use kvm_bindings::{
    CpuId, KVM_CAP_PRE_FAULT_MEMORY, KVM_CAP_SYNC_REGS, KVM_MAX_CPUID_ENTRIES, KVM_SYNC_X86_EVENTS,
    KVM_SYNC_X86_REGS, KVM_SYNC_X86_SREGS, KVM_VCPUEVENT_VALID_NMI_PENDING, KVMIO, Msrs,
    kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_msr_entry, kvm_pre_fault_memory, kvm_regs,
    kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Kvm, SyncReg, VcpuExit, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vmm_sys_util::ioctl::ioctl_with_mut_ref;
use vmm_sys_util::ioctl_iowr_nr;

use super::{Counters, Kicks};
use crate::host::{Attempt, HostError};

ioctl_iowr_nr!(KVM_PRE_FAULT_MEMORY, KVMIO, 0xd5, kvm_pre_fault_memory);

const MSR_TSC: u32 = 0x10;
const MSR_KVM_SYSTEM_TIME: u32 = 0x4b56_4d01;
/// State that KVM's own list leaves out: the memory type range registers.
const MTRRS: [Range<u32>; 5] =
    [0x200..0x210, 0x250..0x251, 0x258..0x25a, 0x268..0x270, 0x2ff..0x300];
/// What KVM lists but no guest of ours can write: VMX capabilities, and Hyper-V.
const FOREIGN_MSRS: [Range<u32>; 2] = [0x480..0x4a0, 0x4000_0000..0x4000_0200];

/// In CPUID leaf 0x8000_0001, AMD's virtualisation.
const SVM: u32 = 1 << 2;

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
}

/// A vCPU, bound to the thread that made it.
pub struct Vcpu {
    /// The signals that end a run.
    pub kicks: Kicks,
    fd: VcpuFd,
    /// The MSRs that are saved, as they were last read.
    msrs: Msrs,
    /// Whether registers can travel in `kvm_run`, with no ioctl of their own.
    syncs: bool,
    can_pre_fault: bool,
    on_svm: bool,
    /// The special registers, from [`Self::settle`] until the next change.
    sregs: Option<kvm_sregs>,
    /// Whether the time-stamp counter has yet to be set from a saved state.
    new: bool,
    /// The APIC timer that the next run restarts.
    stopped_timer: Option<Timer>,
}

impl Vcpu {
    pub(super) fn new(kvm: &Kvm, vm: &VmFd) -> Result<Self, HostError> {
        let mut fd = vm.create_vcpu(0).to("create a vCPU")?;
        let mut cpuid = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).to("read CPUID")?;
        describe_one_cpu(&mut cpuid);
        fd.set_cpuid2(&cpuid).to("set CPUID")?;
        let wanted = KVM_SYNC_X86_REGS | KVM_SYNC_X86_SREGS | KVM_SYNC_X86_EVENTS;
        Ok(Self {
            msrs: readable_msrs(kvm, &fd)?,
            // SAFETY: `fd` keeps `kvm_run` mapped, and as a later field it is dropped later.
            kicks: unsafe { Kicks::new(&raw mut fd.get_kvm_run().immediate_exit) }?,
            fd,
            syncs: vm.check_extension_raw(KVM_CAP_SYNC_REGS.into()) as u32 & wanted == wanted,
            can_pre_fault: vm.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) > 0,
            on_svm: __cpuid(0x8000_0001).ecx & SVM != 0,
            sregs: None,
            new: true,
            stopped_timer: None,
        })
    }

    /// Runs the port write at the reset vector.
    pub(super) fn warm_up(&mut self) -> Result<(), HostError> {
        while self.run()?.is_none() {
            self.kicks.take();
        }
        self.settle().map(drop)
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
        self.sregs = None;
        if self.stopped_timer.is_some() {
            self.fd.set_lapic(&self.lapic()?).to("restart the timer")?;
            self.stopped_timer = None;
        }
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
        // SAFETY: KVM reads past 4 KiB only for a process that has asked for AMX, and we never do.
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

    /// Flushes the guest's TLB before a restore. There is no ioctl for it, but KVM flushes whenever
    /// a control register is given a new value, and the restore undoes the change.
    pub fn flush_tlb(&mut self, state: &VcpuState) -> Result<(), HostError> {
        const CR3_WRITE_THROUGH: u64 = 1 << 3;
        self.sregs = None;
        let other = kvm_sregs { cr3: state.sregs.cr3 ^ CR3_WRITE_THROUGH, ..state.sregs };
        self.set_sregs(other).to("flush the TLB")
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
        if !self.msrs.as_slice().iter().map(|msr| msr.index).eq(saved.iter().map(|msr| msr.0)) {
            return Err(io::Error::other("the state is from another host")).to("restore the MSRs");
        }
        let new = std::mem::take(&mut self.new);
        if !new {
            self.read_msrs()?;
        }
        let changed: Vec<_> = (self.msrs.as_slice().iter().zip(saved))
            .filter(|(msr, saved)| msr.data != saved.1 || msr.index == MSR_TSC)
            .map(|(&msr, saved)| kvm_msr_entry { data: saved.1, ..msr })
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

    /// Has KVM map `addresses` ahead of the guest, where the host can.
    pub fn pre_fault(&mut self, addresses: Range<u64>) -> Result<(), HostError> {
        let (gpa, size) = (addresses.start, addresses.end - addresses.start);
        let mut request = kvm_pre_fault_memory { gpa, size, ..Default::default() };
        while self.can_pre_fault && request.size > 0 {
            // SAFETY: KVM reads and updates `request`, and changes no byte of guest memory.
            if unsafe { ioctl_with_mut_ref(&self.fd, KVM_PRE_FAULT_MEMORY(), &mut request) } < 0 {
                let error = io::Error::last_os_error();
                match error.raw_os_error() {
                    Some(libc::EINTR) => {}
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
            Err(error).to("give the guest a page, as when it writes to an image")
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

/// Turns what KVM supports into one CPU with APIC id 0, which can run no guests of its own.
fn describe_one_cpu(cpuid: &mut CpuId) {
    const VMX: u32 = 1 << 5;
    const HYPERVISOR: u32 = 1 << 31;
    for leaf in cpuid.as_mut_slice() {
        match leaf.function {
            1 => {
                leaf.ebx = leaf.ebx & 0xffff | 1 << 16;
                leaf.ecx = leaf.ecx & !VMX | HYPERVISOR;
            }
            0xa => (leaf.eax, leaf.ebx, leaf.ecx, leaf.edx) = (0, 0, 0, 0),
            0xb | 0x1f => leaf.edx = 0,
            0x8000_0001 => leaf.ecx &= !SVM,
            0x8000_0008 => leaf.ecx = 0,
            _ => {}
        }
    }
}
