//! A socket: new, bound, listening or connected.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use core::cell::{Cell, OnceCell, RefCell};
use core::net::{Ipv4Addr, Ipv6Addr};

use linux_raw_sys::general::POLLHUP;
use linux_raw_sys::net::{IPPROTO_IPV6, IPV6_V6ONLY};
use quickmatch_abi::shm::INVOKER;
use quickmatch_abi::shm::sidecar::Direction;

use super::datagram::Peer;
use super::namespace::{Binding, facing, is_local};
use super::stream::Stream;
use super::{Address, Conduit, Network, Rights};
use crate::file::{File, READABLE, WRITABLE};
use crate::fs::{Kind, Metadata};
use crate::shm::Watch;
use crate::transfer::{Sink, Source};
use crate::wait::{Waiters, Waker};
use crate::{Errno, Result};

/// The connections that may wait for `accept`. Nothing retries a refused one, as TCP would, so a
/// listener gets this whatever it asks for.
pub(super) const BACKLOG: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Inet,
    Inet6,
    Unix,
    Netlink,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Style {
    Stream,
    Datagrams,
    /// Datagrams between a pair, which learn of each other's end.
    Packets,
}

/// What travels beside a message's bytes.
#[derive(Clone, Default)]
pub struct Ancillary {
    pub rights: Rights,
    /// The hop limit and the traffic class of a datagram, where its sender chose them.
    pub marks: [Option<i32>; 2],
}

/// What comes with the bytes that are read.
#[derive(Default)]
pub struct Received {
    pub from: Option<Address>,
    /// How much of a datagram did not fit.
    pub cut: usize,
    pub ancillary: Ancillary,
}

/// What a stream socket is connected by.
pub(super) struct Joined {
    pub conduit: Rc<dyn Conduit>,
    pub local: Address,
    pub peer: Address,
    /// Present if the peer is a function.
    pub watch: Option<Watch>,
}

pub struct Socket {
    pub family: Family,
    pub style: Style,
    pub(super) network: Rc<Network>,
    binding: OnceCell<Rc<Binding>>,
    pub(super) joined: OnceCell<Joined>,
    pub(super) peer: RefCell<Option<Peer>>,
    /// The last socket that had no room for a datagram.
    pub(super) last_full: RefCell<Option<Weak<Binding>>>,
    pub(super) waiters: Rc<Waiters>,
    /// Options that tune a network, and so are only remembered, by level and name.
    pub options: RefCell<BTreeMap<(u32, u32), i32>>,
    /// How long a read and a write may block, in nanoseconds.
    pub read_timeout: Cell<Option<u64>>,
    pub write_timeout: Cell<Option<u64>>,
}

impl Socket {
    pub const CAPACITY: usize = Stream::CAPACITY;

    pub fn new(network: &Rc<Network>, family: Family, style: Style) -> Self {
        Self {
            family,
            style,
            network: network.clone(),
            binding: OnceCell::new(),
            joined: OnceCell::new(),
            peer: RefCell::default(),
            last_full: RefCell::default(),
            waiters: Rc::default(),
            options: RefCell::default(),
            read_timeout: Cell::new(None),
            write_timeout: Cell::new(None),
        }
    }

    /// Two Unix sockets that are connected to each other.
    pub fn pair(network: &Rc<Network>, style: Style) -> Result<[Self; 2]> {
        let first = Self::new(network, Family::Unix, style);
        if style == Style::Stream {
            let second = first.join(Address::UNNAMED, Address::UNNAMED);
            return Ok([first, second]);
        }
        let second = Self::new(network, Family::Unix, style);
        for (near, far) in [(&first, &second), (&second, &first)] {
            let binding = Some(Rc::downgrade(far.binding()?));
            near.peer.replace(Some(Peer { address: Address::UNNAMED, binding }));
        }
        Ok([first, second])
    }

    /// Connects this socket to a new one, which it returns.
    fn join(&self, local: Address, remote: Address) -> Self {
        let peer = Self::new(&self.network, self.family, self.style);
        let (near, far) = Stream::pair(&self.waiters, &peer.waiters, self.family != Family::Unix);
        self.carry(near, local.clone(), remote.clone());
        peer.carry(far, remote, local);
        self.waiters.notify();
        peer
    }

    fn carry(&self, stream: Stream, local: Address, peer: Address) {
        self.joined.get_or_init(|| Joined { conduit: Rc::new(stream), local, peer, watch: None });
    }

