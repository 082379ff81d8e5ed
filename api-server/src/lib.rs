//! Lambda's API, and the life cycle of instances.
//!
//! This crate owns what functions exist, who may call them, and which instance serves each call.
//! It trusts its data folder and its cluster, and nothing else: callers and guests are hostile. Outside `microvm`
//! and `vms` it knows nothing of KVM, and runs functions only through a [`backend::Backend`].
//!
//! An invocation passes through these modules in turn:
//!
//! | Module | Does |
//! |---|---|
//! | `listener` | Accepts the connection |
//! | `http` | Finds its sender among the `tenants`, and checks it |
//! | `catalog` | Finds the function, in this node's copy of the `store` |
//! | `deployment` | Gives its template, which the `preparer` makes if there is none |
//! | `instances` | Leases an instance, as the `scheduler` decides |
//! | `invoke` | Enforces concurrency and the timeout, writes the `journal`, and gives the instance back |
//! | [`channel`] | Talks to the guest |
//!
//! An asynchronous one waits among the `events` first. Functions reach each other through `shm`,
//! and strangers reach them through `doors`, or through `packets` and its `byways`.
//! In a `cluster`, `invoke` may pass the call to another node.
//!
//! VMs that are not functions are in `vms`. The pages of all `templates` are kept by `snapshotd`.

mod account;
mod activity;
pub mod backend;
mod byways;
mod catalog;
pub mod channel;
mod cluster;
mod code;
mod config;
mod data_dir;
mod database;
mod deployment;
mod doors;
mod error;
mod events;
mod failure;
mod footprint;
mod function;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod http;
mod inflow;
mod instances;
mod invoke;
mod journal;
mod keepalive;
mod layers;
mod links;
mod listener;
mod log;
pub mod microvm;
mod network;
mod node;
mod packets;
mod preparer;
mod registries;
mod roles;
mod scheduler;
mod server;
mod shm;
mod standby;
mod store;
mod survey;
mod templates;
mod tenants;
mod tls;
mod versioned;
mod vms;

pub use account::REGION;
pub use cluster::ClusterSettings;
pub use config::Config;
pub use data_dir::{Access, Presence};
pub use packets::PacketSettings;
pub use registries::Registry;
pub use roles::Role;
pub use server::Server;
pub use store::etcd::EtcdSettings;
pub use tls::Tls;

/// Property tests are seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
