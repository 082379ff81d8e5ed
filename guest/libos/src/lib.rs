//! The guest's operating system, as a library: Linux's system calls for a function's processes.
//!
//! It owns memory maps, files, sockets, threads, signals and the Runtime API. It reaches the CPU
//! and the host only through [`Machine`], so it has no `unsafe` and its tests run on the host.
//! It trusts the host, and no argument of a system call.
//!
//! There is one stack. A call that cannot finish subscribes to what it needs and returns; it is
//! made again, from the thread's saved registers, when the thread is woken.

#![cfg_attr(not(any(test, feature = "fuzz")), no_std)]
#![forbid(unsafe_code)]

extern crate alloc;

mod clock;
mod entropy;
mod executive;
mod file;
mod fs;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod go;
mod host;
mod kernel;
mod lambda;
pub mod machine;
mod memory;
mod net;
mod proc;
mod shm;
#[cfg(any(test, feature = "fuzz"))]
mod simulator;
mod syscall;
mod task;
mod ticks;
mod transfer;
mod wait;

pub use executive::run;
pub use memory::{Finding, inspect};
use syscalls::Errno;

type Result<T, E = Errno> = core::result::Result<T, E>;

/// The user and group that the program runs as, which are Lambda's.
const UID: u32 = 993;
const GID: u32 = 990;
