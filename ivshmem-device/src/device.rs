//! The device of [`quickmatch_abi::shm::device`]. It owns no thread, and never blocks.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::mem::{MaybeUninit, take};
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::SeqCst;

use quickmatch_abi::shm::MAX_ASKED;
use quickmatch_abi::shm::device::*;
use quickmatch_protocol::{Grant, Share};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fs::{SealFlags, fcntl_add_seals};
use rustix::io::Errno;

use crate::mapping::measure;
use crate::window::Aperture;
use crate::wire::{Heard, Wire};

/// In an event's number, beside the line: it is for the bell, and not the socket.
const BELL: u64 = 1 << Line::BITS;

/// One VM's way to its peers.
pub struct Device {
    pub(crate) aperture: Aperture,
    /// An `epoll` set of the lines whose peers are there.
    events: OwnedFd,
    lines: BTreeMap<Line, Attached>,
    /// By their first chunks.
    regions: BTreeMap<u16, Region>,
    /// What the monitor has given, and the guest has yet to take.
    allocated: VecDeque<Share<OwnedFd>>,
    /// What has been mapped since [`Self::take_mapped`].
    mapped: Vec<Range<usize>>,
    has_news: bool,
}

struct Attached {
    /// Absent once the peer has gone.
    wire: Option<Wire>,
    /// Present if it has memory.
    lease: Option<OwnedFd>,
    waiting: VecDeque<Share<OwnedFd>>,
}

struct Region {
    share: Share<OwnedFd>,
    offsets: Range<usize>,
    is_shared: bool,
}

/// A command's result for the guest, unless the host has failed and the VM must end.
type Outcome = io::Result<Result<i64, Errno>>;

impl Device {
    /// A device that has no peer.
    pub fn new() -> io::Result<Self> {
        let (lines, regions, allocated, mapped) = Default::default();
        let (aperture, events) =
            (Aperture::new(APERTURE_SIZE)?, epoll::create(CreateFlags::CLOEXEC)?);
        Ok(Self { aperture, events, lines, regions, allocated, mapped, has_news: false })
    }

    /// Where the aperture lies in this process, for as long as the device lives.
    pub fn aperture(&self) -> *mut u8 {
        self.aperture.start()
    }

    /// The parts of the aperture that have gained memory since the last call.
    pub fn take_mapped(&mut self) -> Vec<Range<usize>> {
        take(&mut self.mapped)
    }

    /// Whether a peer has come, rung or gone since the last call.
    pub fn take_news(&mut self) -> bool {
        take(&mut self.has_news)
    }

    /// Whether the guest has asked to be interrupted by that.
    pub fn interrupts(&self) -> bool {
        self.aperture.register(INTERRUPTS).load(SeqCst) != 0
    }

    /// Takes what the monitor gives.
    pub fn accept(&mut self, grant: Grant<OwnedFd>) -> io::Result<()> {
        match grant {
            Grant::Welcome { peer, common } => {
                let (bytes, _) = measure(&common)?;
                self.place(REGIONS.start, (bytes / CHUNK) as u16, common)??;
                self.aperture.register(COMMON).store(bytes as u64, SeqCst);
                self.aperture.register(PEER).store(peer.into(), SeqCst);
            }
            Grant::Line { line: line @ ..LINES, wire, memory } => {
                self.release(line)?;
                if let Some(share) = &memory {
                    let offsets = memory_of(line)..memory_of(line) + CHUNK;
                    (measure(share)? == (CHUNK, false)).then_some(()).ok_or(Errno::PROTO)?;
                    self.aperture.map(offsets.clone(), share.memory.as_fd(), true)?;
                    self.mapped.push(offsets);
                }
                let event = |kind| EventData::new_u64(kind | u64::from(line));
                epoll::add(&self.events, &wire.socket, event(0), EventFlags::IN)?;
                epoll::add(
                    &self.events,
                    &wire.own_bell,
                    event(BELL),
                    EventFlags::IN | EventFlags::ET,
                )?;
                let (wire, lease) = (Some(Wire(wire)), memory.map(|it| it.lease));
                self.lines.insert(line, Attached { wire, lease, waiting: VecDeque::new() });
                self.set(PRESENT, line, true);
            }
            Grant::Region(share) if self.allocated.len() < MAX_ASKED => {
                self.allocated.push_back(share)
            }
            Grant::Line { .. } | Grant::Region(_) => return Err(Errno::PROTO.into()),
        }
        self.has_news = true;
        Ok(())
    }

