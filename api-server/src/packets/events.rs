//! What the server does when the packet path asks.

use std::net::SocketAddr;
use std::sync::Arc;

use quickmatch_gateway::packets::{Event, Path};
use tokio::sync::Semaphore;

use crate::doors::{self, Owner};
use crate::error::ApiError;
use crate::function::{Port, Target};
use crate::node::Node;

/// More than an honest path can have waiting.
const AT_ONCE: usize = 4096;

pub struct Hearer {
    node: Arc<Node>,
    turns: Arc<Semaphore>,
}

impl Hearer {
    pub fn new(node: &Arc<Node>) -> Self {
        Self { node: node.clone(), turns: Arc::new(Semaphore::new(AT_ONCE)) }
    }

    pub fn hear(&self, path: &Arc<Path>, event: Event) {
        let (node, turn) = (self.node.clone(), self.turns.clone().try_acquire_owned());
        match event {
            Event::Connected(id, port) => {
                let (Some((Owner::Function(domain, name), port)), Ok(turn)) =
                    (self.owner(port), turn)
                else {
                    return path.join(id, None);
                };
                let path = path.clone();
                tokio::spawn(async move {
                    path.join(id, doors::enter(&node, &domain, &name, port).await);
                    drop(turn);
                });
            }
            Event::Status(domain, port, runs) => {
                let owner = self.owner(port).filter(|it| it.0.domain() == domain);
                if let (Some((owner, _)), Ok(turn)) = (owner, turn) {
                    tokio::spawn(async move { (set_status(&node, &owner, runs).await, turn) });
                }
            }
            // A function may reach what its account's guests may.
            Event::Stray(domain, to, packet) => {
                let is_open =
                    node.tenants.living(&domain).is_ok_and(|it| it.egress.policy(None).allows(to));
                node.packets
                    .iter()
                    .filter(|_| is_open)
                    .for_each(|it| it.interface.send(&packet, to.ip()));
            }
        }
    }

    fn owner(&self, port: SocketAddr) -> Option<(Owner, Port)> {
        self.node.packets.as_ref()?.shift.lock().as_ref()?.ports.get(&port).cloned()
    }
}

async fn set_status(node: &Node, owner: &Owner, runs: bool) -> Result<(), ApiError> {
    match owner {
        Owner::Vm(domain, id) if runs => node.vms.get(domain, id)?.resume().await,
        Owner::Vm(domain, id) => node.vms.get(domain, id)?.pause().await,
        // Its next connection starts it.
        Owner::Function(..) if runs => Ok(()),
        Owner::Function(domain, name) => {
            let entry = node.catalog.get(&Target { domain, name, qualifier: None })?;
            entry.activity.journal.note(None, "a network function has ended its instances");
            entry.versions.values().for_each(|it| node.instances.clear(&it.serving()));
            Ok(())
        }
    }
}
