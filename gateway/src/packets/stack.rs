//! TCP in user space, for functions, which have none of their own.

mod connection;
mod outlet;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use self::connection::{Connection, HASTE, Via};
use self::outlet::Outlet;
use super::Table;
use super::desk::Desk;
use super::orders::{Id, Report};
use super::packet::{Flow, Packet};
use crate::engine::{Engine, contained};
use crate::orders::Enclosures;

/// The most connections of one domain.
const MAX_OF_DOMAIN: usize = 1000;

/// What one takes while its guest is sending a region.
const DESCRIPTORS: usize = 7;

/// A handshake is forgotten once this many more of its domain's have begun.
const MAX_OPENING: usize = 512;

pub struct Stack {
    engine: Engine,
    outbox: Vec<Packet>,
    entries: Table<Id, Entry>,
    ids: Table<Flow, Id>,
    last_id: Id,
    shares: Table<Rc<str>, Share>,
    /// How many more connections there are descriptors for.
    room: isize,
    /// Those whose guests are looked at in every turn, and need not ring.
    lively: Vec<Id>,
    /// No connection's timer is earlier.
    due: Option<Duration>,
}

/// One domain's part of the stack.
#[derive(Default)]
struct Share {
    connections: usize,
    opening: VecDeque<Id>,
}

struct Entry {
    connection: Connection,
    flow: Flow,
    domain: Rc<str>,
    is_counted: bool,
    is_lively: bool,
    /// It has something to do, whatever its guest has done.
    is_stirred: bool,
}

impl Stack {
    pub fn new(mtu: usize) -> Self {
        let (mut outbox, entries, ids, shares, lively) = Default::default();
        let engine = Engine::new(mtu, HASTE, &mut Via(None, &mut outbox));
        // An eighth are left for queues, cards and network functions.
        let files = getrlimit(Resource::Nofile).current.unwrap_or(1 << 20) as usize;
        let room = ((files - files / 8) / DESCRIPTORS).cast_signed();
        Self { engine, outbox, entries, ids, last_id: 0, shares, room, lively, due: None }
    }

    /// The packets that it has made.
    pub fn outbox(&mut self) -> &mut Vec<Packet> {
        &mut self.outbox
    }

    pub fn set_time(&mut self, now: Duration) {
        self.engine.now = now;
    }

    /// Takes a packet for a port of `domain`'s.
    pub fn receive(&mut self, packet: &Packet, domain: &Rc<str>, desk: &mut Desk) {
        let id = match self.ids.get(&packet.flow) {
            Some(&id) => id,
            None if packet.opens() => self.open(packet.flow, domain, desk),
            None => return self.refuse(packet),
        };
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if contained(|| entry.connection.receive(packet, &mut self.engine, &mut self.outbox))
            .is_none()
        {
            return self.close(id, desk);
        }
        if !entry.is_counted && entry.connection.is_established() {
            let own = &mut self.shares.entry(domain.clone()).or_default().connections;
            (entry.is_counted, *own, self.room) = (true, *own + 1, self.room - 1);
            if *own <= MAX_OF_DOMAIN && self.room >= 0 {
                desk.report(Report::Connected(id, packet.flow.service));
            } else {
                entry.connection.abort();
            }
        }
        entry.stir(id, &mut self.lively);
    }

    /// Answers a segment that is for no connection, with a reset.
    pub fn refuse(&mut self, packet: &Packet) {
        if packet.flow.is_tcp {
            self.engine.refuse(packet.bytes(), &mut Via(packet.neighbour, &mut self.outbox));
        }
    }

