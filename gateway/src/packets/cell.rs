//! The last steps into a network function's jail. They are taken before any of its code runs.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ffi::{CString, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::ptr::null;

use libc::*;
use quickmatch_byway::layout::{CONTROL_FD, PACKET_FDS};
use quickmatch_protocol::Socket;
use rustix::io::fcntl_dupfd_cloexec;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch,
};

/// What a C library needs for one thread, and none opens anything. There is nothing in a jail to
/// execute, and the filter would outlast it.
#[rustfmt::skip]
const CALLS: &[c_long] = &[
    SYS_arch_prctl, SYS_brk, SYS_clock_gettime, SYS_clock_nanosleep, SYS_close, SYS_execveat,
    SYS_exit, SYS_exit_group, SYS_futex, SYS_getpid, SYS_getrandom, SYS_gettid, SYS_gettimeofday,
    SYS_lseek, SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap, SYS_nanosleep, SYS_poll,
    SYS_restart_syscall, SYS_rseq, SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn,
    SYS_sched_yield, SYS_set_robust_list, SYS_set_tid_address, SYS_sigaltstack, SYS_tgkill,
];

/// Each of these may name no descriptor above its number.
const TRANSFERS: [(c_long, u64); 3] = [(SYS_read, 0), (SYS_write, 2), (SYS_writev, 2)];

/// Becomes the function. On standard input, the server sends its environment and its program, and
/// the path then sends its memory.
pub fn enter(arguments: impl Iterator<Item = OsString>) -> io::Result<Infallible> {
    // Above the numbers that the function is to have, and closed as it starts.
    let aside = |file: &OwnedFd| fcntl_dupfd_cloexec(file, 16);
    let bell = Socket::from(fcntl_dupfd_cloexec(io::stdin().as_fd(), 16)?);
    let (environment, mut files) = bell.recv_any::<Vec<String>>()?;
    files.extend(bell.recv_any::<u8>()?.1);
    let files = files.into_iter().map(|file| aside(&file)).collect::<Result<Vec<_>, _>>()?;
    let [program, memory @ ..] = &<[_; 4]>::try_from(files).or(Err(io::ErrorKind::InvalidData))?;
    for (file, number) in memory.iter().zip([CONTROL_FD, PACKET_FDS[0], PACKET_FDS[1]]) {
        // SAFETY: whatever had that number has been closed above.
        if unsafe { dup2(file.as_raw_fd(), number) } < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    let strings = [
        arguments.map(|it| CString::new(it.into_vec())).collect::<Result<Vec<_>, _>>()?,
        environment.into_iter().map(CString::new).collect::<Result<_, _>>()?,
    ];
    let [argv, envp] = strings
        .each_ref()
        .map(|it| Vec::from_iter(it.iter().map(|it| it.as_ptr()).chain([null()])));
    super::slice::shorten();
    confine().map_err(io::Error::other)?;
    // SAFETY: both lists end with a null pointer, and their strings are alive.
    unsafe {
        syscall(
            SYS_execveat,
            program.as_raw_fd(),
            c"".as_ptr(),
            argv.as_ptr(),
            envp.as_ptr(),
            AT_EMPTY_PATH,
        )
    };
    Err(io::Error::last_os_error())
}

/// Any other call fails, and does not kill: C libraries try several as they start.
fn confine() -> Result<(), seccompiler::Error> {
    let mut rules = BTreeMap::from_iter(CALLS.iter().map(|&call| (call, Vec::new())));
    for (call, last) in TRANSFERS {
        let is_own = SeccompCondition::new(0, SeccompCmpArgLen::Dword, SeccompCmpOp::Le, last)?;
        rules.insert(call, vec![SeccompRule::new(vec![is_own])?]);
    }
    let (refuse, allow) = (SeccompAction::Errno(EPERM as u32), SeccompAction::Allow);
    let filter = SeccompFilter::new(rules, refuse, allow, TargetArch::x86_64)?;
    seccompiler::apply_filter(&BpfProgram::try_from(filter)?)
}
