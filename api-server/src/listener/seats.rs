//! Room for connections. When there is none, one that is waiting on its client makes way.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

/// How often one is looked for again, while every connection has a request in hand.
const RETRY: Duration = Duration::from_millis(10);

/// Strangers' share of the seats is one in this many.
const STRANGERS_PART: usize = 8;

pub struct Seats {
    room: Arc<Semaphore>,
    taken: Mutex<HashMap<u64, Arc<Sitter>>>,
    /// It only orders what connections do.
    clock: Arc<AtomicU64>,
}

/// Dropping it frees it.
pub struct Seat {
    pub sitter: Arc<Sitter>,
    id: u64,
    seats: Arc<Seats>,
    _permit: OwnedSemaphorePermit,
}

/// What one connection is doing.
#[derive(Default)]
pub struct Sitter {
    clock: Arc<AtomicU64>,
    /// When a head or part of a body last passed, either way.
    heard: AtomicU64,
    has_request: AtomicBool,
    owes_body: AtomicBool,
    /// A request of its has been granted, so it is no mere stranger.
    is_known: AtomicBool,
    evicted: Notify,
}

/// A request's body, until that has been read or given up.
pub struct Debt(Arc<Sitter>);

impl Seats {
    pub fn new(count: usize) -> Arc<Self> {
        let (taken, clock) = Default::default();
        Arc::new(Self { room: Arc::new(Semaphore::new(count)), taken, clock })
    }

    pub async fn take(self: &Arc<Self>) -> Seat {
        let _permit = loop {
            if self.room.available_permits() == 0 {
                self.evict();
            }
            if let Ok(Ok(permit)) = timeout(RETRY, self.room.clone().acquire_owned()).await {
                break permit;
            }
        };
        let sitter = Arc::new(Sitter { clock: self.clock.clone(), ..Sitter::default() });
        let id = sitter.hear();
        self.taken.lock().insert(id, sitter.clone());
        Seat { sitter, id, seats: self.clone(), _permit }
    }

    /// The one that has been quiet for longest goes. Strangers go first, but a share of the seats
    /// is theirs: else each newcomer would evict the last, before that had been heard.
    fn evict(&self) {
        let taken = self.taken.lock();
        let waiting = || taken.values().filter(|it| it.is_waiting());
        let is_known = |sitter: &Sitter| sitter.is_known.load(Relaxed);
        let are_many = waiting().filter(|it| !is_known(it)).count() > taken.len() / STRANGERS_PART;
        let rank = |it: &&Arc<Sitter>| (are_many && is_known(it), it.heard.load(Relaxed));
        waiting().min_by_key(rank).inspect(|sitter| sitter.evicted.notify_one());
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.seats.taken.lock().remove(&self.id);
    }
}

impl Sitter {
    /// A request's head has come.
    pub fn begin(self: &Arc<Self>) -> Debt {
        self.hear();
        self.owes_body.store(true, Relaxed);
        self.has_request.store(true, Relaxed);
        Debt(self.clone())
    }

    /// Its response's head is ready. The rest goes at its client's pace.
    pub fn end(&self, is_granted: bool) {
        self.hear();
        self.is_known.fetch_or(is_granted, Relaxed);
        self.has_request.store(false, Relaxed);
    }

    /// One whose request has come since it was chosen stays, or its client would send that again.
    pub async fn evicted(&self) {
        self.evicted.notified().await;
        while !self.is_waiting() {
            self.evicted.notified().await;
        }
    }

    fn is_waiting(&self) -> bool {
        !self.has_request.load(Relaxed) || self.owes_body.load(Relaxed)
    }

    /// Notes that it is not quiet.
    pub fn hear(&self) -> u64 {
        let now = self.clock.fetch_add(1, Relaxed);
        self.heard.store(now, Relaxed);
        now
    }
}

impl Debt {
    /// Part of it has come.
    pub fn pay(&self) {
        self.0.hear();
    }
}

impl Drop for Debt {
    fn drop(&mut self) {
        self.0.owes_body.store(false, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn strangers_make_way_first_and_a_request_in_hand_never_does() {
        let (seats, mut all) = (Seats::new(4), Vec::new());
        for name in ["served", "known", "slow", "idle"] {
            all.push((name, seats.take().await));
        }
        drop(all[0].1.sitter.begin());
        all[1].1.sitter.end(true);
        let _body = all[2].1.sitter.begin();
        let order = std::iter::from_fn(|| {
            seats.evict();
            let at = all.iter().position(|it| it.1.sitter.evicted().now_or_never().is_some())?;
            Some(all.remove(at).0)
        });
        assert_eq!(Vec::from_iter(order), ["idle", "slow", "known"]);
    }

    #[tokio::test]
    async fn a_newcomer_outlasts_a_crowd_of_idle_clients_that_are_known() {
        let (seats, mut all) = (Seats::new(STRANGERS_PART), Vec::new());
        for _ in 1..STRANGERS_PART {
            all.push(seats.take().await);
        }
        all.iter().for_each(|seat| seat.sitter.end(true));
        all.push(seats.take().await);
        seats.evict();
        assert_eq!(all.iter().position(|it| it.sitter.evicted().now_or_never().is_some()), Some(0));
    }

    #[tokio::test]
    async fn a_request_that_comes_after_the_choice_saves_its_connection() {
        let seats = Seats::new(1);
        let seat = seats.take().await;
        seats.evict();
        drop(seat.sitter.begin());
        assert_eq!(seat.sitter.evicted().now_or_never(), None);
    }
}
