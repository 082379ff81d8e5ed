//! The system calls that each kind of thread may make. Any other ends the VMM with status 148.

use std::collections::BTreeMap;
use std::io;

use kvm_bindings::*;
use libc::*;
use quickmatch_mmtemplate::{Pagemap, Userfaults};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

use crate::host::{Attempt, HostError};
use crate::process;

/// Whether threads are filtered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Confinement {
    On,
    Off,
}

/// A kind of thread. Filters add up, so `Sandbox` allows all that the threads it starts need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Thread {
    /// A pooled VMM from before it has a guest. If that is a function's, this thread runs it.
    Sandbox,
    /// That thread once it has started a general VM.
    PooledDevices,
    /// The thread that serves Firecracker's API and the devices, once the VM has started.
    ApiDevices,
    Vcpu,
    /// The thread that waits for a page server to die.
    Watchdog,
}

/// What the allocator, locks, signals and a thread's end need.
#[rustfmt::skip]
const ANY_THREAD: &[c_long] = &[
    SYS_brk, SYS_clock_gettime, SYS_close, SYS_exit, SYS_exit_group, SYS_futex, SYS_getpid,
    SYS_gettid, SYS_madvise, SYS_mremap, SYS_munmap, SYS_restart_syscall, SYS_rt_sigprocmask,
    SYS_rt_sigreturn, SYS_sched_yield, SYS_sigaltstack, SYS_write,
];

#[rustfmt::skip]
const DEVICES: &[c_long] = &[
    SYS_accept4, SYS_epoll_ctl, SYS_epoll_pwait, SYS_fcntl, SYS_fdatasync, SYS_fstat, SYS_ftruncate,
    SYS_getrandom, SYS_lseek, SYS_memfd_create, SYS_newfstatat, SYS_ppoll, SYS_pread64, SYS_preadv2,
    SYS_pwrite64, SYS_pwritev2, SYS_read, SYS_recvfrom, SYS_recvmsg, SYS_sendmsg, SYS_sendto,
    SYS_shutdown, SYS_statx,
];

const PATHS: &[c_long] = &[SYS_connect, SYS_fsync, SYS_getsockname, SYS_openat, SYS_unlink];

#[rustfmt::skip]
const STARTING: &[c_long] = &[
    SYS_clone3, SYS_epoll_create1, SYS_eventfd2, SYS_getsockopt, SYS_process_madvise, SYS_rseq,
    SYS_rt_sigaction, SYS_sched_getaffinity, SYS_seccomp, SYS_set_robust_list, SYS_timer_delete,
    SYS_timer_settime, SYS_userfaultfd,
];

const KVM: u32 = 0xae;
const RUN: Ioctl = _IO(KVM, 0x80);
const IRQ_LINE: Ioctl = _IOW::<kvm_irq_level>(KVM, 0x61);
const GET_REGS: Ioctl = _IOR::<kvm_regs>(KVM, 0x81);

/// To pause, save and count.
const SAVING: &[Ioctl] = &[
    FIONBIO,
    Pagemap::SCAN,
    _IO(KVM, 0x03),                     // CHECK_EXTENSION
    _IOWR::<kvm_cpuid2>(KVM, 0x05),     // GET_SUPPORTED_CPUID
    _IOW::<kvm_dirty_log>(KVM, 0x42),   // GET_DIRTY_LOG
    _IOWR::<kvm_irqchip>(KVM, 0x62),    // GET_IRQCHIP
    _IOR::<kvm_clock_data>(KVM, 0x7c),  // GET_CLOCK
    _IOR::<kvm_sregs>(KVM, 0x83),       // GET_SREGS
    _IOWR::<kvm_msrs>(KVM, 0x88),       // GET_MSRS
    _IOR::<kvm_lapic_state>(KVM, 0x8e), // GET_LAPIC
    _IOR::<kvm_mp_state>(KVM, 0x98),    // GET_MP_STATE
    _IOR::<kvm_vcpu_events>(KVM, 0x9f), // GET_VCPU_EVENTS
    _IOR::<kvm_pit_state2>(KVM, 0x9f),  // GET_PIT2
    _IOR::<kvm_debugregs>(KVM, 0xa1),   // GET_DEBUGREGS
    _IO(KVM, 0xa3),                     // GET_TSC_KHZ
    _IOR::<[u32; 1024]>(KVM, 0xa4),     // GET_XSAVE
    _IOR::<kvm_xcrs>(KVM, 0xa6),        // GET_XCRS
    _IO(KVM, 0xad),                     // KVMCLOCK_CTRL
    _IO(KVM, 0xce),                     // GET_STATS_FD
];

