//! The channel as a vsock connection, for VMMs that have no ring device.
//!
//! The guest listens, and a new connection replaces the last. So it need not learn that a
//! snapshot has ended the old one: the host simply connects again. The queue of events is left empty,
//! and the guest's CID must not change.

use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;

use quickmatch_abi::frame::{self, MAX_FRAME};
use quickmatch_abi::{PAGE_SIZE, VSOCK_PORT};
use virtio_drivers::device::socket::{ConnectionInfo, VirtIOSocket, VsockEventType};

use super::Carrier;
use crate::transport::Stepwise;
use crate::virtio::{Device, Direct};
use crate::{apic, gate, stub};

/// The size of a buffer for the device to fill, and of a packet that the guest sends.
const PACKET: usize = 8 * PAGE_SIZE;

/// The host sends at most this before it hears from the guest, whose every packet renews it.
const CREDIT: u32 = 2 * MAX_FRAME as u32;

pub struct Vsock {
    device: Device,
    driver: VirtIOSocket<Direct, Stepwise, PACKET>,
    connection: Option<ConnectionInfo>,
    received: Vec<u8>,
    /// The start of a frame. Frames are written in pieces, and a packet for each would be slow.
    unsent: Vec<u8>,
    /// What has still to be written of that frame, once its size is known.
    frame_left: Option<usize>,
}

impl Vsock {
    pub fn new(device: Device) -> Self {
        apic::unmask(device.line);
        let driver =
            VirtIOSocket::new(Stepwise(device.transport())).expect("the vsock device starts");
        let (received, unsent) = (Vec::new(), Vec::with_capacity(PACKET));
        Self { device, driver, connection: None, received, unsent, frame_left: None }
    }

    /// Takes one packet from the device, and says whether there was one.
    fn poll(&mut self) -> bool {
        let Self { driver, connection, received, .. } = self;
        let cid = driver.guest_cid();
        let polled = driver.poll(|event, body| {
            if let Some(info) = connection.as_mut().filter(|c| event.matches_connection(c, cid)) {
                info.update_for_event(&event);
                info.done_forwarding(body.len());
                received.extend_from_slice(body);
            }
            Ok(Some(event))
        });
        let event = match polled {
            Ok(Some(event)) => event,
            Ok(None) => return false,
            Err(_) => return true,
        };
        let current = connection.as_ref().filter(|info| event.matches_connection(info, cid));
        // An answer that cannot be sent is one that the host is no longer there to miss.
        let _ = match (&event.event_type, current) {
            (VsockEventType::ConnectionRequest, _) => {
                let mut info = ConnectionInfo::new(event.source, event.destination.port);
                info.buf_alloc = CREDIT;
                info.update_for_event(&event);
                match event.destination.port {
                    VSOCK_PORT => driver.accept(connection.insert(info)),
                    _ => driver.force_close(&info),
                }
            }
            (VsockEventType::CreditRequest, Some(info)) => driver.credit_update(info),
            (VsockEventType::Disconnected { .. }, Some(_)) => {
                connection.take().map_or(Ok(()), |info| driver.force_close(&info))
            }
            _ => Ok(()),
        };
        true
    }

    /// Sends `unsent`, waiting for a connection and for credit.
    fn flush(&mut self) {
        while !self.unsent.is_empty() {
            let sent = self.connection.as_mut().map(|info| self.driver.send(&self.unsent, info));
            match sent {
                Some(Ok(())) => self.unsent.clear(),
                _ if self.poll() => {}
                _ => self.halt(),
            }
        }
        // Waiting may have used up the interrupt that came with these bytes.
        if !self.received.is_empty() {
            gate::INTERRUPTED.store(true, Relaxed);
        }
    }

    fn halt(&self) {
        stub::halt();
        self.device.acknowledge_interrupt();
    }
}

impl Carrier for Vsock {
    fn send(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(PACKET - self.unsent.len()));
            self.unsent.extend_from_slice(now);
            self.frame_left = match self.frame_left {
                Some(left) => Some(left - now.len()),
                None => frame::size(&self.unsent).ok().flatten().map(|n| n - self.unsent.len()),
            };
            if self.frame_left.take_if(|left| *left == 0).is_some() || self.unsent.len() == PACKET {
                self.flush();
            }
            bytes = later;
        }
    }

    fn receive(&mut self, bytes: &mut Vec<u8>) -> usize {
        while self.received.is_empty() && self.poll() {}
        let len = self.received.len();
        bytes.append(&mut self.received);
        len
    }

    fn wait(&mut self, timeout_ns: Option<u64>) {
        match timeout_ns {
            _ if self.poll() => {}
            None => self.halt(),
            Some(0) => {}
            Some(ns) => {
                apic::start_ticking(ns.try_into().unwrap_or(u32::MAX));
                self.halt();
                apic::stop_timer();
            }
        }
    }
}
