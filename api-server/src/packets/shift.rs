//! What one life of the packet path has been told.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;

use quickmatch_gateway::packets::{Chain, Function, Id, Path, Service};
use uuid::Uuid;

use super::Packets;
use crate::byways::{Key, NetworkFunction, Stored};
use crate::doors::{self, Owner};
use crate::function::Port;
use crate::microvm::{Cell, MicroVms};
use crate::node::Node;

pub struct Shift {
    pub path: Arc<Path>,
    pub chains: HashMap<Key, (Uuid, Chain)>,
    /// Those that have started, and are about to be stored.
    pub staged: HashMap<Uuid, Chain>,
    pub ports: HashMap<SocketAddr, (Owner, Port)>,
    cards: HashMap<Owner, Id>,
}

impl Shift {
    pub fn new(path: Arc<Path>) -> Self {
        let (chains, staged, ports, cards) = Default::default();
        Self { path, chains, staged, ports, cards }
    }

    /// Ports close first and open last, and new byways are bound before old ones go. So no port is
    /// unguarded for a moment.
    pub fn refresh(&mut self, node: &Arc<Node>, packets: &Packets) {
        let is_here = |port: &SocketAddr| packets.interface.addresses().contains(&port.ip());
        // Read in this order, since a byway is made before its port is published.
        let (mut ports, mut byways) = (doors::on_packet_path(node), node.byways.all());
        ports.retain(|port, _| is_here(port));
        byways.retain(|it| it.1.byway.ports.iter().any(is_here));

        let has_gone = |port: &SocketAddr, (owner, old): &mut (Owner, Port)| {
            ports.get(port).is_none_or(|new| (&new.0, new.1.port) != (owner, old.port))
        };
        self.ports.extract_if(has_gone).for_each(|(port, _)| self.path.withdraw(port));
        let is_idle = |owner: &Owner, _: &mut Id| ports.values().all(|it| it.0 != *owner);
        self.cards.extract_if(is_idle).for_each(|(_, id)| self.path.return_card(id));

        let wanted = HashSet::<_>::from_iter(byways.iter().map(|it| it.1.id));
        let old = Vec::from_iter(self.chains.extract_if(|_, it| !wanted.contains(&it.0)));
        for (key, stored) in byways {
            self.chains.entry(key).or_insert_with_key(|(domain, _)| {
                let chain = self.staged.remove(&stored.id);
                let chain = chain
                    .unwrap_or_else(|| stage(&self.path, &packets.host, node, domain, &stored));
                chain.bind();
                (stored.id, chain)
            });
        }
        old.into_iter().for_each(|(_, (_, chain))| _ = tokio::spawn(chain.retire()));

        for (port, (owner, wanted)) in ports {
            if !self.ports.contains_key(&port) {
                let service = match owner {
                    Owner::Function(..) => Service::Stack,
                    Owner::Vm(..) => Service::Card(self.card(node, &owner), wanted.port),
                };
                self.path.publish(port, owner.domain(), service);
            }
            self.ports.insert(port, (owner, wanted));
        }
    }

    /// The path drops a VM's packets until its driver has had time to lend its card.
    fn card(&mut self, node: &Arc<Node>, owner: &Owner) -> Id {
        *self.cards.entry(owner.clone()).or_insert_with(|| {
            let id = self.path.new_id();
            tokio::spawn(borrow_card(node.clone(), self.path.clone(), owner.clone(), id));
            id
        })
    }
}

async fn borrow_card(node: Arc<Node>, path: Arc<Path>, owner: Owner, id: Id) -> Option<()> {
    let Owner::Vm(domain, name) = &owner else { return None };
    let card = node.vms.get(domain, name).ok()?.lend_card().await;
    let mut shift = node.packets.as_ref()?.shift.lock();
    let shift = shift
        .as_mut()
        .filter(|it| Arc::ptr_eq(&it.path, &path) && it.cards.get(&owner) == Some(&id))?;
    match card {
        Ok(card) => path.borrow_card(id, card),
        // The next refresh tries again.
        Err(_) => {
            shift.cards.remove(&owner);
            shift.ports.extract_if(|_, it| it.0 == owner).for_each(|(port, _)| path.withdraw(port));
        }
    }
    Some(())
}

/// Starts a byway's functions.
pub fn stage(
    path: &Arc<Path>,
    host: &Arc<MicroVms>,
    node: &Node,
    domain: &str,
    stored: &Stored,
) -> Chain {
    let function = |(position, function): (usize, &NetworkFunction)| {
        let cell = Cell {
            program: function
                .upload
                .as_ref()
                .map(|_| node.byways.programs.path(stored.id, position)),
            // One program is all the built-in functions.
            argv: (function.builtin.map(|_| "quickmatch-byway".into()).into_iter())
                .chain([function.name()])
                .chain(function.arguments.iter().cloned())
                .collect(),
            cpu_percent: function.cpu_percent,
            memory_mib: function.memory_mib,
        };
        let host = host.clone();
        Function {
            terms: function.terms(stored.byway.on_failure),
            environment: function.environment(),
            launch: Arc::new(move |stdio| host.start_network_function(&cell, stdio)),
        }
    };
    let functions = stored.byway.functions.iter().enumerate().map(function);
    Chain::stage(path, domain, &stored.byway.ports, functions.collect())
}
