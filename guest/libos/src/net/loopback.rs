//! The ports of the loopback address.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use core::cell::{Cell, RefCell};
use core::net::SocketAddrV4;
use core::ops::RangeInclusive;

use super::Socket;
use crate::wait::Waiters;
use crate::{Errno, Result};

const EPHEMERAL: RangeInclusive<u16> = 32_768..=60_999;

#[derive(Default)]
pub struct Loopback {
    ports: RefCell<BTreeMap<u16, Weak<Port>>>,
    last_ephemeral: Cell<u16>,
}

/// A bound port, which is free again when this is dropped.
pub(super) struct Port {
    loopback: Rc<Loopback>,
    pub address: SocketAddrV4,
    /// The most connections that may wait. Zero until the port listens.
    pub backlog: Cell<usize>,
    pub waiting: RefCell<VecDeque<Socket>>,
    /// The waiters of the socket that owns it.
    pub waiters: Rc<Waiters>,
}

impl Loopback {
    pub(super) fn bind(
        self: &Rc<Self>,
        mut address: SocketAddrV4,
        waiters: Rc<Waiters>,
    ) -> Result<Rc<Port>> {
        if !address.ip().is_loopback() && !address.ip().is_unspecified() {
            return Err(Errno::EADDRNOTAVAIL);
        }
        let mut ports = self.ports.borrow_mut();
        if address.port() == 0 {
            let newer = EPHEMERAL.skip_while(|&port| port <= self.last_ephemeral.get());
            let free = newer.chain(EPHEMERAL).find(|port| !ports.contains_key(port));
            address.set_port(free.ok_or(Errno::EADDRINUSE)?);
            self.last_ephemeral.set(address.port());
        } else if ports.contains_key(&address.port()) {
            return Err(Errno::EADDRINUSE);
        }
        let (backlog, waiting) = Default::default();
        let port = Rc::new(Port { loopback: self.clone(), address, backlog, waiting, waiters });
        ports.insert(address.port(), Rc::downgrade(&port));
        Ok(port)
    }

    /// The port that listens at `address`.
    pub(super) fn listener(&self, address: SocketAddrV4) -> Result<Rc<Port>> {
        if !address.ip().is_loopback() {
            return Err(Errno::ENETUNREACH);
        }
        let port = self.ports.borrow().get(&address.port()).and_then(Weak::upgrade);
        port.filter(|port| port.backlog.get() > 0)
            .filter(|port| port.address.ip().is_unspecified() || port.address == address)
            .ok_or(Errno::ECONNREFUSED)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.loopback.ports.borrow_mut().remove(&self.address.port());
    }
}
