//! Frames to and from the host.

use alloc::format;
use alloc::vec::Vec;
use core::fmt;

use quickmatch_abi::frame::{self, Stream, ToGuest, ToHost};

use crate::machine::Machine;

#[derive(Clone, Copy)]
pub struct Host(pub &'static dyn Machine);

/// One whole frame from the host.
pub struct Received(Vec<u8>);

impl Received {
    pub fn message(&self) -> ToGuest<'_> {
        let (message, _) = frame::decode(&self.0).ok().flatten().expect("the host's frames decode");
        message
    }
}

impl Host {
    pub fn send(self, message: &ToHost) {
        frame::write(message, |bytes| self.0.send(bytes)).expect("the guest's frames fit");
    }

    /// Writes a line to the function's log.
    pub fn log(self, line: fmt::Arguments) {
        self.send(&ToHost::Output(Stream::Kernel, format!("{line}\n").as_bytes()));
    }

    /// Waits for the next frame. The host sends one, and then awaits the guest's answer.
    pub fn receive(self) -> Received {
        let mut bytes = Vec::new();
        loop {
            match frame::size(&bytes).expect("the host's frames fit") {
                Some(size) if bytes.len() >= size => return Received(bytes),
                Some(size) => bytes.reserve_exact(size - bytes.len()),
                None => {}
            }
            if self.0.receive(&mut bytes) == 0 {
                self.0.wait(None);
            }
        }
    }
}
