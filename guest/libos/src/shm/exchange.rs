//! All of a guest's connections and regions, and its dealings with the host about them.

use alloc::collections::{BTreeMap, VecDeque};
use alloc::rc::{Rc, Weak};
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};
use core::sync::atomic::AtomicU64;

use quickmatch_abi::frame::ToHost;
use quickmatch_abi::shm::connection::{Side, Wake};
use quickmatch_abi::shm::device::{CHUNK, Command, Line, MAX_REGION, MONITOR};
use quickmatch_abi::shm::{Ask, MAX_ASKED, News};

use super::Connection;
use super::device::Device;
use super::names::Names;
use super::pace::Pace;
use super::regions::{Region, Regions};
use super::sidecar::Sidecar;
use crate::clock::Clock;
use crate::host::Host;
use crate::memory::Physical;
use crate::wait::Waiters;
use crate::{Errno, Result};

/// A request that the host has yet to answer.
enum Asked {
    Connection(Weak<Connection>),
    Region(u16),
}

/// A connection that waits for its listener.
pub struct Offer {
    pub connection: Rc<Connection>,
    pub caller: Rc<str>,
    pub port: u16,
}

pub struct Exchange {
    pub names: Names,
    pub sidecar: Rc<Sidecar>,
    pub regions: Regions,
    /// Those who wait for a region.
    pub waiters: Waiters,
    pub(super) device: Device,
    pub(super) physical: Rc<Physical>,
    /// Those that have lines.
    pub(super) connections: RefCell<Vec<Weak<Connection>>>,
    clock: Rc<Clock>,
    asked: RefCell<BTreeMap<u64, Asked>>,
    last_id: Cell<u64>,
    allocated: RefCell<BTreeMap<u64, Result<Region>>>,
    offers: RefCell<VecDeque<Offer>>,
    offered: Cell<u64>,
    is_serving: Cell<bool>,
    pace: Pace,
}

impl Exchange {
    pub fn new(
        physical: Rc<Physical>,
        clock: Rc<Clock>,
        aperture: &'static [AtomicU64],
    ) -> Rc<Self> {
        let device = Device { machine: physical.machine, aperture };
        let (
            names,
            waiters,
            connections,
            asked,
            last_id,
            allocated,
            offers,
            offered,
            is_serving,
            pace,
        ) = Default::default();
        let (sidecar, regions) = (
            Sidecar::new(Host(device.machine), clock.clone()),
            Regions::new(device, physical.clone()),
        );
        Rc::new(Self {
            names,
            sidecar,
            regions,
            waiters,
            device,
            physical,
            connections,
            clock,
            asked,
            last_id,
            allocated,
            offers,
            offered,
            is_serving,
            pace,
        })
    }

    /// Whether the host or a peer may have news that someone is waiting for.
    pub fn is_active(&self) -> bool {
        self.has_lines() || !self.asked.borrow().is_empty() || self.is_serving()
    }

    pub fn has_lines(&self) -> bool {
        !self.connections.borrow().is_empty()
    }

    /// Whether a thread sleeps until some connection has news.
    pub fn is_awaited(&self) -> bool {
        self.any(|connection| connection.waiters.has_sleeper())
    }

    /// Whether threads are to run although there is no invocation.
    pub fn is_serving(&self) -> bool {
        self.is_serving.get()
    }

    /// Ends that if every connection that was offered has been closed, and says whether it did.
    pub fn finish_serving(&self) -> bool {
        let is_done = self.is_serving() && !self.any(|it| it.side == Side::Callee);
        if is_done {
            self.is_serving.set(false);
        }
        is_done
    }

