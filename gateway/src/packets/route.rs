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
    /// Those whose packets have reached a guest's card.
    pub admitted: Clients,
    /// Those whose packets have reached the byway, which its functions may answer.
    pub heard: Clients,
}

/// The neighbour through which each client was last heard, so that the path needs no routing table:
/// in this generation, and in the one before.
#[derive(Default)]
pub struct Clients([Table<Flow, Mac>; 2]);

impl Route {
    pub fn new(domain: Rc<str>, service: Service) -> Self {
        let (admitted, heard) = Default::default();
        Self { domain, service, byway: None, admitted, heard }
    }
}

impl Clients {
    pub fn note(&mut self, flow: Flow, neighbour: Option<Mac>) {
        let ([new, old], Some(neighbour)) = (&mut self.0, neighbour) else { return };
        new.insert(flow, neighbour);
        if new.len() >= GENERATION {
            *old = take(new);
        }
    }

    pub fn neighbour(&self, flow: &Flow) -> Option<Mac> {
        self.0.iter().find_map(|it| it.get(flow)).copied()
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
        let mut clients = Clients::default();
        for client in 0..3 * GENERATION as u32 {
            clients.note(flow(client), Some([0; 6]));
            if client % 1000 == 0 {
                clients.note(flow(1), Some([1; 6]));
            }
        }
        assert_eq!([0, 1].map(|it| clients.neighbour(&flow(it))), [None, Some([1; 6])]);
        assert!(clients.0.iter().all(|it| it.len() <= GENERATION));
    }
}
