//! Whether a call may run now, and which version it goes to.

use std::sync::Arc;

use uuid::Uuid;

use crate::activity::{Turn, throttled};
use crate::catalog::Entry;
use crate::cluster::{Ask, Cluster, Line, Subject};
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::function::{Target, Version};
use crate::node::Node;

/// A call's share of its function's concurrency, and of its account's.
///
/// In a cluster one node keeps all of an account's counts: the first in that account's order.
pub struct Admission {
    pub entry: Arc<Entry>,
    pub deployment: Arc<Deployment>,
    turns: Turns,
    /// To the node that holds them, if that is another.
    keeper: Option<Box<Line>>,
}

type Turns = [Option<Turn>; 2];

impl Admission {
    /// `id` is the request's. It decides between an alias's two versions.
    pub async fn new(
        node: &Node,
        entry: &Arc<Entry>,
        target: &Target<'_>,
        id: Uuid,
    ) -> Result<Self, ApiError> {
        Self::to(node, entry, target, Self::draw(entry, target, id)?).await
    }

    /// The same for a caller who is waiting, and so counts as throttled if refused.
    pub async fn at_once(
        node: &Node,
        entry: &Arc<Entry>,
        target: &Target<'_>,
        id: Uuid,
    ) -> Result<Self, ApiError> {
        let deployment = Self::draw(entry, target, id)?;
        Self::to(node, entry, target, deployment)
            .await
            .inspect_err(|_| entry.activity.throttles.add(1))
    }

    /// The same for a revision that has been drawn.
    pub async fn to(
        node: &Node,
        entry: &Arc<Entry>,
        target: &Target<'_>,
        deployment: Arc<Deployment>,
    ) -> Result<Self, ApiError> {
        let mut admission = Self::granted_elsewhere(entry.clone(), deployment);
        if let Some(cluster) = &node.cluster {
            admission.keeper = Box::pin(admission.ask_keeper(cluster, node, target)).await?;
        }
        if admission.keeper.is_none() {
            admission.turns = Self::turns(node, entry, target)?;
        }
        Ok(admission)
    }

    /// That of a call which another node has admitted.
    pub fn granted_elsewhere(entry: Arc<Entry>, deployment: Arc<Deployment>) -> Self {
        Self { entry, deployment, turns: Turns::default(), keeper: None }
    }

    /// Takes a call's places in this node's counts.
    pub fn turns(node: &Node, entry: &Entry, target: &Target) -> Result<Turns, ApiError> {
        let (family, admitted) = (&entry.family, &entry.activity.admitted);
        let provisioned =
            || Some(family.attached.get(target.qualifier())?.provisioned.as_ref()?.count);
        let promised = family.reserved.or_else(provisioned).unwrap_or(0);
        match Turn::take(admitted, promised.into()) {
            Some(own) => Ok([Some(own), None]),
            None if family.reserved.is_some() => {
                let why = format!("The function's reserved concurrency is {promised}");
                Err(throttled("ReservedFunctionConcurrentInvocationLimitExceeded", why))
            }
            None => {
                let tenant = node.tenants.living(target.domain)?;
                let all = node.catalog.concurrency(&tenant);
                let limit = all.saturating_sub(node.catalog.usage(target.domain).promised);
                let shared = Turn::take(&tenant.shares.unreserved, limit).ok_or_else(|| {
                    let why = format!("The account's unreserved concurrency is {limit}");
                    throttled("ConcurrentInvocationLimitExceeded", why)
                })?;
                Ok([Turn::take(admitted, u64::MAX), Some(shared)])
            }
        }
    }

    /// The revision that the request `id` goes to.
    pub fn draw(entry: &Entry, target: &Target, id: Uuid) -> Result<Arc<Deployment>, ApiError> {
        let lot = f64::from(id.as_u128() as u32) / (f64::from(u32::MAX) + 1.0);
        Ok(entry.pick(target, lot)?.serving())
    }

    /// Counts it among the calls that its function has under way on this node.
    pub fn count(&self) -> Option<Turn> {
        Turn::take(&self.deployment.activity.busy, u64::MAX)
    }

    /// Dropping it does the same, but a caller's next request could overtake that.
    pub async fn release(self) {
        if let Some(keeper) = self.keeper {
            keeper.release().await;
        }
    }

    /// The way to take this node's turns again, whatever the limits, once these have been given up.
    pub(super) fn encore(&self) -> impl FnOnce() -> [Option<Turn>; 3] + use<> {
        let [own, shared] = self.turns.each_ref().map(|turn| turn.as_ref().map(Turn::count));
        let counts = [own, shared, Some(self.deployment.activity.busy.clone())];
        move || counts.map(|count| Turn::take(&count?, u64::MAX))
    }

    pub fn version(&self) -> Version {
        self.deployment.function.version
    }

    pub fn subject(&self) -> Subject {
        Subject::of(&self.entry, self.version())
    }

    /// `None` if this node is the keeper, or the only limit is one that the nodes keep by being full.
    async fn ask_keeper(
        &self,
        cluster: &Cluster,
        node: &Node,
        target: &Target<'_>,
    ) -> Result<Option<Box<Line>>, ApiError> {
        let quota = node.tenants.living(target.domain)?.account.quotas.concurrency;
        if self.entry.family.reserved.is_none() && u64::from(quota) >= node.catalog.capacity() {
            return Ok(None);
        }
        // One that is a change behind still has the counts, which the next has not.
        let subject = Subject::whatever_its_revision(&self.entry.family.latest);
        let ask = Ask::Turns(subject, target.qualifier.map(Into::into));
        for keeper in cluster.members.ranked(target.domain.as_bytes()) {
            if cluster.members.is_own(&keeper) {
                break;
            }
            match cluster.ask::<()>(&keeper, &ask).await {
                Err(error) if error.kind == Kind::ServiceUnavailable => {}
                answer => return Ok(Some(answer?.line.hold().into())),
            }
        }
        Ok(None)
    }
}
