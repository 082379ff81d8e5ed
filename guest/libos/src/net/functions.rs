//! Sockets whose peer is another function.

use alloc::rc::Rc;
use core::any::Any;
use core::net::SocketAddr;

use linux_raw_sys::net::{SO_BUSY_POLL, SOL_SOCKET};
use quickmatch_abi::shm::INVOKER;
use quickmatch_abi::shm::connection::Side;

use super::interfaces::OWN;
use super::socket::{BACKLOG, Joined};
use super::{Address, Conduit, Family, Network, Socket, Style};
use crate::shm::{Connection, Watch};
use crate::{Errno, Result};

impl Socket {
    /// Its connection and the sidecar's view of that, if it is in shared memory.
    pub fn shared(&self) -> Result<(&Connection, &Watch)> {
        let Joined { conduit, watch, .. } = self.joined.get().ok_or(Errno::ENOTCONN)?;
        (&**conduit as &dyn Any).downcast_ref().zip(watch.as_ref()).ok_or(Errno::EOPNOTSUPP)
    }

    /// Acts on `SO_BUSY_POLL`, if that has been set.
    pub fn tune(&self) {
        let patience = self.options.borrow().get(&(SOL_SOCKET, SO_BUSY_POLL)).copied();
        if let (Some(microseconds), Ok((connection, _))) = (patience, self.shared()) {
            connection.set_patience(microseconds.try_into().unwrap_or(0));
        }
    }

    /// Begins to connect to `function`. No guest can listen on the Runtime API's port, so that
    /// stands for an invocation.
    pub(super) fn dial(&self, function: Rc<str>, local: Address, peer: SocketAddr) -> Result<()> {
        let Network { exchange, flows, .. } = &*self.network;
        let conduit: Rc<dyn Conduit> = if peer.port() == INVOKER.port() {
            let stream = flows.connect(&self.waiters, INVOKER.into())?;
            stream.outgoing.write(&mut &[function.as_bytes(), b"\n"].concat()[..])?;
            Rc::new(stream)
        } else {
            let connection = Connection::new(exchange, Side::Caller, self.waiters.clone());
            exchange.dial(&connection, &function, peer.port())?;
            connection
        };
        let watch = Some(exchange.sidecar.watch(function, false, &self.waiters));
        self.joined.get_or_init(|| Joined { conduit, local, peer: Address::Inet(peer), watch });
        self.tune();
        Ok(())
    }
}

impl Network {
    /// Whether other functions can connect to `port`.
    pub fn listens_on(&self, port: u16) -> bool {
        self.find(Style::Stream, &own(port)).is_ok_and(|it| it.waiting.borrow().is_some())
    }

    /// Gives each connection that has been offered to its listener. If it `is_final`, those with
    /// none are refused.
    pub fn admit(self: &Rc<Self>, is_final: bool) {
        self.exchange.sift_offers(|offer| {
            if !self.listens_on(offer.port) {
                return (!is_final).then_some(offer);
            }
            let listener = self.find(Style::Stream, &own(offer.port)).ok()?;
            let mut waiting = listener.waiting.borrow_mut();
            let waiting = waiting.as_mut().filter(|it| it.len() < BACKLOG)?;
            let ip = self.exchange.names.address(offer.caller.as_bytes()).ok()?;
            let is_v6 = matches!(listener.address, Address::Inet(SocketAddr::V6(_)));
            let mut socket =
                Socket::new(self, if is_v6 { Family::Inet6 } else { Family::Inet }, Style::Stream);
            socket.waiters = offer.connection.waiters.clone();
            offer.connection.accept();
            let (local, peer) =
                (own(offer.port), Address::Inet((ip, self.next_ephemeral()).into()));
            let watch = Some(self.exchange.sidecar.watch(offer.caller, true, &socket.waiters));
            socket.joined.get_or_init(|| Joined { conduit: offer.connection, local, peer, watch });
            waiting.push_back(socket);
            listener.waiters.notify();
            None
        });
    }
}

fn own(port: u16) -> Address {
    Address::Inet((OWN, port).into())
}
