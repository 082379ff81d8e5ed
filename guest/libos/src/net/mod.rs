//! Stream sockets within the guest. There is no TCP/IP stack: a connection is two queues.

mod address;
mod loopback;
mod socket;
mod stream;

pub use address::Address;
pub use loopback::Loopback;
pub use socket::{Family, Socket};
