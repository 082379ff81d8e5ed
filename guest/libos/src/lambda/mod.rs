//! Lambda's Runtime API.
//!
//! The server ends inside the guest, so the runtime's connection to it outlives a snapshot, and
//! an invocation crosses to the host as one frame each way.
//!
//! ```text
//! Starting ──next──▶ Waiting ──Invoke──▶ Pending ──next──▶ Running ──response──▶ Answered
//!     └─restore/next──▶ ▲ └──────────────────────next──────────────────────────────┘
//! ```

mod connection;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod http;
#[cfg(test)]
mod tests;

use alloc::format;
use alloc::rc::Rc;
use alloc::string::{String, ToString};
use alloc::vec::Vec;

use connection::{Connection, Parked};
use http::{Request, Status};
use quickmatch_abi::frame::{Invoke, Outcome, RUNTIME_API, ToHost};

use crate::Result;
use crate::file::File;
use crate::host::Host;
use crate::kernel::Kernel;
use crate::memory::Physical;
use crate::net::{Address, Family, Socket, Style};
use crate::wait::Waker;

const PREFIX: &str = "/2018-06-01/runtime/";

/// The most connections that are served at once. More wait to be accepted.
const MAX_CONNECTIONS: usize = 32;

/// An invocation, from its arrival until its answer.
struct Invocation {
    id: String,
    last: bool,
    /// The reply to `next`, until the runtime asks for it.
    undelivered: Option<Vec<u8>>,
    delivery: Delivery,
}

/// How the result goes to the host.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    Whole,
    Stream,
    /// The host has been sent `Begin`.
    Streaming,
}

enum Phase {
    Starting,
    /// The runtime has asked for work, and there is none.
    Waiting,
    Invoking(Invocation),
    Answered,
    /// The answer was this instance's last, and the host will rewind it.
    Spent,
}

pub struct RuntimeApi {
    host: Host,
    physical: Rc<Physical>,
    listener: Socket,
    connections: Vec<Connection>,
    waker: Rc<Waker>,
    phase: Phase,
}

impl RuntimeApi {
    pub fn new(kernel: &Kernel) -> Result<Self> {
        let (host, physical) = (kernel.host, kernel.physical.clone());
        let listener = Socket::new(&kernel.network, Family::Inet, Style::Stream);
        listener.bind(Address::Inet(RUNTIME_API.parse().expect("the address is well formed")))?;
        listener.listen()?;
        let waker = Waker::new(None);
        listener.subscribe(&waker);
        Ok(Self {
            host,
            physical,
            listener,
            connections: Vec::new(),
            waker,
            phase: Phase::Starting,
        })
    }

    /// Whether no thread should run until [`Self::begin`].
    pub fn is_idle(&self) -> bool {
        matches!(self.phase, Phase::Waiting | Phase::Spent)
    }

