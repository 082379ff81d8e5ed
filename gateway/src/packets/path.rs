//! The path's one loop.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::mem::take;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::time::{Duration, Instant};

use quickmatch_protocol::Socket;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::Table;
use super::byway::{Byway, Yield};
use super::card::Card;
use super::desk::{Desk, Token};
use super::orders::{Id, Order, Report, Service, Setup};
use super::packet::{Flow, Packet, Way};
use super::route::Route;
use super::stack::Stack;
use super::station::Station;
use super::wire::Wire;
use crate::orders::Enclosures;
use crate::seccomp;

/// After a turn that moved this many packets, more are surely coming. For [`BUSY_TIME`] the path then
/// lets them gather, a [`BATCH_TIME`] at a time, and asks no guest to ring: that takes it out of its VM.
const BUSY: usize = 8;
const BUSY_TIME: Duration = Duration::from_millis(2);
const BATCH_TIME: Duration = Duration::from_micros(50);

/// How long it first stays awake for verdicts. To be woken can take longer than they do.
const VERDICT_TIME: Duration = Duration::from_micros(30);

/// How soon an interface that had no room is tried again.
const RETRY: Duration = Duration::from_millis(1);

/// What it needs beyond a worker's calls.
pub const CALLS: &[libc::c_long] = &[
    libc::SYS_ftruncate,
    libc::SYS_ioctl,
    libc::SYS_memfd_create,
    libc::SYS_ppoll,
    libc::SYS_recvfrom,
    libc::SYS_sched_yield,
    libc::SYS_sendto,
];

struct Path {
    desk: Desk,
    wire: Wire,
    routes: Table<SocketAddr, Route>,
    byways: BTreeMap<Id, Byway>,
    /// Each domain's byway for a port, which counts only while the port is that domain's.
    bound: Table<(Rc<str>, SocketAddr), Id>,
    stack: Stack,
    cards: BTreeMap<Id, Card>,
    now: Duration,
    /// How many packets this turn has moved.
    moved: usize,
}

/// Runs the path until `control` is closed.
pub fn run(control: Socket) -> io::Result<()> {
    let last_words =
        |error: &io::Error| _ = control.send(&Report::Failed(error.to_string()), &[] as &[OwnedFd]);
    serve(control.as_fd().try_clone_to_owned()?.into()).inspect_err(last_words)
}

fn serve(control: Socket) -> io::Result<()> {
    let (setup, enclosed) = control.recv_any::<Setup>()?;
    let (mut desk, stack) = (Desk::open(control)?, Stack::new(setup.mtu));
    let wire = Wire::open(setup, enclosed, &desk)?;
    desk.report(Report::Begun);
    let (routes, byways, bound, cards, now) = Default::default();
    let mut path = Path { desk, wire, routes, byways, bound, stack, cards, now, moved: 0 };
    // By default a sleep may last 50 µs longer than was asked.
    rustix::thread::set_current_timer_slack(1000.try_into().ok())?;
    // The usual one makes calls that the filter forbids, and there is nowhere to print.
    std::panic::set_hook(Box::new(|_| {}));
    super::slice::shorten();
    seccomp::confine(CALLS)?;
    let (began, mut busy_until, mut tokens) =
        (Instant::now(), Duration::ZERO, vec![Token::Control]);
    loop {
        (path.now, path.moved) = (began.elapsed(), 0);
        path.stack.set_time(path.now);
        match tokens.drain(..).try_for_each(|token| path.hear(token)) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => return Ok(()),
            heard => heard?,
        }
        let has_more = path.turn();
        let has_unsent = path.wire.flush();
        path.desk.flush()?;
        path.byways.values_mut().for_each(|byway| byway.publish(path.now));
        if path.moved >= BUSY {
            busy_until = path.now + BUSY_TIME;
        }
        let limit = if has_more {
            Some(Duration::ZERO)
        } else if path.now < busy_until {
            path.nap();
            Some(Duration::ZERO)
        } else {
            path.doze().into_iter().chain(has_unsent.then_some(RETRY)).min()
        };
        path.desk.wait(limit, &mut tokens)?;
    }
}

