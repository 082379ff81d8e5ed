//! A client's TCP connection, which smoltcp ends.

use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{CongestionControl, RecvError, Socket, SocketBuffer, State};
use smoltcp::time::Instant;
use smoltcp::wire::HardwareAddress;

use super::super::ether::Mac;
use super::super::packet::{Packet, Way};
use super::outlet::{Ending, Outlet};

/// In each direction.
const BUFFER: usize = 128 << 10;

/// smoltcp's clock runs this many times fast. It never retransmits in under a second, which this
/// makes Linux's 200 ms.
const HASTE: u32 = 5;

/// How long an acknowledgement waits for an answer to ride on.
const ACK_DELAY: Duration = Duration::from_millis(5);

/// How long a client is silent before it is asked whether it is there, and before it is given up.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
const SILENCE: Duration = Duration::from_secs(180);

/// Once a guest has gone, how long its client has to take what it sent.
const LINGER: Duration = Duration::from_secs(120);

/// How soon a socket that only repeats itself is asked again.
const STUTTER: Duration = Duration::from_secs(1);

/// What all connections share. Each has a socket set of its own, so none is searched for.
pub struct Engine {
    interface: Interface,
    mtu: usize,
    pub now: Duration,
    pub outbox: Vec<Packet>,
}

pub struct Connection {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// Absent until the server has found an instance.
    pub outlet: Option<Outlet>,
    neighbour: Option<Mac>,
    /// When it next needs to [`Self::run`].
    pub due: Option<Duration>,
    deadline: Option<Duration>,
    /// The client has heard the last of it, and only bytes for the guest may be left.
    is_silent: bool,
    is_aborted: bool,
}

impl Engine {
    pub fn new(mtu: usize) -> Self {
        let (mut config, mut outbox) = (Config::new(HardwareAddress::Ip), Vec::new());
        config.random_seed = RandomState::new().hash_one(());
        let mut device = Device { arrival: None, outbox: &mut outbox, neighbour: None, mtu };
        let mut interface = Interface::new(config, &mut device, Instant::ZERO);
        interface.set_any_ip(true);
        Self { interface, mtu, now: Duration::ZERO, outbox }
    }

    pub fn refuse(&mut self, packet: &Packet) {
        self.deliver(packet, &mut SocketSet::new(Vec::new()), packet.neighbour);
    }

    fn deliver(&mut self, packet: &Packet, sockets: &mut SocketSet, neighbour: Option<Mac>) {
        let (now, arrival) = (self.instant(), Some(packet.bytes()));
        let mut device = Device { arrival, outbox: &mut self.outbox, neighbour, mtu: self.mtu };
        self.interface.poll_ingress_single(now, &mut device, sockets);
    }

    /// Sends what is due, and says when more will be.
    fn emit(&mut self, sockets: &mut SocketSet, neighbour: Option<Mac>) -> Option<Duration> {
        let (now, before) = (self.instant(), self.outbox.len());
        let mut device =
            Device { arrival: None, outbox: &mut self.outbox, neighbour, mtu: self.mtu };
        for _ in 0..BUFFER {
            if self.interface.poll_egress(now, &mut device, sockets) == PollResult::None {
                break;
            }
            // smoltcp probes a closed window without end, once its FIN has been acknowledged.
            if matches!(&device.outbox[before..], [.., a, b] if a == b) {
                device.outbox.pop();
                return Some(self.now + STUTTER);
            }
        }
        Some(self.now + Duration::from(self.interface.poll_delay(now, sockets)?) / HASTE)
    }

    fn instant(&self) -> Instant {
        Instant::ZERO + (self.now * HASTE).into()
    }
}

impl Connection {
    pub fn listen(port: SocketAddr) -> Self {
        let buffer = || SocketBuffer::new(vec![0; BUFFER]);
        let (mut socket, mut sockets) =
            (Socket::new(buffer(), buffer()), SocketSet::new(Vec::new()));
        let hastened = |time: Duration| Some((time * HASTE).into());
        socket.set_nagle_enabled(false);
        socket.set_congestion_control(CongestionControl::Reno);
        socket.set_ack_delay(hastened(ACK_DELAY));
        socket.set_keep_alive(hastened(KEEP_ALIVE));
        socket.set_timeout(hastened(SILENCE));
        // It fails only for port 0, and a socket that is left closed resets its client.
        _ = socket.listen(port);
        let (handle, (outlet, neighbour, due, deadline)) =
            (sockets.add(socket), Default::default());
        Self {
            sockets,
            handle,
            outlet,
            neighbour,
            due,
            deadline,
            is_silent: false,
            is_aborted: false,
        }
    }

