//! What a function is doing on this node, and what it has done since the server started.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_abi::shm::sidecar::Counts;
use tokio::sync::watch;
use uuid::Uuid;

use crate::error::{ApiError, Kind};
use crate::function::Sidecar;
use crate::instances::Start;
use crate::journal::{Journal, Journals};

/// The upper bounds of the histogram of latency, in microseconds.
pub const BOUNDS_US: [u64; 16] = [
    500,
    1_000,
    2_500,
    5_000,
    10_000,
    25_000,
    50_000,
    100_000,
    250_000,
    500_000,
    1_000_000,
    2_500_000,
    5_000_000,
    10_000_000,
    60_000_000,
    900_000_000,
];

/// It is shared by all of a function's versions, and outlasts their revisions.
pub struct Activity {
    /// Its family's.
    pub id: Uuid,
    pub journal: Arc<Journal>,
    /// Its calls under way here.
    pub busy: Arc<AtomicU32>,
    /// Those that this node has admitted, wherever they run.
    pub admitted: Arc<AtomicU32>,
    /// Its calls, in the order of [`Start::ALL`].
    pub starts: [Count; Start::ALL.len()],
    pub errors: Count,
    pub throttles: Count,
    /// The events that were given up on.
    pub failed_events: Count,
    /// The calls within each of [`BOUNDS_US`], and not within the one before.
    pub latencies: [Count; BOUNDS_US.len()],
    pub latency_us: Count,
    /// Its family's sidecar, for its instances to follow.
    pub sidecar: watch::Sender<Sidecar>,
    pub messages: Messages,
}

/// What its sidecars have counted, which is as true as its guests' kernels are.
#[derive(Default)]
pub struct Messages(Mutex<Counts>);

#[derive(Default)]
pub struct Count(AtomicU64);

/// One call's place in a count of those under way. Dropping it gives the place up.
pub struct Turn(Arc<AtomicU32>);

impl Activity {
    pub fn new(id: Uuid, journals: &Journals) -> Arc<Self> {
        let (
            busy,
            admitted,
            starts,
            errors,
            throttles,
            failed_events,
            latencies,
            latency_us,
            sidecar,
            messages,
        ) = Default::default();
        let journal = journals.journal(id);
        Arc::new(Self {
            id,
            journal,
            busy,
            admitted,
            starts,
            errors,
            throttles,
            failed_events,
            latencies,
            latency_us,
            sidecar,
            messages,
        })
    }

    /// Counts a call that has reached the function.
    pub fn count(&self, start: Start, latency: Duration, has_failed: bool) {
        let us = latency.as_micros() as u64;
        self.starts[start as usize].add(1);
        self.errors.add(has_failed.into());
        self.latency_us.add(us);
        self.latencies.get(BOUNDS_US.partition_point(|&bound| bound < us)).inspect(|it| it.add(1));
    }
}

impl Messages {
    pub fn add(&self, more: &Counts) {
        let Counts { messages: [a, b], bytes: [c, d], denied, delayed } = &mut *self.0.lock();
        let more = [more.messages, more.bytes, [more.denied, more.delayed]];
        for (count, more) in [a, b, c, d, denied, delayed].into_iter().zip(more.as_flattened()) {
            *count = count.saturating_add(*more);
        }
    }

    pub fn get(&self) -> Counts {
        *self.0.lock()
    }
}

impl Count {
    pub fn add(&self, more: u64) {
        self.0.fetch_add(more, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Turn {
    /// A place in `count`, unless that has reached `limit`.
    pub fn take(count: &Arc<AtomicU32>, limit: u64) -> Option<Self> {
        let one_more = |now: u32| (u64::from(now) < limit).then(|| now + 1);
        count.fetch_update(Relaxed, Relaxed, one_more).ok().map(|_| Self(count.clone()))
    }

    /// The count that it is in.
    pub fn count(&self) -> Arc<AtomicU32> {
        self.0.clone()
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

/// Lambda's refusal of a call for want of concurrency.
pub fn throttled(reason: &str, why: String) -> ApiError {
    Kind::TooManyRequests.because(format!("Rate Exceeded. {why}")).with("Reason", reason)
}
