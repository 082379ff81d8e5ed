//! Write network functions for byways.
//!
//! A function opens its [`Byway`], and gives a [`Verdict`] on each [`Packet`]. It trusts the
//! gateway. The checks of rights here only give clear errors: the gateway makes its own.
//! `docs/network-functions.md` says how to build and add one.
//!
//! ```no_run
//! use quickmatch_byway::{Byway, Verdict};
//!
//! Byway::open()?.run(|packet, _| {
//!     Ok(if packet.payload().starts_with(b"DELETE ") { Verdict::Drop } else { Verdict::Pass })
//! })?;
//! # Ok::<(), quickmatch_byway::Error>(())
//! ```

mod build;
mod byway;
mod error;
#[doc(hidden)]
pub mod layout;
mod outbox;
mod packet;
mod rights;
#[expect(unsafe_code)]
mod shared;
#[cfg(test)]
mod tests;

pub use byway::{Byway, Function, Verdict, record};
pub use error::Error;
pub use layout::{MAX_PACKET, MAX_RECORD};
pub use outbox::Outbox;
pub use packet::{Direction, Packet, Protocol, Tcp};
pub use rights::{Right, Rights};
