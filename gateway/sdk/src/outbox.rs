//! What a function asks of the gateway.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::layout::{REQUESTS, Requests, SLOT, request};
use crate::packet::measure;
use crate::shared::RequestSlots;
use crate::{Direction, Error, MAX_PACKET, Packet, Right, Rights, build};

/// Holds up to 64 requests, which the gateway sees when the batch ends.
///
/// A packet needs its direction's tx right. The gateway fills in its checksums, and discards it
/// unless the VM's end of it is one of the byway's addresses and ports.
pub struct Outbox {
    requests: &'static Requests,
    slots: RequestSlots,
    made: u32,
    pub(crate) rights: Rights,
}

impl Outbox {
    pub(crate) fn new(requests: &'static Requests, slots: RequestSlots, rights: Rights) -> Self {
        Self { requests, slots, made: requests.made.0.load(Relaxed), rights }
    }

    /// Sends a whole IP packet.
    pub fn send(&mut self, direction: Direction, packet: &[u8]) -> Result<(), Error> {
        self.send_with(direction, |room| {
            room[..MAX_PACKET]
                .get_mut(..packet.len())
                .ok_or(Error::TooLong)?
                .copy_from_slice(packet);
            measure(packet).map(|_| packet.len()).ok_or(Error::Unsuitable)
        })
    }

    /// Sends a UDP datagram. Both addresses must be IPv4, or both IPv6.
    pub fn send_udp(
        &mut self,
        direction: Direction,
        source: SocketAddr,
        destination: SocketAddr,
        payload: &[u8],
    ) -> Result<(), Error> {
        self.send_with(direction, |room| build::udp(room, source, destination, payload))
    }

    /// Sends a reset to the sender of a TCP segment, which must not be a reset itself.
    pub fn reset(&mut self, packet: &Packet<'_>) -> Result<(), Error> {
        let back = match packet.direction() {
            Direction::ToVm => Direction::ToNet,
            Direction::ToNet => Direction::ToVm,
        };
        self.send_with(back, |room| build::reset(room, packet))
    }

    /// Pauses each VM behind the byway, and ends each function's instances. It needs vm-status.
    pub fn stop(&mut self) -> Result<(), Error> {
        self.ask(Right::VmStatus, request::STOP, |_| Ok(0))
    }

    /// Resumes those VMs. It needs vm-status.
    pub fn resume(&mut self) -> Result<(), Error> {
        self.ask(Right::VmStatus, request::RESUME, |_| Ok(0))
    }

    pub(crate) fn publish(&self) {
        if self.requests.made.0.load(Relaxed) != self.made {
            self.requests.made.0.store(self.made, Release);
        }
    }

    fn send_with(
        &mut self,
        direction: Direction,
        fill: impl FnOnce(&mut [u8; SLOT]) -> Result<usize, Error>,
    ) -> Result<(), Error> {
        self.ask(direction.tx(), [request::TO_VM, request::TO_NET][direction as usize], fill)
    }

    fn ask(
        &mut self,
        right: Right,
        request: u32,
        fill: impl FnOnce(&mut [u8; SLOT]) -> Result<usize, Error>,
    ) -> Result<(), Error> {
        self.rights.require(right)?;
        if self.made.wrapping_sub(self.requests.taken.0.load(Acquire)) as usize >= REQUESTS {
            return Err(Error::Full);
        }
        let len = fill(self.slots.get(self.made))? as u32;
        self.requests.labels[self.made as usize % REQUESTS].store(request << 16 | len, Relaxed);
        self.made = self.made.wrapping_add(1);
        Ok(())
    }
}
