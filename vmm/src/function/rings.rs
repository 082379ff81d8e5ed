//! The ring device of [`quickmatch_abi::rings`], which relays between guest RAM and a socket.
//!
//! It runs only while the vCPU is out of the guest, and never blocks.

use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use quickmatch_abi::rings::{
    AREA_SIZE, PARK_FOREVER, PORT_AREA, PORT_DOORBELL, PORT_TABLES_END, PORT_TABLES_START,
    RING_SIZE, Ring, STALE_MAP_ADDRESS, STALE_MAP_LEN, Span, TO_GUEST, TO_HOST,
};
use quickmatch_mmtemplate::PageSet;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};
use serde::{Deserialize, Serialize};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend};

use crate::devices::Fault;
use crate::map::{self, PAGE};
use crate::memory::Ram;
use crate::state::StateError;

/// What the guest has written to the device's ports.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RingState {
    area: Option<u32>,
    tables_start: u32,
    tables_end: u32,
}

impl RingState {
    /// The addresses that may hold page tables, if the guest has said.
    pub fn page_tables(&self) -> Option<Range<u64>> {
        let [start, end] = [self.tables_start, self.tables_end].map(|page| u64::from(page) * PAGE);
        Some(start..end).filter(|tables| !tables.is_empty())
    }
}

/// How long the guest has asked to wait for input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Park {
    Until(Instant),
    Forever,
}

/// The device.
pub struct Rings {
    ram: Ram,
    state: RingState,
    /// `None` once either side has closed it.
    channel: Option<OwnedFd>,
    park: Option<Park>,
    /// Input that is not yet in the ring, because that is full or the guest is being held.
    inbox: Vec<u8>,
    /// The bytes of the channel that have left the inbox.
    delivered: u64,
    outbox: Vec<u8>,
    /// Whether the socket had no room for some of the guest's output.
    congested: bool,
}

impl Rings {
    pub fn new(ram: Ram, channel: OwnedFd) -> Self {
        Self {
            ram,
            state: RingState::default(),
            channel: Some(channel),
            park: None,
            inbox: Vec::with_capacity(RING_SIZE),
            delivered: 0,
            outbox: Vec::new(),
            congested: false,
        }
    }

    /// Starts afresh on `channel`, or on none.
    pub fn connect(&mut self, channel: Option<OwnedFd>) {
        (self.channel, self.park, self.delivered, self.congested) = (channel, None, 0, false);
        self.inbox.clear();
    }

    pub fn save(&self) -> RingState {
        self.state
    }

    pub fn restore(&mut self, state: RingState) -> Result<(), StateError> {
        if state.area.is_some_and(|page| !self.fits(page)) {
            return Err(StateError::Impossible("the ring device"));
        }
        self.state = state;
        Ok(())
    }

    fn fits(&self, page: u32) -> bool {
        self.ram.get_slice(GuestAddress(u64::from(page) * PAGE), AREA_SIZE).is_ok()
    }

    /// Takes a write to one of the device's ports.
    pub fn write(&mut self, port: u16, value: u32) -> Result<(), Fault> {
        match port {
            PORT_AREA if self.state.area.is_some() => {}
            PORT_AREA if self.fits(value) => self.state.area = Some(value),
            PORT_AREA => return Err(Fault::RingArea(value)),
            PORT_DOORBELL if value == PARK_FOREVER => self.park = Some(Park::Forever),
            PORT_DOORBELL => {
                self.park = Some(Park::Until(Instant::now() + Duration::from_micros(value.into())));
            }
            PORT_TABLES_START if self.state.tables_start == 0 => self.state.tables_start = value,
            PORT_TABLES_END if self.state.tables_end == 0 => self.state.tables_end = value,
            _ => {}
        }
        Ok(())
    }

    pub fn is_open(&self) -> bool {
        self.channel.is_some()
    }

    pub fn is_congested(&self) -> bool {
        self.congested
    }

    /// Serves the doorbell, if it has been rung. Gives how long the guest has still to wait.
    pub fn park(&mut self) -> Result<Option<Park>, Fault> {
        let Some(park) = self.park else { return Ok(None) };
        self.send()?;
        let due = matches!(park, Park::Until(time) if time <= Instant::now());
        if due {
            self.receive();
        }
        let has_input = self.deliver()?;
        if self.congested {
            return Ok(Some(Park::Forever));
        }
        if has_input || due {
            self.park = None;
        }
        Ok(self.park)
    }

    /// Ends the guest's wait early.
    pub fn unpark(&mut self) {
        self.park = None;
    }