    fn stream(&self) -> Option<&dyn Conduit> {
        self.joined.get().map(|it| &*it.conduit)
    }

    /// Shows a transfer to the sidecar, if the peer is a function.
    fn pass<T>(&self, way: Direction, transfer: impl FnOnce() -> (usize, Result<T>)) -> Result<T> {
        match self.joined.get().and_then(|it| it.watch.as_ref()) {
            Some(watch) => watch.pass(way, transfer),
            None => transfer().1,
        }
    }

    fn any_address(&self) -> Address {
        match self.family {
            Family::Inet => Address::Inet((Ipv4Addr::UNSPECIFIED, 0).into()),
            Family::Inet6 => Address::Inet((Ipv6Addr::UNSPECIFIED, 0).into()),
            Family::Unix => Address::UNNAMED,
            Family::Netlink => Address::Netlink(0),
        }
    }

    pub fn is_bound(&self) -> bool {
        self.binding.get().is_some() || self.stream().is_some()
    }

    pub fn bind(&self, address: Address) -> Result<()> {
        if self.is_bound() {
            return Err(Errno::EINVAL);
        }
        let v6_only = self
            .options
            .borrow()
            .get(&(IPPROTO_IPV6 as u32, IPV6_V6ONLY))
            .is_some_and(|&on| on != 0);
        let binding = self.network.bind(self.style, address, v6_only, self.waiters.clone())?;
        self.binding.get_or_init(|| binding);
        Ok(())
    }

    pub(super) fn bound(&self) -> Option<&Rc<Binding>> {
        self.binding.get()
    }

    /// Its binding, which is to any free address if it had none.
    pub(super) fn binding(&self) -> Result<&Rc<Binding>> {
        if self.bound().is_none() {
            self.bind(self.any_address())?;
        }
        self.bound().ok_or(Errno::EINVAL)
    }

    pub fn listen(&self) -> Result<()> {
        match (self.style, self.family) {
            (Style::Datagrams | Style::Packets, _) => return Err(Errno::EOPNOTSUPP),
            _ if self.stream().is_some() => return Err(Errno::EINVAL),
            (_, Family::Unix) if !self.is_bound() => return Err(Errno::EINVAL),
            _ => self.binding()?.waiting.borrow_mut().get_or_insert_default(),
        };
        Ok(())
    }

    /// Applies `action` to the queue of a socket that listens.
    fn with_waiting<T>(&self, action: impl FnOnce(&mut VecDeque<Self>) -> T) -> Option<T> {
        self.bound()?.waiting.borrow_mut().as_mut().map(action)
    }

    pub fn is_listening(&self) -> bool {
        self.with_waiting(|_| ()).is_some()
    }

    pub fn accept(&self) -> Result<Self> {
        let accepted =
            self.with_waiting(VecDeque::pop_front).ok_or(Errno::EINVAL)?.ok_or(Errno::EAGAIN)?;
        accepted.options.borrow_mut().clone_from(&self.options.borrow());
        accepted.tune();
        Ok(accepted)
    }

    /// Gives `EINPROGRESS` for a peer outside the guest: see [`Self::connection`].
    pub fn connect(&self, address: Address) -> Result<()> {
        let remote = facing(&address, &address);
        if self.style != Style::Stream {
            let binding =
                (self.family == Family::Unix).then(|| self.network.find(self.style, &remote));
            let binding = binding.transpose()?.as_ref().map(Rc::downgrade);
            self.binding()?;
            self.peer.replace(Some(Peer { address: remote, binding }));
            return Ok(());
        }
        if self.stream().is_some() || self.is_listening() {
            return Err(self.connection().map_or_else(|errno| errno, |()| Errno::EISCONN));
        }
        if let Address::Inet(outside) = remote
            && !is_local(outside)
        {
            let local = facing(&self.binding()?.address, &remote);
            match self.network.exchange.names.name(outside.ip()) {
                Some(function) => self.dial(function, local, outside)?,
                // Only `dial` goes there, so that the sidecar sees every invocation.
                None if outside.ip().to_canonical() == *INVOKER.ip() => {
                    return Err(Errno::EHOSTUNREACH);
                }
                None => {
                    self.carry(self.network.flows.connect(&self.waiters, outside)?, local, remote)
                }
            }
            return Err(Errno::EINPROGRESS);
        }
        let listener = self.network.find(self.style, &remote)?;
        let mut waiting = listener.waiting.borrow_mut();
        let waiting =
            waiting.as_mut().filter(|it| it.len() < BACKLOG).ok_or(Errno::ECONNREFUSED)?;
        let remote = if self.family == Family::Unix { listener.address.clone() } else { remote };
        waiting.push_back(self.join(facing(&self.binding()?.address, &remote), remote));
        listener.waiters.notify();
        Ok(())
    }

