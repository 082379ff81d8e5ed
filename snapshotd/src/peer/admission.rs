//! Which connections a server keeps.

use std::collections::BTreeMap;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

/// The most connections that have yet to prove a key. One more ends the oldest, so those who only
/// hold connections open keep nobody out.
pub const MAX_STRANGERS: usize = 128;

/// Every open connection.
#[derive(Default)]
pub struct Admission(Mutex<Seats>);

#[derive(Default)]
struct Seats {
    /// In order of arrival.
    taken: BTreeMap<u64, Occupant>,
    next: u64,
}

struct Occupant {
    socket: Arc<TcpStream>,
    /// The grant whose key it has proved.
    grant: Option<usize>,
}

/// A connection's place, until this is dropped.
pub struct Seat<'a> {
    admission: &'a Admission,
    number: u64,
}

impl Admission {
    /// Seats a stranger.
    pub fn seat(&self, socket: Arc<TcpStream>) -> Seat<'_> {
        let mut seats = self.0.lock();
        let strangers = Vec::from_iter(seats.of(None));
        if strangers.len() >= MAX_STRANGERS {
            seats.vacate(strangers[0]);
        }
        let number = seats.next;
        seats.next += 1;
        seats.taken.insert(number, Occupant { socket, grant: None });
        Seat { admission: self, number }
    }

    /// Ends every connection.
    pub fn clear(&self) {
        let mut seats = self.0.lock();
        while let Some(&number) = seats.taken.keys().next() {
            seats.vacate(number);
        }
    }
}

impl Seats {
    fn of(&self, grant: Option<usize>) -> impl Iterator<Item = u64> {
        self.taken.iter().filter(move |(_, it)| it.grant == grant).map(|(number, _)| *number)
    }

    fn vacate(&mut self, number: u64) {
        if let Some(occupant) = self.taken.remove(&number) {
            // It fails only if the far end has gone first.
            let _ = occupant.socket.shutdown(Shutdown::Both);
        }
    }
}

impl Seat<'_> {
    /// Counts it among a grant's connections, unless that has `most` already.
    pub fn promote(&self, grant: usize, most: usize) -> bool {
        let mut seats = self.admission.0.lock();
        let has_room = seats.of(Some(grant)).count() < most;
        let occupant = seats.taken.get_mut(&self.number).filter(|_| has_room);
        occupant.map(|occupant| occupant.grant = Some(grant)).is_some()
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.admission.0.lock().vacate(self.number);
    }
}
