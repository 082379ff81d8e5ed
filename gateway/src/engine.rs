//! smoltcp, as a link and the packet path both drive it, and kept within bounds.
//!
//! It answers to every address. Each connection has a socket set of its own, so a segment reaches
//! only the socket that was chosen for it, and none is searched for.

use std::hash::{BuildHasher, RandomState};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use smoltcp::iface::{Config, Context, Interface, PollResult, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::HardwareAddress;

/// The most segments that a socket sends at once. No buffer has more bytes.
const MAX_SEGMENTS: usize = 128 << 10;

/// How soon a socket that only repeats itself is asked again.
const STUTTER: Duration = Duration::from_secs(1);

/// Where IP packets go.
pub trait Outbox {
    /// Whether sockets may send. Answers are added in any case.
    fn has_room(&self) -> bool;

    /// Adds a packet, which `fill` writes.
    fn add<T>(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T;

    /// Drops the last packet if it is the same as the one before, and says whether it was.
    fn drop_repeat(&mut self) -> bool;
}

/// What the connections of one link, or of the path, share.
pub struct Engine {
    interface: Interface,
    mtu: usize,
    /// How many times fast smoltcp's clock runs.
    haste: u32,
    pub now: Duration,
}

impl Engine {
    pub fn new(mtu: usize, haste: u32, outbox: &mut impl Outbox) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = RandomState::new().hash_one(());
        let mut device = Device { arrival: None, outbox, mtu };
        let mut interface = Interface::new(config, &mut device, Instant::ZERO);
        interface.set_any_ip(true);
        Self { interface, mtu, haste, now: Duration::ZERO }
    }

    pub fn context(&mut self) -> &mut Context {
        self.interface.context()
    }

    /// Answers a segment that belongs to no connection, with a reset.
    pub fn refuse(&mut self, packet: &[u8], outbox: &mut impl Outbox) {
        contained(|| self.deliver(packet, &mut SocketSet::new(Vec::new()), outbox));
    }

    /// The checksums of `packet` must have been checked.
    pub fn deliver(&mut self, packet: &[u8], sockets: &mut SocketSet, outbox: &mut impl Outbox) {
        let mut device = Device { arrival: Some(packet), outbox, mtu: self.mtu };
        self.interface.poll_ingress_single(self.instant(), &mut device, sockets);
    }

    /// Sends what is due, and says when more will be.
    pub fn emit(&mut self, sockets: &mut SocketSet, outbox: &mut impl Outbox) -> Option<Duration> {
        let (now, mut device) = (self.instant(), Device { arrival: None, outbox, mtu: self.mtu });
        for earlier in 0..MAX_SEGMENTS {
            if self.interface.poll_egress(now, &mut device, sockets) == PollResult::None {
                break;
            }
            // smoltcp probes a closed window without end, once its FIN has been acknowledged.
            if earlier > 0 && device.outbox.drop_repeat() {
                return Some(self.now + STUTTER);
            }
        }
        Some(self.now + Duration::from(self.interface.poll_delay(now, sockets)?) / self.haste)
    }

    fn instant(&self) -> Instant {
        Instant::ZERO + (self.now * self.haste).into()
    }
}

/// A socket whose buffers hold about so many bytes, of which `receiving` must be a power of two.
pub fn socket(receiving: usize, sending: usize) -> Socket<'static> {
    let buffer = |len| SocketBuffer::new(vec![0; len]);
    // smoltcp scales the window of its SYN, as a peer does not, and accepts bytes that far ahead. At
    // just this size, those still lie in the buffer.
    let mut socket = Socket::new(buffer(receiving - 1), buffer(sending));
    // The program has already chosen how to group its bytes.
    socket.set_nagle_enabled(false);
    socket
}

/// smoltcp asserts things of sequence numbers, which a hostile peer chooses. If one of those fails,
/// it must cost that connection and no other.
pub fn contained<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// A device with at most one packet to give.
struct Device<'a, O> {
    arrival: Option<&'a [u8]>,
    outbox: &'a mut O,
    mtu: usize,
}

struct Arrival<'a>(&'a [u8]);

struct Departure<'a, O>(&'a mut O);

impl<O: Outbox> phy::Device for Device<'_, O> {
    type RxToken<'a>
        = Arrival<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Departure<'a, O>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Arrival<'_>, Departure<'_, O>)> {
        Some((Arrival(self.arrival.take()?), Departure(self.outbox)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Departure<'_, O>> {
        self.outbox.has_room().then_some(Departure(self.outbox))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, self.mtu);
        (capabilities.checksum.ipv4, capabilities.checksum.tcp) = (Checksum::Tx, Checksum::Tx);
        capabilities
    }
}

impl phy::RxToken for Arrival<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl<O: Outbox> phy::TxToken for Departure<'_, O> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.0.add(len, fill)
    }
}
