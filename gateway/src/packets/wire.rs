//! The path's hold on its interface.

use std::io;
use std::os::fd::OwnedFd;

use super::desk::{Desk, Token};
use super::ether::{self, Meaning};
use super::orders::Setup;
use super::packet::Packet;
use super::xsk::Xsk;

/// The most frames that are taken from one queue in a turn.
const BURST: usize = 256;

pub struct Wire {
    setup: Setup,
    /// There is at least one, and the first does all the sending.
    queues: Vec<Xsk>,
}

impl Wire {
    pub fn open(setup: Setup, enclosed: Vec<OwnedFd>, desk: &Desk) -> io::Result<Self> {
        let (mut enclosed, mut queues) = (enclosed.into_iter(), Vec::new());
        while let Some((socket, memory)) = enclosed.next().zip(enclosed.next()) {
            let xsk = Xsk::bind([socket, memory], &setup, queues.len() as u32)?;
            desk.watch(&xsk, Token::Wire)?;
            queues.push(xsk);
        }
        if queues.is_empty() {
            Err(io::ErrorKind::InvalidData.into())
        } else {
            Ok(Self { setup, queues })
        }
    }

    /// Adds the packets that have come to `arrived`, and says whether more may be waiting.
    pub fn receive(&mut self, arrived: &mut Vec<Packet>) -> bool {
        let (Setup { mac, addresses, .. }, mut answers) = (&self.setup, Vec::new());
        let mut take = |frame: &[u8]| match ether::read(frame, *mac, addresses) {
            Some(Meaning::Packet(packet)) => arrived.push(packet),
            Some(Meaning::Answer(answer)) => answers.push(answer),
            None => {}
        };
        let most = self.queues.iter_mut().map(|queue| queue.receive(BURST, &mut take)).max();
        answers.iter().for_each(|answer| self.queues[0].send([answer, &[]]));
        most == Some(BURST)
    }

    /// One with no neighbour has nowhere to go.
    pub fn send(&mut self, packet: &Packet) {
        let Some(neighbour) = packet.neighbour else { return };
        let header = ether::header(neighbour, self.setup.mac, ether::kind_of(packet));
        self.queues[0].send([&header, packet.bytes()]);
    }

    /// Sends what is queued, and says whether the interface has left any for later.
    pub fn flush(&mut self) -> bool {
        self.queues[0].flush();
        self.queues[0].has_unsent()
    }
}
