//! A virtio network card. Frames move straight between the guest's buffers and its link.

mod link;

use std::io::{self, ErrorKind};
use std::time::Instant;

use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_EVENT_IDX;

pub use self::link::Link;
use super::buffers::Buffers;
use super::{Chain, Device, Identity, Queues};
use crate::devices::{Counts, Fault, Limiter, Limits, Watch};
use crate::host::Attempt;
use crate::mmds::Stack;

const RX: usize = 0;
const TX: usize = 1;

/// The size of `virtio_net_hdr_v1`, which goes before every frame.
const HEADER: usize = 12;
/// The header of a frame that is whole and lies in one chain.
const PLAIN: [u8; HEADER] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0];
const BUFFER_COUNT: usize = 10;

/// The largest frame: an Ethernet header with a VLAN tag, and the largest IP packet.
const MAX_FRAME: usize = 18 + 65_535;

const COUNTS: &[&str] = &[
    "rx_bytes_count",
    "rx_packets_count",
    "rx_fails",
    "tx_bytes_count",
    "tx_packets_count",
    "tx_fails",
];

#[derive(Default)]
pub struct NetOptions {
    pub mac: Option<[u8; 6]>,
    pub mtu: Option<u16>,
    pub rx_limits: Option<Limits>,
    pub tx_limits: Option<Limits>,
}

pub struct Net {
    link: Link,
    mac: Option<[u8; 6]>,
    mtu: Option<u16>,
    pub rx_limiter: Limiter,
    pub tx_limiter: Limiter,
    /// It takes the frames that are meant for it, which never reach the link.
    pub mmds: Option<Stack>,
    /// Whether the link has been told what this driver can do.
    is_tuned: bool,
    counts: Counts,
}

impl Net {
    pub fn new(link: Link, options: NetOptions) -> Self {
        Self {
            link,
            mac: options.mac,
            mtu: options.mtu,
            rx_limiter: Limiter::new(options.rx_limits),
            tx_limiter: Limiter::new(options.tx_limits),
            mmds: None,
            is_tuned: false,
            counts: Counts::of(COUNTS),
        }
    }

    /// How much of what the guest sends and is sent the link does not know of.
    fn unlinked(&self) -> usize {
        if self.link.is_tap { 0 } else { HEADER }
    }

    fn tune(&self, queues: &Queues<'_>) -> io::Result<()> {
        let flag = |feature, flag| if queues.has(feature) { flag } else { 0 };
        let large = flag(VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4)
            | flag(VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6);
        self.link.offload(flag(VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM | large))
    }

    fn transmit(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault> {
        while let Some(Chain { head, readable, .. }) =
            queues.pop_within(TX, &mut self.tx_limiter)?
        {
            let len = readable.len();
            match self.send(&readable) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    queues.unpop(TX);
                    break;
                }
                Err(_) => self.counts.add("tx_fails", 1),
                Ok(()) => {
                    self.counts.add("tx_packets_count", 1);
                    self.counts.add("tx_bytes_count", len);
                }
            }
            self.tx_limiter.spend(len);
            queues.finish(TX, head, 0)?;
        }
        Ok(())
    }

    fn send(&mut self, packet: &Buffers) -> io::Result<()> {
        // An empty message would read as the link's end.
        if !(HEADER + 1..=HEADER + MAX_FRAME).contains(&packet.len()) {
            return Err(ErrorKind::InvalidData.into());
        }
        if let Some(mmds) = &mut self.mmds {
            let frame = packet.part(HEADER, MAX_FRAME);
            if frame.first().is_some_and(|start| mmds.wants(&start)) {
                let mut bytes = vec![0; frame.len()];
                frame.copy_to(&mut bytes);
                mmds.take(&bytes);
                return Ok(());
            }
        }
        packet.part(self.unlinked(), usize::MAX).write_to(&self.link.fd, None).map(drop)
    }

    fn receive(&mut self, queues: &mut Queues<'_>) -> Result<(), Fault> {
        while let Some(Chain { head, writable, .. }) =
            queues.pop_within(RX, &mut self.rx_limiter)?
        {
            if writable.len() <= HEADER {
                return Err(Fault::Buffer("a network card"));
            }
            let len = match self.fill(&writable) {
                Ok(len) => len,
                Err(error) => {
                    self.counts.add("rx_fails", (error.kind() != ErrorKind::WouldBlock).into());
                    queues.unpop(RX);
                    break;
                }
            };
            self.counts.add("rx_packets_count", 1);
            self.counts.add("rx_bytes_count", len);
            self.rx_limiter.spend(len);
            queues.finish(RX, head, len)?;
        }
        Ok(())
    }

    /// Puts the next frame in `room`, and gives its length with its header.
    fn fill(&mut self, room: &Buffers) -> io::Result<usize> {
        if let Some(frame) = self.mmds.as_mut().and_then(Stack::next_frame) {
            return Ok(room.copy_from(&[&PLAIN[..], &frame].concat()));
        }
        let unlinked = self.unlinked();
        let len = match room.part(unlinked, usize::MAX).read_from(&self.link.fd, None)? {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            len => len + unlinked,
        };
        let unwritten = if self.link.is_tap { BUFFER_COUNT } else { 0 };
        room.part(unwritten, HEADER).copy_from(&PLAIN[unwritten..]);
        // A TAP gives the length that a frame had before it was cut to fit.
        Ok(len.min(room.len()))
    }
}

impl Device for Net {
    fn identity(&self) -> Identity {
        let mut features = vec![VIRTIO_RING_F_EVENT_IDX];
        features.extend(self.mac.and(Some(VIRTIO_NET_F_MAC)));
        features.extend(self.mtu.and(Some(VIRTIO_NET_F_MTU)));
        if self.link.is_tap {
            features.extend([VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6]);
            features.extend([
                VIRTIO_NET_F_GUEST_CSUM,
                VIRTIO_NET_F_GUEST_TSO4,
                VIRTIO_NET_F_GUEST_TSO6,
            ]);
        }
        Identity { id: VIRTIO_ID_NET, queues: 2, features }
    }

    fn config(&self) -> Vec<u8> {
        [&self.mac.unwrap_or_default()[..], &[0; 4], &self.mtu.unwrap_or(0).to_le_bytes()].concat()
    }

    fn watch(&mut self, watch: Watch) -> io::Result<()> {
        watch.add(&self.link.fd)
    }

    fn process(&mut self, queues: &mut Queues<'_>, _: Option<usize>) -> Result<(), Fault> {
        if self.link.is_tap && !std::mem::replace(&mut self.is_tuned, true) {
            self.tune(queues).to("set a TAP's offloads")?;
        }
        self.transmit(queues)?;
        if let Some(time) = self.mmds.as_mut().and_then(|mmds| mmds.poll(Instant::now())) {
            queues.wake_at(time);
        }
        self.receive(queues)
    }

    fn reset(&mut self) {
        self.is_tuned = false;
    }

    fn counts(&mut self) -> &mut Counts {
        &mut self.counts
    }
}
