//! The system calls that a worker or the packet path may make once it has started. Any other kills it.

use std::collections::BTreeMap;
use std::io;

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

/// None of them opens a file or a socket.
#[rustfmt::skip]
const CALLS: &[c_long] = &[
    SYS_brk, SYS_clock_gettime, SYS_close, SYS_epoll_ctl, SYS_epoll_pwait, SYS_epoll_wait,
    SYS_exit, SYS_exit_group, SYS_fcntl, SYS_fstat, SYS_futex, SYS_getrandom, SYS_io_uring_enter,
    SYS_io_uring_register, SYS_madvise, SYS_mremap, SYS_munmap, SYS_read, SYS_recvmsg,
    SYS_restart_syscall, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_sendmsg, SYS_setsockopt,
    SYS_shutdown, SYS_sigaltstack, SYS_write,
];

/// `more` are allowed too.
pub fn confine(more: &[c_long]) -> io::Result<()> {
    let install = || -> Result<(), seccompiler::Error> {
        let mut rules =
            BTreeMap::from_iter(CALLS.iter().chain(more).map(|&call| (call, Vec::new())));
        let executable = SeccompCmpOp::MaskedEq(PROT_EXEC as u64);
        let is_data = SeccompCondition::new(2, SeccompCmpArgLen::Dword, executable, 0)?;
        let only_data = vec![SeccompRule::new(vec![is_data])?];
        rules.extend([SYS_mmap, SYS_mprotect].map(|call| (call, only_data.clone())));
        let (refuse, allow) = (SeccompAction::KillProcess, SeccompAction::Allow);
        let filter = SeccompFilter::new(rules, refuse, allow, TargetArch::x86_64)?;
        seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
    };
    install().map_err(io::Error::other)
}
