//! The nodes that are there.
//!
//! | Key | Holds |
//! |---|---|
//! | `nodes/live/NAME` | A [`Member`], under a lease that its node renews |
//! | `nodes/drained/NAME` | Nothing. It outlasts its node |

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::time::{MissedTickBehavior, interval};

use crate::error::{ApiError, Kind, excerpt};
use crate::store::etcd::{Etcd, Lease};
use crate::store::{Change, Mirror, Revision, Store};
use crate::versioned::Versioned;

const LIVE: &str = "nodes/live/";
const DRAINED: &str = "nodes/drained/";

/// How often a lease is renewed in its life.
const RENEWALS: u32 = 4;

/// A node, as it describes itself.
#[derive(Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    /// Tells its data folder from any other.
    pub folder: String,
    pub address: SocketAddr,
    /// Where its snapshotd serves the others.
    pub pages: SocketAddr,
    pub endpoint: String,
    pub max_instances: u64,
    pub has_keys: bool,
}

impl Versioned for Member {
    const FORMAT: u32 = 1;
}

pub struct Members {
    pub own: Arc<Member>,
    /// Tells of each change to the list.
    pub changes: watch::Sender<()>,
    /// Those that are listed, and have failed to answer this node.
    pub(super) suspects: Mutex<HashSet<String>>,
    mirror: Mirror,
    roll: RwLock<Roll>,
}

struct Roll {
    /// This node is always among them, whatever etcd believes.
    live: BTreeMap<String, Arc<Member>>,
    drained: BTreeMap<String, Revision>,
    capacity: u64,
}

impl Members {
    pub(super) fn new(own: Member, store: Arc<dyn Store>) -> Arc<Self> {
        let (own, (changes, suspects, drained)) = (Arc::new(own), Default::default());
        let roll = Roll { live: [(own.name.clone(), own.clone())].into(), drained, capacity: 0 };
        Arc::new(Self { own, changes, suspects, mirror: Mirror::new(store), roll: roll.into() })
    }

    pub(super) async fn follow(self: &Arc<Self>) -> io::Result<()> {
        let copy = self.clone();
        self.mirror.follow("nodes/", move |changes| copy.apply(changes)).await
    }

    /// In order of name.
    pub fn all(&self) -> Vec<Arc<Member>> {
        self.roll.read().live.values().cloned().collect()
    }

    /// Those that are worth asking.
    pub fn others(&self) -> Vec<Arc<Member>> {
        self.all().into_iter().filter(|it| !self.is_own(it) && !self.is_suspect(it)).collect()
    }

    /// Those and this node, in an order that is `topic`'s own and the same on every node. One that
    /// comes or goes leaves the order of the rest as it was.
    pub fn ranked(&self, topic: &[u8]) -> Vec<Arc<Member>> {
        let mut all = self.others();
        all.push(self.own.clone());
        all.sort_by_cached_key(|it| {
            Sha256::new_with_prefix(topic).chain_update(&it.name).finalize()
        });
        all
    }

    /// The same without this node, and with those that are drained last.
    pub fn helpers(&self, topic: &[u8]) -> Vec<Arc<Member>> {
        let mut all = self.ranked(topic);
        all.retain(|it| !self.is_own(it));
        all.sort_by_key(|it| self.is_drained(&it.name));
        all
    }

    pub fn get(&self, name: &str) -> Option<Arc<Member>> {
        self.roll.read().live.get(name).cloned()
    }

    pub fn with_folder(&self, folder: &str) -> Option<Arc<Member>> {
        self.roll.read().live.values().find(|it| it.folder == folder).cloned()
    }

    pub fn is_own(&self, member: &Member) -> bool {
        member.name == self.own.name
    }

    pub fn is_suspect(&self, member: &Member) -> bool {
        self.suspects.lock().contains(&member.name)
    }

    pub fn is_drained(&self, name: &str) -> bool {
        self.roll.read().drained.contains_key(name)
    }

