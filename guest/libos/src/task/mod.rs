//! Processes and threads: loading, scheduling, futexes, timers and signals.

mod delivery;
mod elf;
mod family;
mod futex;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod load;
mod process;
mod scheduler;
pub mod signal;
#[cfg(test)]
mod tests;
mod thread;
mod timer;

#[cfg(test)]
pub use delivery::MIN_SIGNAL_STACK;
pub use futex::Futexes;
pub use load::{Command, Loaded, MAX_STRINGS, Program, STACK_SIZE};
pub use process::{Change, Heritage, INIT, Process, Processes};
pub use scheduler::Scheduler;
pub use thread::{Progress, Thread};
pub use timer::{Setting, Timer, Timers};
