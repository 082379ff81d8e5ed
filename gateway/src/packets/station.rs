//! The path's side of one network function, which is hostile.
//!
//! The function sees copies. A packet that it may change or drop waits here for its verdict, and any
//! other goes on at once, so nothing that the function does can delay that.

mod run;

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use quickmatch_byway::layout::{REQUESTS, request};
use quickmatch_protocol::Socket;
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};

use self::run::{Request, Run};
use super::desk::{Desk, Token};
use super::orders::{Post, Report, Tally};
use super::packet::{Packet, Way};
use super::terms::Terms;

/// How far ahead of its rate a function's requests may get.
const BURST: Duration = Duration::from_millis(100);

/// How often it may ask for a change of status.
const STATUS_EVERY: Duration = Duration::from_secs(1);

/// The longest that a tally waits to be reported.
const REPORT_AFTER: Duration = Duration::from_millis(100);

pub struct Station {
    post: Post,
    terms: Terms,
    run: Option<Run>,
    tally: Tally,
    report_at: Option<Duration>,
    /// When its requests will have been paid for. Those that are refused cost the same.
    paid_at: Duration,
    next_status_at: Duration,
}

/// What leaves a station.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed(Packet),
    /// It is for the byway to say whether the port is one of its own.
    Own(Packet),
    /// Whether the services are to run.
    Status(bool),
}

impl Station {
    pub fn new(post: Post, terms: Terms) -> Self {
        let (tally, paid_at, next_status_at) = Default::default();
        Self { post, terms, run: None, tally, report_at: None, paid_at, next_status_at }
    }

    /// Gives new memory to the process at the far end of `bell`.
    pub fn start(&mut self, bell: OwnedFd, now: Duration, desk: &Desk) -> io::Result<()> {
        let run = Run::new(bell.into(), self.terms.rights, now)?;
        desk.watch(&run.bell, Token::Function(self.post))?;
        self.run = Some(run);
        Ok(())
    }

    /// Gives the packet back if it is to go on now.
    pub fn offer(&mut self, packet: Packet) -> Option<Packet> {
        if !self.terms.may_see(packet.way) {
            return Some(packet);
        }
        let decides = self.terms.decides(packet.way);
        // One that fails closed loses less by waiting for a function that is starting.
        match self.run.as_mut().filter(|run| run.is_ready || !self.terms.fails_open) {
            Some(run) if decides && run.can_hold(packet.way) => {
                run.hold(packet);
                None
            }
            Some(run) if !decides && run.can_show(packet.way) => {
                run.show(&packet);
                self.tally.offered += 1;
                Some(packet)
            }
            _ => {
                self.tally.missed += 1;
                (!decides || self.terms.fails_open).then_some(packet)
            }
        }
    }

    /// Lets the function see what it has been offered, and wakes it if need be.
    pub fn publish(&mut self, now: Duration) {
        if let Some(run) = &mut self.run {
            run.publish(now, &mut self.tally);
        }
    }

    /// Takes its verdicts and requests, and gives it up if it is late or has broken the rules.
    pub fn collect(&mut self, now: Duration, desk: &mut Desk, out: &mut Vec<Outcome>) {
        if let Err(why) = self.take_all(now, desk, out) {
            self.give_up(why, desk, out);
        }
        if self.tally != Tally::default()
            && now >= *self.report_at.get_or_insert(now + REPORT_AFTER)
        {
            desk.report(Report::Tally(self.post, std::mem::take(&mut self.tally)));
            self.report_at = None;
        }
    }

    /// Its bell has been rung, or closed.
    pub fn hear(&mut self, now: Duration, desk: &mut Desk, out: &mut Vec<Outcome>) {
        let Some(run) = &self.run else { return };
        if !matches!(recv(&run.bell, &mut [0], RecvFlags::DONTWAIT), Ok((1, _)) | Err(Errno::AGAIN))
        {
            // What it decided before it ended still stands.
            _ = self.take_all(now, desk, out);
            self.give_up("it ended", desk, out);
        }
    }

    /// Each packet that was waiting goes on, or is dropped, as the terms say.
    pub fn give_up(&mut self, why: &str, desk: &mut Desk, out: &mut Vec<Outcome>) {
        let Some(run) = self.run.take() else { return };
        desk.forget(&run.bell);
        desk.report(Report::Lost(self.post, why.into()));
        for packet in run.into_held() {
            self.tally.missed += 1;
            out.extend(self.terms.fails_open.then_some(Outcome::Passed(packet)));
        }
    }

    pub fn refuse_own(&mut self) {
        (self.tally.sent, self.tally.refused) =
            (self.tally.sent.saturating_sub(1), self.tally.refused + 1);
    }

    pub fn bell(&self) -> Option<&Socket> {
        self.run.as_ref().map(|run| &run.bell)
    }

    pub fn holds_packets(&self) -> bool {
        self.run.as_ref().is_some_and(Run::holds_packets)
    }

    pub fn has_verdicts(&self) -> bool {
        self.run.as_ref().is_some_and(Run::has_verdicts)
    }

    pub fn is_stalled(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.is_stalled)
    }

    /// Asks to be rung, and says when it next needs a turn even if it is not.
    pub fn doze(&self, now: Duration) -> Option<Duration> {
        let report_at = (self.tally != Tally::default()).then(|| self.report_at.unwrap_or(now));
        let Some(run) = &self.run else { return report_at };
        let due = run.doze(now, self.paid_at.saturating_sub(BURST));
        due.into_iter().chain(report_at).min()
    }

    fn take_all(
        &mut self,
        now: Duration,
        desk: &mut Desk,
        out: &mut Vec<Outcome>,
    ) -> Result<(), &'static str> {
        let Some(run) = &mut self.run else { return Ok(()) };
        if run.has_become_ready(now)? {
            desk.report(Report::Ready(self.post));
        }
        for way in [Way::ToVm, Way::ToNet] {
            run.take_verdicts(way, &self.terms, &mut self.tally, out)?;
        }
        if let Some(is_stalled) = run.check_time(now)? {
            desk.report(Report::Stalled(self.post, is_stalled));
        }
        for _ in 0..REQUESTS {
            let run = self.run.as_mut().filter(|_| self.paid_at <= now + BURST);
            let Some(request) = run.map_or(Ok(None), Run::take_request)? else { break };
            self.paid_at = self.paid_at.max(now)
                + Duration::from_secs(1) / self.terms.packets_per_second.max(1);
            match self.grant(request, now) {
                Some(outcome) => out.push(outcome),
                None => self.tally.refused += 1,
            }
        }
        Ok(())
    }

    fn grant(&mut self, (kind, packet): Request, now: Duration) -> Option<Outcome> {
        let way = match kind {
            request::TO_VM => Way::ToVm,
            request::TO_NET => Way::ToNet,
            request::STOP | request::RESUME
                if self.terms.may_set_status() && now >= self.next_status_at =>
            {
                self.next_status_at = now + STATUS_EVERY;
                return Some(Outcome::Status(kind == request::RESUME));
            }
            _ => return None,
        };
        let mut packet = Packet::sealed(packet?, way).filter(|it| self.terms.may_send(it))?;
        (packet.is_own, self.tally.sent) = (true, self.tally.sent + 1);
        Some(Outcome::Own(packet))
    }
}
