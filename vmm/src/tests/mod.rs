//! Tests on real KVM. Each VMM runs on a thread of its own, behind a real control socket.

mod boot;
mod clones;
mod devices;
mod diffs;
mod fixtures;
mod general;
mod harness;
mod pauses;
mod puppet;
mod rings;
mod virtio;
mod vsock;

use proptest::test_runner::{Config, RngSeed};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
