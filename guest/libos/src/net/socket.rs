//! A stream socket: new, bound, listening or connected.

use alloc::collections::BTreeMap;
use alloc::rc::Rc;
use core::cell::{Cell, OnceCell, RefCell};
use core::net::{Ipv4Addr, SocketAddrV4};

use linux_raw_sys::general::POLLHUP;

use super::loopback::Port;
use super::stream::Stream;
use super::{Address, Loopback};
use crate::file::{File, READABLE, WRITABLE};
use crate::fs::{Kind, Metadata};
use crate::transfer::{Sink, Source};
use crate::wait::Waiters;
use crate::{Errno, Result};

/// The connections that may wait for `accept`. Nothing retries a refused one, as TCP would, so a
/// listener gets this whatever it asks for.
const BACKLOG: usize = 1024;

const ANY: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Inet,
    Unix,
}

pub struct Socket {
    pub family: Family,
    loopback: Rc<Loopback>,
    port: OnceCell<Rc<Port>>,
    stream: OnceCell<Stream>,
    waiters: Rc<Waiters>,
    /// Options that tune a network, and so are only remembered, by level and name.
    pub options: RefCell<BTreeMap<(u32, u32), i32>>,
    /// How long a read and a write may block, in nanoseconds.
    pub read_timeout: Cell<Option<u64>>,
    pub write_timeout: Cell<Option<u64>>,
}

impl Socket {
    pub const CAPACITY: usize = Stream::CAPACITY;

    pub fn new(loopback: &Rc<Loopback>, family: Family) -> Self {
        Self {
            family,
            loopback: loopback.clone(),
            port: OnceCell::new(),
            stream: OnceCell::new(),
            waiters: Rc::default(),
            options: RefCell::default(),
            read_timeout: Cell::new(None),
            write_timeout: Cell::new(None),
        }
    }

    /// Two Unix sockets that are connected to each other.
    pub fn pair(loopback: &Rc<Loopback>) -> (Self, Self) {
        let first = Self::new(loopback, Family::Unix);
        let second = first.join(Address::Unix, Address::Unix);
        (first, second)
    }

    /// Connects this socket to a new one, which it returns.
    fn join(&self, local: Address, remote: Address) -> Self {
        let peer = Self::new(&self.loopback, self.family);
        let (near, far) = Stream::pair((local, &self.waiters), (remote, &peer.waiters));
        self.stream.get_or_init(|| near);
        peer.stream.get_or_init(|| far);
        self.waiters.notify();
        peer
    }

    pub fn bind(&self, address: Address) -> Result<()> {
        match (self.family, address) {
            _ if self.port.get().is_some() || self.stream.get().is_some() => Err(Errno::EINVAL),
            (Family::Inet, Address::Inet(address)) => self.port_or(address).map(drop),
            (Family::Unix, Address::Unix) => Err(Errno::EOPNOTSUPP),
            _ => Err(Errno::EAFNOSUPPORT),
        }
    }

    fn port_or(&self, address: SocketAddrV4) -> Result<&Rc<Port>> {
        if let Some(port) = self.port.get() {
            return Ok(port);
        }
        let port = self.loopback.bind(address, self.waiters.clone())?;
        Ok(self.port.get_or_init(|| port))
    }

    pub fn listen(&self) -> Result<()> {
        if self.family == Family::Unix || self.stream.get().is_some() {
            return Err(Errno::EINVAL);
        }
        self.port_or(ANY)?.backlog.set(BACKLOG);
        Ok(())
    }

    fn listening(&self) -> Option<&Rc<Port>> {
        self.port.get().filter(|port| port.backlog.get() > 0)
    }

    pub fn is_listening(&self) -> bool {
        self.listening().is_some()
    }

    pub fn accept(&self) -> Result<Self> {
        self.listening().ok_or(Errno::EINVAL)?.waiting.borrow_mut().pop_front().ok_or(Errno::EAGAIN)
    }

    pub fn connect(&self, address: Address) -> Result<()> {
        let remote = match (self.family, address) {
            _ if self.stream.get().is_some() || self.is_listening() => return Err(Errno::EISCONN),
            (Family::Inet, Address::Inet(remote)) => concrete(remote),
            (Family::Unix, Address::Unix) => return Err(Errno::ENOENT),
            _ => return Err(Errno::EAFNOSUPPORT),
        };
        let listener = self.loopback.listener(remote)?;
        if listener.waiting.borrow().len() >= listener.backlog.get() {
            return Err(Errno::ECONNREFUSED);
        }
        let local = concrete(self.port_or(ANY)?.address);
        let accepted = self.join(Address::Inet(local), Address::Inet(remote));
        listener.waiting.borrow_mut().push_back(accepted);
        listener.waiters.notify();
        Ok(())
    }

    pub fn shutdown(&self, reading: bool, writing: bool) -> Result<()> {
        if let Some(port) = self.listening().filter(|_| reading) {
            port.backlog.set(0);
            port.waiting.take();
            self.waiters.notify();
            return Ok(());
        }
        let stream = self.stream()?;
        if reading {
            stream.incoming.close();
        }
        if writing {
            stream.outgoing.close();
        }
        Ok(())
    }

    pub fn local_address(&self) -> Address {
        match (self.stream.get(), self.family) {
            (Some(stream), _) => stream.local,
            (None, Family::Inet) => Address::Inet(self.port.get().map_or(ANY, |port| port.address)),
            (None, Family::Unix) => Address::Unix,
        }
    }

    pub fn peer_address(&self) -> Result<Address> {
        Ok(self.stream()?.peer)
    }

    pub fn peek(&self, to: &mut dyn Sink) -> Result<()> {
        self.stream()?.incoming.peek(to).map(drop)
    }

    fn stream(&self) -> Result<&Stream> {
        self.stream.get().ok_or(Errno::ENOTCONN)
    }
}

/// `address`, with "any" taken to mean the loopback address.
fn concrete(mut address: SocketAddrV4) -> SocketAddrV4 {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST);
    }
    address
}

impl File for Socket {
    fn read(&self, to: &mut dyn Sink) -> Result<()> {
        self.stream()?.incoming.read(to)
    }

    fn write(&self, from: &mut dyn Source) -> Result<()> {
        self.stream()?.outgoing.write(from)
    }

    fn readiness(&self) -> u32 {
        match (self.stream.get(), self.listening()) {
            (Some(stream), _) => stream.readiness(),
            (None, Some(port)) if port.waiting.borrow().is_empty() => 0,
            (None, Some(_)) => READABLE,
            (None, None) => WRITABLE | POLLHUP,
        }
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(&self.waiters)
    }

    fn unread(&self) -> Result<usize> {
        Ok(self.stream.get().map_or(0, |stream| stream.incoming.len()))
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Socket, self)
    }
}