/// To boot, restore and rewind.
const LOADING: &[Ioctl] = &[
    Userfaults::NEW,
    Userfaults::API,
    Userfaults::REGISTER,
    _IOWR::<kvm_msr_list>(KVM, 0x02), // GET_MSR_INDEX_LIST
    _IO(KVM, 0x41),                   // CREATE_VCPU
    _IOW::<kvm_userspace_memory_region>(KVM, 0x46), // SET_USER_MEMORY_REGION
    _IOR::<kvm_irqchip>(KVM, 0x63),   // SET_IRQCHIP
    _IOW::<kvm_pit_config>(KVM, 0x77), // CREATE_PIT2
    _IOW::<kvm_ioeventfd>(KVM, 0x79), // IOEVENTFD
    _IOW::<kvm_clock_data>(KVM, 0x7b), // SET_CLOCK
    _IOW::<kvm_regs>(KVM, 0x82),      // SET_REGS
    _IOW::<kvm_sregs>(KVM, 0x84),     // SET_SREGS
    _IOW::<kvm_msrs>(KVM, 0x89),      // SET_MSRS
    _IOW::<kvm_fpu>(KVM, 0x8d),       // SET_FPU
    _IOW::<kvm_lapic_state>(KVM, 0x8f), // SET_LAPIC
    _IOW::<kvm_cpuid2>(KVM, 0x90),    // SET_CPUID2
    _IOW::<kvm_mp_state>(KVM, 0x99),  // SET_MP_STATE
    _IOW::<kvm_vcpu_events>(KVM, 0xa0), // SET_VCPU_EVENTS
    _IOW::<kvm_pit_state2>(KVM, 0xa0), // SET_PIT2
    _IOW::<kvm_debugregs>(KVM, 0xa2), // SET_DEBUGREGS
    _IO(KVM, 0xa2),                   // SET_TSC_KHZ
    _IOW::<[u32; 1024]>(KVM, 0xa5),   // SET_XSAVE
    _IOW::<kvm_xcrs>(KVM, 0xa7),      // SET_XCRS
    _IOWR::<kvm_pre_fault_memory>(KVM, 0xd5), // PRE_FAULT_MEMORY
];

/// A call that is allowed when the bits `mask` of the argument at an index have a value.
struct Guarded(c_long, u8, u32, u32);

impl Confinement {
    /// Filters the calling thread, and any that it starts.
    pub fn apply(self, thread: Thread) -> Result<(), HostError> {
        if self == Self::Off {
            return Ok(());
        }
        process::catch(SIGSYS)?;
        let install = || -> Result<(), seccompiler::Error> {
            if thread == Thread::Sandbox {
                // Its flags are out of a filter's sight. Told that it is missing, glibc uses `clone`.
                let (rules, missing) =
                    ([(SYS_clone3, Vec::new())], SeccompAction::Errno(ENOSYS as u32));
                seccompiler::apply_filter(&compile(rules.into(), SeccompAction::Allow, missing)?)?;
            }
            seccompiler::apply_filter(&compile(
                thread.rules()?,
                SeccompAction::Trap,
                SeccompAction::Allow,
            )?)
        };
        install().map_err(io::Error::other).to("install a seccomp filter")
    }
}

impl Thread {
    fn rules(self) -> Result<BTreeMap<c_long, Vec<SeccompRule>>, seccompiler::BackendError> {
        let exactly = |call, index, value: c_int| Guarded(call, index, u32::MAX, value as u32);
        let mut guarded = vec![
            Guarded(SYS_mmap, 2, PROT_EXEC as u32, 0),
            Guarded(SYS_mprotect, 2, PROT_EXEC as u32, 0),
            exactly(SYS_tgkill, 0, std::process::id() as c_int),
        ];
        let (calls, requests): (&[&[c_long]], &[&[Ioctl]]) = match self {
            Self::Sandbox => {
                const NAMESPACES: u32 = 0x7e02_0080;
                let thread = CLONE_THREAD as u32;
                guarded.push(Guarded(SYS_clone, 0, thread | NAMESPACES, thread));
                guarded
                    .extend([PR_SET_NAME, PR_SET_NO_NEW_PRIVS].map(|it| exactly(SYS_prctl, 0, it)));
                (&[DEVICES, STARTING], &[&[RUN, IRQ_LINE, GET_REGS], SAVING, LOADING])
            }
            Self::PooledDevices => (&[DEVICES], &[&[IRQ_LINE, GET_REGS], SAVING]),
            Self::ApiDevices => {
                guarded.push(exactly(SYS_socket, 0, AF_UNIX));
                (&[DEVICES, PATHS], &[&[IRQ_LINE, GET_REGS, TUNSETOFFLOAD], SAVING, &TERMINAL])
            }
            Self::Vcpu => {
                // With debug assertions, the standard library checks a descriptor as it closes it.
                guarded.push(exactly(SYS_fcntl, 1, F_GETFD));
                // To log the boot time, it looks for room on standard output.
                (&[&[SYS_ppoll]], &[&[RUN, IRQ_LINE, GET_REGS]])
            }
            Self::Watchdog => (&[&[SYS_clock_nanosleep, SYS_ppoll]], &[&[Userfaults::WAKE]]),
        };
        guarded.extend(requests.concat().into_iter().map(|it| exactly(SYS_ioctl, 1, it as c_int)));

        let calls = ANY_THREAD.iter().copied().chain(calls.concat());
        let mut rules = BTreeMap::from_iter(calls.map(|call| (call, Vec::new())));
        for Guarded(call, index, mask, value) in guarded {
            let masked = SeccompCmpOp::MaskedEq(mask.into());
            let condition =
                SeccompCondition::new(index, SeccompCmpArgLen::Dword, masked, value.into())?;
            rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
        }
        Ok(rules)
    }
}

/// To give a terminal its settings back.
const TERMINAL: [Ioctl; 2] = [TCSETS, TCSETS2];

fn compile(
    rules: BTreeMap<c_long, Vec<SeccompRule>>,
    otherwise: SeccompAction,
    matched: SeccompAction,
) -> Result<BpfProgram, seccompiler::BackendError> {
    SeccompFilter::new(rules, otherwise, matched, TargetArch::x86_64)?.try_into()
}
