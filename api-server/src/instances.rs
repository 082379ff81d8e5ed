//! The node's instances: the [`Scheduler`], joined to real time and real backends.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::time::{MissedTickBehavior, interval, timeout, timeout_at};

use crate::backend::{Instance, Template};
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::scheduler::{Grant, Listing, Scheduler, Seat};

/// How often idle instances are looked at.
const TICK: Duration = Duration::from_millis(250);

/// How long a backend may take to start an instance.
const START_LIMIT: Duration = Duration::from_secs(30);

/// How an instance came to be ready for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    Cold,
    Warm,
    Rewind,
}

impl Start {
    /// The value of `X-Quickmatch-Start`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Cold => "cold",
            Self::Warm => "warm",
            Self::Rewind => "rewind",
        }
    }
}

/// Every instance on the node. None is dropped while the lock is held.
pub struct Instances {
    scheduler: Mutex<Scheduler<Box<dyn Instance>>>,
    limit: usize,
}

/// An instance that one request has to itself. Dropping the lease ends the instance, so no path
/// can leak one, or make one idle in the middle of a conversation.
pub struct Lease {
    pub instance: Box<dyn Instance>,
    pub start: Start,
    claim: Claim,
}

/// A seat, which is vacated on drop unless it has been taken out.
struct Claim {
    instances: Arc<Instances>,
    deployment: Arc<Deployment>,
    seat: Option<Seat>,
}

impl Instances {
    pub fn new(limit: usize, keep_alive: Duration) -> Self {
        Self { scheduler: Mutex::new(Scheduler::new(limit, keep_alive)), limit }
    }

    /// An idle instance of `deployment`, or else a new one from its `template`.
    pub async fn lease(
        self: &Arc<Self>,
        deployment: &Arc<Deployment>,
        template: &Arc<dyn Template>,
    ) -> Result<Lease, ApiError> {
        let function = &deployment.function;
        let claim = |seat| Claim { instances: self.clone(), deployment: deployment.clone(), seat };
        // Each turn uses up a dead instance, or the one wait that a settling instance is worth.
        loop {
            let settled = pin!(deployment.settled.notified());
            let grant = self.scheduler.lock().acquire(function.revision_id, Instant::now());
            match grant {
                Grant::Idle(seat, instance) => {
                    let start = if function.is_fresh() { Start::Rewind } else { Start::Warm };
                    let mut lease = Lease { instance, start, claim: claim(Some(seat)) };
                    if lease.instance.is_alive() {
                        return Ok(lease);
                    }
                }
                Grant::Vacancy(seat, evicted) => {
                    let claim = claim(Some(seat));
                    drop(evicted);
                    let instance = timeout(START_LIMIT, template.clone().start())
                        .await
                        .unwrap_or_else(|elapsed| Err(elapsed.into()))
                        .map_err(|error| ApiError::host("start an instance", error))?;
                    self.scheduler.lock().started(seat, instance.pid());
                    return Ok(Lease { instance, start: Start::Cold, claim });
                }
                Grant::Wait(until) => _ = timeout_at(until.into(), settled).await,
                Grant::Full => {
                    let limit = self.limit;
                    return Err(Kind::TooManyRequests
                        .because(format!("Rate Exceeded. All {limit} instances are busy"))
                        .with("Reason", "ConcurrentInvocationLimitExceeded"));
                }
            }
        }
    }

    /// The instances of `deployment`, less any that have died while idle.
    pub fn list(&self, deployment: &Deployment) -> Vec<Listing> {
        let function = deployment.function.revision_id;
        let _dead = self.scheduler.lock().retain(function, |instance| instance.is_alive());
        self.scheduler.lock().list(function)
    }

    /// Ends the idle instances of `deployment` now, and the busy ones with their requests.
    pub fn clear(&self, deployment: &Deployment) {
        let _ended = self.scheduler.lock().clear(deployment.function.revision_id);
    }

    /// Freezes and ends idle instances, for as long as it is polled.
    pub async fn age(self: Arc<Self>) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let _ended = self.scheduler.lock().age(Instant::now(), |it| it.freeze().is_ok());
        }
    }
}

impl Lease {
    /// Says that the instance has replied, and should be released very soon.
    pub fn settling(&self) {
        if let Some(seat) = self.claim.seat {
            self.claim.instances.scheduler.lock().settling(seat, Instant::now());
        }
    }

    /// Makes the instance idle. It must be ready for another request.
    pub fn release(self) {
        let Self { instance, mut claim, .. } = self;
        let Some(seat) = claim.seat.take() else { return };
        let _ended = claim.instances.scheduler.lock().release(seat, instance, Instant::now());
        // A request that found the revision just before it was retired has outlived the clearing.
        if claim.deployment.is_retired() {
            claim.instances.clear(&claim.deployment);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(seat) = self.seat {
            self.instances.scheduler.lock().vacate(seat);
        }
        self.deployment.settled.notify_waiters();
    }
}
