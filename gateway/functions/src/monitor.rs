//! Writes pcap. The file's header is a record of its own, and every other holds whole packets.

use std::time::{Duration, SystemTime};

use quickmatch_byway::{Error, Function, MAX_PACKET, MAX_RECORD, Outbox, Packet, Right, Verdict};

use crate::{Failure, open};

/// It says that times are in microseconds, and which byte order the file has.
const MAGIC: u32 = 0xa1b2_c3d4;
/// 2.4, as two little-endian halves.
const VERSION: u32 = 2 | 4 << 16;
const LINKTYPE_RAW: u32 = 101;
const PACKET_HEADER: usize = 16;

struct Monitor<W> {
    snap: usize,
    write: W,
    pending: Vec<u8>,
    /// When the first of those was seen. To read the clock may take a system call.
    time: Duration,
}

pub fn run(arguments: &[&str]) -> Result<(), Failure> {
    let snap = match arguments {
        [] => MAX_PACKET,
        ["--snap", bytes] => (bytes.parse().ok())
            .filter(|snap| (1..=MAX_PACKET).contains(snap))
            .ok_or(format!("--snap takes a number from 1 to {MAX_PACKET}"))?,
        _ => return Err("expected monitor [--snap BYTES]".into()),
    };
    let byway = open(&[])?;
    if !byway.rights().has(Right::RxVm) {
        byway.rights().require(Right::RxNet)?;
    }
    Ok(byway.serve(&mut Monitor::new(snap, quickmatch_byway::record)?)?)
}

impl<W: FnMut(&[u8]) -> Result<(), Error>> Monitor<W> {
    fn new(snap: usize, mut write: W) -> Result<Self, Error> {
        let header = [MAGIC, VERSION, 0, 0, snap as u32, LINKTYPE_RAW];
        write(header.map(u32::to_le_bytes).as_flattened())?;
        Ok(Self { snap, write, pending: Vec::with_capacity(MAX_RECORD), time: Duration::ZERO })
    }

    fn capture(&mut self, packet: &[u8]) -> Result<(), Error> {
        let kept = &packet[..packet.len().min(self.snap)];
        if self.pending.len() + PACKET_HEADER + kept.len() > MAX_RECORD {
            self.flush()?;
        }
        if self.pending.is_empty() {
            self.time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        }
        let (seconds, micros) = (self.time.as_secs() as u32, self.time.subsec_micros());
        let header = [seconds, micros, kept.len() as u32, packet.len() as u32];
        self.pending.extend_from_slice(header.map(u32::to_le_bytes).as_flattened());
        self.pending.extend_from_slice(kept);
        Ok(())
    }

    fn flush(&mut self) -> Result<(), Error> {
        if !self.pending.is_empty() {
            (self.write)(&self.pending)?;
            self.pending.clear();
        }
        Ok(())
    }
}

impl<W: FnMut(&[u8]) -> Result<(), Error>> Function for Monitor<W> {
    fn packet(&mut self, packet: &mut Packet<'_>, _: &mut Outbox) -> Result<Verdict, Error> {
        self.capture(packet.bytes()).map(|()| Verdict::Pass)
    }

    fn end_of_batch(&mut self, _: &mut Outbox) -> Result<(), Error> {
        self.flush()
    }
}

#[test]
fn the_header_comes_alone_and_then_whole_packets() {
    let mut records = Vec::new();
    let write = |record: &[u8]| {
        records.push(record.to_vec());
        Ok(())
    };
    let mut monitor = Monitor::new(1400, write).unwrap();
    (0..64).for_each(|byte| monitor.capture(&[byte; 1500]).unwrap());
    (0..2).for_each(|_| monitor.flush().unwrap());
    assert_eq!(records.iter().map(Vec::len).collect::<Vec<_>>(), [24, 46 * 1416, 18 * 1416]);
    assert_eq!(hex::encode(&records[0]), "d4c3b2a10200040000000000000000007805000065000000");
    for (byte, entry) in (0..).zip(records[1..].concat().chunks(1416)) {
        assert_eq!(entry[8..], [&[0x78, 5, 0, 0, 0xdc, 5, 0, 0][..], &[byte; 1400]].concat());
    }
}
