//! Signals that take a vCPU's thread out of the guest, so that it needs no other thread to watch
//! its sockets or its clock. A handler leaves a flag and sets `immediate_exit`, so a signal that
//! lands just before `KVM_RUN` is not lost.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::thread::JoinHandleExt;
use std::ptr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8};
use std::thread::JoinHandle;
use std::time::Duration;

use kvm_bindings::kvm_run;
use kvm_ioctls::VcpuFd;
use libc::{SIGALRM, SIGIO, c_int};
use vm_memory::{FileOffset, MmapRegion};

use crate::host::{Attempt, HostError};

// With constant values and no destructors, these are safe to reach from a handler.
thread_local! {
    static IMMEDIATE_EXIT: AtomicPtr<u8> = const { AtomicPtr::new(ptr::null_mut()) };
    static IO: AtomicBool = const { AtomicBool::new(false) };
    static ALARM: AtomicBool = const { AtomicBool::new(false) };
}

extern "C" fn on_signal(signal: c_int) {
    (if signal == SIGIO { &IO } else { &ALARM }).with(|flag| flag.store(true, SeqCst));
    set_immediate_exit(1);
}

fn set_immediate_exit(value: u8) {
    let byte = IMMEDIATE_EXIT.with(|byte| byte.load(SeqCst));
    if !byte.is_null() {
        // SAFETY: the pointer is set only while a `Kicks` lives, which keeps the byte mapped.
        unsafe { byte.write_volatile(value) };
    }
}

/// A vCPU's `immediate_exit`, in a mapping of its own so that any thread can hold it.
pub struct ExitFlag(MmapRegion);

impl ExitFlag {
    pub(super) fn new(vcpu: &VcpuFd) -> Result<Self, HostError> {
        // SAFETY: `vcpu` keeps its descriptor open.
        let fd = unsafe { BorrowedFd::borrow_raw(vcpu.as_raw_fd()) };
        let map =
            |fd| MmapRegion::from_file(FileOffset::new(File::from(fd), 0), size_of::<kvm_run>());
        let page = fd.try_clone_to_owned().and_then(|fd| map(fd).map_err(io::Error::other));
        handle_signals().and(page).map(Self).to("prepare to interrupt a vCPU")
    }

    fn byte(&self) -> &AtomicU8 {
        // SAFETY: the byte lies in the mapping, and KVM only reads it.
        unsafe { AtomicU8::from_ptr(self.0.as_ptr().add(offset_of!(kvm_run, immediate_exit))) }
    }

    /// Ends the run that `thread` is in, or else its next one.
    pub fn raise(&self, thread: &JoinHandle<()>) {
        self.byte().store(1, SeqCst);
        // SAFETY: a thread that has not been joined can be named, even after it has ended.
        unsafe { libc::pthread_kill(thread.as_pthread_t(), SIGIO) };
    }

    pub fn lower(&self) {
        self.byte().store(0, SeqCst);
    }
}

/// Threads that this one starts are reached too.
fn handle_signals() -> io::Result<()> {
    // SAFETY: zero is valid for the structure, and the handler touches only atomics and one
    // mapped byte.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_signal as extern "C" fn(c_int) as usize;
        action.sa_flags = libc::SA_RESTART;
        for signal in [SIGIO, SIGALRM] {
            libc::sigaddset(&mut action.sa_mask, signal);
            check(libc::sigaction(signal, &action, ptr::null_mut()))?;
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &action.sa_mask, ptr::null_mut());
    }
    Ok(())
}

/// Why the thread was kicked.
#[derive(Clone, Copy, Debug)]
pub struct Kicked {
    /// A watched socket changed.
    pub io: bool,
    /// The alarm rang.
    pub alarm: bool,
}

/// The signals of the thread that made it.
pub struct Kicks {
    timer: libc::timer_t,
    armed: bool,
    _flag: ExitFlag,
}

impl Kicks {
    /// Makes signals to this thread raise `flag`.
    pub fn new(flag: ExitFlag) -> Result<Self, HostError> {
        let mut timer = ptr::null_mut();
        // SAFETY: zero is valid for the structure, and each pointer is to a live local.
        unsafe {
            let mut event: libc::sigevent = std::mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_notify_thread_id = libc::gettid();
            event.sigev_signo = SIGALRM;
            check(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer))
                .to("create a timer")?;
        }
        IMMEDIATE_EXIT.with(|byte| byte.store(flag.byte().as_ptr(), SeqCst));
        Ok(Self { timer, armed: false, _flag: flag })
    }

    /// Makes `socket` non-blocking, and has it kick this thread when it gains input or room.
    pub fn watch(socket: impl AsFd) -> io::Result<()> {
        const F_SETOWN_EX: c_int = 15;
        const F_OWNER_TID: c_int = 0;
        let fd = socket.as_fd().as_raw_fd();
        // SAFETY: the descriptor is open, and the array has the layout of `f_owner_ex`.
        unsafe {
            check(libc::fcntl(fd, F_SETOWN_EX, &[F_OWNER_TID, libc::gettid()]))?;
            check(libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK | libc::O_ASYNC))
        }
    }

    /// Sees that the alarm rings once within `delay`. It is never cancelled: a busy guest costs one
    /// call in each `delay` and not two in each invocation, and a parked one a last wake-up.
    pub fn ring_within(&mut self, delay: Duration) -> Result<(), HostError> {
        if !self.armed {
            let time = |time: Duration| libc::timespec {
                tv_sec: time.as_secs() as i64,
                tv_nsec: time.subsec_nanos().into(),
            };
            let once =
                libc::itimerspec { it_interval: time(Duration::ZERO), it_value: time(delay) };
            // SAFETY: the timer lives until `drop`.
            check(unsafe { libc::timer_settime(self.timer, 0, &once, ptr::null_mut()) })
                .to("set a timer")?;
            self.armed = true;
        }
        Ok(())
    }

    /// What has happened since the last call. Any later signal will stop the next run.
    pub fn take(&mut self) -> Kicked {
        set_immediate_exit(0);
        let [io, alarm] = [&IO, &ALARM].map(|flag| flag.with(|flag| flag.swap(false, SeqCst)));
        self.armed &= !alarm;
        Kicked { io, alarm }
    }
}

impl Drop for Kicks {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.with(|byte| byte.store(ptr::null_mut(), SeqCst));
        // SAFETY: the timer was made by `new`, and is deleted only here.
        unsafe { libc::timer_delete(self.timer) };
    }
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
