//! Whether a call may run now, and which version it goes to.

use std::sync::Arc;

use uuid::Uuid;

use crate::activity::{Turn, throttled};
use crate::catalog::Entry;
use crate::deployment::Deployment;
use crate::error::ApiError;
use crate::function::{Target, Version};
use crate::node::Node;

/// A call's share of its function's concurrency, and of its account's.
pub struct Admission {
    pub deployment: Arc<Deployment>,
    turns: [Option<Turn>; 2],
}

impl Admission {
    /// `id` is the request's. It decides between an alias's two versions.
    pub fn new(node: &Node, entry: &Entry, target: &Target, id: Uuid) -> Result<Self, ApiError> {
        let deployment = Self::draw(entry, target, id)?;
        let (family, busy) = (&entry.family, &entry.activity.busy);
        let provisioned =
            || Some(family.attached.get(target.qualifier())?.provisioned.as_ref()?.count);
        let promised = family.reserved.or_else(provisioned).unwrap_or(0);
        let turns = match Turn::take(busy, promised.into()) {
            Some(own) => [Some(own), None],
            None if family.reserved.is_some() => {
                let why = format!("The function's reserved concurrency is {promised}");
                return Err(throttled("ReservedFunctionConcurrentInvocationLimitExceeded", why));
            }
            None => {
                let tenant = node.tenants.living(target.domain)?;
                let all = node.catalog.concurrency(&tenant);
                let limit = all.saturating_sub(node.catalog.usage(target.domain).promised);
                let shared = Turn::take(&tenant.shares.unreserved, limit).ok_or_else(|| {
                    let why = format!("The account's unreserved concurrency is {limit}");
                    throttled("ConcurrentInvocationLimitExceeded", why)
                })?;
                [Turn::take(busy, u64::MAX), Some(shared)]
            }
        };
        Ok(Self { deployment, turns })
    }

    /// The revision that the request `id` goes to.
    pub fn draw(entry: &Entry, target: &Target, id: Uuid) -> Result<Arc<Deployment>, ApiError> {
        let lot = f64::from(id.as_u128() as u32) / (f64::from(u32::MAX) + 1.0);
        Ok(entry.pick(target, lot)?.serving())
    }

    /// The way to take the same turns again, whatever the limits, once these have been given up.
    pub(super) fn encore(&self) -> impl FnOnce() -> [Option<Turn>; 2] + use<> {
        let counts = self.turns.each_ref().map(|turn| turn.as_ref().map(Turn::count));
        move || counts.map(|count| Turn::take(&count?, u64::MAX))
    }

    /// The same for a caller who is waiting, and so counts as throttled if refused.
    pub fn at_once(
        node: &Node,
        entry: &Entry,
        target: &Target,
        id: Uuid,
    ) -> Result<Self, ApiError> {
        Self::new(node, entry, target, id).inspect_err(|_| entry.activity.throttles.add(1))
    }

    pub fn version(&self) -> Version {
        self.deployment.function.version
    }
}
