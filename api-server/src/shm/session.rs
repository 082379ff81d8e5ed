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

use super::{Dial, Refusal};
use crate::backend::Log;
use crate::deployment::Deployment;
use crate::failure::Failure;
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

impl Sessions {
    /// Whether one of `deployment`'s could take another connection.
    pub fn has_room(&self, deployment: &Deployment) -> bool {
        let mut all = self.0.lock();
        all.get_mut(&deployment.id)
            .is_some_and(|own| own.iter_mut().any(|it| it.has_room(deployment)))
    }

    pub fn count(&self) -> usize {
        self.0.lock().values().flatten().filter(|it| !it.letters.is_closed()).count()
    }
}

impl Session {
    fn has_room(&mut self, deployment: &Deployment) -> bool {
        self.ends.retain(Lease::is_held);
        !self.letters.is_closed()
            && self.ends.len() < MAX_SERVED
            && !deployment.function.traits.is_fresh
    }
}

/// Gives a caller's end, in the callee's domain, once the other is on its way to an instance here.
pub async fn connect(node: &Arc<Node>, dial: &Dial) -> Result<End, Refusal> {
    let (monitor, mut dial) = (node.hub.monitor(node, dial.target().domain)?, dial.clone());
    for _ in 0..ATTEMPTS {
        let ([ours, theirs], (answer, answered)) = (monitor.connect()?, oneshot::channel());
        {
            let mut all = node.hub.sessions.0.lock();
            all.retain(|_, sessions| {
                sessions.retain(|it| !it.letters.is_closed());
                !sessions.is_empty()
            });
            let sessions = all.entry(dial.deployment.id).or_default();
            let index = sessions
                .iter_mut()
                .position(|it| it.has_room(&dial.deployment))
                .unwrap_or(sessions.len());
            if index == sessions.len() {
                let (letters, inbox) = mpsc::unbounded_channel();
                tokio::spawn(run(node.clone(), monitor.clone(), dial.clone(), inbox));
                sessions.push(Session { letters, ends: Vec::new() });
            }
            sessions[index].ends.push(theirs.lease.clone());
            let offer = Offer { end: theirs, caller: dial.caller.clone(), port: dial.port };
            _ = sessions[index].letters.send((offer, ours.lease.clone(), answer));
        }
        if let Ok(outcome) = answered.await {
            return outcome.and(Ok(ours));
        }
        // Its revision may have been replaced.
        dial =
            Dial::new(node.catalog.get(&dial.target())?, dial.qualifier, dial.caller, dial.port)?;
    }
    Err(Refusal(Errno::CONNREFUSED, "Its instances keep ending".into()))
}

async fn run(
    node: Arc<Node>,
    monitor: Arc<Monitor>,
    dial: Dial,
    mut inbox: mpsc::UnboundedReceiver<Letter>,
) {
    let activity = &dial.deployment.activity;
    let admitted = Admission::to(&node, &dial.entry, &dial.target(), dial.deployment.clone()).await;
    let refusal = match admitted.inspect_err(|_| activity.throttles.add(1)) {
        Ok(admission) => {
            let (mut log, _counted) = (Log::kept_by(activity.journal.pen(None)), admission.count());
            match invoke::obtain(&node, &admission, &mut log).await {
                Ok(Ok(lease)) => {
                    serve(lease, &monitor, &mut inbox, &mut log).await;
                    // Whoever finds the inbox closed tries again, and must then find the instance free.
                    return admission.release().await;
                }
                Ok(Err(_)) => Refusal(
                    Errno::CONNREFUSED,
                    "It failed to initialise. Its own log says why".into(),
                ),
                Err(error) => error.into(),
            }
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
