//! Looks for patterns in what clients send, however they cut it into segments.

#[cfg(feature = "fuzz")]
pub mod fuzz;
mod patterns;
mod stream;
#[cfg(test)]
mod tests;

use std::fmt::{Display, Write};
use std::time::SystemTime;

use patterns::Patterns;
use quickmatch_byway::{
    Direction, Error, Function, MAX_RECORD, Outbox, Packet, Protocol, Right, Tcp, Verdict, record,
};
use stream::{Doubt, Stream};

use crate::flows::{Flows, Key};
use crate::{Failure, open};

const FLOWS: usize = 8192;
/// What all streams together may hold, and what they are then brought down to.
const MOST_HELD: usize = 32 << 20;
const AFTER_SWEEP: usize = 24 << 20;
/// What each can have, with the table full.
const SHARE: usize = AFTER_SWEEP / (FLOWS + FLOWS / 2);
/// More than any line of the output takes.
const LINE: usize = 2048;

struct Scanner {
    patterns: Patterns,
    /// It can drop packets, and so it misses none.
    filters: bool,
    /// It misses none of the VM's either, and so need not believe a client about a connection.
    hears_vm: bool,
    stops: bool,
    flows: Flows<Flow>,
    /// At least what the streams hold.
    held: usize,
    run: Vec<u8>,
    report: Report,
}

struct Flow {
    stream: Stream,
    phase: Phase,
    blocked: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Opening,
    Open,
    Closed,
}

/// What has been found, and not yet acted on.
#[derive(Default)]
struct Report {
    lines: String,
    hit: bool,
}

pub fn run(arguments: &[&str]) -> Result<(), Failure> {
    let (options, texts): (Vec<&str>, Vec<&str>) =
        arguments.iter().partition(|word| word.starts_with("--"));
    if let Some(option) = options.iter().find(|&&option| option != "--stop") {
        return Err(format!(r"there is no option {option}; in a pattern, \x2d is a hyphen").into());
    }
    let (patterns, stops) = (Patterns::new(&texts)?, !options.is_empty());
    let byway = open(&[Right::RxNet])?;
    let rights = byway.rights();
    if stops {
        rights.require(Right::VmStatus)?;
    }
    let hears_vm = rights.has(Right::RxVm) && rights.has(Right::FilterNet);
    let scanner = Scanner::new(patterns, rights.has(Right::FilterVm), hears_vm);
    Ok(byway.serve(&mut Scanner { stops, ..scanner })?)
}

impl Function for Scanner {
    fn packet(&mut self, packet: &mut Packet<'_>, _: &mut Outbox) -> Result<Verdict, Error> {
        Ok(if self.admits(packet) || !self.filters { Verdict::Pass } else { Verdict::Drop })
    }

    fn end_of_batch(&mut self, outbox: &mut Outbox) -> Result<(), Error> {
        if self.stops && self.report.hit {
            match outbox.stop() {
                // Every request that waits is a stop already.
                Ok(()) | Err(Error::Full) => self.report.hit = false,
                Err(error) => return Err(error),
            }
        }
        if !self.report.lines.is_empty() {
            record(self.report.lines.as_bytes())?;
            self.report.lines.clear();
        }
        Ok(())
    }
}

impl Scanner {
    fn new(patterns: Patterns, filters: bool, hears_vm: bool) -> Self {
        let (flows, run, report) = (Flows::new(FLOWS), Vec::new(), Report::default());
        Self { patterns, filters, hears_vm, stops: false, flows, held: 0, run, report }
    }

    fn admits(&mut self, packet: &Packet<'_>) -> bool {
        let (key, payload) = (Key::of(packet), packet.payload());
        match (packet.direction(), packet.tcp()) {
            (Direction::ToNet, tcp) => {
                if let Some(tcp) = tcp.filter(|_| self.hears_vm) {
                    self.hear(key, tcp);
                }
                true
            }
            (Direction::ToVm, None) => self.datagram(key, payload),
            (Direction::ToVm, Some(tcp)) if tcp.has(Tcp::SYN) => self.syn(key, tcp, payload),
            (Direction::ToVm, Some(tcp)) => self.segment(key, tcp, payload),
        }
    }

    fn hear(&mut self, key: Key, tcp: Tcp) {
        let flow = self.flows.get(&key);
        if tcp.has(Tcp::SYN) && tcp.has(Tcp::ACK) {
            if !flow.is_some_and(|flow| flow.stream.is_opening_at(tcp.ack)) {
                self.begin(key, tcp.ack, false);
            }
        } else if let Some(flow) = flow {
            if tcp.has(Tcp::ACK) && !tcp.has(Tcp::RST) {
                flow.stream.acknowledge(tcp.ack);
            }
            if let Some(established) = flow.advance(tcp) {
                self.flows.set_established(key, established);
            }
        }
    }

    fn datagram(&mut self, key: Key, payload: &[u8]) -> bool {
        if self.filters && self.flows.get(&key).is_some() {
            return false;
        }
        let clean = self.is_clean(key, payload);
        if !clean && self.filters {
            self.begin(key, 0, true);
        }
        clean
    }

