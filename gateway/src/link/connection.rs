//! A guest's TCP connections, which smoltcp ends.

use std::mem::take;
use std::time::Duration;

use quickmatch_abi::flow::{Flow, MAX_DATA, WINDOW};
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::tcp::{CongestionControl, Socket, State};

use super::GUEST;
use super::inbound::Ends;
use super::outbound::Outbound;
use crate::engine::{self, Engine, Outbox};

/// A guest may forget a connection without a word. Asking it this often finds that out.
const KEEP_ALIVE: Duration = Duration::from_secs(60);

/// How long a guest may leave unanswered a connection that is made to it.
const SILENCE: Duration = Duration::from_secs(90);

/// A connection whose flow has reached its peer.
pub struct Connection {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// What may still be sent on the flow.
    credit: usize,
    /// What came from the flow, and the socket has yet to take: it takes none during the handshake.
    early: Vec<u8>,
    /// The peer has no more data.
    drained: bool,
    /// What the socket has taken, and has not been credited.
    uncredited: usize,
    /// The flow has been told that the guest has no more data.
    finished: bool,
    /// The flow has failed.
    broken: bool,
    /// The guest has heard the last of it, and only bytes for the peer may be left.
    silent: bool,
    /// When it next needs to [`Self::run`].
    pub due: Option<Duration>,
}

impl Connection {
    /// Answers the guest's `syn`.
    pub fn accept(ends: Ends, syn: &[u8], engine: &mut Engine, outbound: &mut Outbound) -> Self {
        let mut connection = Self::closed(engine.now);
        // It fails only for port 0, and a socket that is left closed resets the guest.
        _ = connection.socket().listen(ends.peer);
        engine.deliver(syn, &mut connection.sockets, outbound);
        connection
    }

    /// Connects to the guest.
    pub fn dial(ends: Ends, engine: &mut Engine) -> Self {
        let mut connection = Self::closed(engine.now);
        connection.socket().set_timeout(Some(SILENCE.into()));
        _ = connection.socket().connect(engine.context(), (GUEST, ends.port), ends.peer);
        connection
    }

    fn closed(now: Duration) -> Self {
        let mut socket = engine::socket(MAX_DATA, WINDOW);
        socket.set_congestion_control(CongestionControl::None);
        socket.set_ack_delay(None);
        socket.set_keep_alive(Some(KEEP_ALIVE.into()));
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(socket);
        Self {
            sockets,
            handle,
            credit: WINDOW,
            early: Vec::new(),
            drained: false,
            uncredited: 0,
            finished: false,
            broken: false,
            silent: false,
            due: Some(now),
        }
    }

    /// Takes a segment from the guest, and says whether the socket is still connected.
    pub fn receive(&mut self, packet: &[u8], engine: &mut Engine, outbound: &mut Outbound) -> bool {
        engine.deliver(packet, &mut self.sockets, outbound);
        self.wake(engine.now);
        self.socket().is_active()
    }

    /// Takes news of the flow.
    pub fn hear(&mut self, news: Flow, now: Duration) {
        match news {
            Flow::Data(bytes) => self.early.extend_from_slice(bytes),
            Flow::Credit(bytes) => self.credit += bytes as usize,
            Flow::Finish => self.drained = true,
            Flow::Close(_) => self.broken = true,
            Flow::Connect(..) | Flow::Connected => {}
        }
        self.wake(now);
    }

    /// Moves bytes in both directions, and says whether there may ever be more.
    pub fn run(
        &mut self,
        engine: &mut Engine,
        outbound: &mut Outbound,
        mut tell: impl FnMut(Flow),
    ) -> bool {
        self.upload(&mut tell);
        self.download(&mut tell);
        if !self.silent {
            self.due = engine.emit(&mut self.sockets, outbound);
            // A peer that failed may have said why, so that goes first, unless the guest is writing.
            let has_said_all = self.early.is_empty() && self.socket().send_queue() == 0;
            if self.broken && (has_said_all || self.socket().can_recv()) {
                self.socket().abort();
                self.due = engine.emit(&mut self.sockets, outbound);
            }
            self.silent = outbound.has_room() && !self.socket().is_active();
        }
        // Waiting out TIME-WAIT would empty the buffer, and there are no old segments to wait for.
        self.due = match self.due {
            _ if self.silent => None,
            _ if !outbound.has_room() => Some(engine.now),
            due => due,
        };
        !self.silent || !self.broken && !self.finished && self.socket().can_recv()
    }

    fn upload(&mut self, tell: &mut impl FnMut(Flow)) {
        let socket = self.sockets.get_mut::<Socket>(self.handle);
        // The socket takes bytes that follow a FIN, which a flow does not.
        while !self.broken && !self.finished && self.credit > 0 && socket.can_recv() {
            let sent = socket.recv(|bytes| {
                let len = bytes.len().min(self.credit);
                tell(Flow::Data(&bytes[..len]));
                (len, len)
            });
            let Ok(len) = sent else { break };
            self.credit -= len;
        }
        let is_opening = matches!(socket.state(), State::SynSent | State::SynReceived);
        if !self.finished && !socket.may_recv() && !is_opening {
            self.finished = true;
            tell(Flow::Finish);
        }
    }

    fn download(&mut self, tell: &mut impl FnMut(Flow)) {
        let socket = self.sockets.get_mut::<Socket>(self.handle);
        if socket.may_send() {
            // The flow's credit is the room in the buffer, so all of it fits.
            self.uncredited += socket.send_slice(&take(&mut self.early)).unwrap_or(0);
            if self.drained {
                socket.close();
            }
        }
        let taken = self.uncredited - socket.send_queue();
        if taken >= WINDOW / 4 {
            self.uncredited -= taken;
            tell(Flow::Credit(taken as u32));
        }
    }

    fn wake(&mut self, now: Duration) {
        self.due = Some(self.due.map_or(now, |due| due.min(now)));
    }

    fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }
}
