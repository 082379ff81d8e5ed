//! The calls that make and change processes, for which Rust has no safe form.

use std::arch::asm;
use std::ffi::{CStr, c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, ptr};

use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions};
use rustix::thread::UnshareFlags;

use crate::attempt::{Attempt, Refusal};

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// A child process, which cannot be mistaken for a later one with its id.
#[derive(Debug)]
pub struct Child {
    pub pid: Pid,
    pub handle: OwnedFd,
}

impl Child {
    pub fn kill(&self) {
        _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
    }

    pub fn reap(self) {
        let child = || WaitId::PidFd(self.handle.as_fd());
        _ = retry_on_intr(|| rustix::process::waitid(child(), WaitIdOptions::EXITED));
    }
}

/// Runs `work` in a new process that borrows this thread's memory and stack, and returns when that
/// has called `exec` or ended. No page table is copied, so the cost does not grow with the caller.
///
/// `flags` are `clone`'s. The child begins in `cgroup`, which must be of version 2, and with all
/// signals blocked.
///
/// # Safety
///
/// Other threads go on running, and nothing is unwound. So `work` may make system calls, but must
/// not allocate, take a lock, panic, or use a function of the C library that acts on all threads.
pub unsafe fn vfork(
    flags: c_int,
    cgroup: Option<BorrowedFd<'_>>,
    mut work: &mut dyn FnMut(),
) -> Result<Child, Errno> {
    extern "C" fn begin(work: &mut &mut dyn FnMut()) -> ! {
        work();
        // SAFETY: it runs no handler, and ends only this process, which is its own thread group.
        unsafe { libc::_exit(0) }
    }

    let mut handle: c_int = -1;
    let always = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_PIDFD;
    let arguments = libc::clone_args {
        flags: u64::from((flags | always).cast_unsigned())
            | CLONE_CLEAR_SIGHAND
            | cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        pidfd: (&raw mut handle).expose_provenance() as u64,
        // A sibling gets the signal that its maker has, and may ask for no other.
        exit_signal: if flags & libc::CLONE_PARENT == 0 { libc::SIGCHLD as u64 } else { 0 },
        cgroup: cgroup.map_or(0, |fd| fd.as_raw_fd() as u64),
        // SAFETY: the structure is all integers.
        ..unsafe { std::mem::zeroed() }
    };
    let result: isize;
    let mask = mask_signals(libc::sigfillset);
    // SAFETY: the kernel holds this thread until the child has left its memory, and the child never
    // returns from `begin`. To this thread it is thus as if it had called `work` itself.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, rdx",
            "call {begin}",
            "2:",
            begin = sym begin,
            inout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of_val(&arguments),
            in("rdx") &raw mut work,
            clobber_abi("C"),
        );
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
    }
    match Pid::from_raw(result.max(0) as i32) {
        // SAFETY: the kernel has just made this descriptor.
        Some(pid) => Ok(Child { pid, handle: unsafe { OwnedFd::from_raw_fd(handle) } }),
        None => Err(Errno::from_raw_os_error(-result as i32)),
    }
}

/// Blocks the signals that `fill` puts in a set, and returns those that were blocked before.
fn mask_signals(fill: unsafe extern "C" fn(*mut libc::sigset_t) -> c_int) -> libc::sigset_t {
    let (mut new, mut old) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: both are live sets, for which zeros are valid.
    unsafe {
        fill(new.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, new.as_ptr(), old.as_mut_ptr());
        old.assume_init()
    }
}

/// Becomes the program `name` in `folder`, with no environment and no signal blocked.
///
/// # Safety
///
/// `argv` must point at C strings, and end with a null pointer.
pub unsafe fn exec(folder: BorrowedFd<'_>, name: &CStr, argv: &[*const c_char]) -> Errno {
    mask_signals(libc::sigemptyset);
    let (folder, env) = (folder.as_raw_fd(), [ptr::null::<c_char>()]);
    // SAFETY: both lists end as they must.
    unsafe {
        libc::syscall(libc::SYS_execveat, folder, name.as_ptr(), argv.as_ptr(), env.as_ptr(), 0)
    };
    last_error()
}

/// Has the next `exec` close every descriptor but the three standard ones.
pub fn forget_descriptors() -> Result<(), Refusal> {
    // SAFETY: nothing is closed while this program runs.
    let result =
        unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    if result < 0 { Err(last_error()) } else { Ok(()) }.to("close inherited descriptors")
}

/// Gives this thread a copy of its mounts.
pub fn unshare_mounts() -> Result<(), Refusal> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }.to("make a mount namespace")
}

/// Makes this thread's next child the first process of a namespace.
pub fn unshare_pids() -> Result<(), Refusal> {
    // SAFETY: the table of descriptors stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWPID) }.to("make a pid namespace")
}

/// Has `command`'s child leave this terminal's session.
pub fn in_new_session(command: &mut Command) {
    // SAFETY: the hook makes one system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
}

fn last_error() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}
