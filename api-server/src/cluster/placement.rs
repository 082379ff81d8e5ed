//! Which node runs a function.
//!
//! Each function has its own order of the nodes, so a few bids find its instances however many
//! nodes there are. No load is written to etcd, and none is gossiped.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock};

use futures_util::future::join_all;
use parking_lot::Mutex;
use quickmatch_abi::frame::Gates;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::{Ask, Cluster, Line, Member, Subject};
use crate::catalog::Entry;
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::function::Traits;
use crate::node::Node;

/// How many nodes are asked at a time, and how often more are while all so far are crowded.
const BIDDERS: usize = 3;
const ROUNDS: usize = 4;

/// A node is one step more crowded for each this many calls under way on each of its cores.
const CALLS_PER_CORE: u32 = 4;

/// How many instances that serve connections count as one call. Most of them are waiting.
const SESSIONS_PER_CALL: usize = 4;

/// How many of a function's provisioned instances one node is given, before another is used too.
const STANDBYS_PER_NODE: usize = 100;

const MAX_HINTS: usize = 100_000;

static CORES: LazyLock<u32> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get) as u32);

/// What an instance is wanted for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Need {
    Call,
    /// One from a function on the asker's node.
    ChainedCall,
    Connection,
}

/// How well a node could meet a need.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Bid {
    /// It has an instance that could begin at once.
    is_live: bool,
    /// It has none, and no room for one.
    is_full: bool,
    has_template: bool,
    /// Calls under way for each core, in hundredths.
    load: u32,
    /// Another node that is said to run the function.
    hint: Option<String>,
}

/// By family, the node that last ran it.
#[derive(Default)]
pub struct Hints(Mutex<HashMap<Uuid, String>>);

impl Hints {
    /// Says whether that is news.
    pub fn note(&self, family: Uuid, node: &str) -> bool {
        let mut hints = self.0.lock();
        if hints.len() >= MAX_HINTS {
            hints.clear();
        }
        hints.insert(family, node.into()).is_none_or(|old| old != node)
    }

    pub fn get(&self, family: Uuid) -> Option<String> {
        self.0.lock().get(&family).cloned()
    }
}

impl Bid {
    fn crowding(&self) -> u32 {
        self.load / (100 * CALLS_PER_CORE)
    }

    /// The least is the best.
    fn cost(&self, splits_chain: bool) -> impl Ord + use<> {
        (self.is_full, !self.is_live, self.crowding(), splits_chain, !self.has_template, self.load)
    }
}

pub fn bid(
    cluster: &Cluster,
    node: &Node,
    entry: &Entry,
    deployment: &Deployment,
    need: Need,
) -> Bid {
    let is_live = node.instances.has_idle(deployment)
        || need == Need::Connection && node.hub.sessions.has_room(deployment);
    let calls = node.running.load(Relaxed) + (node.hub.sessions.count() / SESSIONS_PER_CALL) as u32;
    Bid {
        is_live,
        is_full: !is_live && node.instances.is_full(),
        has_template: deployment.has_template(),
        load: calls.saturating_mul(100) / *CORES,
        hint: cluster.hints.get(entry.family.id),
    }
}

