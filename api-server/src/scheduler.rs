//! Which instance serves a request, and when instances freeze, sleep and end.
//!
//! This is bookkeeping alone: time is an argument, and instances are handed back to be dropped.
//!
//! ```text
//!             ┌─────────── acquire ────────────┬────────┬─────────┐
//!             ▼                                │        │         │
//! vacancy ─▶ busy ─▶ (settling) ─ release ─▶ idle ─▶ frozen ─▶ asleep ─▶ ended
//! ```

mod relief;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

pub use self::relief::Budget;
use self::relief::Weight;

/// How long an instance is idle before it is frozen.
pub const FREEZE_AFTER: Duration = Duration::from_secs(1);

/// How long after its reply an instance is worth waiting for, rather than starting another.
pub const SETTLING: Duration = Duration::from_millis(10);

/// One instance's share of the node's limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seat {
    /// The deployment that it runs.
    function: Uuid,
    id: u64,
}

/// The answer to a request for an instance.
#[derive(Debug, PartialEq, Eq)]
pub enum Grant<T> {
    /// Use this one.
    Idle(Seat, T),
    /// Start one. If room had to be made, this is the instance that gave way.
    Vacancy(Seat, Option<T>),
    /// One is about to be idle. Ask again when it is, or at this time.
    Wait(Instant),
    /// The node is at its limit, and every instance is busy.
    Full,
}

/// One line of a function's list of instances.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[schema(as = Instance)]
pub struct Listing {
    pub id: u64,
    pub pid: u32,
    pub state: State,
}

/// What an instance is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = InstanceState)]
pub enum State {
    Busy,
    Idle,
    Frozen,
}

/// The instances of every function on a node.
pub struct Scheduler<T> {
    /// How many instances each function keeps, whatever their age and whoever wants their seats.
    pub floors: HashMap<Uuid, usize>,
    limit: usize,
    keep_alive: Duration,
    groups: BTreeMap<Uuid, Group<T>>,
    seats: usize,
    last_id: u64,
    /// When memory was last short.
    last_short: Option<Instant>,
}

/// The instances of one function.
struct Group<T> {
    busy: BTreeMap<u64, Busy>,
    /// The longest idle comes first.
    idle: VecDeque<Idle<T>>,
}

#[derive(Default)]
struct Busy {
    /// Unknown until it has started.
    pid: Option<u32>,
    /// It has replied, and one request may wait for it until then.
    expected_by: Option<Instant>,
    /// It is to end with its request.
    doomed: bool,
}

struct Idle<T> {
    id: u64,
    pid: Option<u32>,
    since: Instant,
    frozen: bool,
    weight: Weight,
    instance: T,
}

impl<T> Scheduler<T> {
    /// Allows `limit` instances in all, and keeps each for `keep_alive` after its last request.
    pub fn new(limit: usize, keep_alive: Duration) -> Self {
        let (floors, groups) = Default::default();
        Self { floors, limit, keep_alive, groups, seats: 0, last_id: 0, last_short: None }
    }

    /// Finds a seat for one request, which must be given back by `release` or `vacate`.
    pub fn acquire(&mut self, function: Uuid, now: Instant) -> Grant<T> {
        if let Some(group) = self.groups.get_mut(&function) {
            // The last used has the warmest caches, and choosing it lets a surplus age out.
            if let Some(Idle { id, pid, instance, .. }) = group.idle.pop_back() {
                group.busy.insert(id, Busy { pid, ..Busy::default() });
                return Grant::Idle(Seat { function, id }, instance);
            }
            let mut settling = group.busy.values_mut().filter_map(|busy| busy.expected_by.take());
            if let Some(time) = settling.find(|&time| time > now) {
                return Grant::Wait(time);
            }
        }
        self.make_room(function)
    }

    /// The same, but the seat is never that of one of the function's idle instances.
    pub fn make_room(&mut self, function: Uuid) -> Grant<T> {
        let mut evicted = None;
        if self.seats < self.limit {
            self.seats += 1;
        } else {
            let Some(longest_idle) = self.evict() else { return Grant::Full };
            evicted = Some(longest_idle);
        }
        self.last_id += 1;
        let group = self.groups.entry(function).or_insert_with(Group::new);
        group.busy.insert(self.last_id, Busy::default());
        Grant::Vacancy(Seat { function, id: self.last_id }, evicted)
    }

    /// Whether a function has an instance that is idle, or is about to be.
    pub fn has_idle(&self, function: Uuid, now: Instant) -> bool {
        self.groups.get(&function).is_some_and(|group| {
            !group.idle.is_empty() || group.busy.values().any(|it| it.expected_by > Some(now))
        })
    }

    /// Whether [`Self::make_room`] would find none.
    pub fn is_full(&self) -> bool {
        let can_yield =
            |(id, it): (_, &Group<T>)| !it.idle.is_empty() && it.surplus(self.floors.get(id)) > 0;
        self.seats >= self.limit && !self.groups.iter().any(can_yield)
    }

    /// How many are taken.
    pub fn seats(&self) -> usize {
        self.seats
    }

    /// Notes the process that has filled a vacancy.
    pub fn started(&mut self, seat: Seat, pid: u32) {
        if let Some(busy) = self.busy(seat) {
            busy.pid = Some(pid);
        }
    }

