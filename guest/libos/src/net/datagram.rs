//! Sockets that keep the bounds of messages: UDP, and Unix datagrams and packets.

use alloc::collections::VecDeque;
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{POLLERR, POLLHUP};
use quickmatch_abi::flow::RESOLVER;

use super::namespace::{Binding, facing, is_local};
use super::{Address, Ancillary, Family, Received, Socket, Style, netlink};
use crate::file::{READABLE, WRITABLE};
use crate::transfer::{Sink, Source};
use crate::wait::Waiters;
use crate::{Errno, Result};

/// The largest UDP payload.
const MAX_UDP: usize = 65_507;

/// What a datagram is charged beyond its bytes, so that empty ones fill an inbox too.
const OVERHEAD: usize = 256;

pub(super) struct Datagram {
    pub from: Address,
    pub bytes: Vec<u8>,
    pub ancillary: Ancillary,
}

#[derive(Default)]
pub(super) struct Inbox {
    queue: RefCell<VecDeque<Datagram>>,
    charged: Cell<usize>,
    /// What became of a datagram that the socket sent to its peer.
    pub error: Cell<Option<Errno>>,
    /// Those who wait for room, or for the socket to close.
    pub senders: Waiters,
}

impl Inbox {
    fn is_full(&self) -> bool {
        self.charged.get() >= Socket::CAPACITY
    }

    pub fn next_len(&self) -> usize {
        self.queue.borrow().front().map_or(0, |datagram| datagram.bytes.len())
    }
}

impl Binding {
    /// Queues a datagram, or drops it if there is no room.
    pub fn deliver(&self, datagram: Datagram) {
        if !self.inbox.is_full() {
            self.inbox.charged.update(|charged| charged + datagram.bytes.len() + OVERHEAD);
            self.inbox.queue.borrow_mut().push_back(datagram);
            self.waiters.notify();
        }
    }

    pub fn fail(&self, errno: Errno) {
        self.inbox.error.set(Some(errno));
        self.waiters.notify();
    }
}

/// Where a socket's datagrams go by default.
#[derive(Clone)]
pub(super) struct Peer {
    pub address: Address,
    /// A Unix peer is the socket itself, whatever becomes of its name.
    pub binding: Option<Weak<Binding>>,
}

impl Socket {
    fn peer_binding(&self) -> Option<Weak<Binding>> {
        self.peer.borrow().as_ref()?.binding.clone()
    }

    fn has_lost_peer(&self) -> bool {
        self.style == Style::Packets && self.peer_binding().is_some_and(|it| it.strong_count() == 0)
    }

    /// The socket whose room a write may be waiting for.
    pub(super) fn recipient(&self) -> Option<Rc<Binding>> {
        self.peer_binding().or_else(|| self.last_full.borrow().clone())?.upgrade()
    }

    pub(super) fn send_datagram(
        &self,
        from: &mut dyn Source,
        to: Option<Address>,
        ancillary: Ancillary,
    ) -> Result<()> {
        let peer = to.map(|address| Peer { address, binding: None }).or(self.peer.borrow().clone());
        let kernel = || Peer { address: Address::Netlink(0), binding: None };
        let peer = peer.or_else(|| (self.family == Family::Netlink).then(kernel));
        let (missing, limit) = match self.family {
            Family::Inet | Family::Inet6 => (Errno::EDESTADDRREQ, MAX_UDP),
            Family::Unix | Family::Netlink => (Errno::ENOTCONN, Self::CAPACITY),
        };
        let (peer, own) = (peer.ok_or(missing)?, self.binding()?);
        own.inbox.error.take().map_or(Ok(()), Err)?;
        if from.left() > limit {
            return Err(Errno::EMSGSIZE);
        }
        let mut bytes = alloc::vec![0; from.left()];
        from.peek(&mut bytes)?;
        let datagram = Datagram { from: facing(&own.address, &peer.address), bytes, ancillary };
        let lost = if self.style == Style::Packets { Errno::EPIPE } else { Errno::ECONNREFUSED };
        match (&peer.address, peer.binding) {
            (&Address::Inet(remote), _)
                if remote == RESOLVER.into()
                    && let Some(bytes) = self.network.exchange.names.answer(&datagram.bytes) =>
            {
                own.deliver(Datagram { from: peer.address.clone(), bytes, ..datagram });
            }
            (&Address::Inet(remote), _) if !is_local(remote) => {
                self.network.flows.send_datagram(own, remote, &datagram.bytes)?;
            }
            (Address::Inet(_), _) => {
                match self.network.find(self.style, &facing(&peer.address, &peer.address)) {
                    Ok(recipient) => recipient.deliver(datagram),
                    Err(_) if self.peer.borrow().is_some() => own.fail(lost),
                    Err(_) => {}
                }
            }
            (kernel @ Address::Netlink(0), _) => {
                if let Address::Netlink(port) = own.address
                    && let Some(bytes) = netlink::answer(&datagram.bytes, port)
                {
                    own.deliver(Datagram { from: kernel.clone(), bytes, ..datagram });
                }
            }
            (Address::Netlink(_), _) => return Err(Errno::EPERM),
            (address, binding) => {
                let recipient = match binding {
                    Some(binding) => binding.upgrade().ok_or(lost)?,
                    None => self.network.find(self.style, address)?,
                };
                if recipient.inbox.is_full() {
                    self.last_full.replace(Some(Rc::downgrade(&recipient)));
                    return Err(Errno::EAGAIN);
                }
                recipient.deliver(datagram);
            }
        }
        from.skip(from.left());
        Ok(())
    }

    pub(super) fn receive_datagram(&self, to: &mut dyn Sink, peek: bool) -> Result<Received> {
        let inbox = &self.binding()?.inbox;
        inbox.error.take().map_or(Ok(()), Err)?;
        let mut queue = inbox.queue.borrow_mut();
        let Some(Datagram { from, bytes, .. }) = queue.front() else {
            return if self.has_lost_peer() { Ok(Received::default()) } else { Err(Errno::EAGAIN) };
        };
        let (from, len, kept) = (Some(from.clone()), bytes.len(), bytes.len().min(to.room()));
        to.put(&bytes[..kept])?;
        let taken = queue.pop_front_if(|_| !peek).inspect(|_| {
            inbox.charged.update(|charged| charged - len - OVERHEAD);
            inbox.senders.notify();
        });
        Ok(Received {
            from,
            cut: len - kept,
            ancillary: taken.map(|it| it.ancillary).unwrap_or_default(),
        })
    }

    pub(super) fn datagram_readiness(&self) -> u32 {
        let bits = |on, bits| if on { bits } else { 0 };
        let own =
            self.bound().map(|own| (!own.inbox.queue.borrow().is_empty(), own.inbox.error.get()));
        let (has_data, error) = own.unwrap_or_default();
        let is_blocked =
            self.peer_binding().and_then(|it| it.upgrade()).is_some_and(|it| it.inbox.is_full());
        bits(has_data, READABLE)
            | bits(!is_blocked, WRITABLE)
            | bits(error.is_some(), POLLERR)
            | bits(self.has_lost_peer(), READABLE | POLLHUP)
    }
}
