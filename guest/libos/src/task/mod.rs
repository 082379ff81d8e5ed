//! Processes and threads: loading, scheduling, futexes and signals.

mod delivery;
mod elf;
mod futex;
mod load;
mod process;
mod scheduler;
pub mod signal;
mod thread;

use futex::Futexes;
pub use load::{STACK_SIZE, load};
pub use process::{Alarm, Process};
pub use scheduler::Scheduler;
pub use thread::{Progress, Thread};
