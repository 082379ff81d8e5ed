//! Frames to and from the host.

use alloc::format;
use alloc::vec::Vec;
use core::fmt;

use quickmatch_abi::frame::{self, Stream, ToGuest, ToHost};

use crate::machine::Machine;

/// An emptied inbox keeps a buffer up to this size.
const KEPT_BUFFER: usize = 16 * 1024;

#[derive(Clone, Copy)]
pub struct Host(pub &'static dyn Machine);

impl Host {
    pub fn send(self, message: &ToHost) {
        frame::write(message, |bytes| self.0.send(bytes)).expect("the guest's frames fit");
    }

    /// Has the host take what has been sent, which otherwise waits until the guest does.
    pub fn flush(self) {
        self.0.wait(Some(0));
    }

    /// Writes a line to the function's log.
    pub fn log(self, line: fmt::Arguments) {
        self.send(&ToHost::Output(Stream::Kernel, format!("{line}\n").as_bytes()));
    }
}

/// What the host has sent.
#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    /// How many of them are frames that have been given out.
    taken: usize,
}

impl Inbox {
    /// The next frame, if all of it has arrived.
    pub fn poll(&mut self, machine: &dyn Machine) -> Option<ToGuest<'_>> {
        loop {
            let size = frame::size(&self.bytes[self.taken..]).expect("the host's frames fit");
            if size.is_some_and(|size| self.bytes.len() - self.taken >= size) {
                break;
            }
            self.compact();
            self.bytes.reserve_exact(size.map_or(0, |size| size - self.bytes.len()));
            if machine.receive(&mut self.bytes) == 0 {
                return None;
            }
        }
        let decoded = frame::decode(&self.bytes[self.taken..]).ok().flatten();
        let (message, size) = decoded.expect("the host's frames decode");
        self.taken += size;
        Some(message)
    }

    /// Frees the frames that have been given out.
    fn compact(&mut self) {
        if self.taken > 0 {
            self.bytes.drain(..core::mem::take(&mut self.taken));
            self.bytes.shrink_to(KEPT_BUFFER);
        }
    }
}
