//! Keeping all code in two places as nodes come and go, and the object store free of what is dead.

use std::collections::HashSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use quickmatch_snapshotd::Progress;
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep, timeout};

use super::{Courier, PREFIX};
use crate::code::Blob;
use crate::node::Node;
use crate::templates;

/// How often it looks if no node comes or goes, and how soon again after a failure.
const ROUNDS: (Duration, Duration) = (Duration::from_hours(1), Duration::from_secs(30));

pub async fn keep_copies(node: Arc<Node>) {
    let Some(courier) = node.preparer.courier.clone() else { return };
    let (cluster, mut unwanted, mut swept) = (&courier.cluster, HashSet::new(), Instant::now());
    let mut changes = cluster.members.changes.subscribe();
    loop {
        // Changes come in bunches, and a node that restarts is soon back.
        sleep(cluster.settings.timeout).await;
        changes.mark_unchanged();
        let mut is_whole = true;
        for (domain, blob) in
            courier.code.all().into_iter().filter(|it| courier.code.has(&it.0, &it.1))
        {
            is_whole &= courier.restore_copies(&domain, &blob).await;
        }
        if swept.elapsed() >= ROUNDS.0 && cluster.etcd.is_reachable() {
            (unwanted, swept) =
                (block_in_place(|| courier.sweep(&node, &unwanted)), Instant::now());
        }
        _ = timeout(if is_whole { ROUNDS.0 } else { ROUNDS.1 }, changes.changed()).await;
    }
}

impl Courier {
    /// Has the object store keep code, or else the first two nodes in its order that are not drained.
    async fn restore_copies(&self, domain: &str, blob: &Blob) -> bool {
        if let Some(Ok(())) = self.upload_code(domain, blob) {
            return true;
        }
        let (members, mut is_whole) = (&self.cluster.members, true);
        let keepers =
            members.ranked(&blob.sha256).into_iter().filter(|it| !members.is_drained(&it.name));
        for peer in Vec::from_iter(keepers.take(2).filter(|it| !members.is_own(it))) {
            match self.send_code(&peer, domain, blob).await {
                Ok(line) => line.release().await,
                Err(_) => is_whole = false,
            }
        }
        is_whole
    }

    /// Deletes what no record names now, and none did `before`: a deployment uploads first. Gives
    /// the rest of what none names. Each account is swept by one node.
    fn sweep(&self, node: &Node, before: &HashSet<(String, String)>) -> HashSet<(String, String)> {
        let (members, mut unwanted) = (&self.cluster.members, HashSet::new());
        let functions = node.catalog.matching(|_| true);
        let revisions = functions
            .iter()
            .flat_map(|it| it.versions.values())
            .map(|it| it.function.revision_id.to_string());
        let wanted = HashSet::<_>::from_iter(
            revisions.chain(self.code.all().iter().map(|it| hex::encode(it.1.sha256))),
        );
        for tenant in self
            .tenants
            .all()
            .iter()
            .filter(|it| members.is_own(&members.ranked(it.domain().as_bytes())[0]))
        {
            let swept = self.prune(tenant.domain(), |name| {
                let place = (tenant.domain().to_owned(), name.to_owned());
                let is_dead = !wanted.contains(name) && before.contains(&place);
                unwanted.extend((!wanted.contains(name)).then_some(place));
                is_dead
            });
            _ = swept
                .inspect_err(|error| tracing::warn!("Could not tidy the object store: {error}"));
        }
        unwanted
    }

    /// Deletes the code and templates of a domain's that are dead from any object store. It blocks.
    pub fn prune(&self, domain: &str, mut is_dead: impl FnMut(&str) -> bool) -> io::Result<()> {
        let Some(bucket) = self.templates.bucket() else { return Ok(()) };
        self.templates.with_tier(bucket, |tier| {
            let (domain, mut has_freed) = (templates::domain(domain)?, false);
            for name in tier.names(&domain)? {
                if name.as_str().strip_prefix(PREFIX).is_some_and(&mut is_dead) {
                    has_freed |= tier.remove(&domain, &name)?;
                }
            }
            has_freed.then(|| tier.collect(&domain, &Progress::default())).transpose().map(drop)
        })
    }
}
