//! The handlers of [`quickmatch_abi::shm::sidecar`]. They run inside the gate, on every send to
//! another function and every receive from one.

use alloc::rc::{Rc, Weak};
use alloc::string::String;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use quickmatch_abi::frame::ToHost;
use quickmatch_abi::shm::Ask;
use quickmatch_abi::shm::sidecar::{Counts, Direction, Handler};

use crate::clock::{Clock, NS_PER_SECOND};
use crate::file::{READABLE, WRITABLE};
use crate::host::Host;
use crate::wait::Waiters;
use crate::{Errno, Result};

/// The longest that counts wait to be reported.
const REPORT_NS: u64 = NS_PER_SECOND / 10;

pub struct Sidecar {
    host: Host,
    clock: Rc<Clock>,
    /// Each handler with its own state. A rate limit's is when it would next be idle, and a log's is
    /// how many messages it has still to skip.
    chain: RefCell<Vec<(Handler, Cell<u64>)>>,
    /// How often the chain has been replaced.
    edition: Cell<u64>,
    counts: RefCell<Counts>,
    report_at: Cell<Option<u64>>,
    /// The sockets that a rate limit holds up, and when the first may go on.
    delayed: RefCell<Vec<Weak<Waiters>>>,
    release_at: Cell<Option<u64>>,
}

/// The sidecar, as one socket meets it.
pub struct Watch {
    sidecar: Rc<Sidecar>,
    pub peer: Rc<str>,
    is_inbound: bool,
    waiters: Rc<Waiters>,
    /// An edition of the chain, and the first of its handlers that refuses the peer.
    refuser: Cell<(u64, Option<usize>)>,
    /// In each direction, whether the next message has been counted as delayed.
    is_delayed: [Cell<bool>; 2],
}

impl Sidecar {
    pub fn new(host: Host, clock: Rc<Clock>) -> Rc<Self> {
        let (chain, edition, counts, report_at, delayed, release_at) = Default::default();
        Rc::new(Self { host, clock, chain, edition, counts, report_at, delayed, release_at })
    }

    pub fn replace(&self, handlers: Vec<Handler>) {
        self.chain.replace(handlers.into_iter().map(|it| (it, Cell::new(0))).collect());
        self.edition.update(|edition| edition + 1);
        self.release();
    }

    pub fn watch(self: &Rc<Self>, peer: Rc<str>, is_inbound: bool, waiters: &Rc<Waiters>) -> Watch {
        let (refuser, is_delayed) = Default::default();
        Watch {
            sidecar: self.clone(),
            peer,
            is_inbound,
            waiters: waiters.clone(),
            refuser,
            is_delayed,
        }
    }

    pub fn next_deadline(&self) -> Option<u64> {
        self.report_at.get().into_iter().chain(self.release_at.get()).min()
    }

    pub fn expire(&self, now: u64) {
        self.release_at.get().filter(|&at| at <= now).inspect(|_| self.release());
        self.report_at.get().filter(|&at| at <= now).inspect(|_| self.report());
    }

    /// Tells the host what has been counted, if anything has.
    pub fn report(&self) {
        if self.report_at.take().is_some() {
            self.host.send(&ToHost::Shm(Ask::Counts(self.counts.take())));
        }
    }

    fn release(&self) {
        self.release_at.take();
        self.delayed.take().iter().filter_map(Weak::upgrade).for_each(|waiters| waiters.notify());
    }

    fn count(&self, change: impl FnOnce(&mut Counts)) {
        change(&mut self.counts.borrow_mut());
        self.report_at.update(|at| at.or_else(|| Some(self.clock.now() + REPORT_NS)));
    }
}

impl Watch {
    /// Runs `transfer` if every handler lets it, and then shows them the bytes that it says it moved.
    pub fn pass<T>(
        &self,
        way: Direction,
        transfer: impl FnOnce() -> (usize, Result<T>),
    ) -> Result<T> {
        let chain = self.sidecar.chain.borrow();
        let mut clock = None;
        let mut now = || *clock.get_or_insert_with(|| self.sidecar.clock.now());
        if let Some((stopper, errno)) = self.obstacle(&chain, way, &mut now) {
            self.tell_of(errno, way, &chain[..stopper]);
            return Err(errno);
        }
        let (bytes, result) = transfer();
        if bytes == 0 {
            return result;
        }
        self.is_delayed[way as usize].set(false);
        for (handler, state) in chain.iter() {
            match *handler {
                Handler::RateLimit { on, per_second, .. } if on == way => {
                    state.set(state.get().max(now()) + interval(per_second));
                }
                Handler::Metrics => self.sidecar.count(|counts| {
                    counts.messages[way as usize] += 1;
                    counts.bytes[way as usize] += bytes as u64;
                }),
                Handler::Log(every) => self.log(state, every, way, format_args!("{bytes} bytes")),
                Handler::Allow { .. } | Handler::RateLimit { .. } => {}
            }
        }
        result
    }

