//! What a connected stream socket needs of whatever carries its bytes.

use core::any::Any;

use super::Rights;
use crate::transfer::{Sink, Source};
use crate::{Errno, Result};

/// No method blocks, and the socket's waiters hear of every change.
pub trait Conduit: Any {
    fn is_connecting(&self) -> bool;
    /// Whether it has a peer to name.
    fn is_up(&self) -> bool;
    /// Why the connection failed. It is told once.
    fn take_error(&self) -> Option<Errno>;
    fn receive(&self, to: &mut dyn Sink, peek: bool) -> Result<Rights>;
    fn send(&self, from: &mut dyn Source, rights: Rights) -> Result<()>;
    fn shutdown(&self, reading: bool, writing: bool);
    fn readiness(&self) -> u32;
    fn unread(&self) -> usize;
}
