//! Packets to flows, and back. It is given the time, and touches no socket of the guest's.

use std::collections::BTreeMap;
use std::net::{SocketAddr, SocketAddrV4};
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;

use quickmatch_abi::flow::{Flow, FlowId, INBOUND, MAX_FLOWS, Transport};
use smoltcp::wire::EthernetAddress;
use tokio::net::TcpStream;

use super::connection::Connection;
use super::inbound::{Ends, Inbound, Message, Segment};
use super::outbound::Outbound;
use super::{GUEST, MTU, ROUTER, dhcp};
use crate::engine::{Engine, Outbox, contained};
use crate::{Denial, Gateway, Held, Policy};

/// A guest does not say when it closes a UDP socket, so a flow ends after this much silence.
const DATAGRAMS_IDLE: Duration = Duration::from_secs(120);

/// The router's ports, from which connections come to the guest.
const OWN_PORTS: std::ops::Range<u16> = 1024..u16::MAX;

/// How much news is taken in one turn.
const BATCH: usize = 64;

pub struct Router {
    pub outbound: Outbound,
    inbound: Inbound,
    engine: Engine,
    table: Table,
}

/// The guest's flows. Towards the gateway it plays a guest that keeps the rules.
struct Table {
    gateway: Gateway,
    entries: BTreeMap<FlowId, Entry>,
    ids: BTreeMap<Key, FlowId>,
    last_id: FlowId,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Tcp(Ends),
    Udp(Ends),
}

struct Entry {
    key: Key,
    state: State,
}

enum State {
    /// The guest's SYN, which is answered as the peer answers.
    Connecting(Vec<u8>),
    Connected(Box<Connection>),
    Datagrams {
        used: Duration,
    },
}

impl Router {
    pub fn new(policy: Arc<Policy>, guest: EthernetAddress) -> Self {
        let mut outbound = Outbound::new(guest);
        let (entries, ids) = Default::default();
        let table = Table { gateway: Gateway::new(policy), entries, ids, last_id: 0 };
        Self {
            engine: Engine::new(MTU, 1, &mut outbound),
            outbound,
            inbound: Inbound::default(),
            table,
        }
    }

    pub fn set_time(&mut self, now: Duration) {
        self.engine.now = now;
    }

    pub fn held(&self) -> impl Iterator<Item = Held> {
        self.table.ids.keys().filter_map(|key| match *key {
            Key::Tcp(Ends { port, peer }) => {
                Some(Held { id: port.into(), transport: Transport::Tcp, peer: peer.into() })
            }
            Key::Udp(_) => None,
        })
    }

    pub fn sever(&mut self, held: &Held) {
        if let (Ok(port), SocketAddr::V4(peer)) = (held.id.try_into(), held.peer) {
            self.outbound.provoke(Ends { port, peer });
        }
    }

    pub fn admit(&mut self, stream: TcpStream, port: u16) {
        self.table.gateway.admit(stream, port);
    }

    /// Takes a frame from the guest.
    pub fn receive(&mut self, frame: &[u8]) -> Option<Denial> {
        let Self { outbound, inbound, engine, table } = self;
        match inbound.read(frame)? {
            Message::Arp(asker) => outbound.arp_reply(asker),
            Message::Dhcp(request) => dhcp::answer(request, outbound)?,
            Message::Datagram(ends, bytes) => return table.datagram(ends, bytes, engine.now),
            Message::Segment(segment) => return table.segment(&segment, engine, outbound),
        }
        None
    }

    /// Takes the gateway's news, does what is due, and says when more will be.
    pub fn advance(&mut self, cx: &mut Context) -> Option<Duration> {
        let Self { outbound, engine, table, .. } = self;
        let has_more = (0..BATCH).all(|_| outbound.has_room() && table.hear(cx, engine, outbound));
        let due = table.run(engine, outbound);
        if has_more { Some(engine.now) } else { due }
    }
}

impl Table {
    fn datagram(&mut self, ends: Ends, bytes: &[u8], now: Duration) -> Option<Denial> {
        let (id, denial) = match self.ids.get(&Key::Udp(ends)) {
            Some(&id) => (id, None),
            None => self.open(Key::Udp(ends), State::Datagrams { used: now })?,
        };
        self.entries.get_mut(&id)?.state = State::Datagrams { used: now };
        tell(&mut self.gateway, id, Flow::Data(bytes));
        denial
    }

    fn segment(
        &mut self,
        segment: &Segment,
        engine: &mut Engine,
        outbound: &mut Outbound,
    ) -> Option<Denial> {
        let &Segment { ends, opens, resets, packet } = segment;
        let Some(&id) = self.ids.get(&Key::Tcp(ends)) else {
            let opened = opens.then(|| self.open(Key::Tcp(ends), State::Connecting(packet.into())));
            let Some((_, denial)) = opened.flatten() else {
                engine.refuse(packet, outbound);
                return None;
            };
            return denial;
        };
        let is_connected = match &mut self.entries.get_mut(&id)?.state {
            State::Connected(connection) => {
                contained(|| connection.receive(packet, engine, outbound))
            }
            State::Connecting(syn) if opens => {
                packet.clone_into(syn);
                Some(false)
            }
            _ => Some(false),
        };
        if is_connected.is_none_or(|is_connected| resets && !is_connected) {
            self.close(id);
        }
        None
    }

