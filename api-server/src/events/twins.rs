//! Events that outlast their node.
//!
//! In a cluster each event has a spare on a second node, its twin, which adopts it if its owner
//! goes. A twin gives up a spare only by adopting it, or once the owner is done with it. So an owner
//! that finds the spare gone leaves the event to the twin. Whatever else fails, an event may run
//! twice, and is not lost.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::RwLock;
use tokio::time::sleep;
use uuid::Uuid;

use super::ledger::Write;
use super::{Event, enqueue};
use crate::cluster::{Ask, Cluster, Member};
use crate::error::ApiError;
use crate::node::Node;

/// How many nodes are offered a spare, before an event does without.
const OFFERS: usize = 3;

/// How many spares an owner is asked about at once.
const BATCH: usize = 1024;

#[derive(Serialize, Deserialize)]
pub enum TwinAsk {
    /// To keep this spare, in place of any before.
    Keep(Box<Event>),
    /// Whether it still has the spare of this request.
    Has(Uuid),
    Forget(Uuid),
    /// From the twin with this folder: which of these keys and requests still need their spares.
    Needs(String, Vec<(u64, Uuid)>),
}

/// Those that this node keeps for others.
#[derive(Default)]
pub struct Spares {
    by_request: Mutex<HashMap<Uuid, Spare>>,
    /// Held for writing while one is adopted, and for reading while any is changed otherwise.
    adoption: RwLock<()>,
}

#[derive(Clone)]
struct Spare {
    key: u64,
    owner: String,
    owners_key: u64,
}

impl Spares {
    pub fn note(&self, key: u64, event: &Event) {
        let spare = event.owner.clone().map(|(owner, owners_key)| Spare { key, owner, owners_key });
        self.by_request.lock().extend(spare.map(|spare| (event.request_id, spare)));
    }

    fn key(&self, request: Uuid) -> Option<u64> {
        self.by_request.lock().get(&request).map(|spare| spare.key)
    }
}

/// Has another node keep the event as it is now, if any will.
pub async fn make_spare(node: &Node, key: u64, event: &Event, payload: &[u8]) {
    let Some(cluster) = &node.cluster else { return };
    let owner = Some((cluster.members.own.folder.clone(), key));
    let ask = Ask::Twin(TwinAsk::Keep(Event { owner, twin: None, ..event.clone() }.into()));
    let others = cluster.members.helpers(event.request_id.as_bytes());
    let note = |twin| {
        node.events.ledger.commit(vec![Write::Put(
            key,
            Event { twin, ..event.clone() }.into(),
            None,
        )])
    };
    let mut noted = event.twin.as_ref();
    for twin in twin_of(cluster, event).into_iter().chain(others).take(OFFERS) {
        // While the record names another, a new twin would be told that its spare is not needed.
        if noted.take_if(|it| **it != twin.folder).is_some() && note(None).await.is_err() {
            return;
        }
        if cluster.ask_with::<()>(&twin, &ask, payload).await.is_ok() {
            if noted.is_none() {
                // Without this it only fails to ask whether it has been adopted.
                _ = note(Some(twin.folder.clone())).await;
            }
            return;
        }
    }
}

pub async fn is_adopted(node: &Node, event: &Event) -> bool {
    ask_twin(node, event, TwinAsk::Has(event.request_id)).await == Some(false)
}

/// If this is lost, the twin finds out by asking.
pub async fn forget(node: &Node, event: &Event) {
    ask_twin::<()>(node, event, TwinAsk::Forget(event.request_id)).await;
}

async fn ask_twin<T: DeserializeOwned>(node: &Node, event: &Event, ask: TwinAsk) -> Option<T> {
    let cluster = node.cluster.as_ref()?;
    Some(cluster.ask(&twin_of(cluster, event)?, &Ask::Twin(ask)).await.ok()?.value)
}

fn twin_of(cluster: &Cluster, event: &Event) -> Option<Arc<Member>> {
    cluster.members.with_folder(event.twin.as_ref()?).filter(|it| !cluster.members.is_suspect(it))
}