impl Cluster {
    /// A line to the node that is to run `deployment`, or `None` for this one. It has been asked for
    /// nothing but a bid, so one that is dead is passed over with no harm done.
    pub async fn place(
        &self,
        node: &Node,
        entry: &Entry,
        deployment: &Deployment,
        need: Need,
    ) -> Result<Option<Line>, ApiError> {
        let (family, own) = (entry.family.id, &self.members.own);
        let mut offers = Vec::from_iter(
            self.may_run(own, entry).then(|| (bid(self, node, entry, deployment, need), None)),
        );
        if offers.first().is_some_and(|it| it.0.is_live) {
            return Ok(None);
        }
        let (ranked, ask) = (
            self.candidates(entry),
            Ask::Bid(Subject::of(entry, deployment.function.version), need),
        );
        let mut unasked = Vec::from_iter(ranked.iter().filter(|it| !self.members.is_own(it)));
        let (mut hints, mut rounds) = (Vec::from_iter(self.hints.get(family)), 0);
        while !offers.iter().any(|it| it.0.is_live) {
            let mut group = Vec::from_iter(unasked.extract_if(.., |it| hints.contains(&it.name)));
            if group.is_empty() {
                let has_room =
                    rounds > 0 && offers.iter().any(|it| !it.0.is_full && it.0.crowding() == 0);
                if has_room || rounds == ROUNDS || unasked.is_empty() {
                    break;
                }
                (group, rounds) =
                    (unasked.drain(..unasked.len().min(BIDDERS)).collect(), rounds + 1);
            }
            let answers = join_all(group.into_iter().map(|peer| self.ask::<Bid>(peer, &ask))).await;
            for answer in answers.into_iter().flatten() {
                hints.extend(answer.value.hint.clone().filter(|_| hints.len() <= BIDDERS));
                offers.push((answer.value, Some(answer.line)));
            }
        }
        let best = offers
            .into_iter()
            .min_by_key(|(bid, line)| bid.cost(need != Need::Call && line.is_some()));
        let (_, line) = best.ok_or_else(|| {
            let name = &deployment.function.name;
            Kind::ServiceUnavailable
                .because(format!("Every node that may run {name} is drained or away"))
        })?;
        let chosen = line.as_ref().map_or(own, |it| &it.peer);
        let is_obscure = !ranked.iter().take(BIDDERS).any(|it| it.name == chosen.name);
        if self.hints.note(family, &chosen.name)
            && let Some(first) = ranked.first().filter(|it| is_obscure && !self.members.is_own(it))
        {
            _ = self.ask::<bool>(first, &Ask::Hint(family, chosen.name.clone())).await;
        }
        Ok(line)
    }

    /// The nodes that may run a function, in its order.
    pub(super) fn candidates(&self, entry: &Entry) -> Vec<Arc<Member>> {
        let mut ranked = self.members.ranked(entry.family.id.as_bytes());
        ranked.retain(|it| self.may_run(it, entry));
        ranked
    }

    fn may_run(&self, member: &Member, entry: &Entry) -> bool {
        !self.members.is_drained(&member.name)
            && (member.has_keys || entry.latest().function.traits.gates != Gates::Strict)
            && Traits::allow_node(&entry.family.tags, &member.name)
    }
}

/// This node's share of the `count` instances that are provisioned for a function.
pub fn standbys(cluster: &Cluster, entry: &Entry, count: usize) -> usize {
    let ranked = cluster.candidates(entry);
    let place = ranked.iter().position(|it| cluster.members.is_own(it));
    place.map_or(0, |place| share(count, place, ranked.len()))
}

fn share(count: usize, place: usize, nodes: usize) -> usize {
    let used = count.div_ceil(STANDBYS_PER_NODE).max(BIDDERS).min(nodes);
    if place < used { count / used + usize::from(place < count % used) } else { 0 }
}

/// Ends this node's instances whenever it is drained. Those that are busy end with their work.
pub async fn obey_draining(cluster: Arc<Cluster>, node: Arc<Node>) {
    let mut changes = cluster.members.changes.subscribe();
    while changes.changed().await.is_ok() {
        if cluster.members.is_drained(cluster.name()) {
            let all = node.catalog.matching(|_| true);
            all.iter().flat_map(|it| it.versions.values()).for_each(|it| node.instances.clear(it));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_instance_comes_first_then_room_then_the_chain_then_the_template() {
        let cold = |load, has_template| Bid { load, has_template, ..Bid::default() };
        let best_first = [
            Bid { is_live: true, ..cold(900, true) }.cost(true),
            cold(300, false).cost(false),
            cold(100, true).cost(true),
            cold(200, true).cost(true),
            cold(0, false).cost(true),
            cold(400, true).cost(false),
            Bid { is_full: true, ..cold(0, true) }.cost(false),
        ];
        assert!(best_first.is_sorted_by(|a, b| a < b));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_shares_of_standbys_add_up(count in 0..2000usize, nodes in 1..30usize) {
            prop_assert_eq!((0..nodes).map(|place| share(count, place, nodes)).sum::<usize>(), count);
        }
    }
}
