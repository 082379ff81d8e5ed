//! A published port: whose it is, and how to answer its clients.

use std::mem::take;
use std::rc::Rc;

use super::Table;
use super::ether::Mac;
use super::orders::{Id, Service};
use super::packet::Flow;

/// A client is remembered until at least this many others have been heard from.
const GENERATION: usize = 32_768;

pub struct Route {
    pub domain: Rc<str>,
    pub service: Service,
    pub byway: Option<Id>,
    /// The neighbour through which each client was last heard, so that the path needs no routing
    /// table: in this generation, and in the one before.
    clients: [Table<Flow, Mac>; 2],
}

impl Route {
    pub fn new(domain: Rc<str>, service: Service) -> Self {
        Self { domain, service, byway: None, clients: Default::default() }
    }

    pub fn hear(&mut self, flow: Flow, neighbour: Mac) {
        let [new, old] = &mut self.clients;
        new.insert(flow, neighbour);
        if new.len() >= GENERATION {
            *old = take(new);
        }
    }

    pub fn neighbour(&self, flow: &Flow) -> Option<Mac> {
        self.clients.iter().find_map(|it| it.get(flow)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_forgets_only_clients_that_are_silent() {
        let flow = |client: u32| Flow {
            service: ([10, 0, 0, 5], 80).into(),
            client: (client.to_be_bytes(), 9).into(),
            is_tcp: true,
        };
        let mut route = Route::new("a".into(), Service::Stack);
        for client in 0..3 * GENERATION as u32 {
            route.hear(flow(client), [0; 6]);
            if client % 1000 == 0 {
                route.hear(flow(1), [1; 6]);
            }
        }
        assert_eq!([0, 1].map(|it| route.neighbour(&flow(it))), [None, Some([1; 6])]);
        assert!(route.clients.iter().all(|it| it.len() <= GENERATION));
    }
}
