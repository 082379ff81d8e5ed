//! The path's side of one network function, which is hostile.
//!
//! The function sees copies. A packet that it may change or drop waits here for its verdict, and any
//! other goes on at once, so nothing that the function does can delay that.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use quickmatch_byway::layout::{REQUESTS, SLOTS, VERSION, request, right, verdict};
use quickmatch_protocol::Socket;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::desk::{Desk, Token};
use super::orders::{Post, Report, Tally, Terms};
use super::packet::{Packet, Way};
use super::tray::Tray;

/// The most packets that wait for one function in one direction.
const MAX_HELD: usize = 4096;

/// How long a function may answer nothing while packets wait, and how long it has to start.
const PATIENCE: Duration = Duration::from_secs(2);
const STARTING: Duration = Duration::from_secs(10);

/// After this much of that patience, it has stalled.
const STALL: Duration = Duration::from_millis(10);

/// How far ahead of its rate a function's requests may get.
const BURST: Duration = Duration::from_millis(100);

/// How often it may ask for a change of status.
const STATUS_EVERY: Duration = Duration::from_secs(1);

/// The longest that a tally waits to be reported.
const REPORT_AFTER: Duration = Duration::from_millis(100);

const WAYS: [Way; 2] = [Way::ToVm, Way::ToNet];

/// The rights that bear on each way.
const RX: [u32; 2] = [right::RX_NET, right::RX_VM];
const TX: [u32; 2] = [right::TX_VM, right::TX_NET];
const XFORM: [u32; 2] = [right::XFORM_VM, right::XFORM_NET];
const FILTER: [u32; 2] = [right::FILTER_VM, right::FILTER_NET];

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

/// The life of one process.
struct Run {
    tray: Tray,
    bell: Socket,
    lanes: [Lane; 2],
    requests: u32,
    is_ready: bool,
    is_stalled: bool,
    /// Something has been done that it may be waiting for.
    has_news: bool,
    deadline: Option<Duration>,
}

#[derive(Default)]
struct Lane {
    offered: u32,
    answered: u32,
    /// Those that wait for a verdict, of which the first have been offered.
    held: VecDeque<Packet>,
}

/// Which it is, and a copy of its packet.
type Request = (u32, Option<Vec<u8>>);

/// What leaves a station.
#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed(Packet),
    /// It is for the byway to say whether the port is one of its own.
    Own(Packet),
    /// Whether the services are to run.
    Status(bool),
}

impl Terms {
    fn has(&self, rights: [u32; 2], way: Way) -> bool {
        self.rights & rights[way as usize] != 0
    }

    fn decides(&self, way: Way) -> bool {
        self.has(XFORM, way) || self.has(FILTER, way)
    }
}

impl Station {
    pub fn new(post: Post, terms: Terms) -> Self {
        let (tally, paid_at, next_status_at) = Default::default();
        Self { post, terms, run: None, tally, report_at: None, paid_at, next_status_at }
    }

    /// Gives new memory to the process at the far end of `bell`.
    pub fn start(&mut self, bell: OwnedFd, now: Duration, desk: &Desk) -> io::Result<()> {
        let ((tray, files), bell) = (Tray::new(self.terms.rights)?, Socket::from(bell));
        bell.set_nonblocking(true)?;
        bell.send(&0u8, &files)?;
        desk.watch(&bell, Token::Function(self.post))?;
        let (lanes, deadline) = (Default::default(), Some(now + STARTING));
        self.run = Some(Run {
            tray,
            bell,
            lanes,
            requests: 0,
            is_ready: false,
            is_stalled: false,
            has_news: false,
            deadline,
        });
        Ok(())
    }

