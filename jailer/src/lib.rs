//! Jails: what stands between a VMM that its guest has taken over, and the host.
//!
//! This crate owns namespaces, cgroups, roots and uids. It trusts its caller, and never the
//! program in a jail. It must not know what that program does.
//!
//! [`main`] makes one jail as Firecracker's jailer would, for whoever drives a VMM themselves. A
//! [`Pool`] keeps stricter ones for the platform, and reuses them.

mod attempt;
mod command;
mod hierarchy;
mod pagemap;
mod pool;
#[allow(unsafe_code)]
mod process;

pub use crate::command::main;
pub use crate::pagemap::pagemap;
pub use crate::pool::{Inmate, Jail, Limits, Pool, Program};

/// Property tests are seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(4),
        failure_persistence: None,
        ..Default::default()
    }
}
