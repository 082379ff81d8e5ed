//! A chain of network functions. Packets for the VM meet them in order, and its answers in reverse.

#[cfg(feature = "fuzz")]
pub mod fuzz;
#[cfg(any(test, feature = "fuzz"))]
mod rig;
#[cfg(test)]
mod tests;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use super::desk::Desk;
use super::orders::{Id, Report};
use super::packet::{Packet, Way};
use super::station::{Outcome, Station};
use super::terms::Terms;

pub struct Byway {
    id: Id,
    pub domain: Rc<str>,
    pub ports: Vec<SocketAddr>,
    /// It has lost its ports, and has yet to report that it is empty.
    pub is_draining: bool,
    stations: Vec<Station>,
    outcomes: Vec<Outcome>,
}

/// What has come out of a byway.
#[derive(Default)]
pub struct Yield {
    pub packets: Vec<Packet>,
    /// Whether its services are to run.
    pub status: Option<bool>,
}

impl Byway {
    pub fn new(id: Id, domain: Rc<str>, ports: Vec<SocketAddr>, terms: Vec<Terms>) -> Self {
        let stations = terms.into_iter().enumerate().map(|(at, it)| Station::new((id, at), it));
        Self {
            id,
            domain,
            ports,
            is_draining: false,
            stations: stations.collect(),
            outcomes: Vec::new(),
        }
    }

    pub fn start(
        &mut self,
        position: usize,
        bell: Option<OwnedFd>,
        now: Duration,
        desk: &mut Desk,
    ) {
        let started = self.stations.get_mut(position).zip(bell);
        let why = match started.map(|(station, bell)| station.start(bell, now, desk)) {
            Some(Ok(())) => return,
            Some(Err(error)) => error.to_string(),
            None => "too many files are open".into(),
        };
        desk.report(Report::Lost((self.id, position), format!("it was given no memory: {why}")));
    }

    /// Gives the packet back if no function is to decide on it.
    pub fn enter(&mut self, packet: Packet) -> Option<Packet> {
        match packet.way {
            Way::ToVm => self.stations.iter_mut().try_fold(packet, |it, station| station.offer(it)),
            Way::ToNet => {
                self.stations.iter_mut().try_rfold(packet, |it, station| station.offer(it))
            }
        }
    }

    /// A function's bell has been rung.
    pub fn hear(&mut self, position: usize, now: Duration, desk: &mut Desk, out: &mut Yield) {
        if let Some(station) = self.stations.get_mut(position) {
            station.hear(now, desk, &mut self.outcomes);
            self.pass_on(position, out);
        }
    }

    /// Takes what each function has decided.
    pub fn collect(&mut self, now: Duration, desk: &mut Desk, out: &mut Yield) {
        for position in 0..self.stations.len() {
            self.stations[position].collect(now, desk, &mut self.outcomes);
            self.pass_on(position, out);
        }
        if self.is_draining && !self.stations.iter().any(Station::holds_packets) {
            self.is_draining = false;
            desk.report(Report::Drained(self.id));
        }
    }

    pub fn stations(&self) -> &[Station] {
        &self.stations
    }

    pub fn publish(&mut self, now: Duration) {
        self.stations.iter_mut().for_each(|station| station.publish(now));
    }

    pub fn doze(&self, now: Duration) -> Option<Duration> {
        self.stations.iter().filter_map(|station| station.doze(now)).min()
    }

    /// Whatever it still holds is dropped.
    pub fn close(mut self, desk: &mut Desk) {
        for station in &mut self.stations {
            station.give_up("its byway was removed", desk, &mut self.outcomes);
        }
    }

    /// Takes what has left one station through those beyond it.
    fn pass_on(&mut self, position: usize, out: &mut Yield) {
        let (before, rest) = self.stations.split_at_mut(position);
        let Some((station, after)) = rest.split_first_mut() else { return };
        for outcome in self.outcomes.drain(..) {
            match outcome {
                Outcome::Own(packet) if !self.ports.contains(&packet.flow.service) => {
                    station.refuse_own();
                }
                Outcome::Own(packet) | Outcome::Passed(packet) => out.packets.extend(match packet
                    .way
                {
                    Way::ToVm => after.iter_mut().try_fold(packet, |it, next| next.offer(it)),
                    Way::ToNet => before.iter_mut().try_rfold(packet, |it, next| next.offer(it)),
                }),
                Outcome::Status(runs) => out.status = Some(runs),
            }
        }
    }
}