    /// Notes that an instance has replied, and is not yet ready for more.
    pub fn settling(&mut self, seat: Seat, now: Instant) {
        if let Some(busy) = self.busy(seat) {
            busy.expected_by = Some(now + SETTLING);
        }
    }

    /// Whether a busy instance is to end with its request.
    pub fn is_doomed(&mut self, seat: Seat) -> bool {
        self.busy(seat).is_none_or(|busy| busy.doomed)
    }

    /// Makes an instance idle, or hands it back if it is to end.
    pub fn release(&mut self, seat: Seat, instance: T, now: Instant) -> Option<T> {
        let is_spare = self.keep_alive.is_zero() && self.surplus(seat.function) > 0;
        let Some(group) = self.groups.get_mut(&seat.function) else { return Some(instance) };
        let Some(Busy { pid, doomed, .. }) = group.busy.remove(&seat.id) else {
            return Some(instance);
        };
        if doomed || is_spare {
            self.seats -= 1;
            return Some(instance);
        }
        let (frozen, weight) = Default::default();
        group.idle.push_back(Idle { id: seat.id, pid, since: now, frozen, weight, instance });
        None
    }

    /// Frees the seat of an instance that has ended, or never started.
    pub fn vacate(&mut self, seat: Seat) {
        let busy = self.groups.get_mut(&seat.function).and_then(|it| it.busy.remove(&seat.id));
        self.seats -= usize::from(busy.is_some());
    }

    /// Hands back a function's idle instances, and has its busy ones end with their requests.
    pub fn clear(&mut self, function: Uuid) -> Vec<T> {
        for busy in self.groups.get_mut(&function).into_iter().flat_map(|it| it.busy.values_mut()) {
            busy.doomed = true;
        }
        self.retain(function, |_| false)
    }

    /// Hands back those of a function's idle instances that `keep` refuses.
    pub fn retain(&mut self, function: Uuid, mut keep: impl FnMut(&mut T) -> bool) -> Vec<T> {
        let mut ended = Vec::new();
        if let Some(group) = self.groups.get_mut(&function) {
            group.sift(&mut ended, |idle| keep(&mut idle.instance));
        }
        self.seats -= ended.len();
        ended
    }

    /// Calls `freeze` on each instance that has become due for it. Hands back those for which
    /// that fails, and those that have outlived the keep-alive.
    pub fn age(&mut self, now: Instant, mut freeze: impl FnMut(&mut T) -> bool) -> Vec<T> {
        let mut ended = Vec::new();
        self.groups.retain(|function, group| {
            let mut surplus = group.surplus(self.floors.get(function));
            group.sift(&mut ended, |idle| match now.saturating_duration_since(idle.since) {
                age if age >= self.keep_alive && surplus > 0 => {
                    surplus -= 1;
                    false
                }
                age if age >= FREEZE_AFTER && !idle.frozen => {
                    idle.frozen = true;
                    freeze(&mut idle.instance)
                }
                _ => true,
            });
            !(group.busy.is_empty() && group.idle.is_empty())
        });
        self.seats -= ended.len();
        ended
    }

    /// How many instances a function has beyond its floor.
    pub fn surplus(&self, function: Uuid) -> isize {
        let floor = self.floors.get(&function);
        self.groups.get(&function).unwrap_or(&Group::new()).surplus(floor)
    }

    /// A function's instances, oldest first.
    pub fn list(&self, function: Uuid) -> Vec<Listing> {
        let Some(group) = self.groups.get(&function) else { return Vec::new() };
        let busy = group.busy.iter().map(|(&id, busy)| (id, busy.pid, State::Busy));
        let idle = group
            .idle
            .iter()
            .map(|idle| (idle.id, idle.pid, if idle.frozen { State::Frozen } else { State::Idle }));
        let started = |(id, pid, state): (_, Option<_>, _)| Some(Listing { id, pid: pid?, state });
        let mut listings: Vec<_> = busy.chain(idle).filter_map(started).collect();
        listings.sort_by_key(|listing| listing.id);
        listings
    }

    fn busy(&mut self, seat: Seat) -> Option<&mut Busy> {
        self.groups.get_mut(&seat.function)?.busy.get_mut(&seat.id)
    }

    fn evict(&mut self) -> Option<T> {
        let groups = self.groups.iter_mut().filter(|(id, it)| it.surplus(self.floors.get(id)) > 0);
        let queues = groups.map(|(_, group)| &mut group.idle);
        let (_, queue) = queues
            .filter_map(|queue| Some((queue.front()?.since, queue)))
            .min_by_key(|&(since, _)| since)?;
        queue.pop_front().map(|idle| idle.instance)
    }
}

impl<T> Group<T> {
    fn new() -> Self {
        Self { busy: BTreeMap::new(), idle: VecDeque::new() }
    }

    fn surplus(&self, floor: Option<&usize>) -> isize {
        (self.busy.len() + self.idle.len()) as isize - floor.map_or(0, |&it| it as isize)
    }

    /// Moves the idle instances that `keep` refuses to `ended`. The rest stay in order.
    fn sift(&mut self, ended: &mut Vec<T>, mut keep: impl FnMut(&mut Idle<T>) -> bool) {
        for mut idle in std::mem::take(&mut self.idle) {
            if keep(&mut idle) { self.idle.push_back(idle) } else { ended.push(idle.instance) }
        }
    }
}
