//! A bounded table of flows, and places in their streams.

use std::net::SocketAddr;
use std::num::NonZeroUsize;

use lru::LruCache;
use quickmatch_byway::{Direction, Packet, Protocol};

/// Names a flow, in both directions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub protocol: Protocol,
    pub client: SocketAddr,
    pub service: SocketAddr,
}

/// Flows that are opening or closing can push out only each other, so a flood of SYNs leaves the
/// established alone. Hashes are keyed.
pub struct Flows<T> {
    established: LruCache<Key, T>,
    passing: LruCache<Key, T>,
}

impl Key {
    pub fn of(packet: &Packet<'_>) -> Self {
        let (client, service) = match packet.direction() {
            Direction::ToVm => (packet.source(), packet.destination()),
            Direction::ToNet => (packet.destination(), packet.source()),
        };
        Self { protocol: packet.protocol(), client, service }
    }
}

impl<T> Flows<T> {
    /// It holds this many that are established, and half as many others.
    pub fn new(established: usize) -> Self {
        let table = |size| LruCache::new(NonZeroUsize::new(size).unwrap_or(NonZeroUsize::MIN));
        Self { established: table(established), passing: table(established / 2) }
    }

    pub fn get(&mut self, key: &Key) -> Option<&mut T> {
        self.established.get_mut(key).or_else(|| self.passing.get_mut(key))
    }

    /// It replaces any flow of that name, and is not yet established.
    pub fn insert(&mut self, key: Key, flow: T) {
        self.established.pop(&key);
        self.passing.put(key, flow);
    }

    pub fn set_established(&mut self, key: Key, established: bool) {
        let (from, to) = match established {
            true => (&mut self.passing, &mut self.established),
            false => (&mut self.established, &mut self.passing),
        };
        if let Some(flow) = from.pop(&key) {
            to.put(key, flow);
        }
    }

    /// All of them, from the one that would be missed least.
    pub fn idlest_first(&mut self) -> impl Iterator<Item = &mut T> {
        self.passing.iter_mut().rev().chain(self.established.iter_mut().rev()).map(|(_, flow)| flow)
    }
}

/// How far `seq` is into the stream that starts at `origin`. Numbers wrap every 4 GiB, so this is
/// the answer that is closest to `near`.
pub fn position(seq: u32, origin: u32, near: i64) -> i64 {
    near + i64::from(seq.wrapping_sub(origin).wrapping_sub(near as u32).cast_signed())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_new_flows_leaves_the_established() {
        let end = |port| SocketAddr::from(([10, 0, 0, 1], port));
        let key = |port| Key { protocol: Protocol::Tcp, client: end(port), service: end(80) };
        let mut flows = Flows::new(8);
        flows.insert(key(0), 0);
        flows.set_established(key(0), true);
        (1..100).for_each(|port| flows.insert(key(port), port));
        assert_eq!(flows.idlest_first().map(|port| *port).collect::<Vec<_>>(), [96, 97, 98, 99, 0]);
    }

    #[test]
    fn positions_go_on_past_four_gibibytes() {
        assert_eq!(position(2, u32::MAX, 0), 3);
        assert_eq!(position(7, 10, 0), -3);
        assert_eq!(position(15, 10, (1 << 32) - 100), (1 << 32) + 5);
    }
}
