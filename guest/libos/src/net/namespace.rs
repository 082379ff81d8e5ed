//! The names that sockets are bound to: ports, files and abstract names.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use core::ops::RangeInclusive;

use super::datagram::Inbox;
use super::interfaces::{OWN, OWN_V6};
use super::{Address, Flows, Socket, Style};
use crate::shm::Exchange;
use crate::wait::Waiters;
use crate::{Errno, Result};

const EPHEMERAL: RangeInclusive<u16> = 32_768..=60_999;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    /// Whether it is one of IPv6, and its number.
    Port(Style, bool, u16),
    File((u32, u64)),
    Abstract(Vec<u8>),
}

impl Name {
    /// The names that `address` takes. A socket that is `dual` takes its port for IPv4 as well.
    fn all(style: Style, address: &Address, dual: bool) -> impl Iterator<Item = Self> + use<> {
        let names = match address {
            Address::Inet(address) => {
                let port = |is_v6| Self::Port(style, is_v6, address.port());
                [Some(port(address.is_ipv6())), dual.then(|| port(false))]
            }
            // Only the kernel sends to such a socket, and only in answer.
            Address::Netlink(_) => [None, None],
            Address::Unix { file: Some(file), .. } => [Some(Self::File(*file)), None],
            Address::Unix { name, .. } => {
                [(!name.is_empty()).then(|| Self::Abstract(name.clone())), None]
            }
        };
        names.into_iter().flatten()
    }
}

pub struct Network {
    pub flows: Flows,
    pub exchange: Rc<Exchange>,
    bound: RefCell<BTreeMap<Name, Weak<Binding>>>,
    last_ephemeral: Cell<u16>,
    /// Each Unix socket that is being passed holds this.
    pub(super) passing: Rc<()>,
}

/// Where others reach a socket. Its name is free again when this is dropped.
pub(super) struct Binding {
    network: Rc<Network>,
    pub style: Style,
    pub address: Address,
    /// Whether it is bound to every address of both IP versions.
    dual: bool,
    /// The connections that wait to be accepted, if it listens.
    pub waiting: RefCell<Option<VecDeque<Socket>>>,
    pub inbox: Inbox,
    /// The waiters of the socket that owns it.
    pub waiters: Rc<Waiters>,
}

/// Whether `address` is the guest's own.
pub(super) fn is_local(address: SocketAddr) -> bool {
    let ip = address.ip();
    ip.is_loopback() || ip.is_unspecified() || ip == OWN || ip == OWN_V6
}

/// `address`, with "any" replaced by the one that faces `peer`.
pub(super) fn facing(address: &Address, peer: &Address) -> Address {
    match (address, peer) {
        (Address::Inet(own), Address::Inet(peer)) if own.ip().is_unspecified() => {
            let ip: IpAddr = match peer {
                SocketAddr::V4(_) if is_local(*peer) => Ipv4Addr::LOCALHOST.into(),
                SocketAddr::V4(_) => OWN.into(),
                SocketAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            };
            Address::Inet((ip, own.port()).into())
        }
        _ => address.clone(),
    }
}

impl Network {
    pub fn new(flows: Flows, exchange: Rc<Exchange>) -> Rc<Self> {
        let (bound, last_ephemeral, passing) = Default::default();
        Rc::new(Self { flows, exchange, bound, last_ephemeral, passing })
    }

    /// Whether a thread sleeps until another function sends or connects.
    pub fn is_awaited(&self) -> bool {
        let is_listening =
            |it: &Binding| it.waiting.borrow().is_some() && matches!(it.address, Address::Inet(_));
        let bound = self.bound.borrow();
        let mut bindings = bound.values().filter_map(Weak::upgrade);
        self.exchange.is_awaited()
            || bindings.any(|it| is_listening(&it) && it.waiters.has_sleeper())
    }

    /// A port for a peer that has none.
    pub(super) fn next_ephemeral(&self) -> u16 {
        self.last_ephemeral.update(|last| {
            if EPHEMERAL.contains(&(last + 1)) { last + 1 } else { *EPHEMERAL.start() }
        });
        self.last_ephemeral.get()
    }

    pub(super) fn bind(
        self: &Rc<Self>,
        style: Style,
        mut address: Address,
        v6_only: bool,
        waiters: Rc<Waiters>,
    ) -> Result<Rc<Binding>> {
        let mut bound = self.bound.borrow_mut();
        let dual =
            !v6_only && matches!(address, Address::Inet(it) if it.ip() == Ipv6Addr::UNSPECIFIED);
        let is_free =
            |address: &Address| Name::all(style, address, dual).all(|it| !bound.contains_key(&it));
        match address {
            Address::Inet(inet) if !is_local(inet) => return Err(Errno::EADDRNOTAVAIL),
            Address::Inet(inet) if inet.port() == 0 => {
                let newer =
                    self.last_ephemeral.get().max(*EPHEMERAL.start() - 1) + 1..=*EPHEMERAL.end();
                let with_port = |port| Address::Inet((inet.ip(), port).into());
                let free = newer.chain(EPHEMERAL).find(|&port| is_free(&with_port(port)));
                self.last_ephemeral.set(free.ok_or(Errno::EADDRINUSE)?);
                address = with_port(self.last_ephemeral.get());
            }
            Address::Netlink(0) => address = Address::Netlink(Rc::as_ptr(&waiters) as u32 >> 1 | 1),
            _ if !is_free(&address) => return Err(Errno::EADDRINUSE),
            _ => {}
        }
        let (names, (waiting, inbox)) = (Name::all(style, &address, dual), Default::default());
        let network = self.clone();
        let binding = Rc::new(Binding { network, style, address, dual, waiting, inbox, waiters });
        bound.extend(names.map(|name| (name, Rc::downgrade(&binding))));
        Ok(binding)
    }

    /// The socket of this style that is bound to a local `address`.
    pub(super) fn find(&self, style: Style, address: &Address) -> Result<Rc<Binding>> {
        let name = Name::all(style, address, false).next().ok_or(Errno::EINVAL)?;
        let binding = self.bound.borrow().get(&name).and_then(Weak::upgrade);
        match (binding.ok_or(Errno::ECONNREFUSED)?, address) {
            (binding, _) if binding.style != style => Err(Errno::EPROTOTYPE),
            (binding, Address::Inet(wanted)) => match binding.address {
                Address::Inet(own) if own.ip().is_unspecified() || own == *wanted => Ok(binding),
                _ => Err(Errno::ECONNREFUSED),
            },
            (binding, _) => Ok(binding),
        }
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        for name in Name::all(self.style, &self.address, self.dual) {
            self.network.bound.borrow_mut().remove(&name);
        }
        self.inbox.senders.notify();
    }
}