impl Path {
    /// Does a bounded amount of work, and says whether there is more.
    fn turn(&mut self) -> bool {
        let mut arrived = Vec::new();
        let has_more = self.wire.receive(&mut arrived);
        arrived.into_iter().for_each(|packet| self.arrive(packet));
        let mut next = 0;
        while let Some((&id, byway)) = self.byways.range_mut(next..).next() {
            let mut out = Yield::default();
            byway.collect(self.now, &mut self.desk, &mut out);
            self.leave(id, out);
            next = id + 1;
        }
        self.stack.run(&self.desk);
        let mut answers = take(self.stack.outbox());
        self.run_cards(&mut answers);
        answers.into_iter().for_each(|packet| self.enter(packet));
        has_more || self.cards.values().any(|card| card.is_lively)
    }

    /// Asks everyone to ring, and says how long the path may sleep.
    fn doze(&mut self) -> Option<Duration> {
        let byways = self.byways.values().filter_map(|byway| byway.doze(self.now));
        byways.chain(self.stack.doze()).min().map(|due| due.saturating_sub(self.now))
    }

    /// Lets packets gather. Only verdicts cut that short: a function that has just been woken is most
    /// likely waiting for this core, and needs it for microseconds.
    fn nap(&self) {
        let deciding =
            || self.byways.values().flat_map(Byway::stations).filter(|it| it.holds_packets());
        let began = Instant::now();
        while deciding().any(|it| !it.is_stalled()) && began.elapsed() < VERDICT_TIME {
            if deciding().any(Station::has_verdicts) {
                return;
            }
            std::thread::yield_now();
        }
        let mut bells = Vec::new();
        for station in deciding() {
            if station.doze(self.now).is_some_and(|due| due <= self.now) {
                return;
            }
            bells.extend(station.bell().map(|bell| PollFd::new(bell, PollFlags::IN)));
        }
        _ = poll(&mut bells, Timespec::try_from(BATCH_TIME).ok().as_ref());
    }

    fn arrive(&mut self, packet: Packet) {
        if let Some(route) = self.routes.get_mut(&packet.flow.service) {
            route.heard.note(packet.flow, route.byway.and(packet.neighbour));
            return self.enter(packet);
        }
        let before = self.stack.outbox().len();
        self.stack.refuse(&packet);
        self.stack.outbox().drain(before..).for_each(|reset| self.wire.send(&reset));
    }

    /// Sends a packet from the wire or from a service through its port's byway.
    fn enter(&mut self, packet: Packet) {
        self.moved += 1;
        let Some(route) = self.routes.get(&packet.flow.service) else { return };
        let passed = match route.byway {
            Some(id) => self.byways.get_mut(&id).and_then(|byway| byway.enter(packet)),
            None => Some(packet),
        };
        passed.into_iter().for_each(|packet| self.deliver(packet));
    }

    /// Acts on what has come out of a byway, for those of its ports that its domain has now.
    fn leave(&mut self, id: Id, Yield { packets, status }: Yield) {
        let Some(Byway { domain, ports, .. }) = self.byways.get(&id) else { return };
        let (domain, ports) = (domain.clone(), status.map(|_| ports.clone()).unwrap_or_default());
        let owns = |path: &Self, port| path.routes.get(&port).is_some_and(|it| it.domain == domain);
        for packet in packets {
            self.moved += 1;
            if owns(self, packet.flow.service) {
                self.deliver(packet);
            }
        }
        for port in ports {
            if let Some(runs) = status.filter(|_| owns(self, port)) {
                if !runs {
                    self.stack.reset(port, &self.desk);
                }
                self.desk.report(Report::Status(domain.to_string(), port, runs));
            }
        }
    }

    fn deliver(&mut self, mut packet: Packet) {
        let Some(route) = self.routes.get_mut(&packet.flow.service) else { return };
        match (packet.way, route.service) {
            (Way::ToVm, Service::Stack) => {
                self.stack.receive(&packet, &route.domain, &mut self.desk)
            }
            (Way::ToVm, Service::Card(id, port)) => {
                route.admitted.note(packet.flow, packet.neighbour);
                if let Some(card) = self.cards.get(&id) {
                    card.deliver(packet, port);
                }
            }
            (Way::ToNet, _) if packet.is_own => {
                packet.neighbour = route.heard.neighbour(&packet.flow);
                match packet.neighbour {
                    Some(_) => self.wire.send(&packet),
                    None => self.desk.report_stray(&route.domain, packet.bytes()),
                }
            }
            // An answer to a packet that a function forged has no neighbour, and so goes nowhere.
            (Way::ToNet, _) => self.wire.send(&packet),
        }
    }

