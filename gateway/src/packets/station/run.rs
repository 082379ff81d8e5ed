//! The rings that one process of a network function shares with the path. An error ends its run.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::fence;
use std::time::Duration;

use quickmatch_byway::layout::{REQUESTS, SLOTS, VERSION, verdict};
use quickmatch_protocol::Socket;
use rustix::net::{SendFlags, send};

use super::super::orders::Tally;
use super::super::packet::{Packet, Way};
use super::super::terms::Terms;
use super::super::tray::Tray;
use super::Outcome;

/// The most packets that wait for one function in one direction.
const MAX_HELD: usize = 4096;

/// How long a function may answer nothing while packets wait, and how long it has to start.
const PATIENCE: Duration = Duration::from_secs(2);
const STARTING: Duration = Duration::from_secs(10);

/// After this much of that patience, it has stalled.
const STALL: Duration = Duration::from_millis(10);

/// The life of one process.
pub struct Run {
    tray: Tray,
    pub bell: Socket,
    lanes: [Lane; 2],
    requests: u32,
    pub is_ready: bool,
    pub is_stalled: bool,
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
pub type Request = (u32, Option<Vec<u8>>);

impl Run {
    /// Gives new memory to the process at the far end of `bell`.
    pub fn new(bell: Socket, rights: u32, now: Duration) -> io::Result<Self> {
        let (tray, files) = Tray::new(rights)?;
        bell.set_nonblocking(true)?;
        bell.send(&0u8, &files)?;
        let (lanes, requests, is_ready, is_stalled, has_news) = Default::default();
        let deadline = Some(now + STARTING);
        Ok(Self { tray, bell, lanes, requests, is_ready, is_stalled, has_news, deadline })
    }

    pub fn can_hold(&self, way: Way) -> bool {
        self.lanes[way as usize].held.len() < MAX_HELD
    }

    /// Keeps a packet until the function has decided on it.
    pub fn hold(&mut self, packet: Packet) {
        self.lanes[packet.way as usize].held.push_back(packet);
    }

    pub fn holds_packets(&self) -> bool {
        self.lanes.iter().any(|lane| !lane.held.is_empty())
    }

    pub fn has_verdicts(&self) -> bool {
        let mut lanes = self.tray.control().lanes.iter().zip(&self.lanes);
        lanes.any(|(theirs, ours)| theirs.answered.0.load(Relaxed) != ours.answered)
    }

    pub fn into_held(self) -> impl Iterator<Item = Packet> {
        self.lanes.into_iter().flat_map(|lane| lane.held)
    }

    pub fn can_show(&self, way: Way) -> bool {
        self.lanes[way as usize].has_room()
    }

    /// Offers a copy of a packet that does not wait.
    pub fn show(&mut self, packet: &Packet) {
        show(&self.tray, &mut self.lanes[packet.way as usize].offered, packet);
        self.has_news = true;
    }

    /// Offers the held packets that there is room for, and rings if the function is asleep.
    pub fn publish(&mut self, now: Duration, tally: &mut Tally) {
        let Self { tray, bell, lanes, has_news, deadline, .. } = self;
        for lane in &mut *lanes {
            while let Some(packet) = lane.held.get(lane.waiting()).filter(|_| lane.has_room()) {
                show(tray, &mut lane.offered, packet);
                (*has_news, tally.offered) = (true, tally.offered + 1);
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

    /// Asks to be rung, and says when it next needs a turn. No request is taken before `asks_at`.
    pub fn doze(&self, now: Duration, asks_at: Duration) -> Option<Duration> {
        let control = self.tray.control();
        control.gateway_sleeps.0.store(1, Relaxed);
        fence(SeqCst);
        let has_news =
            self.has_verdicts() || !self.is_ready && control.version.0.load(Relaxed) != 0;
        let asks = control.requests.made.0.load(Relaxed) != self.requests;
        let stalls_at = self.stalls_at().filter(|_| !self.is_stalled);
        let all = [has_news.then_some(now), asks.then_some(asks_at), stalls_at, self.deadline];
        all.into_iter().flatten().min()
    }

    /// Begins a turn, during which the function need not ring.
    pub fn has_become_ready(&mut self, now: Duration) -> Result<bool, &'static str> {
        let control = self.tray.control();
        control.gateway_sleeps.0.store(0, Relaxed);
        if self.is_ready {
            return Ok(false);
        }
        match control.version.0.load(Acquire) {
            0 if self.is_late(now) => return Err("it was not ready in 10 seconds"),
            0 => {}
            VERSION => (self.is_ready, self.deadline) = (true, None),
            _ => return Err("it was built for a later version of Quickmatch"),
        }
        Ok(self.is_ready)
    }

    /// Says whether it has stalled, if that has changed.
    pub fn check_time(&mut self, now: Duration) -> Result<Option<bool>, &'static str> {
        if self.is_late(now) {
            return Err("it answered nothing for 2 seconds");
        }
        let is_stalled = self.stalls_at().is_some_and(|it| now >= it);
        Ok((std::mem::replace(&mut self.is_stalled, is_stalled) != is_stalled)
            .then_some(is_stalled))
    }

    fn is_late(&self, now: Duration) -> bool {
        self.deadline.is_some_and(|it| now >= it)
    }

    fn stalls_at(&self) -> Option<Duration> {
        self.deadline.filter(|_| self.is_ready).map(|it| it + STALL - PATIENCE)
    }

    pub fn take_verdicts(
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
                (verdict::DROP, _) if terms.may_drop(way) => {
                    tally.dropped += 1;
                    None
                }
                (verdict::CHANGED, Some(old)) if terms.may_change(way) => {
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
    pub fn take_request(&mut self) -> Result<Option<Request>, &'static str> {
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