    /// How many instances they can hold together.
    pub fn capacity(&self) -> u64 {
        self.roll.read().capacity
    }

    /// Stops a node from being given work, or lets it be again.
    pub async fn drain(&self, name: &str, is_drained: bool) -> Result<(), ApiError> {
        let writer = self.mirror.writer().await;
        let revision = self.roll.read().drained.get(name).copied();
        if revision.is_none() && self.get(name).is_none() {
            return Err(
                Kind::ResourceNotFound.because(format!("There is no node {}", excerpt(name)))
            );
        }
        if revision.is_some() != is_drained {
            writer
                .swap(revision, vec![([DRAINED, name].concat(), is_drained.then(Vec::new))])
                .await?;
        }
        Ok(())
    }

    /// Lists this node, and again whenever its lease has lapsed, until the server is `stopping`.
    pub(super) async fn enrol(
        &self,
        etcd: Arc<Etcd>,
        life: Duration,
        mut stopping: watch::Receiver<bool>,
    ) -> io::Result<()> {
        let own = self.own.clone();
        let mut lease = register(&etcd, &own, life).await?;
        tokio::spawn(async move {
            let keep = async {
                // A renewal that one member of etcd leaves unanswered goes at once to the next.
                let (mut was_listed, mut renewals) = (true, interval(life / RENEWALS));
                renewals.set_missed_tick_behavior(MissedTickBehavior::Delay);
                loop {
                    renewals.tick().await;
                    let outcome = match etcd.renew(lease).await {
                        Ok(false) => register(&etcd, &own, life).await.map(|new| lease = new),
                        renewed => renewed.map(drop),
                    };
                    match (std::mem::replace(&mut was_listed, outcome.is_ok()), outcome) {
                        (true, Err(error)) => {
                            tracing::warn!("Serving what is deployed, since {error}")
                        }
                        (false, Ok(())) => tracing::info!("This node is back in the cluster"),
                        _ => {}
                    }
                }
            };
            tokio::select! {
                () = keep => {}
                _ = stopping.changed() => drop(etcd.revoke(lease).await),
            }
        });
        Ok(())
    }

    fn apply(&self, changes: Vec<Change>) -> io::Result<()> {
        let mut roll = self.roll.write();
        for Change { key, value, revision } in changes {
            match (key.strip_prefix(LIVE), key.strip_prefix(DRAINED), value) {
                (Some(name), ..) if name == self.own.name => {}
                (Some(name), _, Some(record)) => {
                    roll.live.insert(name.into(), Member::decode(&record, &key)?.into());
                    self.suspects.lock().remove(name);
                }
                (Some(name), _, None) => _ = roll.live.remove(name),
                (_, Some(name), Some(_)) => _ = roll.drained.insert(name.into(), revision),
                (_, Some(name), None) => _ = roll.drained.remove(name),
                (None, None, _) => {}
            }
        }
        roll.capacity = roll.live.values().map(|it| it.max_instances).fold(0, u64::saturating_add);
        self.changes.send_replace(());
        Ok(())
    }
}

/// A server that has been killed may find its own record still there.
async fn register(etcd: &Etcd, own: &Member, life: Duration) -> io::Result<Lease> {
    let key = [LIVE, &own.name].concat();
    let old = etcd.list(&key).await?.into_iter().find(|it| it.key == key);
    let holder = old.as_ref().and_then(|it| Member::decode(it.value.as_ref()?, &key).ok());
    if let Some(Member { name, address, .. }) = holder.filter(|it| it.folder != own.folder) {
        return Err(io::Error::other(format!("the node at {address} is named {name} too")));
    }
    let (lease, write) = (etcd.grant(life).await?, [(key, Some(own.encode()?))]);
    let swapped = etcd.swap_under(Some(lease), old.map(|it| it.revision), &write).await;
    swapped.map_err(io::Error::other).and(Ok(lease))
}