    fn syn(&mut self, key: Key, tcp: Tcp, payload: &[u8]) -> bool {
        // A client whose SYN is dropped sends another, with no data in it.
        if !payload.is_empty() {
            self.is_clean(key, payload);
            return false;
        }
        match self.flows.get(&key) {
            _ if self.hears_vm => {}
            Some(flow) if flow.blocked => return false,
            // The VM ignores a SYN on an open connection, so it must not wipe what is known.
            Some(flow) if flow.phase != Phase::Closed && flow.stream.held() > 0 => {}
            _ => self.begin(key, tcp.seq.wrapping_add(1), false),
        }
        true
    }

    fn segment(&mut self, key: Key, tcp: Tcp, payload: &[u8]) -> bool {
        if !self.filters && !payload.is_empty() && self.flows.get(&key).is_none() {
            self.begin(key, tcp.seq, false);
        }
        // What came before data on an unknown connection may have been half of a pattern.
        let Some(flow) = self.flows.get(&key) else { return payload.is_empty() };
        if flow.blocked {
            return false;
        }
        // The VM would take the urgent byte out of the stream, and join its neighbours.
        if tcp.has(Tcp::URG) {
            self.report.note(key, "urgent data");
            self.is_clean(key, payload);
            return false;
        }
        let before = flow.stream.held();
        let mut added = flow.stream.add(tcp.seq, payload, &mut self.run);
        if added == Err(Doubt::Ahead) && !self.filters {
            // A packet that it missed has left a gap that nothing will fill.
            flow.stream = Stream::new(tcp.seq, self.patterns.longest());
            added = flow.stream.add(tcp.seq, payload, &mut self.run);
        }
        self.held += flow.stream.held().saturating_sub(before);
        let admitted = match added {
            Ok(None) => true,
            Ok(Some(new)) => {
                let clean = self.report.hits(key, self.patterns.find(&self.run, new));
                flow.blocked = !clean && self.filters;
                clean
            }
            // A keep-alive may repeat a place with any byte.
            Err(_) if matches!(payload, &[byte] if !self.patterns.any_has(byte)) => true,
            Err(doubt) => {
                match doubt {
                    Doubt::Differs => self.report.note(key, "a retransmission that differs"),
                    Doubt::Old => self.report.note(key, "a retransmission too old to check"),
                    Doubt::Ahead => {}
                }
                let clean = self.report.hits(key, self.patterns.find(payload, 0..payload.len()));
                flow.blocked = !clean && self.filters;
                false
            }
        };
        if !self.hears_vm
            && let Some(established) = flow.advance(tcp)
        {
            self.flows.set_established(key, established);
        }
        if self.held > MOST_HELD {
            self.sweep();
        }
        admitted
    }

    fn is_clean(&mut self, key: Key, payload: &[u8]) -> bool {
        self.report.hits(key, self.patterns.find(payload, 0..payload.len()))
    }

    fn begin(&mut self, key: Key, origin: u32, blocked: bool) {
        let stream = Stream::new(origin, self.patterns.longest());
        self.flows.insert(key, Flow { stream, phase: Phase::Opening, blocked });
    }

    /// Takes old bytes from idle streams. If gaps hold too much even so, the worst streams go.
    fn sweep(&mut self) {
        self.held = self.flows.idlest_first().map(|flow| flow.stream.held()).sum();
        for limit in [None, Some(128 * SHARE), Some(8 * SHARE), Some(SHARE)] {
            for Flow { stream, .. } in self.flows.idlest_first() {
                if self.held <= AFTER_SWEEP {
                    return;
                }
                let before = stream.held();
                stream.shrink(SHARE);
                if limit.is_some_and(|limit| stream.held() > limit) {
                    stream.abandon();
                }
                self.held -= before - stream.held();
            }
        }
    }
}

impl Flow {
    /// If the segment changes whether it is established, says how.
    fn advance(&mut self, tcp: Tcp) -> Option<bool> {
        let phase = match self.phase {
            _ if tcp.has(Tcp::FIN | Tcp::RST) => Phase::Closed,
            Phase::Opening => Phase::Open,
            phase => phase,
        };
        (std::mem::replace(&mut self.phase, phase) != phase).then_some(phase == Phase::Open)
    }
}

impl Report {
    /// Says whether there were none.
    fn hits(&mut self, key: Key, patterns: Vec<&[u8]>) -> bool {
        for pattern in &patterns {
            self.note(key, format_args!("found \"{}\"", pattern.escape_ascii()));
            self.hit = true;
        }
        patterns.is_empty()
    }

    /// A batch's lines are one record, and those that do not fit are lost.
    fn note(&mut self, Key { protocol, client, service }: Key, what: impl Display) {
        if self.lines.len() + LINE <= MAX_RECORD {
            let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let protocol = if protocol == Protocol::Tcp { "tcp" } else { "udp" };
            let _ = writeln!(self.lines, "{time} {protocol} {client} > {service} {what}");
        }
    }
}
