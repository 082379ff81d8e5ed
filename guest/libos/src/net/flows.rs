//! The guest's end of each [`Flow`]: it moves bytes between a socket's queues and the host.

use alloc::collections::BTreeMap;
use alloc::rc::{Rc, Weak};
use core::cell::{Cell, RefCell};
use core::net::SocketAddr;

use quickmatch_abi::flow::{Flow, FlowId, INBOUND, MAX_DATA, MAX_FLOWS, STDIN, Transport, WINDOW};
use quickmatch_abi::frame::ToHost;

use super::Address;
use super::datagram::Datagram;
use super::namespace::Binding;
use super::stream::Stream;
use crate::file::{Reader, Writer, queue};
use crate::host::Host;
use crate::wait::{Waiters, Waker};
use crate::{Errno, Result};

const _: () = assert!(WINDOW < Stream::CAPACITY, "what the host may send must always fit");

/// What a socket knows of its flow.
pub struct Link {
    pub is_connecting: Cell<bool>,
    pub is_up: Cell<bool>,
    pub error: Cell<Option<Errno>>,
    /// The socket's waiters, and the pump's.
    waiters: [Rc<Waiters>; 2],
}

impl Drop for Link {
    fn drop(&mut self) {
        self.waiters[1].notify();
    }
}

struct Pump {
    /// Both are absent for standard input.
    link: Option<Weak<Link>>,
    to_host: Option<Reader>,
    from_host: Writer,
    /// What may still be sent, and what has been received and not yet credited.
    credit: usize,
    uncredited: usize,
}

enum Entry {
    Stream(Pump),
    Datagrams(Weak<Binding>, SocketAddr),
}

pub struct Flows {
    host: Host,
    open: RefCell<BTreeMap<FlowId, Entry>>,
    last_id: Cell<FlowId>,
    /// The waiters of every queue's far end.
    waiters: Rc<Waiters>,
    waker: Rc<Waker>,
}

impl Flows {
    pub fn new(host: Host) -> Self {
        let (waiters, waker) = (Rc::<Waiters>::default(), Waker::new(None));
        waiters.subscribe(&waker);
        Self { host, open: RefCell::default(), last_id: Cell::new(STDIN), waiters, waker }
    }

    /// Whether the host may have news that someone is waiting for.
    pub fn are_open(&self) -> bool {
        !self.open.borrow().is_empty()
    }

    /// The bytes that programs have written, and for which the host has yet to give credit.
    pub fn unsent(&self) -> usize {
        let unsent = |entry: &Entry| match entry {
            Entry::Stream(Pump { to_host: Some(reader), .. }) => reader.len(),
            _ => 0,
        };
        self.open.borrow().values().map(unsent).sum()
    }

    pub fn standard_input(&self) -> Reader {
        let (reader, from_host) = queue(Stream::CAPACITY, Rc::default(), self.waiters.clone());
        let pump = Pump { link: None, to_host: None, from_host, credit: 0, uncredited: 0 };
        self.open.borrow_mut().insert(STDIN, Entry::Stream(pump));
        reader
    }

    fn send(&self, id: FlowId, flow: Flow) {
        self.host.send(&ToHost::Flow(id, flow));
    }

    fn add(&self, transport: Transport, peer: SocketAddr, entry: Entry) -> Result<FlowId> {
        let mut open = self.open.borrow_mut();
        if open.len() - open.range(INBOUND..).count() >= MAX_FLOWS {
            return Err(Errno::ENOBUFS);
        }
        self.last_id.update(|id| id + 1);
        open.insert(self.last_id.get(), entry);
        self.send(self.last_id.get(), Flow::Connect(transport, peer));
        Ok(self.last_id.get())
    }

    /// `own` is the waiters of the socket.
    pub(super) fn connect(&self, own: &Rc<Waiters>, peer: SocketAddr) -> Result<Stream> {
        let (stream, pump) = self.pump(own);
        self.add(Transport::Tcp, peer, Entry::Stream(pump)).and(Ok(stream))
    }

    /// Likewise takes a flow that the host has opened.
    pub(super) fn accept(&self, own: &Rc<Waiters>, id: FlowId) -> Stream {
        let (stream, pump) = self.pump(own);
        self.open.borrow_mut().insert(id, Entry::Stream(pump));
        self.receive(id, Flow::Connected);
        stream
    }

    pub(super) fn refuse(&self, id: FlowId) {
        self.send(id, Flow::Close(0));
    }

