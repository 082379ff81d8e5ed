//! Descriptors that Tokio watches.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use quickmatch_protocol::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// What owns one descriptor for all its life.
pub trait Owner: AsRawFd {}

impl Owner for OwnedFd {}
impl Owner for Socket {}

pub fn watch<T: Owner>(owner: T, interest: Interest) -> io::Result<AsyncFd<T>> {
    // SAFETY: an owner keeps its descriptor open, and the same, until it is dropped.
    Ok(unsafe { AsyncFd::register_with_interest(owner, interest) }?)
}
