//! Asynchronous calls: a durable queue, with a lane for each function.
//!
//! An event is on disk from before it is acknowledged until its last attempt has ended, so a crash
//! can repeat an attempt but cannot lose one. Memory holds only when each is due.

mod delivery;
mod destination;
mod ledger;
mod twins;

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use uuid::Uuid;

use self::ledger::{Ledger, Write};
use self::twins::Spares;
pub use self::twins::{TwinAsk, answer as answer_twin};
use crate::catalog::Entry;
use crate::error::{ApiError, Kind};
use crate::function::Target;
use crate::node::Node;
use crate::versioned::Versioned;

/// Lambda's limit on the payload of an event, in bytes.
pub const MAX_PAYLOAD: usize = 1 << 20;

/// What an event counts for beside its payload, so that a quota bounds their number too.
const OVERHEAD: u64 = 1024;

/// All that is stored of an event, but for its payload.
#[derive(Clone, Serialize, Deserialize)]
pub struct Event {
    request_id: Uuid,
    domain: String,
    name: String,
    qualifier: Option<String>,
    /// The id of the function's family. A later function of that name gets none of its events.
    family: Uuid,
    trace_id: Option<String>,
    payload_bytes: u64,
    received: Timestamp,
    due: Timestamp,
    /// The attempts that the function has failed.
    attempts: u32,
    /// How many destinations it has come through.
    hops: u32,
    /// The folder of the node that has a spare of it.
    #[serde(default)]
    twin: Option<String>,
    /// If this is such a spare, the folder of the node that has the event, and its key there.
    #[serde(default)]
    owner: Option<(String, u64)>,
}

impl Versioned for Event {
    const FORMAT: u32 = 1;
}

pub struct Queue {
    ledger: Ledger,
    /// The wait before the first retry. That before the second is twice as long.
    retry_delay: Duration,
    state: Mutex<State>,
    spares: Spares,
}

#[derive(Default)]
struct State {
    /// By family. Each has a task, which removes it once it is empty.
    lanes: HashMap<Uuid, Lane>,
    /// By domain.
    bytes: HashMap<String, u64>,
    /// The server is stopping, and no more are started.
    is_held: bool,
}

#[derive(Default)]
struct Lane {
    /// When each event is due, and its key in the ledger.
    waiting: BTreeSet<(Timestamp, u64)>,
    running: usize,
    changed: Arc<Notify>,
}

impl Event {
    pub fn new(
        id: Uuid,
        entry: &Entry,
        target: &Target,
        trace_id: Option<&str>,
        payload: &[u8],
    ) -> Self {
        let now = Timestamp::now();
        Self {
            request_id: id,
            domain: target.domain.into(),
            name: target.name.into(),
            qualifier: target.qualifier.map(Into::into),
            family: entry.family.id,
            trace_id: trace_id.map(Into::into),
            payload_bytes: payload.len() as u64,
            received: now,
            due: now,
            attempts: 0,
            hops: 0,
            twin: None,
            owner: None,
        }
    }

    fn target(&self) -> Target<'_> {
        Target { domain: &self.domain, name: &self.name, qualifier: self.qualifier.as_deref() }
    }

    fn age(&self) -> Duration {
        Timestamp::now().duration_since(self.received).try_into().unwrap_or_default()
    }

    fn cost(&self) -> u64 {
        self.payload_bytes + OVERHEAD
    }
}

impl Queue {
    /// It blocks.
    pub fn open(path: &Path, retry_delay: Duration) -> io::Result<Self> {
        let (mut state, spares) = (State::default(), Spares::default());
        let ledger = Ledger::open(path, |key, event| {
            if event.owner.is_some() {
                return spares.note(key, &event);
            }
            state.charge(&event);
            state.lanes.entry(event.family).or_default().waiting.insert((event.due, key));
        })?;
        Ok(Self { ledger, retry_delay, state: state.into(), spares })
    }

    /// Leaves those that wait for the next server.
    pub fn hold(&self) {
        self.state.lock().is_held = true;
    }

    /// Whether the outcome of each that has run is stored.
    pub fn is_at_rest(&self) -> bool {
        self.state.lock().lanes.values().all(|lane| lane.running == 0)
    }

    /// The events of all functions that wait or run.
    pub fn total(&self) -> usize {
        self.state.lock().lanes.values().map(|lane| lane.waiting.len() + lane.running).sum()
    }

    /// The events of a function that wait or run.
    pub fn len(&self, entry: &Entry) -> usize {
        let state = self.state.lock();
        state.lanes.get(&entry.family.id).map_or(0, |lane| lane.waiting.len() + lane.running)
    }
}

impl State {
    fn charge(&mut self, event: &Event) {
        *self.bytes.entry(event.domain.clone()).or_default() += event.cost();
    }

    fn refund(&mut self, event: &Event) {
        self.bytes.get_mut(&event.domain).into_iter().for_each(|bytes| *bytes -= event.cost());
    }
}

/// Begins to deliver the events that were stored before the server started. Call it once, first.
pub fn resume(node: &Arc<Node>) {
    for &family in node.events.state.lock().lanes.keys() {
        tokio::spawn(delivery::drive(node.clone(), family));
    }
    tokio::spawn(twins::watch_owners(node.clone()));
}

/// Stores an event durably, if its account has room.
pub async fn submit(node: &Arc<Node>, event: Event, payload: Bytes) -> Result<(), ApiError> {
    let Queue { ledger, state, .. } = &node.events;
    let mib = node.tenants.living(&event.domain)?.account.quotas.queue_mib;
    {
        let mut state = state.lock();
        if state.bytes.get(&event.domain).unwrap_or(&0) + event.cost() > u64::from(mib) << 20 {
            let why = format!("Rate Exceeded. The account's queue holds {mib} MiB of events");
            return Err(Kind::TooManyRequests
                .because(why)
                .with("Reason", "CallerRateLimitExceeded"));
        }
        state.charge(&event);
    }
    let key = ledger.new_key();
    if let Err(error) =
        ledger.commit(vec![Write::Put(key, event.clone().into(), Some(payload.clone()))]).await
    {
        state.lock().refund(&event);
        return Err(ApiError::host("store the event", error));
    }
    enqueue(node, key, event, &payload).await;
    Ok(())
}

/// Gives an event that has just been written a spare, and then its place in its lane.
async fn enqueue(node: &Arc<Node>, key: u64, event: Event, payload: &[u8]) {
    twins::make_spare(node, key, &event, payload).await;
    schedule(node, event.family, (event.due, key));
}

/// Puts a stored event in its lane.
fn schedule(node: &Arc<Node>, family: Uuid, place: (Timestamp, u64)) {
    let mut state = node.events.state.lock();
    let lane = state.lanes.entry(family).or_insert_with(|| {
        tokio::spawn(delivery::drive(node.clone(), family));
        Lane::default()
    });
    lane.waiting.insert(place);
    lane.changed.notify_one();
}
