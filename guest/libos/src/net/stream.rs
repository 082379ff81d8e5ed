//! One end of a connection.

use alloc::rc::Rc;

use linux_raw_sys::general::{POLLHUP, POLLRDHUP};

use super::Address;
use crate::file::{READABLE, Reader, WRITABLE, Writer, queue};
use crate::wait::Waiters;

pub struct Stream {
    pub incoming: Reader,
    pub outgoing: Writer,
    pub local: Address,
    pub peer: Address,
}

impl Stream {
    /// The bytes in flight in each direction.
    pub const CAPACITY: usize = 208 * 1024;

    /// Both ends of a connection, from the address and the waiters of each.
    pub fn pair(a: (Address, &Rc<Waiters>), b: (Address, &Rc<Waiters>)) -> (Self, Self) {
        let (a_in, b_out) = queue(Self::CAPACITY, a.1.clone(), b.1.clone());
        let (b_in, a_out) = queue(Self::CAPACITY, b.1.clone(), a.1.clone());
        (
            Self { incoming: a_in, outgoing: a_out, local: a.0, peer: b.0 },
            Self { incoming: b_in, outgoing: b_out, local: b.0, peer: a.0 },
        )
    }

    pub fn readiness(&self) -> u32 {
        let bits = |on, bits| if on { bits } else { 0 };
        let ended = self.incoming.is_closed();
        // TCP cannot tell a peer that has closed from one that has only stopped writing.
        let hung_up = match self.local {
            Address::Inet(_) => self.outgoing.has_finished(),
            Address::Unix => self.outgoing.is_closed(),
        };
        bits(self.incoming.len() > 0 || ended, READABLE)
            | bits(self.outgoing.has_room() || self.outgoing.is_closed(), WRITABLE)
            | bits(ended, POLLRDHUP)
            | bits(ended && hung_up, POLLHUP)
    }
}
