//! A client's TCP connection, which smoltcp ends.

use std::net::SocketAddr;
use std::time::Duration;

use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{CongestionControl, RecvError, Socket, State};

use super::super::ether::Mac;
use super::super::packet::{Packet, Way};
use super::outlet::{Ending, Outlet};
use crate::engine::{self, Engine, Outbox};

/// In each direction.
const BUFFER: usize = 128 << 10;

/// smoltcp's clock runs this many times fast. It never retransmits in under a second, which this
/// makes Linux's 200 ms.
pub const HASTE: u32 = 5;

/// How long an acknowledgement waits for an answer to ride on.
const ACK_DELAY: Duration = Duration::from_millis(5);

/// How long a client is silent before it is asked whether it is there, and before it is given up.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
const SILENCE: Duration = Duration::from_secs(180);

/// Once a guest has gone, how long its client has to take what it sent.
const LINGER: Duration = Duration::from_secs(120);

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

impl Connection {
    pub fn listen(port: SocketAddr) -> Self {
        let (mut socket, mut sockets) =
            (engine::socket(BUFFER, BUFFER), SocketSet::new(Vec::new()));
        let hastened = |time: Duration| Some((time * HASTE).into());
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

    pub fn receive(&mut self, packet: &Packet, engine: &mut Engine, outbox: &mut Vec<Packet>) {
        if self.is_silent {
            return;
        }
        let (has_finished, queued) = (self.has_heard_fin(), self.socket().recv_queue());
        self.neighbour = packet.neighbour.or(self.neighbour);
        engine.deliver(packet.bytes(), &mut self.sockets, &mut Via(self.neighbour, outbox));
        // smoltcp joins bytes that follow a FIN to those before it, where a scanner has seen a gap.
        self.is_aborted |= has_finished && self.socket().recv_queue() > queued;
    }

    fn has_heard_fin(&mut self) -> bool {
        use State::{CloseWait, Closing, LastAck, TimeWait};
        matches!(self.socket().state(), CloseWait | Closing | LastAck | TimeWait)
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
    pub fn run(&mut self, engine: &mut Engine, outbox: &mut Vec<Packet>) -> bool {
        let socket = self.sockets.get_mut::<Socket>(self.handle);
        self.is_aborted |= self.deadline.is_some_and(|it| it <= engine.now);
        if let Some(outlet) = self.outlet.as_mut().filter(|_| !self.is_aborted) {
            self.is_aborted = exchange(socket, outlet).is_none();
        }
        if self.is_aborted {
            socket.abort();
        }
        let mut outbox = Via(self.neighbour, outbox);
        let due = if self.is_silent { None } else { engine.emit(&mut self.sockets, &mut outbox) };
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

/// Packets for a client, and the neighbour through which they are to go.
pub struct Via<'a>(pub Option<Mac>, pub &'a mut Vec<Packet>);

impl Outbox for Via<'_> {
    fn has_room(&self) -> bool {
        true
    }

    fn add<T>(&mut self, len: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        let mut bytes = vec![0; len];
        let result = fill(&mut bytes);
        if let Some(mut packet) = Packet::parse(bytes, Way::ToNet) {
            packet.neighbour = self.0;
            self.1.push(packet);
        }
        result
    }

    fn drop_repeat(&mut self) -> bool {
        matches!(&self.1[..], [.., a, b] if a == b) && self.1.pop().is_some()
    }
}