    /// Gives a connection its guest. If there is none in `enclosed`, it is reset.
    pub fn join(&mut self, id: Id, mut enclosed: Enclosures, desk: &Desk) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        match enclosed.end().and_then(|end| Outlet::new(id, end, desk)) {
            Ok(outlet) => entry.connection.outlet = Some(outlet),
            Err(_) => entry.connection.abort(),
        }
        entry.stir(id, &mut self.lively);
    }

    /// A connection's guest has rung, or `has_gone`.
    pub fn hear(&mut self, id: Id, has_gone: bool) {
        let Some(entry) = self.entries.get_mut(&id) else { return };
        if has_gone {
            entry.connection.lose_guest(self.engine.now);
        }
        entry.stir(id, &mut self.lively);
    }

    /// Resets every connection to a port, at once.
    pub fn reset(&mut self, port: SocketAddr, desk: &Desk) {
        for id in Vec::from_iter(self.ids.iter().filter(|it| it.0.service == port).map(|it| *it.1))
        {
            if let Some(Entry { connection, .. }) = self.entries.get_mut(&id) {
                connection.abort();
                contained(|| connection.run(&mut self.engine, &mut self.outbox));
            }
            self.close(id, desk);
        }
    }

    /// Runs each connection that has anything to do.
    pub fn run(&mut self, desk: &Desk) {
        let now = self.engine.now;
        if self.due.take_if(|due| *due <= now).is_some() {
            for (&id, entry) in &mut self.entries {
                match entry.connection.due {
                    Some(due) if due <= now => entry.stir(id, &mut self.lively),
                    due => self.due = earlier(self.due, due),
                }
            }
        }
        for index in 0..self.lively.len() {
            let id = self.lively[index];
            let Some(Entry { connection, is_stirred, .. }) = self.entries.get_mut(&id) else {
                continue;
            };
            if std::mem::take(is_stirred) | connection.outlet.as_mut().is_some_and(Outlet::has_news)
            {
                match contained(|| connection.run(&mut self.engine, &mut self.outbox)) {
                    Some(true) => self.due = earlier(self.due, connection.due),
                    _ => self.close(id, desk),
                }
            }
        }
        // A path that is never idle never dozes.
        if self.lively.len() > 2 * self.entries.len() {
            self.lively.retain(|id| self.entries.contains_key(id));
        }
    }

    /// Asks every guest to ring, and says when it next needs a turn even if none does.
    pub fn doze(&mut self) -> Option<Duration> {
        self.lively.retain(|id| {
            let Some(entry) = self.entries.get_mut(id) else { return false };
            entry.is_stirred |= entry.connection.outlet.as_mut().is_some_and(Outlet::doze);
            entry.is_lively = entry.is_stirred;
            entry.is_lively
        });
        if self.lively.is_empty() { self.due } else { Some(self.engine.now) }
    }

    fn open(&mut self, flow: Flow, domain: &Rc<str>, desk: &Desk) -> Id {
        self.last_id += 1;
        let opening = &mut self.shares.entry(domain.clone()).or_default().opening;
        opening.push_back(self.last_id);
        if opening.len() > MAX_OPENING
            && let Some(oldest) = opening.pop_front()
            && self.entries.get(&oldest).is_some_and(|it| !it.is_counted)
        {
            self.close(oldest, desk);
        }
        let (connection, domain) = (Connection::listen(flow.service), domain.clone());
        let entry = Entry {
            connection,
            flow,
            domain,
            is_counted: false,
            is_lively: false,
            is_stirred: false,
        };
        self.entries.insert(self.last_id, entry);
        self.ids.insert(flow, self.last_id);
        self.last_id
    }

    fn close(&mut self, id: Id, desk: &Desk) {
        let Some(Entry { connection, flow, domain, is_counted, .. }) = self.entries.remove(&id)
        else {
            return;
        };
        self.ids.remove(&flow);
        connection.outlet.into_iter().for_each(|outlet| outlet.close(desk));
        if is_counted && let Some(share) = self.shares.get_mut(&domain) {
            (share.connections, self.room) = (share.connections - 1, self.room + 1);
        }
    }
}

impl Entry {
    fn stir(&mut self, id: Id, lively: &mut Vec<Id>) {
        self.is_stirred = true;
        if !std::mem::replace(&mut self.is_lively, true) {
            self.connection.outlet.iter().for_each(Outlet::rouse);
            lively.push(id);
        }
    }
}

fn earlier(a: Option<Duration>, b: Option<Duration>) -> Option<Duration> {
    a.into_iter().chain(b).min()
}
