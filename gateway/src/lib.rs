//! Every connection that leaves a guest's domain or its node.
//!
//! This crate owns where a guest may connect, and what its connections may cost the host. It
//! trusts the operator's [`Egress`] and nothing else: guests and their peers are hostile. It knows
//! nothing of VMs, of channels or of Lambda.
//!
//! A guest's [flows](quickmatch_abi::flow) end on the host's own sockets, in the server. Its
//! connections in shared memory go on through a [`worker`]. Strangers may also come by way of
//! [`packets`], past the host's TCP.
//!
//! | Module | Does |
//! |---|---|
//! | `gateway` | Keeps one guest's flows, and holds it to the protocol |
//! | `link` | Turns the packets of a guest that has a network card into flows |
//! | `engine` | Drives smoltcp, for a link and for the packet path |
//! | `policy`, `rule` | Decide where a flow may go |
//! | `tcp`, `udp` | Move one flow's bytes, in a task of its own |
//! | `supervisor` | Keeps a worker running, and gives it its `orders` |

mod engine;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod gateway;
mod link;
mod news;
mod orders;
pub mod packets;
mod policy;
mod rule;
mod seccomp;
#[expect(unsafe_code)]
mod span;
mod supervisor;
mod tcp;
mod udp;
#[expect(unsafe_code)]
mod watched;
pub mod worker;

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

pub use gateway::{Gateway, Held, Violation};
pub use link::Link;
pub use orders::{Counts, Keys};
pub use policy::{Denial, Egress, Policy, Service, SharedEgress};
pub use rule::{Rule, RuleError};
pub use supervisor::{Job, Process, Status, Supervisor};

/// Runs `quickmatch-gateway`, whose standard input is a socket from the server.
pub fn main() -> ExitCode {
    let control = || io::stdin().as_fd().try_clone_to_owned().map(Into::into);
    let mut arguments = std::env::args_os().skip(1);
    let (outcome, hint) = match arguments.next().as_ref().and_then(|it| it.to_str()) {
        Some(packets::FUNCTION) => (
            packets::cell::enter(arguments).map(drop),
            "A network function must be a statically linked program for x86-64",
        ),
        role => (
            control().and_then(|control| match role {
                Some(packets::PATH) => packets::path::run(control),
                role => worker::run(control, role == Some(worker::PLAIN)),
            }),
            "It is for `quickmatch serve` to run",
        ),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("quickmatch-gateway: {error}. {hint}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// Property tests are seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