    /// Opens a flow, if there is room or the stalest UDP flow can make some.
    fn open(&mut self, key: Key, state: State) -> Option<(FlowId, Option<Denial>)> {
        if self.entries.len() - self.entries.range(INBOUND..).count() >= MAX_FLOWS {
            let datagrams = self.entries.iter().filter_map(|(&id, entry)| match entry.state {
                State::Datagrams { used } => Some((used, id)),
                _ => None,
            });
            self.close(datagrams.min()?.1);
        }
        self.last_id += 1;
        self.ids.insert(key, self.last_id);
        self.entries.insert(self.last_id, Entry { key, state });
        let connect = match key {
            Key::Tcp(ends) => Flow::Connect(Transport::Tcp, ends.peer.into()),
            Key::Udp(ends) => Flow::Connect(Transport::Udp, ends.peer.into()),
        };
        Some((self.last_id, tell(&mut self.gateway, self.last_id, connect)))
    }

    fn close(&mut self, id: FlowId) {
        if let Some(entry) = self.entries.remove(&id) {
            self.ids.remove(&entry.key);
            tell(&mut self.gateway, id, Flow::Close(0));
        }
    }

    /// Takes one piece of news, and says whether there was any.
    fn hear(&mut self, cx: &mut Context, engine: &mut Engine, outbound: &mut Outbound) -> bool {
        let (mut failed, mut opened) = (None, None);
        let heard = self.gateway.poll_news(cx, |id, news| {
            if let Flow::Connect(_, to) = news {
                opened = Some((id, to.port()));
            }
            let Some(Entry { key, state }) = self.entries.get_mut(&id) else { return };
            let (Key::Tcp(ends) | Key::Udp(ends)) = *key;
            match (&mut *state, news) {
                (State::Connected(connection), _) => connection.hear(news, engine.now),
                (State::Connecting(syn), Flow::Connected) => {
                    *state =
                        State::Connected(Connection::accept(ends, syn, engine, outbound).into());
                }
                (State::Connecting(syn), _) => {
                    engine.refuse(syn, outbound);
                    failed = Some(id);
                }
                (State::Datagrams { used }, Flow::Data(bytes)) => {
                    *used = engine.now;
                    outbound.datagram(ends.peer, SocketAddrV4::new(GUEST, ends.port), bytes);
                }
                (State::Datagrams { .. }, _) => {
                    outbound.unreachable(ends);
                    failed = Some(id);
                }
            }
        });
        failed.inspect(|&id| self.close(id));
        opened.inspect(|&(id, port)| self.dial(id, port, engine));
        heard.is_ready()
    }

    /// Begins a connection to the guest, for a flow that the host has opened.
    fn dial(&mut self, id: FlowId, port: u16, engine: &mut Engine) {
        // Ports take turns, so that the guest has forgotten the last connection from each.
        let own = OWN_PORTS.cycle().skip(id as usize % OWN_PORTS.len()).take(OWN_PORTS.len());
        let mut all = own.map(|own| Ends { port, peer: SocketAddrV4::new(ROUTER, own) });
        let Some(ends) = all.find(|&ends| !self.ids.contains_key(&Key::Tcp(ends))) else { return };
        let state = State::Connected(Connection::dial(ends, engine).into());
        self.ids.insert(Key::Tcp(ends), id);
        self.entries.insert(id, Entry { key: Key::Tcp(ends), state });
    }

    fn run(&mut self, engine: &mut Engine, outbound: &mut Outbound) -> Option<Duration> {
        let (now, mut ended) = (engine.now, Vec::new());
        // The longest overdue goes first, so that one busy connection cannot fill every turn.
        let due = self.entries.iter().filter_map(|(&id, entry)| Some((entry.due()?, id)));
        let mut due = Vec::from_iter(due.filter(|&(due, _)| due <= now));
        due.sort_unstable();
        for (_, id) in due {
            let goes_on = match self.entries.get_mut(&id).map(|entry| &mut entry.state) {
                Some(State::Connected(_)) if !outbound.has_room() => true,
                Some(State::Connected(connection)) => {
                    let tell = |flow: Flow| _ = tell(&mut self.gateway, id, flow);
                    contained(|| connection.run(engine, outbound, tell)) == Some(true)
                }
                _ => false,
            };
            ended.extend((!goes_on).then_some(id));
        }
        ended.into_iter().for_each(|id| self.close(id));
        self.entries.values().filter_map(Entry::due).min()
    }
}

impl Entry {
    fn due(&self) -> Option<Duration> {
        match &self.state {
            State::Connecting(_) => None,
            State::Connected(connection) => connection.due,
            State::Datagrams { used } => Some(*used + DATAGRAMS_IDLE),
        }
    }
}

fn tell(gateway: &mut Gateway, id: FlowId, flow: Flow) -> Option<Denial> {
    let outcome = gateway.receive(id, flow);
    debug_assert!(outcome.is_ok(), "a link broke the rules of flows: {outcome:?}");
    outcome.ok().flatten()
}
