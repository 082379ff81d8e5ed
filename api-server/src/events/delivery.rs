//! Taking events from a lane, running them, and deciding what comes next.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::timeout;
use uuid::Uuid;

use super::destination::{Condition, Outcome};
use super::ledger::Write;
use super::{Event, enqueue, schedule, twins};
use crate::catalog::Entry;
use crate::function::EventRules;
use crate::invoke::{Admission, Call, invoke};
use crate::node::Node;

/// The events that a function with no reserved concurrency runs at once.
const WIDTH: usize = 32;

/// Lambda's defaults.
const RETRIES: u32 = 2;
const MAX_AGE_S: u32 = 21_600;

/// How often a throttled lane asks again, unless one of its own events ends first.
const THROTTLED: Duration = Duration::from_millis(100);

/// After a fault of the host's, an event waits for a quarter of its age, within these.
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_mins(5));

const AFTER_DISK_ERROR: Duration = Duration::from_mins(1);

/// What is to be done with an event that is due.
enum Step {
    Run(Arc<Entry>, Admission),
    GiveUp(Arc<Entry>, Condition),
    /// Its function, or its version or alias, has been deleted.
    Discard,
}

/// Starts a lane's events as they fall due, until it is empty.
pub async fn drive(node: Arc<Node>, family: Uuid) {
    loop {
        let (first, running, changed) = {
            let lanes = &mut node.events.state.lock().lanes;
            let Some(lane) = lanes.get(&family).filter(|it| it.running + it.waiting.len() > 0)
            else {
                lanes.remove(&family);
                return;
            };
            (lane.waiting.first().copied(), lane.running, lane.changed.clone())
        };
        let wait = match first.map(|it| (it, it.0.duration_since(Timestamp::now()))) {
            None => Duration::MAX,
            Some((_, early)) if early.is_positive() => early.unsigned_abs(),
            Some((place, _)) => match start(&node, family, place, running).await {
                true => continue,
                false => THROTTLED,
            },
        };
        _ = timeout(wait, changed.notified()).await;
    }
}

/// Starts the event at `place`, unless it must wait for a turn.
async fn start(node: &Arc<Node>, family: Uuid, place: (Timestamp, u64), running: usize) -> bool {
    let work = match node.events.ledger.event(place.1) {
        Ok(event) => match step(node, &event, running).await {
            Some(step) => Ok((step, event)),
            None => return false,
        },
        Err(error) => Err(error),
    };
    if let Some(lane) = node.events.state.lock().lanes.get_mut(&family) {
        lane.waiting.remove(&place);
        lane.running += 1;
    }
    let (node, key) = (node.clone(), place.1);
    tokio::spawn(async move {
        let handled = async { handle(&node, key, work?).await };
        // One that is not there was deleted by a write that seemed to fail.
        if let Some(error) = handled.await.err().filter(|it| it.kind() != io::ErrorKind::NotFound) {
            tracing::error!("An event could not be read or written, and is put off: {error}");
            schedule(&node, family, (Timestamp::now() + AFTER_DISK_ERROR, key));
        }
        if let Some(lane) = node.events.state.lock().lanes.get_mut(&family) {
            lane.running -= 1;
            lane.changed.notify_one();
        }
    });
    true
}

async fn step(node: &Node, event: &Event, running: usize) -> Option<Step> {
    let target = event.target();
    let is_its_own = |it: &Arc<Entry>| it.family.id == event.family && it.version(&target).is_ok();
    let entry = node.catalog.get(&target).ok().filter(is_its_own);
    let reserved = entry.as_ref().and_then(|it| it.family.reserved).filter(|&it| it > 0);
    if running >= reserved.map_or(WIDTH, |it| it as usize) || node.events.state.lock().is_held {
        return None;
    }
    let Some(entry) = entry else { return Some(Step::Discard) };
    if event.age().as_secs() >= rules(&entry, event).max_age_s.unwrap_or(MAX_AGE_S).into() {
        return Some(Step::GiveUp(entry, Condition::EventAgeExceeded));
    }
    if entry.family.reserved == Some(0) {
        return Some(Step::GiveUp(entry, Condition::ZeroReservedConcurrency));
    }
    let admission = Admission::new(node, &entry, &target, event.request_id).await.ok()?;
    Some(Step::Run(entry, admission))
}

async fn handle(node: &Arc<Node>, key: u64, (step, mut event): (Step, Event)) -> io::Result<()> {
    let payload = node.events.ledger.payload(key)?;
    if twins::is_adopted(node, &event).await {
        return retire(node, key, &event, None).await;
    }
    let (entry, outcome) = match step {
        Step::Discard => return retire(node, key, &event, None).await,
        Step::GiveUp(entry, condition) => (entry, Outcome { condition, response: None }),
        Step::Run(entry, admission) => {
            let (version, trace_id) = (admission.version(), event.trace_id.as_deref());
            let call = Call::new(event.request_id, &event.target(), trace_id, payload.clone());
            let Ok(completion) = invoke(node, admission, &call, None).await else {
                let wait = (event.age() / 4).clamp(BACK_OFF.0, BACK_OFF.1);
                schedule(node, event.family, (Timestamp::now() + wait, key));
                return Ok(());
            };
            event.attempts += 1;
            let (condition, body) = match completion.result {
                Ok(body) => (Condition::Success, body),
                Err(_) if event.attempts <= rules(&entry, &event).retries.unwrap_or(RETRIES) => {
                    event.due = Timestamp::now() + node.events.retry_delay * event.attempts;
                    node.events
                        .ledger
                        .commit(vec![Write::Put(key, event.clone().into(), None)])
                        .await?;
                    enqueue(node, key, event, &payload).await;
                    return Ok(());
                }
                Err(failure) => (Condition::RetriesExhausted, failure.body(&call.request_id)),
            };
            (entry, Outcome { condition, response: Some((version, body)) })
        }
    };
    let sequel = outcome.report(&node.catalog, &entry, &rules(&entry, &event), &event, &payload);
    retire(node, key, &event, sequel).await
}

/// Deletes an event, and in the same step stores any that it gives rise to. That one is let past
/// its account's quota, since nobody could be told of a refusal.
async fn retire(
    node: &Arc<Node>,
    key: u64,
    event: &Event,
    sequel: Option<(Event, bytes::Bytes)>,
) -> io::Result<()> {
    let (queue, next) = (&node.events, node.events.ledger.new_key());
    let put = sequel.clone().map(|(event, payload)| Write::Put(next, event.into(), Some(payload)));
    queue.ledger.commit([Write::Delete(key)].into_iter().chain(put).collect()).await?;
    queue.state.lock().refund(event);
    if let Some((event, payload)) = sequel {
        queue.state.lock().charge(&event);
        enqueue(node, next, event, &payload).await;
    }
    twins::forget(node, event).await;
    Ok(())
}

fn rules(entry: &Entry, event: &Event) -> EventRules {
    let attached = entry.attached(&event.target()).ok().flatten();
    attached.and_then(|it| it.events.clone()).unwrap_or_default()
}