    /// Takes from a socket's `readiness` what a rate limit would make wait.
    pub fn limit(&self, readiness: u32) -> u32 {
        let chain = self.sidecar.chain.borrow();
        let held = [(Direction::Send, WRITABLE), (Direction::Receive, READABLE)]
            .into_iter()
            .filter(|&(way, bits)| {
                let obstacle = || self.obstacle(&chain, way, &mut || self.sidecar.clock.now());
                readiness & bits != 0 && matches!(obstacle(), Some((_, Errno::EAGAIN)))
            });
        held.fold(readiness, |readiness, (_, bits)| readiness & !bits)
    }

    /// The first handler that stops a message, and how. If it is to wait, the socket will be woken.
    fn obstacle(
        &self,
        chain: &[(Handler, Cell<u64>)],
        way: Direction,
        now: &mut impl FnMut() -> u64,
    ) -> Option<(usize, Errno)> {
        let (sidecar, edition) = (&self.sidecar, self.sidecar.edition.get());
        if self.refuser.get().0 != edition {
            self.refuser.set((edition, chain.iter().position(|it| self.is_refused_by(&it.0))));
        }
        let refuser = self.refuser.get().1;
        for (index, (handler, state)) in chain[..refuser.unwrap_or(chain.len())].iter().enumerate()
        {
            let &Handler::RateLimit { on, per_second, burst } = handler else { continue };
            let due =
                state.get().saturating_sub(u64::from(burst.max(1) - 1) * interval(per_second));
            if on == way && due > now() {
                let (mut delayed, own) =
                    (sidecar.delayed.borrow_mut(), Rc::downgrade(&self.waiters));
                delayed.retain(|it| it.strong_count() > 0 && !it.ptr_eq(&own));
                delayed.push(own);
                sidecar.release_at.update(|at| Some(at.map_or(due, |at| at.min(due))));
                return Some((index, Errno::EAGAIN));
            }
        }
        refuser.map(|index| (index, Errno::EACCES))
    }

    /// Host names lose their case, so it does not count here. The host's own check is exact.
    fn is_refused_by(&self, handler: &Handler) -> bool {
        let Handler::Allow { callers, callees } = handler else { return false };
        let name = self.peer.split(':').next().unwrap_or_default();
        let lacks_it = |list: &Vec<String>| !list.iter().any(|it| it.eq_ignore_ascii_case(name));
        if self.is_inbound { callers } else { callees }.as_ref().is_some_and(lacks_it)
    }

    /// Shows a message that was stopped to the handlers that came `before`.
    fn tell_of(&self, errno: Errno, way: Direction, before: &[(Handler, Cell<u64>)]) {
        let is_denied = errno == Errno::EACCES;
        if !is_denied && self.is_delayed[way as usize].replace(true) {
            return;
        }
        for (handler, state) in before {
            match *handler {
                Handler::Metrics if is_denied => self.sidecar.count(|counts| counts.denied += 1),
                Handler::Metrics => self.sidecar.count(|counts| counts.delayed += 1),
                Handler::Log(every) if is_denied => {
                    self.log(state, every, way, format_args!("denied"))
                }
                _ => {}
            }
        }
    }

    fn log(&self, to_skip: &Cell<u64>, every: u32, way: Direction, what: core::fmt::Arguments) {
        if to_skip.replace(to_skip.get().checked_sub(1).unwrap_or(u64::from(every.max(1) - 1))) == 0
        {
            let way = ["to", "from"][way as usize];
            self.sidecar.host.log(format_args!("sidecar: {way} {}: {what}", self.peer));
        }
    }
}

fn interval(per_second: u32) -> u64 {
    NS_PER_SECOND / u64::from(per_second.max(1))
}
