//! Connections and regions, which are shared with the other guests of the domain.
//!
//! | Module | Does |
//! |---|---|
//! | `exchange` | Asks the host for both, and watches every connection for news |
//! | `connection` | Carries a socket's bytes |
//! | `messages` | Passes buffers and regions on the same rings |
//! | `regions` | Places regions, and lends them to the program |
//! | `sidecar` | Runs the function's handlers on each message |
//! | `pace` | Decides when to poll, and when to ring |
//! | `names` | Gives each function an address |
//! | `device` | Drives the ivshmem device |

mod connection;
mod device;
mod exchange;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod messages;
mod names;
mod pace;
mod regions;
mod sidecar;
#[cfg(test)]
mod tests;

pub use connection::Connection;
pub use exchange::Exchange;
pub use messages::Message;
pub use sidecar::Watch;
