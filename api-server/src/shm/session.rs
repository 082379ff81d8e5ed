//! An instance that serves connections. It is leased as it would be for one long invocation, which
//! takes all of the function's connections, and ends when it has closed the last of them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_ivshmem_device::{End, Lease, Monitor};
use rustix::io::Errno;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, interval_at};
use uuid::Uuid;

use super::{Member, Refusal};
use crate::backend::Log;
use crate::failure::Failure;
use crate::function::Target;
use crate::instances;
use crate::invoke::{self, Admission};
use crate::node::Node;

/// The most connections that one instance is offered at once. Its other lines are for its own.
const MAX_SERVED: usize = 256;

/// How many sessions a connection is offered to, when each ends before taking it.
const ATTEMPTS: usize = 4;

/// How often a session looks whether it is still wanted. A connection may last for ever, so only
/// what comes before the first look teaches the working set.
const TICK: Duration = Duration::from_millis(200);

/// A connection on its way to the instance that is to accept it.
pub struct Offer {
    pub(super) end: End,
    pub(super) caller: String,
    pub(super) port: u16,
}

/// An offer, the lease of its caller's end, and who waits to hear that it has been passed on.
type Letter = (Offer, Lease, oneshot::Sender<Result<(), Refusal>>);

/// By deployment, oldest first.
#[derive(Default)]
pub struct Sessions(Mutex<HashMap<Uuid, Vec<Session>>>);

struct Session {
    /// It is unbounded, since `ends` bounds it.
    letters: mpsc::UnboundedSender<Letter>,
    ends: Vec<Lease>,
}

/// Connects `member` to `function`, and gives its end once the other is on its way to an instance.
pub async fn dial(member: &Member, function: &str, port: u16) -> Result<End, Refusal> {
    let (node, monitor) = (member.node()?, member.monitor()?);
    for _ in 0..ATTEMPTS {
        let (entry, qualifier) = member.find(&node, function)?;
        let target = Target { qualifier: qualifier.as_deref(), ..entry.family.latest.target() };
        let (id, [ours, theirs]) = (Uuid::new_v4(), monitor.connect()?);
        let deployment = Admission::draw(&entry, &target, id)?;
        let (answer, answered) = oneshot::channel();
        {
            let mut all = member.hub.sessions.0.lock();
            all.retain(|_, sessions| {
                sessions.retain(|it| !it.letters.is_closed());
                !sessions.is_empty()
            });
            let sessions = all.entry(deployment.id).or_default();
            sessions.iter_mut().for_each(|it| it.ends.retain(Lease::is_held));
            let has_room =
                |it: &Session| it.ends.len() < MAX_SERVED && !deployment.function.traits.is_fresh;
            let index = sessions.iter().position(has_room).unwrap_or(sessions.len());
            if index == sessions.len() {
                let (admission, (letters, inbox)) =
                    (Admission::at_once(&node, &entry, &target, id)?, mpsc::unbounded_channel());
                tokio::spawn(run(node.clone(), monitor.clone(), admission, inbox));
                sessions.push(Session { letters, ends: Vec::new() });
            }
            sessions[index].ends.push(theirs.lease.clone());
            let offer = Offer { end: theirs, caller: member.function.clone(), port };
            _ = sessions[index].letters.send((offer, ours.lease.clone(), answer));
        }
        if let Ok(outcome) = answered.await {
            return outcome.and(Ok(ours));
        }
    }
    Err(Refusal(Errno::CONNREFUSED, "Its instances keep ending".into()))
}

async fn run(
    node: Arc<Node>,
    monitor: Arc<Monitor>,
    admission: Admission,
    mut inbox: mpsc::UnboundedReceiver<Letter>,
) {
    let mut log = Log::kept_by(admission.deployment.activity.journal.pen(None));
    let refusal = match invoke::obtain(&node, &admission, &mut log).await {
        Ok(Ok(lease)) => {
            serve(lease, &monitor, &mut inbox, &mut log).await;
            // Whoever finds the inbox closed tries again, and must then find the instance free.
            return drop(admission);
        }
        Ok(Err(_)) => {
            Refusal(Errno::CONNREFUSED, "It failed to initialise. Its own log says why".into())
        }
        Err(error) => error.into(),
    };
    inbox.close();
    while let Some((.., answer)) = inbox.recv().await {
        _ = answer.send(Err(refusal.clone()));
    }
}

async fn serve(
    mut lease: instances::Lease,
    monitor: &Monitor,
    inbox: &mut mpsc::UnboundedReceiver<Letter>,
    log: &mut Log,
) {
    let (limit, mut callers, mut last_wanted) =
        (lease.function().timeout(), Vec::new(), Instant::now());
    let mut ticks = interval_at(last_wanted + TICK, TICK);
    let outcome = loop {
        tokio::select! {
            biased;
            Some((offer, caller, answer)) = inbox.recv() => {
                if lease.is_doomed() {
                    inbox.close();
                    continue;
                }
                lease.instance.offer(offer);
                callers.push(caller);
                last_wanted = Instant::now();
                _ = answer.send(Ok(()));
            }
            _ = ticks.tick() => {
                lease.instance.learn(Ok(())).await;
                monitor.usage();
                callers.retain(Lease::is_held);
                if !callers.is_empty() && !lease.is_doomed() {
                    last_wanted = Instant::now();
                } else if last_wanted.elapsed() > limit {
                    break Err(Failure::Timeout(limit));
                }
            }
            served = lease.instance.serve(log) => {
                lease.instance.learn(served.as_ref().copied()).await;
                break served.map_err(|ended| Failure::of(&ended, &lease.function().name, log));
            }
        }
    };
    match outcome {
        Ok(()) if lease.function().traits.is_fresh => invoke::rewind(lease),
        Ok(()) => lease.release(),
        Err(failure) => {
            let kind = failure.error_type().unwrap_or_default();
            log.push_line(&format!(
                "quickmatch: the instance ended with its connections. {kind}: {failure}"
            ));
        }
    }
}