    pub fn receive(&mut self, packet: &Packet, engine: &mut Engine) {
        if !self.is_silent {
            self.neighbour = packet.neighbour.or(self.neighbour);
            engine.deliver(packet, &mut self.sockets, self.neighbour);
        }
    }

    pub fn is_established(&mut self) -> bool {
        self.socket().may_send()
    }

    pub fn abort(&mut self) {
        self.is_aborted = true;
    }

    pub fn lose_guest(&mut self, now: Duration) {
        self.outlet.iter_mut().for_each(Outlet::lose_guest);
        self.deadline.get_or_insert(now + LINGER);
    }

    /// Moves bytes in both directions, and says whether there may ever be more.
    pub fn run(&mut self, engine: &mut Engine) -> bool {
        let socket = self.sockets.get_mut::<Socket>(self.handle);
        self.is_aborted |= self.deadline.is_some_and(|it| it <= engine.now);
        if let Some(outlet) = self.outlet.as_mut().filter(|_| !self.is_aborted) {
            self.is_aborted = exchange(socket, outlet).is_none();
        }
        if self.is_aborted {
            socket.abort();
        }
        let due =
            if self.is_silent { None } else { engine.emit(&mut self.sockets, self.neighbour) };
        // Waiting out TIME-WAIT would empty the buffer, so only the last acknowledgement is waited for.
        self.is_silent =
            !self.socket().is_active() && due.is_none_or(|it| it > engine.now + ACK_DELAY);
        self.due = due.filter(|_| !self.is_silent).into_iter().chain(self.deadline).min();
        !self.is_aborted && (!self.is_silent || self.socket().can_recv())
    }

    pub(super) fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }
}

/// `None` if the connection is to be reset.
fn exchange(socket: &mut Socket, outlet: &mut Outlet) -> Option<()> {
    loop {
        match socket.recv(|bytes| outlet.write(bytes).map_or((0, None), |len| (len, Some(len)))) {
            Ok(len) if len? > 0 => continue,
            Ok(_) => {}
            Err(RecvError::Finished) => outlet.finish(),
            Err(RecvError::InvalidState) => return None,
        }
        break;
    }
    while socket.can_send() {
        let read = |room: &mut [u8]| {
            outlet.read(room).map_or_else(|end| (0, Err(end)), |len| (len, Ok(len)))
        };
        match socket.send(read).ok()? {
            Ok(0) => break,
            Ok(_) => {}
            Err(Ending::Finished) => socket.close(),
            // What the guest said before it failed goes first.
            Err(Ending::Broken) => return (socket.send_queue() > 0).then_some(()),
        }
    }
    // Nothing more can be sent, and the client did not say that it had finished.
    let was_reset = socket.state() == State::Closed && !outlet.has_finished();
    (!was_reset).then_some(())
}

/// A device with at most one packet to give.
struct Device<'a> {
    arrival: Option<&'a [u8]>,
    outbox: &'a mut Vec<Packet>,
    neighbour: Option<Mac>,
    mtu: usize,
}

struct Arrival<'a>(&'a [u8]);

struct Departure<'a>(&'a mut Vec<Packet>, Option<Mac>);

impl phy::Device for Device<'_> {
    type RxToken<'a>
        = Arrival<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Departure<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Arrival<'_>, Departure<'_>)> {
        Some((Arrival(self.arrival.take()?), Departure(self.outbox, self.neighbour)))
    }

    fn transmit(&mut self, _: Instant) -> Option<Departure<'_>> {
        Some(Departure(self.outbox, self.neighbour))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        (capabilities.medium, capabilities.max_transmission_unit) = (Medium::Ip, self.mtu);
        // Those of a `Packet` have been checked.
        (capabilities.checksum.ipv4, capabilities.checksum.tcp) = (Checksum::Tx, Checksum::Tx);
        capabilities
    }
}

impl phy::RxToken for Arrival<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Departure<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        let mut bytes = vec![0; len];
        let result = fill(&mut bytes);
        if let Some(mut packet) = Packet::parse(bytes, Way::ToNet) {
            packet.neighbour = self.1;
            self.0.push(packet);
        }
        result
    }
}
