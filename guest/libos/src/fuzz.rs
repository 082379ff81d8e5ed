//! Entry points for fuzzing. Each panics if the input breaks a promise, and has valid samples.

use alloc::rc::Rc;

pub use crate::fs::fuzz::*;
use crate::kernel::Kernel;
pub use crate::lambda::fuzz::*;
pub use crate::net::fuzz::*;
pub use crate::shm::fuzz::*;
use crate::simulator::{STORED_IMAGE, Simulator};
pub use crate::task::fuzz::*;

std::thread_local! {
    static MACHINE: &'static Simulator = Simulator::peers(STORED_IMAGE)[0];
}

/// Runs `check` on a new kernel, which must then give back all that it took.
pub(crate) fn with_kernel(
    check: impl FnOnce(&'static Simulator, &Kernel) -> Option<()>,
) -> Option<()> {
    let machine = MACHINE.with(|machine| *machine);
    machine.reset();
    let kernel = machine.boot();
    let physical = kernel.physical.clone();
    let accepted = check(machine, &kernel);
    drop(kernel);
    assert_eq!((physical.free_frames(), Rc::strong_count(&physical)), (physical.total_frames(), 1));
    accepted
}