    fn run_cards(&mut self, answers: &mut Vec<Packet>) {
        let Self { cards, routes, desk, .. } = self;
        let has_gone = |&id: &Id, card: &mut Card| {
            let ports = || {
                Vec::from_iter(
                    routes
                        .iter()
                        .filter(|it| matches!(it.1.service, Service::Card(own, _) if own == id)),
                )
            };
            let Some(ports) = card.is_lively.then(ports) else { return false };
            let published = |Packet { flow, .. }: &Packet| {
                let mut own = ports
                    .iter()
                    .filter(|it| it.1.service == Service::Card(id, flow.service.port()));
                own.find_map(|&(&service, route)| {
                    Some((service, route.admitted.neighbour(&Flow { service, ..*flow })?))
                })
            };
            card.run(published, answers).is_err()
        };
        cards.extract_if(.., has_gone).for_each(|(_, card)| card.close(desk));
    }

    fn hear(&mut self, token: Token) -> io::Result<()> {
        match token {
            Token::Control => loop {
                match self.desk.control.recv_any() {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    // One that was lost could leave a port unguarded.
                    order => self.obey(order?),
                }
            },
            Token::Wire => {}
            Token::Card(id) => {
                self.cards.get_mut(&id).into_iter().for_each(|it| it.is_lively = true)
            }
            Token::Bell(id) => self.stack.hear(id, false),
            Token::Line(id) => self.stack.hear(id, true),
            Token::Function((id, position)) => {
                let (Some(byway), mut out) = (self.byways.get_mut(&id), Yield::default()) else {
                    return Ok(());
                };
                byway.hear(position, self.now, &mut self.desk, &mut out);
                self.leave(id, out);
            }
        }
        Ok(())
    }

    fn obey(&mut self, (order, mut enclosed): (Order, Vec<OwnedFd>)) {
        match order {
            Order::Publish(port, domain, service) => {
                self.withdraw(port);
                self.routes.insert(port, Route::new(domain.into(), service));
                self.rebind();
            }
            Order::Withdraw(port) => self.withdraw(port),
            Order::Card(id) => {
                let card =
                    enclosed.try_into().ok().and_then(|it| Card::new(id, it, &self.desk).ok());
                self.cards.extend(card.map(|card| (id, card)));
            }
            Order::Return(id) => {
                self.cards.remove(&id).into_iter().for_each(|it| it.close(&self.desk))
            }
            Order::Join(id) => self.stack.join(id, Enclosures(enclosed.into_iter()), &self.desk),
            Order::Stage(id, domain, ports, terms) => {
                self.byways.insert(id, Byway::new(id, domain.into(), ports, terms));
            }
            Order::Function((id, position)) => {
                if let Some(byway) = self.byways.get_mut(&id) {
                    byway.start(position, enclosed.pop(), self.now, &mut self.desk);
                }
            }
            Order::Bind(id) => {
                if let Some(Byway { domain, ports, .. }) = self.byways.get(&id) {
                    self.bound.extend(ports.iter().map(|&port| ((domain.clone(), port), id)));
                }
                self.rebind();
            }
            Order::Unbind(id) => {
                self.byways.get_mut(&id).into_iter().for_each(|byway| byway.is_draining = true);
                self.unbind(id);
            }
            Order::Remove(id) => {
                self.byways.remove(&id).into_iter().for_each(|byway| byway.close(&mut self.desk));
                self.unbind(id);
            }
            Order::Echo => self.desk.report(Report::Echo),
        }
    }

    /// Its connections are reset now, so that no packet of theirs can reach the port's next owner.
    fn withdraw(&mut self, port: SocketAddr) {
        self.routes.remove(&port);
        self.stack.reset(port, &self.desk);
        let last = self.stack.outbox().extract_if(.., |it| it.flow.service == port);
        last.filter(Packet::resets).for_each(|reset| self.wire.send(&reset));
    }

    fn unbind(&mut self, id: Id) {
        self.bound.retain(|_, bound| *bound != id);
        self.rebind();
    }

    fn rebind(&mut self) {
        for (&port, route) in &mut self.routes {
            route.byway = self.bound.get(&(route.domain.clone(), port)).copied();
        }
    }
}
