//! The process as a whole: its heap, and the signals that end it with the statuses that Firecracker
//! gives them.

#![allow(unsafe_code)]

use std::io::{self, Write};
use std::ptr;

use libc::{SIGBUS, SIGHUP, SIGILL, SIGSEGV, SIGSYS, SIGXCPU, SIGXFSZ, c_int, c_void, siginfo_t};

use crate::host::{Attempt, HostError};

const FATAL: [(c_int, c_int); 7] = [
    (SIGSYS, 148),
    (SIGBUS, 149),
    (SIGSEGV, 150),
    (SIGXFSZ, 151),
    (SIGXCPU, 154),
    (SIGHUP, 156),
    (SIGILL, 157),
];

/// Where `siginfo_t` holds the number of a refused call, in `int`s.
const SYSTEM_CALL: usize = 6;

pub fn catch_all() -> Result<(), HostError> {
    FATAL.into_iter().try_for_each(|(signal, _)| catch(signal))
}

pub fn catch(signal: c_int) -> Result<(), HostError> {
    // SAFETY: zero is valid for the structure, and the handler makes only calls that are safe there.
    let failed = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = die as extern "C" fn(_, _, _) as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(signal, &action, ptr::null_mut()) < 0
    };
    if failed { Err(io::Error::last_os_error()).to("handle signals") } else { Ok(()) }
}

extern "C" fn die(signal: c_int, details: *mut siginfo_t, _: *mut c_void) {
    let mut line = io::Cursor::new([0; 96]);
    // The line always fits.
    let _ = if signal == SIGSYS {
        // SAFETY: the kernel passes a whole `siginfo_t`.
        let call = unsafe { details.cast::<c_int>().add(SYSTEM_CALL).read() };
        writeln!(line, "quickmatch-vmm: system call {call} is outside the seccomp filter")
    } else {
        writeln!(line, "quickmatch-vmm: ended by signal {signal}")
    };
    let _ = rustix::io::write(rustix::stdio::stderr(), &line.get_ref()[..line.position() as usize]);
    exit_now(FATAL.into_iter().find(|it| it.0 == signal).map_or(1, |it| it.1));
}

/// Ends the process from any thread, whatever the others hold.
pub fn exit_now(status: c_int) -> ! {
    // SAFETY: it runs no code of this process.
    unsafe { libc::_exit(status) }
}

/// With one heap, the allocator never opens files under `/proc` and `/sys` to manage others.
pub fn use_one_heap() {
    // SAFETY: this changes only how later allocations are placed.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}