    fn pump(&self, own: &Rc<Waiters>) -> (Stream, Pump) {
        let waiters = [own.clone(), self.waiters.clone()];
        let (is_connecting, is_up, error) = (Cell::new(true), Cell::new(false), Cell::new(None));
        let link = Rc::new(Link { is_connecting, is_up, error, waiters });
        let (mut near, far) = Stream::pair(own, &self.waiters, true);
        let (to_host, from_host) = (Some(far.incoming), far.outgoing);
        let weak = Some(Rc::downgrade(&link));
        near.link = Some(link);
        (near, Pump { link: weak, to_host, from_host, credit: WINDOW, uncredited: 0 })
    }

    /// A socket has a flow for each address that it has sent to, until it is closed.
    pub(super) fn send_datagram(
        &self,
        from: &Rc<Binding>,
        to: SocketAddr,
        bytes: &[u8],
    ) -> Result<()> {
        let is_it = |entry: &Entry| matches!(entry, Entry::Datagrams(own, peer) if own.as_ptr() == Rc::as_ptr(from) && *peer == to);
        let known = self.open.borrow().iter().find(|(_, entry)| is_it(entry)).map(|(&id, _)| id);
        let new = || self.add(Transport::Udp, to, Entry::Datagrams(Rc::downgrade(from), to));
        self.send(known.map_or_else(new, Ok)?, Flow::Data(bytes));
        from.inbox.senders.subscribe(&self.waker);
        Ok(())
    }

    /// Takes in the host's news.
    pub fn receive(&self, id: FlowId, flow: Flow) {
        let mut open = self.open.borrow_mut();
        match (open.get_mut(&id), flow) {
            (Some(Entry::Stream(pump)), _) => pump.receive(flow),
            (Some(Entry::Datagrams(own, peer)), Flow::Data(bytes)) => {
                let (from, bytes) = (Address::Inet(*peer), bytes.into());
                own.upgrade().inspect(|own| {
                    own.deliver(Datagram { from, bytes, ancillary: Default::default() })
                });
            }
            (Some(Entry::Datagrams(own, _)), Flow::Close(errno @ 1..)) => {
                own.upgrade().inspect(|own| own.fail(Errno::new(errno.into())));
            }
            _ => {}
        }
        if let Flow::Close(_) = flow {
            open.remove(&id);
        }
        self.waker.wake();
    }

    /// Sends what the sockets have for the host, if any has changed.
    pub fn serve(&self) {
        if self.waker.is_asleep() {
            return;
        }
        self.open.borrow_mut().retain(|&id, entry| {
            let is_open = match entry {
                Entry::Stream(pump) => pump.run(|flow| self.send(id, flow)),
                Entry::Datagrams(own, _) => {
                    own.upgrade().inspect(|own| own.inbox.senders.subscribe(&self.waker)).is_some()
                }
            };
            (!is_open).then(|| self.send(id, Flow::Close(0))).is_none()
        });
        self.waker.sleep();
        self.waiters.subscribe(&self.waker);
    }
}

impl Pump {
    fn receive(&mut self, flow: Flow) {
        match flow {
            Flow::Data(mut bytes) => {
                self.uncredited += bytes.len();
                // It fails only if the program no longer reads.
                let _ = self.from_host.write(&mut bytes);
            }
            Flow::Credit(credit) => self.credit += credit as usize,
            Flow::Finish => self.from_host.close(),
            Flow::Connected | Flow::Close(_) | Flow::Connect(..) => {
                if let Some(link) = self.link.as_ref().and_then(Weak::upgrade) {
                    link.is_connecting.set(false);
                    link.is_up.set(flow == Flow::Connected);
                    if let Flow::Close(errno @ 1..) = flow {
                        link.error.set(Some(Errno::new(errno.into())));
                    }
                    link.waiters[0].notify();
                }
            }
        }
    }

    /// Says whether the flow is still wanted.
    fn run(&mut self, send: impl Fn(Flow)) -> bool {
        let consumed = self.uncredited - self.from_host.unread();
        if consumed >= WINDOW / 4 && !self.from_host.is_closed() {
            self.uncredited -= consumed;
            send(Flow::Credit(consumed as u32));
        }
        while let Some(reader) = &self.to_host
            && let len @ 1.. = reader.len().min(self.credit).min(MAX_DATA)
        {
            let mut bytes = alloc::vec![0; len];
            reader.read(&mut &mut bytes[..]).expect("the bytes are there");
            self.credit -= len;
            send(Flow::Data(&bytes));
        }
        if self.to_host.take_if(|reader| reader.len() == 0 && reader.is_closed()).is_some() {
            send(Flow::Finish);
        }
        self.to_host.is_some() || self.link.as_ref().is_none_or(|link| link.strong_count() > 0)
    }
}