pub async fn answer(node: &Node, ask: TwinAsk, payload: Bytes) -> Result<Value, ApiError> {
    let (ledger, spares) = (&node.events.ledger, &node.events.spares);
    let failed = |error| ApiError::host("keep an event for another node", error);
    Ok(match ask {
        TwinAsk::Keep(event) => {
            let _steady = spares.adoption.read().await;
            let key = spares.key(event.request_id).unwrap_or_else(|| ledger.new_key());
            ledger
                .commit(vec![Write::Put(key, event.clone(), Some(payload))])
                .await
                .map_err(failed)?;
            json!(spares.note(key, &event))
        }
        TwinAsk::Has(request) => spares.key(request).is_some().into(),
        TwinAsk::Forget(request) => json!(discard(node, vec![request]).await.map_err(failed)?),
        TwinAsk::Needs(twin, events) => {
            let needs = |(key, request)| match ledger.event(key) {
                Ok(event) => event.request_id == request && event.twin.is_none_or(|it| it == twin),
                Err(error) => error.kind() != io::ErrorKind::NotFound,
            };
            events.into_iter().map(needs).collect()
        }
    })
}

/// Adopts the events of each node that is missing at two looks in a row, and discards the spares
/// that their owners are done with.
pub async fn watch_owners(node: Arc<Node>) {
    let Some(cluster) = node.cluster.clone() else { return };
    let mut missing = HashSet::new();
    loop {
        sleep(cluster.settings.timeout / 2).await;
        let mut by_owner = HashMap::<_, Vec<_>>::new();
        for (&request, spare) in node.events.spares.by_request.lock().iter() {
            by_owner.entry(spare.owner.clone()).or_default().push((spare.owners_key, request));
        }
        let were_missing = std::mem::take(&mut missing);
        for (owner, mut events) in by_owner {
            let outcome = match cluster.members.with_folder(&owner) {
                Some(owner) => check(&node, &cluster, &owner, events).await,
                None if were_missing.contains(&owner) => {
                    events.sort_unstable();
                    adopt(&node, events).await
                }
                None => Ok(_ = missing.insert(owner)),
            };
            _ = outcome.inspect_err(|error| {
                tracing::error!("Could not tend other nodes' events: {error}")
            });
        }
    }
}

async fn check(
    node: &Node,
    cluster: &Cluster,
    owner: &Arc<Member>,
    mut events: Vec<(u64, Uuid)>,
) -> io::Result<()> {
    // The oldest are the likeliest to be done with.
    events.sort_unstable();
    events.truncate(BATCH);
    let ask = Ask::Twin(TwinAsk::Needs(cluster.members.own.folder.clone(), events.clone()));
    let needs = cluster.ask::<Vec<bool>>(owner, &ask).await.map(|it| it.value).unwrap_or_default();
    discard(node, events.iter().zip(needs).filter(|it| !it.1).map(|it| it.0.1).collect()).await
}

async fn discard(node: &Node, requests: Vec<Uuid>) -> io::Result<()> {
    let (spares, _steady) = (&node.events.spares, node.events.spares.adoption.read().await);
    let gone = requests.iter().filter_map(|request| spares.by_request.lock().remove(request));
    let writes = Vec::from_iter(gone.map(|spare| Write::Delete(spare.key)));
    if writes.is_empty() { Ok(()) } else { node.events.ledger.commit(writes).await }
}

async fn adopt(node: &Arc<Node>, events: Vec<(u64, Uuid)>) -> io::Result<()> {
    let (ledger, spares) = (&node.events.ledger, &node.events.spares);
    for (_, request) in events {
        let alone = spares.adoption.write().await;
        let Some(key) = spares.key(request) else { continue };
        let (event, payload) = (Event { owner: None, ..ledger.event(key)? }, ledger.payload(key)?);
        // It is this node's on disk before its owner can be told so.
        ledger.commit(vec![Write::Put(key, event.clone().into(), None)]).await?;
        spares.by_request.lock().remove(&request);
        drop(alone);
        node.events.state.lock().charge(&event);
        enqueue(node, key, event, &payload).await;
    }
    Ok(())
}
