//! The node's instances: the [`Scheduler`], joined to real time and real backends.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::time::{timeout, timeout_at};
use uuid::Uuid;

use crate::activity::throttled;
use crate::backend::{Instance, Template};
use crate::config::Config;
use crate::deployment::Deployment;
use crate::error::ApiError;
use crate::footprint;
use crate::function::Function;
use crate::scheduler::{Budget, Grant, Listing, Scheduler, Seat};

/// How often idle instances are looked at.
const TICK: Duration = Duration::from_millis(250);

/// How long a backend may take to start an instance.
const START_LIMIT: Duration = Duration::from_secs(30);

/// How an instance came to be ready for a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    Cold,
    Warm,
    Rewind,
}

impl Start {
    pub const ALL: [Self; 3] = [Self::Cold, Self::Warm, Self::Rewind];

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
    keep_alive: Duration,
    budget: Budget,
    /// Told when a new instance has served, if that may have exceeded a cap.
    grown: Notify,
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
    pub fn new(config: &Config) -> Self {
        let &Config { max_instances: limit, keep_alive, sleep_after, instance_memory: cap, .. } =
            config;
        let (scheduler, budget) =
            (Scheduler::new(limit, keep_alive).into(), Budget { sleep_after, cap, shortfall: 0 });
        Self { scheduler, limit, keep_alive, budget, grown: Notify::new() }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// An idle instance of `deployment`, or else a new one from its `template`.
    pub async fn lease(
        self: &Arc<Self>,
        deployment: &Arc<Deployment>,
        template: &Arc<dyn Template>,
    ) -> Result<Lease, ApiError> {
        // Each turn uses up a dead instance, or the one wait that a settling instance is worth.
        loop {
            let settled = pin!(deployment.settled.notified());
            let grant = self.scheduler.lock().acquire(deployment.id, Instant::now());
            match grant {
                Grant::Idle(seat, instance) => {
                    let start = if deployment.function.traits.is_fresh {
                        Start::Rewind
                    } else {
                        Start::Warm
                    };
                    let mut lease = Lease { instance, start, claim: self.claim(deployment, seat) };
                    if lease.instance.is_alive() {
                        return Ok(lease);
                    }
                }
                Grant::Wait(until) => _ = timeout_at(until.into(), settled).await,
                grant => return self.start(grant, deployment, template).await,
            }
        }
    }

    /// Whether that would need no start.
    pub fn has_idle(&self, deployment: &Deployment) -> bool {
        self.scheduler.lock().has_idle(deployment.id, Instant::now())
    }

    /// Whether a start would be refused.
    pub fn is_full(&self) -> bool {
        self.scheduler.lock().is_full()
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.scheduler.lock().seats()
    }

    /// A new instance, even if some are idle.
    pub async fn lease_new(
        self: &Arc<Self>,
        deployment: &Arc<Deployment>,
        template: &Arc<dyn Template>,
    ) -> Result<Lease, ApiError> {
        let grant = self.scheduler.lock().make_room(deployment.id);
        self.start(grant, deployment, template).await
    }

    /// How many instances each deployment keeps, however long they are idle.
    pub fn set_floors(&self, floors: HashMap<Uuid, usize>) {
        self.scheduler.lock().floors = floors;
    }

    /// Whether `deployment` has fewer than that alive.
    pub fn is_short(&self, deployment: &Deployment) -> bool {
        self.bury(deployment);
        self.scheduler.lock().surplus(deployment.id) < 0
    }

    /// The instances of `deployment`, less any that have died while idle.
    pub fn list(&self, deployment: &Deployment) -> Vec<Listing> {
        self.bury(deployment);
        self.scheduler.lock().list(deployment.id)
    }

    /// Ends the idle instances of `deployment` now, and the busy ones with their requests.
    pub fn clear(&self, deployment: &Deployment) {
        let _ended = self.scheduler.lock().clear(deployment.id);
    }

    /// Freezes idle instances, has them sleep and ends them, for as long as it is polled.
    pub async fn age(self: Arc<Self>) {
        loop {
            _ = timeout(TICK, self.grown.notified()).await;
            let (now, budget) =
                (Instant::now(), Budget { shortfall: footprint::shortfall(), ..self.budget });
            let aged = self.scheduler.lock().age(now, |it| it.freeze().is_ok());
            let evicted =
                self.scheduler.lock().relieve(now, budget, footprint::of, |it| it.sleep());
            aged.into_iter().chain(evicted).for_each(|instance| instance.retire());
        }
    }

    async fn start(
        self: &Arc<Self>,
        grant: Grant<Box<dyn Instance>>,
        deployment: &Arc<Deployment>,
        template: &Arc<dyn Template>,
    ) -> Result<Lease, ApiError> {
        let Grant::Vacancy(seat, evicted) = grant else {
            let why = format!("All {} instances are busy", self.limit);
            return Err(throttled("ConcurrentInvocationLimitExceeded", why));
        };
        let claim = self.claim(deployment, seat);
        evicted.into_iter().for_each(|instance| instance.retire());
        let is_tight = self.scheduler.lock().is_tight(Instant::now());
        let start = if is_tight { template.clone().start_lean() } else { template.clone().start() };
        let instance = timeout(START_LIMIT, start)
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .map_err(|error| ApiError::host("start an instance", error))?;
        self.scheduler.lock().started(seat, instance.pid());
        Ok(Lease { instance, start: Start::Cold, claim })
    }

    fn claim(self: &Arc<Self>, deployment: &Arc<Deployment>, seat: Seat) -> Claim {
        Claim { instances: self.clone(), deployment: deployment.clone(), seat: Some(seat) }
    }

    fn bury(&self, deployment: &Deployment) {
        let _dead = self.scheduler.lock().retain(deployment.id, |instance| instance.is_alive());
    }
}

impl Lease {
    pub fn function(&self) -> &Function {
        &self.claim.deployment.function
    }

    /// Whether the instance is to end once it is released.
    pub fn is_doomed(&self) -> bool {
        let Claim { instances, deployment, seat } = &self.claim;
        deployment.is_dismissed()
            || seat.is_none_or(|seat| instances.scheduler.lock().is_doomed(seat))
    }

    /// Says that the instance has replied, and should be released very soon.
    pub fn settling(&self) {
        if let Some(seat) = self.claim.seat {
            self.claim.instances.scheduler.lock().settling(seat, Instant::now());
        }
    }

    /// Makes the instance idle. It must be ready for another request.
    pub fn release(self) {
        let Self { instance, mut claim, start } = self;
        let Some(seat) = claim.seat.take() else { return };
        let Instances { scheduler, keep_alive, budget, grown, .. } = &*claim.instances;
        let ended = scheduler.lock().release(seat, instance, Instant::now());
        ended.filter(|_| keep_alive.is_zero()).into_iter().for_each(|instance| instance.retire());
        if start == Start::Cold && budget.cap.is_some() {
            grown.notify_one();
        }
        // A request that found the revision just before its dismissal has outlived the clearing.
        if claim.deployment.is_dismissed() {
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
