//! The names that sockets are bound to: ports, files and abstract names.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::net::{Ipv4Addr, SocketAddrV4};
use core::ops::RangeInclusive;

use super::datagram::Inbox;
use super::{Address, Flows, Socket, Style};
use crate::wait::Waiters;
use crate::{Errno, Result};

const EPHEMERAL: RangeInclusive<u16> = 32_768..=60_999;

/// The address from which connections seem to leave. Every clone has it, as none is ever reached.
const OWN: Ipv4Addr = Ipv4Addr::new(169, 254, 100, 6);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Name {
    Port(Style, u16),
    File((u32, u64)),
    Abstract(Vec<u8>),
}

impl Name {
    fn of(style: Style, address: &Address) -> Option<Self> {
        match address {
            Address::Inet(address) => Some(Self::Port(style, address.port())),
            Address::Unix { file: Some(file), .. } => Some(Self::File(*file)),
            Address::Unix { name, .. } => (!name.is_empty()).then(|| Self::Abstract(name.clone())),
        }
    }
}

pub struct Network {
    pub flows: Flows,
    bound: RefCell<BTreeMap<Name, Weak<Binding>>>,
    last_ephemeral: Cell<u16>,
}

/// Where others reach a socket. Its name is free again when this is dropped.
pub(super) struct Binding {
    network: Rc<Network>,
    pub style: Style,
    pub address: Address,
    /// The connections that wait to be accepted, if it listens.
    pub waiting: RefCell<Option<VecDeque<Socket>>>,
    pub inbox: Inbox,
    /// The waiters of the socket that owns it.
    pub waiters: Rc<Waiters>,
}

/// Whether `address` is the guest's own.
pub(super) fn is_local(address: SocketAddrV4) -> bool {
    address.ip().is_loopback() || address.ip().is_unspecified() || *address.ip() == OWN
}

/// `address`, with "any" replaced by the one that faces `peer`.
pub(super) fn facing(address: &Address, peer: &Address) -> Address {
    match (address, peer) {
        (Address::Inet(own), Address::Inet(peer)) if own.ip().is_unspecified() => {
            let ip = if is_local(*peer) { Ipv4Addr::LOCALHOST } else { OWN };
            Address::Inet(SocketAddrV4::new(ip, own.port()))
        }
        _ => address.clone(),
    }
}

impl Network {
    pub fn new(flows: Flows) -> Rc<Self> {
        Rc::new(Self { flows, bound: RefCell::default(), last_ephemeral: Cell::new(0) })
    }

    pub(super) fn bind(
        self: &Rc<Self>,
        style: Style,
        mut address: Address,
        waiters: Rc<Waiters>,
    ) -> Result<Rc<Binding>> {
        let mut bound = self.bound.borrow_mut();
        match &mut address {
            Address::Inet(inet) if !is_local(*inet) => return Err(Errno::EADDRNOTAVAIL),
            Address::Inet(inet) if inet.port() == 0 => {
                let newer =
                    self.last_ephemeral.get().max(*EPHEMERAL.start() - 1) + 1..=*EPHEMERAL.end();
                let is_free = |&port: &u16| !bound.contains_key(&Name::Port(style, port));
                inet.set_port(newer.chain(EPHEMERAL).find(is_free).ok_or(Errno::EADDRINUSE)?);
                self.last_ephemeral.set(inet.port());
            }
            _ => {}
        }
        let name = Name::of(style, &address);
        if name.as_ref().is_some_and(|name| bound.contains_key(name)) {
            return Err(Errno::EADDRINUSE);
        }
        let (network, (waiting, inbox)) = (self.clone(), Default::default());
        let binding = Rc::new(Binding { network, style, address, waiting, inbox, waiters });
        bound.extend(name.map(|name| (name, Rc::downgrade(&binding))));
        Ok(binding)
    }

    /// The socket of this style that is bound to a local `address`.
    pub(super) fn find(&self, style: Style, address: &Address) -> Result<Rc<Binding>> {
        let name = Name::of(style, address).ok_or(Errno::EINVAL)?;
        let binding = self.bound.borrow().get(&name).and_then(Weak::upgrade);
        match (binding.ok_or(Errno::ECONNREFUSED)?, address) {
            (binding, _) if binding.style != style => Err(Errno::EPROTOTYPE),
            (binding, Address::Inet(wanted)) => match binding.address {
                Address::Inet(own) if own.ip().is_unspecified() || own == *wanted => Ok(binding),
                _ => Err(Errno::ECONNREFUSED),
            },
            (binding, Address::Unix { .. }) => Ok(binding),
        }
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        Name::of(self.style, &self.address)
            .map(|name| self.network.bound.borrow_mut().remove(&name));
        self.inbox.senders.notify();
    }
}
