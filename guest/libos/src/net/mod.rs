//! Sockets. There is no TCP/IP stack: within the guest a connection is two queues, and one that
//! leaves it is a flow, which the host turns into a connection of its own. One to another function is
//! in shared memory.

mod address;
mod conduit;
mod datagram;
mod flows;
mod functions;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod interfaces;
mod namespace;
mod netlink;
mod rights;
mod socket;
mod stream;
#[cfg(test)]
mod tests;

pub use address::Address;
pub use conduit::Conduit;
pub use flows::Flows;
pub use interfaces::Interface;
pub use namespace::Network;
pub use rights::{Right, Rights};
pub use socket::{Ancillary, Family, Received, Socket, Style};