    /// How a connection that was in progress has turned out. `EALREADY` means that it still is.
    pub fn connection(&self) -> Result<()> {
        match self.stream() {
            Some(stream) if stream.is_connecting() => Err(Errno::EALREADY),
            _ => self.take_error().map_or(Ok(()), Err),
        }
    }

    pub fn take_error(&self) -> Option<Errno> {
        self.stream().and_then(Conduit::take_error).or_else(|| self.bound()?.inbox.error.take())
    }

    /// Forgets where datagrams go.
    pub fn disconnect(&self) {
        self.peer.take();
    }

    pub fn shutdown(&self, reading: bool, writing: bool) -> Result<()> {
        if reading && self.bound().is_some_and(|binding| binding.waiting.take().is_some()) {
            self.waiters.notify();
            return Ok(());
        }
        self.peer_address()?;
        self.stream().inspect(|stream| stream.shutdown(reading, writing));
        Ok(())
    }

    pub fn local_address(&self) -> Address {
        match (self.joined.get(), self.bound(), &*self.peer.borrow()) {
            (Some(joined), ..) => joined.local.clone(),
            (_, Some(binding), Some(peer)) => facing(&binding.address, &peer.address),
            (_, Some(binding), None) => binding.address.clone(),
            _ => self.any_address(),
        }
    }

    pub fn peer_address(&self) -> Result<Address> {
        let joined = self.joined.get().filter(|it| it.conduit.is_up());
        let peer = || self.peer.borrow().as_ref().map(|peer| peer.address.clone());
        joined.map(|it| it.peer.clone()).or_else(peer).ok_or(Errno::ENOTCONN)
    }

    /// A stream ignores the address `to`.
    pub fn send(
        &self,
        from: &mut dyn Source,
        to: Option<Address>,
        ancillary: Ancillary,
    ) -> Result<()> {
        match (self.style, self.stream(), self.family) {
            (_, Some(stream), _) => self.pass(Direction::Send, || {
                let (before, sent) = (from.left(), stream.send(from, ancillary.rights));
                (before - from.left(), sent)
            }),
            (Style::Stream, None, Family::Inet | Family::Inet6) => Err(Errno::EPIPE),
            (Style::Stream, None, Family::Unix) => Err(Errno::ENOTCONN),
            _ => self.send_datagram(from, to, ancillary),
        }
    }

    pub fn receive(&self, to: &mut dyn Sink, peek: bool) -> Result<Received> {
        if self.style != Style::Stream {
            return self.receive_datagram(to, peek);
        }
        let stream = self.stream().ok_or(Errno::ENOTCONN)?;
        let rights = self.pass(Direction::Receive, || {
            let (before, rights) = (to.room(), stream.receive(to, peek));
            (if peek { 0 } else { before - to.room() }, rights)
        })?;
        Ok(Received { ancillary: Ancillary { rights, marks: [None; 2] }, ..Received::default() })
    }
}

impl File for Socket {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        self.receive(to, false).map(drop)
    }

    fn write(&self, from: &mut dyn Source) -> Result<()> {
        self.send(from, None, Ancillary::default())
    }

    fn readiness(&self) -> u32 {
        match (self.joined.get(), self.with_waiting(|waiting| waiting.len())) {
            _ if self.style != Style::Stream => self.datagram_readiness(),
            (Some(Joined { conduit, watch: Some(watch), .. }), _) => {
                watch.limit(conduit.readiness())
            }
            (Some(joined), _) => joined.conduit.readiness(),
            (None, Some(0)) => 0,
            (None, Some(_)) => READABLE,
            (None, None) => WRITABLE | POLLHUP,
        }
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(&self.waiters)
    }

    fn subscribe(&self, waker: &Rc<Waker>) {
        self.waiters.subscribe(waker);
        self.recipient().inspect(|recipient| recipient.inbox.senders.subscribe(waker));
    }

    fn unread(&self) -> Result<usize> {
        let next_datagram = || self.bound().map_or(0, |binding| binding.inbox.next_len());
        Ok(self.stream().map_or_else(next_datagram, Conduit::unread))
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Socket, self)
    }
}
