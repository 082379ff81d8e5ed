//! One end of a connection that is two queues.

use alloc::collections::VecDeque;
use alloc::rc::Rc;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{POLLERR, POLLHUP, POLLRDHUP};

use super::flows::Link;
use super::{Conduit, Rights};
use crate::file::{READABLE, Reader, WRITABLE, Writer, queue};
use crate::transfer::{Sink, Source};
use crate::wait::Waiters;
use crate::{Errno, Result};

/// Files in passing, each batch under the position of the byte that it goes with.
type Parcels = Rc<RefCell<VecDeque<(u64, Rights)>>>;

/// The most batches of files in passing in one direction.
const MAX_PARCELS: usize = 256;

pub struct Stream {
    pub incoming: Reader,
    pub outgoing: Writer,
    is_tcp: bool,
    /// Those that come in, and those that go out.
    parcels: [Parcels; 2],
    /// Whether something has been written since the peer closed.
    is_reset: Cell<bool>,
    /// Present if the peer is outside the guest.
    pub link: Option<Rc<Link>>,
}

impl Stream {
    /// The bytes in flight in each direction.
    pub const CAPACITY: usize = 208 * 1024;

    /// Both ends of a connection, from the waiters of each.
    pub fn pair(a: &Rc<Waiters>, b: &Rc<Waiters>, is_tcp: bool) -> (Self, Self) {
        let (a_in, b_out) = queue(Self::CAPACITY, a.clone(), b.clone());
        let (b_in, a_out) = queue(Self::CAPACITY, b.clone(), a.clone());
        let [to_a, to_b]: [Parcels; 2] = Default::default();
        let end = |incoming, outgoing, parcels| Self {
            incoming,
            outgoing,
            is_tcp,
            parcels,
            is_reset: Cell::new(false),
            link: None,
        };
        (end(a_in, a_out, [to_a.clone(), to_b.clone()]), end(b_in, b_out, [to_b, to_a]))
    }
}

impl Conduit for Stream {
    fn is_connecting(&self) -> bool {
        self.link.as_ref().is_some_and(|link| link.is_connecting.get())
    }

    fn is_up(&self) -> bool {
        self.link.as_ref().is_none_or(|link| link.is_up.get())
    }

    fn take_error(&self) -> Option<Errno> {
        self.link.as_ref()?.error.take()
    }

    fn shutdown(&self, reading: bool, writing: bool) {
        reading.then(|| self.incoming.close());
        writing.then(|| self.outgoing.close());
    }

    fn unread(&self) -> usize {
        self.incoming.len()
    }

    fn receive(&self, to: &mut dyn Sink, peek: bool) -> Result<Rights> {
        if self.incoming.len() == 0 {
            self.take_error().map_or(Ok(()), Err)?;
        }
        if peek {
            return self.incoming.peek(to).and(Ok(Rights::new()));
        }
        self.incoming.read(to)?;
        let mut parcels = self.parcels[0].borrow_mut();
        let arrived = parcels.partition_point(|&(position, _)| position < self.incoming.position());
        Ok(parcels.drain(..arrived).flat_map(|(_, rights)| rights).collect())
    }

    fn send(&self, from: &mut dyn Source, rights: Rights) -> Result<()> {
        self.take_error().map_or(Ok(()), Err)?;
        if self.is_connecting() {
            return Err(Errno::EAGAIN);
        }
        // TCP learns that its peer has gone only from the answer to a write, so that one succeeds.
        let is_unheard =
            self.outgoing.is_closed() && !self.outgoing.has_finished() && self.link.is_none();
        if is_unheard && self.is_tcp && !self.is_reset.replace(true) {
            from.skip(from.left().min(Self::CAPACITY));
            return Ok(());
        }
        let (mut parcels, position) = (self.parcels[1].borrow_mut(), self.outgoing.position());
        if !rights.is_empty() && parcels.len() == MAX_PARCELS {
            return Err(Errno::ETOOMANYREFS);
        }
        let result = self.outgoing.write(from);
        if !rights.is_empty() && self.outgoing.position() > position {
            parcels.push_back((position, rights));
        }
        result
    }

    fn readiness(&self) -> u32 {
        if self.is_connecting() {
            return 0;
        }
        let bits = |on, bits| if on { bits } else { 0 };
        let ended = self.incoming.is_closed();
        // TCP cannot tell a peer that has closed from one that has only stopped writing.
        let hung_up = match (self.is_tcp, &self.link) {
            (true, None) => self.outgoing.has_finished() || self.is_reset.get(),
            _ => self.outgoing.is_closed(),
        };
        bits(self.incoming.len() > 0 || ended, READABLE)
            | bits(self.outgoing.has_room() || self.outgoing.is_closed(), WRITABLE)
            | bits(ended, POLLRDHUP)
            | bits(ended && hung_up, POLLHUP)
            | bits(self.link.as_ref().is_some_and(|link| link.error.get().is_some()), POLLERR)
    }
}
