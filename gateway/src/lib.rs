//! The host's end of a guest's [flows](quickmatch_abi::flow), on the host's own sockets.
//!
//! This crate owns where a guest may connect, and what its connections may cost the host. It
//! trusts the operator's [`Egress`] and nothing else: guests and their peers are hostile. It knows
//! nothing of VMs, of channels or of Lambda.
//!
//! | Module | Does |
//! |---|---|
//! | `gateway` | Keeps one guest's flows, and holds it to the protocol |
//! | `link` | Turns the packets of a guest that has a network card into flows |
//! | `policy`, `rule` | Decide where a flow may go |
//! | `tcp`, `udp` | Move one flow's bytes, in a task of its own |

mod gateway;
mod link;
mod news;
mod policy;
mod rule;
mod tcp;
mod udp;

pub use gateway::{Gateway, Held, Violation};
pub use link::Link;
pub use policy::{Denial, Egress, Policy, Service, SharedEgress};
pub use rule::{Rule, RuleError};

/// Property tests are seeded, so that a failure repeats.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
