//! Processes and threads: loading, scheduling, futexes, timers and signals.

mod delivery;
mod elf;
mod family;
mod futex;
mod load;
mod process;
mod scheduler;
pub mod signal;
mod thread;
mod timer;

pub use futex::Futexes;
pub use load::{Command, Loaded, MAX_STRINGS, Program, STACK_SIZE};
pub use process::{Change, Heritage, INIT, Process, Processes};
pub use scheduler::Scheduler;
pub use thread::{Progress, Thread};
pub use timer::{Setting, Timer, Timers};