    /// What the socket must be polled for, for the guest to get further.
    pub fn interest(&self, input: bool, output: bool) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::IN, input && self.inbox.is_empty());
        flags.set(PollFlags::OUT, output && self.congested);
        let channel = self.channel.as_ref().filter(|_| !flags.is_empty())?;
        Some(PollFd::from_borrowed_fd(channel.as_fd(), flags))
    }

    /// Reads the socket unless input is already waiting, and says whether any now is.
    pub fn receive(&mut self) -> bool {
        if let Some(channel) = self.channel.as_ref().filter(|_| self.inbox.is_empty()) {
            let room = rustix::buffer::spare_capacity(&mut self.inbox);
            match rustix::net::recv(channel, room, RecvFlags::DONTWAIT) {
                Ok((1.., _)) | Err(Errno::AGAIN) => {}
                _ => self.connect(None),
            }
        }
        !self.inbox.is_empty()
    }

    /// Drops what is left of the channel's first `count` bytes, and says whether the guest has
    /// already been given more than those.
    pub fn skip_to(&mut self, count: u64) -> bool {
        while self.delivered < count && self.receive() {
            self.take((count - self.delivered).min(self.inbox.len() as u64) as usize);
        }
        self.delivered > count
    }

    pub fn has_delivered(&self, count: u64) -> bool {
        self.delivered == count
    }

    fn take(&mut self, len: usize) {
        self.inbox.drain(..len);
        self.delivered += len as u64;
    }

    /// Moves waiting input into the guest's ring, and says whether the ring holds any.
    pub fn deliver(&mut self) -> Result<bool, Fault> {
        let Some(area) = self.area() else { return Ok(false) };
        let (mut produced, consumed) = self.cursors(area, TO_GUEST)?;
        while !self.inbox.is_empty() {
            let Span { offset, len } =
                TO_GUEST.vacant(produced, consumed).ok_or(Fault::RingCursors)?;
            let len = len.min(self.inbox.len());
            if len == 0 {
                break;
            }
            self.ram.write_slice(&self.inbox[..len], at(area, offset))?;
            self.take(len);
            produced = produced.wrapping_add(len as u32);
            self.ram.write_obj(produced, at(area, TO_GUEST.produced))?;
        }
        Ok(produced != consumed)
    }

    /// Sends as much of the guest's output as the socket has room for, in one piece.
    pub fn send(&mut self) -> Result<(), Fault> {
        let (Some(area), Some(channel)) = (self.area(), &self.channel) else { return Ok(()) };
        let (produced, consumed) = self.cursors(area, TO_HOST)?;
        self.outbox.clear();
        loop {
            let start = self.outbox.len();
            let span = TO_HOST.filled(produced, consumed.wrapping_add(start as u32));
            match span.ok_or(Fault::RingCursors)? {
                Span { len: 0, .. } => break,
                Span { offset, len } => {
                    self.outbox.resize(start + len, 0);
                    self.ram.read_slice(&mut self.outbox[start..], at(area, offset))?;
                }
            }
        }
        if self.outbox.is_empty() {
            self.congested = false;
            return Ok(());
        }
        match rustix::net::send(channel, &self.outbox, SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
            Ok(sent) => {
                self.congested = sent < self.outbox.len();
                self.ram
                    .write_obj(consumed.wrapping_add(sent as u32), at(area, TO_HOST.consumed))?;
            }
            Err(Errno::AGAIN) => self.congested = true,
            Err(_) => self.connect(None),
        }
        Ok(())
    }

    /// The pages of RAM whose contents a parked guest says that it does not need.
    pub fn stale_pages(&self) -> Option<PageSet> {
        let area = self.area().filter(|_| self.park.is_some())?;
        let read = |offset| self.ram.read_obj::<u32>(at(area, offset)).ok().map(u64::from);
        let most = (self.ram.last_addr().0 + 1) / PAGE / 8;
        let mut bits = vec![0u8; read(STALE_MAP_LEN)?.min(most) as usize];
        self.ram.read_slice(&mut bits, GuestAddress(read(STALE_MAP_ADDRESS)?)).ok()?;
        let bytes = (0..).step_by(8).zip(bits).filter(|&(_, byte)| byte != 0);
        let set = bytes.flat_map(|(first, byte)| {
            (0..8).filter(move |bit| byte >> bit & 1 == 1).map(move |bit| first + bit)
        });
        Some(set.map(|frame: u64| (map::ram_offset(frame * PAGE) / PAGE) as u32).collect())
    }

    fn area(&self) -> Option<u64> {
        self.state.area.map(|page| u64::from(page) * PAGE)
    }

    fn cursors(&self, area: u64, ring: Ring) -> Result<(u32, u32), Fault> {
        let read = |offset| self.ram.read_obj::<u32>(at(area, offset));
        Ok((read(ring.produced)?, read(ring.consumed)?))
    }
}

fn at(area: u64, offset: usize) -> GuestAddress {
    GuestAddress(area + offset as u64)
}