    /// Whether an idle guest can take another invocation as it is.
    pub fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Waiting)
    }

    /// Whether [`Self::serve`] has anything to do.
    pub fn is_due(&self) -> bool {
        !self.waker.is_asleep()
    }

    /// Takes a program that never asks for work to be waiting for some, and says whether that is new.
    pub fn assume_ready(&mut self) -> bool {
        let is_starting = matches!(self.phase, Phase::Starting);
        is_starting.then(|| self.phase = Phase::Waiting).is_some()
    }

    /// Lets a runtime that waits to be restored go on, with no invocation. It is idle again once it
    /// has run its hooks and asked for one.
    pub fn restore(&mut self) {
        for connection in self.connections.iter_mut().filter(|it| it.awaits_restore()) {
            connection.resume(&mut None);
            self.phase = Phase::Starting;
            self.waker.wake();
        }
    }

    pub fn begin(&mut self, invoke: &Invoke) {
        let deadline = invoke.deadline_ms.to_string();
        let headers = [
            ("Lambda-Runtime-Aws-Request-Id", invoke.request_id),
            ("Lambda-Runtime-Deadline-Ms", &deadline),
            ("Lambda-Runtime-Invoked-Function-Arn", invoke.function_arn),
            ("Lambda-Runtime-Trace-Id", invoke.trace_id),
            ("Lambda-Runtime-Client-Context", invoke.client_context),
        ];
        let undelivered = Some(http::response(Status::OK, &headers, invoke.payload));
        let (id, last) = (invoke.request_id.into(), invoke.last);
        let delivery = if invoke.streams { Delivery::Stream } else { Delivery::Whole };
        self.phase = Phase::Invoking(Invocation { id, last, undelivered, delivery });
        self.waker.wake();
    }

    /// Does what its sockets allow, if any has changed.
    pub fn serve(&mut self) {
        while !self.waker.is_asleep() {
            self.waker.sleep();
            let mut connections = core::mem::take(&mut self.connections);
            connections.retain_mut(|connection| self.advance(connection));
            while connections.len() < MAX_CONNECTIONS
                && let Ok(socket) = self.listener.accept()
            {
                connections.push(Connection::new(socket));
                self.waker.wake();
            }
            self.listener.subscribe(&self.waker);
            self.connections = connections;
        }
    }

    /// Serves one connection, and says whether it is still open.
    fn advance(&mut self, connection: &mut Connection) -> bool {
        loop {
            if let Phase::Invoking(invocation) = &mut self.phase {
                connection.resume(&mut invocation.undelivered);
            }
            match connection.next_request(&self.waker) {
                Ok(Some(mut request)) => match self.route(&mut request) {
                    Ok(Answer::Later(parked)) => connection.park(parked),
                    Ok(Answer::Accepted) => {
                        connection.reply(Status::ACCEPTED, r#"{"status":"OK"}"#)
                    }
                    Err(refusal) => connection.refuse(refusal),
                },
                Ok(None) => {
                    if connection.partial().is_some_and(|request| self.stream(request)) {
                        self.host.flush();
                    }
                    return true;
                }
                Err(connection::Closed) => return false,
            }
        }
    }

    /// Passes on what there is of `request`, if it is a result that the caller takes as a stream.
    fn stream(&mut self, request: &mut Request) -> bool {
        let Phase::Invoking(Invocation { id, undelivered: None, delivery, .. }) = &mut self.phase
        else {
            return false;
        };
        let answers = || {
            let rest = request.path.strip_prefix(PREFIX)?.strip_prefix("invocation/")?;
            rest.strip_suffix("/response")
        };
        if *delivery == Delivery::Whole || !request.is_post || answers() != Some(id) {
            return false;
        }
        let Some(body) = request.body.as_mut().filter(|body| !body.is_empty()) else {
            return false;
        };
        if core::mem::replace(delivery, Delivery::Streaming) == Delivery::Stream {
            self.host.send(&ToHost::Begin(&request.content_type));
        }
        self.host.send(&ToHost::Chunk(body));
        body.clear();
        true
    }

    fn route(&mut self, request: &mut Request) -> Result<Answer, Refusal> {
        self.stream(request);
        let path = request.path.strip_prefix(PREFIX).ok_or(Refusal::NO_EXTENSIONS)?;
        let mut parts = path.splitn(3, '/');
        let route = (request.is_post, parts.next(), parts.next(), parts.next());
        let undelivered =
            matches!(self.phase, Phase::Invoking(Invocation { undelivered: Some(_), .. }));
        match route {
            (false, Some("invocation"), Some("next"), None) => match self.phase {
                Phase::Invoking(_) if undelivered => Ok(Answer::Later(Parked::Next)),
                Phase::Starting | Phase::Answered => Ok(self.wait(Parked::Next)),
                _ => Err(Refusal::OUT_OF_ORDER),
            },
            (false, Some("restore"), Some("next"), None) => match self.phase {
                Phase::Starting => Ok(self.wait(Parked::Restore)),
                _ => Err(Refusal::OUT_OF_ORDER),
            },
            (true, Some("invocation"), Some(id), Some(end @ ("response" | "error"))) => {
                match &self.phase {
                    Phase::Invoking(invocation) if invocation.id == id && !undelivered => {}
                    _ => return Err(Refusal::UNKNOWN_ID),
                }
                self.report(if end == "error" { Outcome::Error } else { Outcome::Result }, request)
            }
            (true, Some("init" | "restore"), Some("error"), None) => match self.phase {
                Phase::Starting | Phase::Invoking(_) => self.report(Outcome::InitError, request),
                _ => Err(Refusal::OUT_OF_ORDER),
            },
            _ => Err(Refusal::NO_ROUTE),
        }
    }

    fn wait(&mut self, parked: Parked) -> Answer {
        self.phase = Phase::Waiting;
        Answer::Later(parked)
    }

    fn report(&mut self, outcome: Outcome, request: &Request) -> Result<Answer, Refusal> {
        let (outcome, body) = match (&request.body, &request.error) {
            (Some(_), Some(error)) if outcome == Outcome::Result => (Outcome::Error, &error[..]),
            (Some(body), _) => (outcome, &body[..]),
            (None, _) => (Outcome::TooLarge, &[][..]),
        };
        self.host.send(&ToHost::Reply { outcome, peak_mib: self.physical.peak_mib(), body });
        self.phase = match self.phase {
            Phase::Invoking(Invocation { last: true, .. }) => Phase::Spent,
            _ => Phase::Answered,
        };
        request.body.as_ref().map(|_| Answer::Accepted).ok_or(Refusal::TOO_LARGE)
    }
}

enum Answer {
    Accepted,
    Later(Parked),
}

#[derive(Clone, Copy)]
struct Refusal {
    status: Status,
    kind: &'static str,
    message: &'static str,
}

impl Refusal {
    const MALFORMED: Self = Self::new(Status::BAD_REQUEST, "InvalidRequest", "Malformed HTTP");
    const UNKNOWN_ID: Self =
        Self::new(Status::BAD_REQUEST, "InvalidRequestID", "No such invocation is running");
    const OUT_OF_ORDER: Self =
        Self::new(Status::FORBIDDEN, "InvalidStateTransition", "This call is out of order");
    const NO_ROUTE: Self = Self::new(Status::NOT_FOUND, "NotFound", "This route is not supported");
    const NO_EXTENSIONS: Self =
        Self::new(Status::NOT_FOUND, "NotFound", "Extensions and telemetry are not supported");
    const TOO_LARGE: Self =
        Self::new(Status::TOO_LARGE, "RequestEntityTooLarge", "The body is over 6291556 bytes");

    const fn new(status: Status, kind: &'static str, message: &'static str) -> Self {
        Self { status, kind, message }
    }

    fn body(self) -> String {
        format!(r#"{{"errorMessage":"{}","errorType":"{}"}}"#, self.message, self.kind)
    }
}
