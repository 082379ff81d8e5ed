//! Sockets whose peer is another function, or has come through a published port.

use alloc::rc::Rc;
use core::any::Any;
use core::net::{IpAddr, SocketAddr};

use linux_raw_sys::net::{SO_BUSY_POLL, SOL_SOCKET};
use quickmatch_abi::flow::{FlowId, RESOLVER};
use quickmatch_abi::shm::INVOKER;
use quickmatch_abi::shm::connection::Side;

use super::interfaces::OWN;
use super::socket::{BACKLOG, Joined};
use super::{Address, Conduit, Family, Network, Socket, Style};
use crate::shm::{Connection, Watch};
use crate::wait::Waiters;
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
            let ip = self.exchange.names.address(offer.caller.as_bytes()).ok()?;
            self.enqueue(offer.port, ip.into(), offer.connection.waiters.clone(), |waiters| {
                offer.connection.accept();
                (offer.connection, Some(self.exchange.sidecar.watch(offer.caller, true, waiters)))
            });
            None
        });
    }

    /// Gives a flow that the host has opened to the listener on `port`, or else closes it.
    pub fn welcome(self: &Rc<Self>, id: FlowId, port: u16) {
        let accept = |waiters: &_| (Rc::new(self.flows.accept(waiters, id)) as _, None);
        if self.enqueue(port, (*RESOLVER.ip()).into(), Rc::default(), accept).is_none() {
            self.flows.refuse(id);
        }
    }

    /// If the listener on `port` has room, gives it a socket on what `accept` makes.
    fn enqueue(
        self: &Rc<Self>,
        port: u16,
        from: IpAddr,
        waiters: Rc<Waiters>,
        accept: impl FnOnce(&Rc<Waiters>) -> (Rc<dyn Conduit>, Option<Watch>),
    ) -> Option<()> {
        let listener = self.find(Style::Stream, &own(port)).ok()?;
        let mut waiting = listener.waiting.borrow_mut();
        let waiting = waiting.as_mut().filter(|it| it.len() < BACKLOG)?;
        let is_v6 = matches!(listener.address, Address::Inet(SocketAddr::V6(_)));
        let mut socket =
            Socket::new(self, if is_v6 { Family::Inet6 } else { Family::Inet }, Style::Stream);
        let (conduit, watch) = accept(&waiters);
        socket.waiters = waiters;
        let (local, peer) = (own(port), Address::Inet((from, self.next_ephemeral()).into()));
        socket.joined.get_or_init(|| Joined { conduit, local, peer, watch });
        waiting.push_back(socket);
        listener.waiters.notify();
        Some(())
    }
}

fn own(port: u16) -> Address {
    Address::Inet((OWN, port).into())
}
