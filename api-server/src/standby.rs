//! Provisioned concurrency: instances that are started ahead of their calls, and kept.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;
use uuid::Uuid;

use crate::backend::Log;
use crate::cluster;
use crate::deployment::Deployment;
use crate::node::Node;
use crate::preparer::{Unprepared, initialise};

/// How often the instances are counted.
const TICK: Duration = Duration::from_millis(250);

/// How long a version whose start has failed is left alone.
const REST: Duration = Duration::from_secs(5);

/// The versions that are short of instances, by deployment, each with its last failure.
#[derive(Default)]
pub struct Standbys(Mutex<HashMap<Uuid, Option<String>>>);

impl Standbys {
    /// Why `deployment` lacks instances, if it is not just that they are on their way.
    pub fn failure(&self, deployment: &Deployment) -> Option<String> {
        self.0.lock().get(&deployment.id)?.clone()
    }
}

/// Keeps every version at its number, for as long as it is polled.
pub async fn keep(node: Arc<Node>) {
    loop {
        let mut wanted = HashMap::<_, (Arc<Deployment>, usize)>::new();
        for entry in node.catalog.matching(|entry| entry.family.provisioned() > 0) {
            for (version, count) in entry.family.attached.keys().flat_map(|at| entry.standbys(at)) {
                let count =
                    node.cluster.as_ref().map_or(count, |it| cluster::standbys(it, &entry, count));
                wanted.entry(version.id).or_insert((version.clone(), 0)).1 += count;
            }
        }
        node.instances.set_floors(wanted.iter().map(|(&id, it)| (id, it.1)).collect());
        for (deployment, _) in wanted.into_values() {
            let (id, is_short) = (deployment.id, node.instances.is_short(&deployment));
            let mut short = node.standbys.0.lock();
            if is_short && !short.contains_key(&id) {
                short.insert(id, None);
                tokio::spawn(fill(node.clone(), deployment));
            }
        }
        sleep(TICK).await;
    }
}

async fn fill(node: Arc<Node>, deployment: Arc<Deployment>) {
    while node.instances.is_short(&deployment) {
        let failure = start_one(&node, &deployment).await.err().map(|why| match why {
            Unprepared::Init(_) => "The function failed to initialise. Its log says why".into(),
            Unprepared::Host(error) => error.message,
        });
        let rest = if failure.is_some() { REST } else { Duration::ZERO };
        node.standbys.0.lock().insert(deployment.id, failure);
        sleep(rest).await;
    }
    node.standbys.0.lock().remove(&deployment.id);
}

async fn start_one(node: &Node, deployment: &Arc<Deployment>) -> Result<(), Unprepared> {
    let template = deployment.template(&node.preparer).await?;
    let mut lease = node.instances.lease_new(deployment, &template).await?;
    let mut log = Log::kept_by(deployment.activity.journal.pen(None));
    initialise(&deployment.function, &mut *lease.instance, &mut log).await?;
    lease.release();
    Ok(())
}