    /// What tells the host so.
    pub fn served(&self) -> Ask<'static> {
        Ask::Served(self.offered.get())
    }

    /// Asks for a connection's line.
    pub fn dial(&self, connection: &Rc<Connection>, function: &str, port: u16) -> Result<()> {
        self.ask(Asked::Connection(Rc::downgrade(connection)), |id| Ask::Connect {
            id,
            function,
            port,
        })
        .map(drop)
    }

    /// Asks for a region, and gives the id by which to [`Self::collect`] it.
    pub fn allocate(&self, len: usize) -> Result<u64> {
        let chunks =
            u16::try_from(len.div_ceil(CHUNK)).ok().filter(|it| (1..=MAX_REGION).contains(it));
        let chunks = chunks.ok_or(Errno::EINVAL)?;
        self.regions.place(chunks)?;
        self.ask(Asked::Region(chunks), |id| Ask::Allocate { id, chunks })
    }

    pub fn collect(&self, id: u64) -> Option<Result<Region>> {
        self.allocated.borrow_mut().remove(&id)
    }

    fn ask<'a>(&self, asked: Asked, frame: impl FnOnce(u64) -> Ask<'a>) -> Result<u64> {
        if self.asked.borrow().len() == MAX_ASKED {
            return Err(Errno::ENOBUFS);
        }
        let id = self.last_id.get() + 1;
        self.last_id.set(id);
        self.asked.borrow_mut().insert(id, asked);
        Host(self.device.machine).send(&ToHost::Shm(frame(id)));
        Ok(id)
    }

    /// Takes in the host's news.
    pub fn receive(self: &Rc<Self>, news: News) {
        let asked =
            |id| self.asked.borrow_mut().remove(&id).expect("the host answers what was asked");
        match news {
            News::Connected(id, line) => match asked(id) {
                Asked::Connection(it) if let Some(connection) = it.upgrade() => {
                    connection.attach(line)
                }
                _ => _ = self.device.command(Command::Release(line)),
            },
            News::Allocated(id) => {
                let Asked::Region(chunks) = asked(id) else { return };
                // With no place left, the device refuses it and drops it.
                let first = self.regions.place(chunks);
                let taken = self.regions.take(MONITOR, first.unwrap_or(0), chunks);
                self.answer(id, first.and(taken));
            }
            News::Refused(id, errno, why) => {
                Host(self.device.machine).log(format_args!("quickmatch: {why}"));
                match (asked(id), Errno::new(errno.into())) {
                    (Asked::Connection(it), errno) => {
                        _ = it.upgrade().inspect(|it| it.refuse(errno))
                    }
                    (Asked::Region(_), errno) => self.answer(id, Err(errno)),
                }
            }
            News::Offer { line, caller, port, .. } => {
                self.offers.borrow_mut().extend(line.map(|line| {
                    let connection = Connection::new(self, Side::Callee, Rc::default());
                    connection.attach(line);
                    Offer { connection, caller: caller.into(), port }
                }));
                self.offered.update(|count| count + 1);
                self.is_serving.set(true);
            }
            News::Sidecar(handlers) => self.sidecar.replace(handlers),
        }
    }

    fn answer(&self, id: u64, region: Result<Region>) {
        self.allocated.borrow_mut().insert(id, region);
        self.waiters.notify();
    }

    /// Keeps the offers that `admit` gives back.
    pub fn sift_offers(&self, admit: impl FnMut(Offer) -> Option<Offer>) {
        if !self.offers.borrow().is_empty() {
            let left = self.offers.take().into_iter().filter_map(admit).collect();
            self.offers.replace(left);
        }
    }

    /// Wakes whoever waits on a connection that has changed, and says whether any has.
    pub fn poll(&self) -> bool {
        let mut has_news = false;
        self.each(|connection| has_news |= connection.look());
        has_news
    }

    /// Polls for a while, or for `timeout_ns`, and says whether there was news.
    pub fn spin(&self, timeout_ns: Option<u64>) -> bool {
        let mut patience = 0;
        self.each(|connection| patience = patience.max(connection.patience_ns.get()));
        if patience == 0 || !self.pace.should_poll() {
            return false;
        }
        if self.pace.rest(self.clock.now()) {
            self.device.machine.ring();
        }
        let until = self.clock.now() + timeout_ns.map_or(patience, |it| it.min(patience));
        let mut has_news = false;
        while !has_news && self.clock.now() < until {
            has_news = (0..16).any(|_| self.poll());
        }
        self.pace.polled(has_news);
        has_news
    }

    /// Runs `wait` unless there is news, and has peers ring until it returns.
    pub fn doze(&self, wait: impl FnOnce()) {
        self.each(Connection::doze);
        if !self.poll() {
            // The host rings for a guest that sleeps.
            self.pace.rest(self.clock.now());
            wait();
        }
        self.each(Connection::rouse);
    }

    /// Notes a message on a line, and wakes its peer if that is asleep.
    #[inline]
    pub(super) fn ring(&self, line: Line, Wake(is_asleep): Wake) {
        if is_asleep {
            self.device.mark(line);
            self.pace.ring(|| self.clock.now(), || self.device.machine.ring());
        } else {
            self.pace.pass(|| self.clock.now());
        }
    }

    /// Makes a ring that was put off, if it can wait no longer.
    pub fn ring_if_due(&self) {
        if self.pace.take_overdue(|| self.clock.now()) {
            self.device.machine.ring();
        }
    }

    fn each(&self, mut visit: impl FnMut(&Connection)) {
        self.any(|connection| {
            visit(connection);
            false
        });
    }

    fn any(&self, mut is_it: impl FnMut(&Connection) -> bool) -> bool {
        self.connections.borrow().iter().filter_map(Weak::upgrade).any(|it| is_it(&it))
    }
}
