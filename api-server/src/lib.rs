//! Lambda's API, and the life cycle of instances.
//!
//! This crate owns what functions exist, who may call them, and which instance serves each call.
//! It trusts its data folder and nothing else: callers and guests are hostile. Outside `microvm`
//! and `vms` it knows nothing of KVM, and runs functions only through a [`backend::Backend`].
//!
//! An invocation passes through these modules in turn:
//!
//! | Module | Does |
//! |---|---|
//! | `server` | Accepts the connection |
//! | `http` | Authenticates the request and checks it |
//! | `catalog` | Finds the function, in this node's copy of the `store` |
//! | `deployment` | Gives its template, which the `preparer` makes if there is none |
//! | `instances` | Leases an instance, as the `scheduler` decides |
//! | `invoke` | Enforces the timeout, and gives the instance back |
//! | [`channel`] | Talks to the guest |
//!
//! VMs that are not functions are in `vms`. The pages of all `templates` are kept by `snapshotd`.

mod account;
pub mod backend;
mod catalog;
pub mod channel;
mod code;
mod data_dir;
mod deployment;
mod error;
mod failure;
mod function;
mod http;
mod inflow;
mod instances;
mod invoke;
mod log;
pub mod microvm;
mod node;
mod preparer;
mod scheduler;
mod server;
mod store;
mod templates;
mod versioned;
mod vms;

pub use data_dir::{Access, Presence};
pub use server::{Config, Server};

/// Property tests are seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