    /// Gives the packet back if it is to go on now.
    pub fn offer(&mut self, packet: Packet) -> Option<Packet> {
        let (way, decides) = (packet.way, self.terms.decides(packet.way));
        if !self.terms.has(RX, way) {
            return Some(packet);
        }
        // One that fails closed loses less by waiting for a function that is starting.
        match self.run.as_mut().filter(|run| run.is_ready || !self.terms.fails_open) {
            Some(run) if decides && run.lanes[way as usize].held.len() < MAX_HELD => {
                run.lanes[way as usize].held.push_back(packet);
                None
            }
            Some(Run { tray, lanes, has_news, .. })
                if !decides && lanes[way as usize].has_room() =>
            {
                show(tray, &mut lanes[way as usize].offered, &packet);
                (*has_news, self.tally.offered) = (true, self.tally.offered + 1);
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
        let Some(Run { tray, bell, lanes, has_news, deadline, .. }) = &mut self.run else { return };
        for lane in &mut *lanes {
            while let Some(packet) = lane.held.get(lane.waiting()).filter(|_| lane.has_room()) {
                show(tray, &mut lane.offered, packet);
                (*has_news, self.tally.offered) = (true, self.tally.offered + 1);
            }
        }
        if lanes.iter().any(|lane| lane.waiting() > 0) {
            deadline.get_or_insert(now + PATIENCE);
        }
        if std::mem::take(has_news) {
            let control = tray.control();
            for (theirs, ours) in control.lanes.iter().zip(lanes) {
                theirs.offered.0.store(ours.offered, Release);
            }
            fence(SeqCst);
            if control.function_sleeps.0.swap(0, Relaxed) != 0 {
                _ = send(bell, &[0], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
            }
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
        for lane in run.lanes {
            self.tally.missed += lane.held.len() as u64;
            out.extend(
                lane.held.into_iter().filter(|_| self.terms.fails_open).map(Outcome::Passed),
            );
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
        self.run.iter().flat_map(|run| &run.lanes).any(|lane| !lane.held.is_empty())
    }

    /// Asks to be rung, and says when it next needs a turn even if it is not.
    pub fn doze(&self, now: Duration) -> Option<Duration> {
        let report_at = (self.tally != Tally::default()).then(|| self.report_at.unwrap_or(now));
        let Some(run) = &self.run else { return report_at };
        let control = run.tray.control();
        control.gateway_sleeps.0.store(1, Relaxed);
        fence(SeqCst);
        let mut lanes = control.lanes.iter().zip(&run.lanes);
        let has_news = lanes.any(|(theirs, ours)| theirs.answered.0.load(Relaxed) != ours.answered)
            || !run.is_ready && control.version.0.load(Relaxed) != 0;
        let asks = control.requests.made.0.load(Relaxed) != run.requests;
        let asks_at = asks.then(|| self.paid_at.saturating_sub(BURST));
        let stalls_at = run.stalls_at().filter(|_| !run.is_stalled);
        [has_news.then_some(now), asks_at, stalls_at, run.deadline, report_at]
            .into_iter()
            .flatten()
            .min()
    }

    fn take_all(
        &mut self,
        now: Duration,
        desk: &mut Desk,
        out: &mut Vec<Outcome>,
    ) -> Result<(), &'static str> {
        let Some(run) = &mut self.run else { return Ok(()) };
        let control = run.tray.control();
        control.gateway_sleeps.0.store(0, Relaxed);
        if !run.is_ready {
            match control.version.0.load(Acquire) {
                0 if run.deadline.is_some_and(|it| now >= it) => {
                    return Err("it was not ready in 10 seconds");
                }
                0 => {}
                VERSION => {
                    (run.is_ready, run.deadline) = (true, None);
                    desk.report(Report::Ready(self.post));
                }
                _ => return Err("it was built for a later version of Quickmatch"),
            }
        }
        for way in WAYS {
            run.take_verdicts(way, &self.terms, &mut self.tally, out)?;
        }
        if run.deadline.is_some_and(|it| now >= it) {
            return Err("it answered nothing for 2 seconds");
        }
        if run.is_stalled != run.stalls_at().is_some_and(|it| now >= it) {
            run.is_stalled = !run.is_stalled;
            desk.report(Report::Stalled(self.post, run.is_stalled));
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
                if self.terms.rights & right::VM_STATUS != 0 && now >= self.next_status_at =>
            {
                self.next_status_at = now + STATUS_EVERY;
                return Some(Outcome::Status(kind == request::RESUME));
            }
            _ => return None,
        };
        let mut packet = Packet::sealed(packet.filter(|_| self.terms.has(TX, way))?, way)?;
        let destinations = &self.terms.destinations;
        let is_listed = destinations.iter().any(|it| it.contains(&packet.flow.client.ip()));
        (way == Way::ToVm || destinations.is_empty() || is_listed).then_some(())?;
        (packet.is_own, self.tally.sent) = (true, self.tally.sent + 1);
        Some(Outcome::Own(packet))
    }
}

impl Run {
    fn stalls_at(&self) -> Option<Duration> {
        self.deadline.filter(|_| self.is_ready).map(|it| it + STALL - PATIENCE)
    }

    fn take_verdicts(
        &mut self,
        way: Way,
        terms: &Terms,
        tally: &mut Tally,
        out: &mut Vec<Outcome>,
    ) -> Result<(), &'static str> {
        let (theirs, lane) =
            (&self.tray.control().lanes[way as usize], &mut self.lanes[way as usize]);
        let count = theirs.answered.0.load(Acquire).wrapping_sub(lane.answered) as usize;
        if count > lane.waiting() {
            return Err("it answered packets that it was not offered");
        }
        self.deadline.take_if(|_| count > 0 && self.is_ready);
        for _ in 0..count {
            let (number, packet) = (lane.answered, lane.held.pop_front());
            let (verdict, len) = split(theirs.labels[number as usize % SLOTS].load(Relaxed));
            lane.answered = number.wrapping_add(1);
            let packet = match (verdict, packet) {
                (verdict::PASS, packet) => packet,
                (verdict::DROP, _) if terms.has(FILTER, way) => {
                    tally.dropped += 1;
                    None
                }
                (verdict::CHANGED, Some(old)) if terms.has(XFORM, way) => {
                    let new = self.tray.read(way, number, len).and_then(|it| old.changed(it));
                    *if new.is_some() { &mut tally.changed } else { &mut tally.refused } += 1;
                    // The old one may be what a cipher was there to hide.
                    new.or(terms.fails_open.then_some(old))
                }
                (_, packet) => {
                    tally.refused += 1;
                    packet
                }
            };
            out.extend(packet.map(Outcome::Passed));
        }
        Ok(())
    }

    /// Its next request, and a copy of that one's packet.
    fn take_request(&mut self) -> Result<Option<Request>, &'static str> {
        let (theirs, number) = (&self.tray.control().requests, self.requests);
        match theirs.made.0.load(Acquire).wrapping_sub(number) as usize {
            0 => return Ok(None),
            1..=REQUESTS => {}
            _ => return Err("it made more requests than there is room for"),
        }
        let (kind, len) = split(theirs.labels[number as usize % REQUESTS].load(Relaxed));
        let packet = self.tray.read_request(number, len);
        (self.requests, self.has_news) = (number.wrapping_add(1), true);
        theirs.taken.0.store(self.requests, Release);
        Ok(Some((kind, packet)))
    }
}

impl Lane {
    /// How many have been offered, and not answered.
    fn waiting(&self) -> usize {
        self.offered.wrapping_sub(self.answered) as usize
    }

    fn has_room(&self) -> bool {
        self.waiting() < SLOTS
    }
}

fn show(tray: &Tray, offered: &mut u32, packet: &Packet) {
    let labels = &tray.control().lanes[packet.way as usize].labels;
    tray.write(packet.way, *offered, packet.bytes());
    labels[*offered as usize % SLOTS].store(packet.bytes().len() as u32, Relaxed);
    *offered = offered.wrapping_add(1);
}

/// What a label says, and its length.
fn split(label: u32) -> (u32, usize) {
    (label >> 16, usize::from(label as u16))
}
