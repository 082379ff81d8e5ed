//! The way from a caller to its callee.
//!
//! | The callee is | Between them | Copies by the gateway |
//! |---|---|---|
//! | In the same domain, on this node | Nothing | None |
//! | In another domain, on this node | A bridge | One |
//! | On another node | A tunnel | None, unless it is encrypted |

use std::sync::Arc;

use quickmatch_gateway::Job;
use quickmatch_ivshmem_device::End;
use uuid::Uuid;

use super::{Member, Refusal, connect};
use crate::catalog::Entry;
use crate::cluster::{Need, tunnels};
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::function::Target;
use crate::invoke::Admission;
use crate::node::Node;

/// A connection that is wanted, and allowed.
#[derive(Clone)]
pub struct Dial {
    pub entry: Arc<Entry>,
    pub deployment: Arc<Deployment>,
    pub qualifier: Option<String>,
    /// As the callee is to know it.
    pub caller: String,
    pub port: u16,
}

impl Dial {
    pub fn new(
        entry: Arc<Entry>,
        qualifier: Option<String>,
        caller: String,
        port: u16,
    ) -> Result<Self, ApiError> {
        let target = Target { qualifier: qualifier.as_deref(), ..entry.family.latest.target() };
        let deployment = Admission::draw(&entry, &target, Uuid::new_v4())?;
        Ok(Self { entry, deployment, qualifier, caller, port })
    }

    pub fn target(&self) -> Target<'_> {
        Target { qualifier: self.qualifier.as_deref(), ..self.entry.family.latest.target() }
    }
}

/// Gives the caller's end, in the domain `from`, once the callee's is on its way to an instance.
pub async fn reach(node: &Arc<Node>, from: &str, dial: &Dial) -> Result<End, Refusal> {
    let (hub, to) = (&node.hub, dial.target().domain);
    if let Some(cluster) = &node.cluster
        && let Some(line) =
            cluster.place(node, &dial.entry, &dial.deployment, Need::Connection).await?
    {
        let [ours, theirs] = hub.monitor(node, from)?.connect()?;
        hub.worker(node, from)?.give(tunnels::open(cluster, line, dial, theirs).await?).await;
        return Ok(ours);
    }
    if from == to {
        return connect(node, dial).await;
    }
    let monitor = hub.monitor(node, from)?;
    let [ours, theirs] = monitor.connect()?;
    hub.worker(node, to)?.give(Job::Bridge(connect(node, dial).await?, theirs, monitor)).await;
    Ok(ours)
}

impl Member {
    /// Connects to the function that `text` names.
    pub(super) async fn dial(&self, text: &str, port: u16) -> Result<End, Refusal> {
        let node = self.node()?;
        let (entry, qualifier) = self.find(&node, text)?;
        let caller = match entry.family.latest.domain == self.domain {
            true => self.function.clone(),
            false => format!("{}:function:{}", self.domain, self.function),
        };
        reach(&node, &self.domain, &Dial::new(entry, qualifier, caller, port)?).await
    }

    /// That function, and any qualifier, if both sidecars allow this one to call it. The guests' own
    /// check guards only against their programs.
    pub(super) fn find(
        &self,
        node: &Node,
        text: &str,
    ) -> Result<(Arc<Entry>, Option<String>), ApiError> {
        let owner = text.split_once(":function:").map(|it| it.0).filter(|it| !it.contains(':'));
        let target = Target::parse(owner.unwrap_or(&self.domain), text, None)?;
        let found = node.catalog.get(&target).or_else(|missing| {
            // Many clients put a host's name in lower case.
            let is_alike =
                |it: &Arc<Entry>| it.family.latest.name.to_ascii_lowercase() == target.name;
            let mut alike =
                node.catalog.list(target.domain, "", usize::MAX).into_iter().filter(is_alike);
            alike.next().filter(|_| alike.next().is_none()).ok_or(missing)
        });
        let denied = |why: String| Err(Kind::AccessDenied.because(why));
        // An allow-list knows the functions of another account only by that account's id.
        let (entry, caller, callee) = match found {
            found if target.domain == self.domain => {
                let entry = found?;
                (entry.clone(), &self.function, entry.family.latest.name.clone())
            }
            _ if node.tenants.living(&self.domain)?.account.sealed => {
                return denied("A sealed account cannot call another's functions".into());
            }
            Ok(entry) if entry.family.sidecar.admits(&self.domain) => {
                (entry, &self.domain, target.domain.into())
            }
            // Whether it exists is not the caller's to know.
            _ => {
                return denied(format!(
                    "No function of that name admits the account {}",
                    self.domain
                ));
            }
        };
        if self.entry().is_some_and(|own| !own.family.sidecar.allows_callee(&callee)) {
            return denied(format!(
                "The sidecar of {} does not allow calls to {callee}",
                self.function
            ));
        }
        if !entry.family.sidecar.allows_caller(caller) {
            return denied(format!(
                "The sidecar of {} does not allow calls from {caller}",
                entry.family.latest.name
            ));
        }
        Ok((entry, target.qualifier.map(Into::into)))
    }
}