    /// Rings the peers that the guest has marked.
    pub fn ring(&self) {
        for first in (0..LINES).step_by(64) {
            let word = self.aperture.register(bit_of(RING, first).0);
            let mut bits = if word.load(SeqCst) == 0 { 0 } else { word.swap(0, SeqCst) };
            while bits != 0 {
                let line = self.lines.get(&(first + bits.trailing_zeros() as Line));
                line.and_then(|it| it.wire.as_ref()).inspect(|wire| wire.ring());
                bits &= bits - 1;
            }
        }
    }

    /// Answers the doorbell: that, and any command.
    pub fn attend(&mut self) -> io::Result<()> {
        self.ring();
        if let word @ 1.. = self.aperture.register(COMMAND).load(SeqCst) {
            let outcome =
                Command::decode(word).map_or(Ok(Err(Errno::INVAL)), |it| self.obey(it))?;
            let result = outcome.unwrap_or_else(|errno| -i64::from(errno.raw_os_error()));
            self.aperture.register(RESULT).store(result.cast_unsigned(), SeqCst);
            self.aperture.register(COMMAND).store(0, SeqCst);
        }
        Ok(())
    }

    /// Hears what peers have sent. Call it when the device's descriptor is readable.
    pub fn listen(&mut self) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); 2 * LINES as usize];
        let (events, _) = epoll::wait(&self.events, &mut room, Some(&Timespec::default()))?;
        events.iter().try_for_each(|event| match { event.data }.u64() {
            number if number & BELL == 0 => self.hear(number as Line),
            number => {
                self.note_ring(number as Line);
                Ok(())
            }
        })
    }

    /// Lets go of every peer and all memory. Whoever uses the device next starts afresh.
    pub fn leave(&mut self) -> io::Result<()> {
        self.aperture.unmap(CHUNK..APERTURE_SIZE)?;
        Vec::from_iter(self.lines.keys().copied())
            .into_iter()
            .try_for_each(|it| self.hang_up(it))?;
        (self.lines, self.regions, self.allocated, self.has_news) = Default::default();
        (0..quickmatch_abi::PAGE_SIZE)
            .step_by(8)
            .for_each(|at| self.aperture.register(at).store(0, SeqCst));
        Ok(())
    }

    fn obey(&mut self, command: Command) -> Outcome {
        match command {
            Command::Release(line) => self.release(line).and(Ok(Ok(0))),
            Command::Take { from, first, chunks } => {
                if self.lines.get(&from).is_some_and(|it| it.waiting.is_empty()) {
                    self.hear(from)?;
                }
                let waiting = match self.lines.get_mut(&from) {
                    _ if from == MONITOR => Some(&mut self.allocated),
                    line => line.map(|it| &mut it.waiting),
                };
                let share = waiting.and_then(VecDeque::pop_front);
                share.map_or(Ok(Err(Errno::NOMSG)), |share| self.place(first, chunks, share))
            }
            Command::Give(line, first) => self.pass(line, first, false),
            Command::Share(line, first) => self.pass(line, first, true),
            Command::Destroy(first) => match self.regions.remove(&first) {
                Some(region) => self.aperture.unmap(region.offsets).and(Ok(Ok(0))),
                None => Ok(Err(Errno::INVAL)),
            },
        }
    }

    fn place(&mut self, first: u16, chunks: u16, share: Share<OwnedFd>) -> Outcome {
        let offsets =
            usize::from(first) * CHUNK..(usize::from(first) + usize::from(chunks)) * CHUNK;
        let before = self.regions.range(..first.saturating_add(chunks)).next_back();
        let is_taken = before.is_some_and(|(_, it)| it.offsets.end > offsets.start);
        if chunks == 0 || first < REGIONS.start || offsets.end > APERTURE_SIZE || is_taken {
            return Ok(Err(Errno::INVAL));
        }
        let is_shared = match measure(&share) {
            Ok((bytes, is_shared)) if bytes == offsets.len() => is_shared,
            _ => return Ok(Err(Errno::PROTO)),
        };
        if self.aperture.map(offsets.clone(), share.memory.as_fd(), !is_shared).is_err() {
            // A failure may leave a hole, which something else of this process could then take.
            return self.aperture.unmap(offsets).and(Ok(Err(Errno::PROTO)));
        }
        self.mapped.push(offsets.clone());
        self.regions.insert(first, Region { share, offsets, is_shared });
        Ok(Ok(if is_shared { SHARED } else { 0 }))
    }

    /// The guest loses its power to write before the peer can have the region.
    fn pass(&mut self, line: Line, first: u16, keeps: bool) -> Outcome {
        let Some(region) = self.regions.get_mut(&first) else { return Ok(Err(Errno::INVAL)) };
        let (offsets, memory) = (region.offsets.clone(), region.share.memory.as_fd());
        if !keeps {
            self.aperture.unmap(offsets.clone())?;
        } else if !region.is_shared {
            if let Err(errno) = fcntl_add_seals(memory, SealFlags::FUTURE_WRITE) {
                return Ok(Err(errno));
            }
            region.is_shared = true;
            self.aperture.map(offsets.clone(), memory, false)?;
        }
        let wire = self.lines.get(&line).and_then(|it| it.wire.as_ref()).ok_or(Errno::PIPE);
        match wire.and_then(|wire| wire.give(&region.share)) {
            Err(errno) if !keeps => {
                self.aperture.map(offsets, memory, !region.is_shared).and(Ok(Err(errno)))
            }
            given => {
                (!keeps).then(|| self.regions.remove(&first));
                Ok(given.and(Ok(0)))
            }
        }
    }

    fn hear(&mut self, line: Line) -> io::Result<()> {
        while let Some(Attached { wire: Some(wire), waiting, .. }) = self.lines.get_mut(&line) {
            match wire.hear() {
                Heard::Nothing => break,
                Heard::Region(share) if waiting.len() < MAX_WAITING => waiting.push_back(share),
                Heard::Region(_) | Heard::Gone => return self.hang_up(line),
            }
            self.note_ring(line);
        }
        Ok(())
    }

    fn note_ring(&mut self, line: Line) {
        self.set(RUNG, line, true);
        self.has_news = true;
    }

    /// The line's memory stays, with any regions that have come, until the guest releases it.
    fn hang_up(&mut self, line: Line) -> io::Result<()> {
        let Some(wire) = self.lines.get_mut(&line).and_then(|it| it.wire.take()) else {
            return Ok(());
        };
        self.set(PRESENT, line, false);
        self.has_news = true;
        // To close them is not enough while another process has a copy.
        Ok([&wire.0.socket, &wire.0.own_bell]
            .into_iter()
            .try_for_each(|it| epoll::delete(&self.events, it))?)
    }

    fn release(&mut self, line: Line) -> io::Result<()> {
        self.hang_up(line)?;
        if let Some(Attached { lease: Some(_lease), .. }) = self.lines.remove(&line) {
            self.aperture.unmap(memory_of(line)..memory_of(line) + CHUNK)?;
        }
        Ok(())
    }

    fn set(&self, register: usize, line: Line, is_on: bool) {
        let (offset, bit) = bit_of(register, line);
        let word = self.aperture.register(offset);
        _ = if is_on { word.fetch_or(bit, SeqCst) } else { word.fetch_and(!bit, SeqCst) };
    }
}

/// It is readable when [`Device::listen`] has work.
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }
}
