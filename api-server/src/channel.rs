//! The host's end of a guest's channel: [`frame`]s over a Unix socket.
//!
//! The guest is hostile. A frame is bounded by [`frame::MAX_FRAME`], output by [`Log`], and time
//! by the caller, who may drop any future here. A frame out of turn ends the conversation.

mod outbox;
mod program;
mod refresh;
mod serving;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Waker};

use bytes::{Buf, Bytes, BytesMut};
use quickmatch_abi::flow::{Flow, Transport};
use quickmatch_abi::frame::{self, Boot, ExitCause, Invoke, Outcome, Stream, ToGuest, ToHost};
use quickmatch_abi::shm::INVOKER;
use quickmatch_gateway::{Gateway, Held, Policy};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::UnixStream;

use self::outbox::Outbox;
pub(crate) use self::program::Loose;
pub use self::refresh::refresh;
pub(crate) use self::refresh::tsc_khz;
use crate::backend::{Ended, Invocation, Log, Piece, PrepareError, Reply, Spec};
use crate::shm::Port;

/// The least room offered to a read, and the most that an idle channel keeps.
const READ_SIZE: usize = 4096;

/// Lambda's limit on a streamed result, in bytes.
pub(crate) const MAX_STREAM: usize = 200 << 20;

/// A conversation with one guest.
pub struct Channel {
    stream: UnixStream,
    /// Bytes that have been read and not yet decoded.
    inbox: BytesMut,
    outbox: Outbox,
    gateway: Gateway,
    port: Option<Port>,
    /// The guest has been told to hold, so news of its flows must wait.
    holding: bool,
}

/// A frame that moves the conversation on.
enum Turn {
    Ready,
    Reply(Reply),
    Piece(Piece),
    Served,
}

impl Channel {
    /// Talks over `stream`, whose next byte in each direction starts a frame.
    pub fn new(stream: UnixStream) -> Self {
        Self {
            stream,
            inbox: BytesMut::new(),
            outbox: Outbox::default(),
            gateway: Gateway::default(),
            port: None,
            holding: false,
        }
    }

    /// Lets the guest connect wherever `policy` allows, until the channel is dropped. Otherwise
    /// it has no network.
    pub fn with_network(self, policy: Arc<Policy>) -> Self {
        Self { gateway: Gateway::new(policy), ..self }
    }

    /// A channel, and the blocking socket to hand to its VMM.
    pub fn pair() -> io::Result<(Self, std::os::unix::net::UnixStream)> {
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        Ok((Self::new(UnixStream::from_std(ours)?), theirs))
    }

    /// Has a new guest run `spec`'s program, until that asks for work.
    pub async fn boot(&mut self, spec: &Spec, log: &mut Log) -> Result<(), PrepareError> {
        let boot = Boot {
            refresh: refresh()?,
            mounts: spec.layout.mounts(),
            argv: spec.argv.iter().map(String::as_str).collect(),
            env: spec.env.iter().map(String::as_str).collect(),
            cwd: &spec.cwd,
            memory_mib: spec.memory_mib,
            is_function: true,
            service_port: spec.service_port,
            gates: spec.gates,
            trace: false,
        };
        self.outbox.push(&ToGuest::Boot(boot))?;
        match self.next_turn(log).await? {
            Turn::Ready => {
                // A snapshot may follow, and must not hold half of a frame.
                poll_fn(|cx| self.outbox.poll_flush(cx, &self.stream)).await;
                Ok(())
            }
            Turn::Reply(Reply { outcome: Outcome::InitError, body, .. }) => {
                Err(PrepareError::Init(body))
            }
            _ => Err(violation("the guest replied before it was invoked").into()),
        }
    }

    /// Has a new guest run a program that is not a function, to its end. `input` is its standard
    /// input. `output` gets what it prints as that arrives, and ends the run if it fails.
    pub async fn run(
        &mut self,
        boot: Boot<'_>,
        input: impl AsyncRead + Send + Unpin + 'static,
        output: impl FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Result<ExitCause, Ended> {
        self.launch(boot, input).map_err(Ended::Undelivered)?;
        match self.follow(output).await {
            Ended::Exit { cause, .. } => {
                std::mem::take(&mut self.gateway).close().await;
                Ok(cause)
            }
            ended => Err(ended),
        }
    }

    /// The flows that the guest has open.
    pub fn held(&self) -> Vec<Held> {
        self.gateway.held().collect()
    }

    /// Tells a restored guest, ahead of its invocation, that its template's `flows` are gone.
    pub(crate) fn sever(&mut self, flows: &[Held]) {
        for flow in flows {
            let errno = match flow.transport {
                Transport::Tcp => Errno::CONNRESET.raw_os_error() as u16,
                // The socket stays usable: its next datagram opens a new flow.
                Transport::Udp => 0,
            };
            self.outbox.push_flow(flow.id, Flow::Close(errno));
        }
    }

    /// Sends `invocation` to a guest that is ready, and waits for its reply.
    pub async fn invoke(
        &mut self,
        invocation: &Invocation<'_>,
        log: &mut Log,
    ) -> Result<Reply, Ended> {
        let invoke = Invoke {
            refresh: refresh().map_err(Ended::Undelivered)?,
            request_id: invocation.request_id,
            deadline_ms: invocation.deadline_ms,
            function_arn: invocation.function_arn,
            trace_id: invocation.trace_id,
            client_context: invocation.client_context,
            last: invocation.last,
            streams: invocation.sink.is_some(),
            payload: invocation.payload,
        };
        // The handler must not trust a connection that its peer closed while the guest was idle.
        self.gather_news(&mut Context::from_waker(Waker::noop()));
        let end = self.outbox.push(&ToGuest::Invoke(invoke)).map_err(Ended::Undelivered)?;
        let mut turn = self.next_turn(log).await;
        if let Some(sink) = invocation.sink
            && self.written() >= end
        {
            let mut streamed = None;
            while let Ok(Turn::Piece(piece)) = turn {
                streamed = Some(match (&piece, streamed) {
                    (Piece::Begin(_), None) => 0,
                    (Piece::Chunk(chunk), Some(so_far)) if !chunk.is_empty() => {
                        so_far + chunk.len()
                    }
                    _ => return Err(violation("the guest streamed out of turn")),
                });
                if streamed > Some(MAX_STREAM) {
                    return Err(Ended::Overflow);
                }
                _ = sink.send(piece).await;
                turn = self.next_turn(log).await;
            }
        }
        match turn {
            Ok(_) if self.written() < end => Err(violation("the guest replied before it had read")),
            Ok(Turn::Reply(reply)) => Ok(reply),
            Ok(Turn::Piece(_)) => Err(violation("the guest streamed unasked")),
            Ok(Turn::Ready | Turn::Served) => {
                Err(violation("the guest asked for work without replying"))
            }
            // Linux resets a Unix stream only if its peer closes with bytes unread. So a VMM that
            // was already dying when we wrote is told apart from one that ran the handler, as
            // long as the request was the last thing written.
            Err(Ended::Lost(error)) => Err(match (error.kind(), self.written().cmp(&end)) {
                (io::ErrorKind::ConnectionReset, Ordering::Less | Ordering::Equal)
                | (io::ErrorKind::UnexpectedEof, Ordering::Less) => Ended::Undelivered(error),
                _ => Ended::Lost(error),
            }),
            Err(ended) if self.written() < end => Err(Ended::Undelivered(io::Error::other(ended))),
            Err(ended) => Err(ended),
        }
    }

    /// Waits, after a reply, for the guest to ask for more work. Dropping the future loses nothing.
    pub async fn ready(&mut self, log: &mut Log) -> Result<(), Ended> {
        match self.next_turn(log).await? {
            Turn::Ready => Ok(()),
            _ => Err(violation("the guest replied twice")),
        }
    }

    /// Whether the other end is open and silent, as an idle guest's is.
    pub fn is_open(&self) -> bool {
        let peeked =
            rustix::net::recv(&self.stream, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        matches!(peeked, Err(Errno::AGAIN))
    }

    /// How many bytes have been sent to the guest.
    pub fn written(&self) -> u64 {
        self.outbox.written()
    }

    /// Reads up to the next frame that is neither output nor news of a flow.
    async fn next_turn(&mut self, log: &mut Log) -> Result<Turn, Ended> {
        self.converse(|_, output| {
            log.push(output);
            Ok(())
        })
        .await
    }

    async fn converse(
        &mut self,
        mut output: impl FnMut(Stream, &[u8]) -> io::Result<()>,
    ) -> Result<Turn, Ended> {
        loop {
            let Some((message, size)) = frame::decode(&self.inbox).map_err(violation)? else {
                self.fill().await?;
                continue;
            };
            let mut turn = None;
            match message {
                ToHost::Output(stream, bytes) => output(stream, bytes).map_err(Ended::Lost)?,
                ToHost::Shm(ask) => {
                    turn = serving::receive(self.port.as_mut(), &mut self.outbox, ask)?
                }
                ToHost::Flow(id, flow) => {
                    if flow == Flow::Connect(Transport::Tcp, INVOKER.into()) {
                        self.port.iter_mut().for_each(Port::follow_sidecar);
                    }
                    if let Some(denial) = self.gateway.receive(id, flow).map_err(violation)? {
                        let line = format!("quickmatch: {denial}\n");
                        output(Stream::Kernel, line.as_bytes()).map_err(Ended::Lost)?;
                    }
                }
                ToHost::Ready => turn = Some(Turn::Ready),
                ToHost::Begin(kind) => turn = Some(Turn::Piece(Piece::Begin(kind.into()))),
                ToHost::Chunk(bytes) => {
                    turn = Some(Turn::Piece(Piece::Chunk(Bytes::copy_from_slice(bytes))));
                }
                ToHost::Reply { outcome, peak_mib, body } => {
                    let body = Bytes::copy_from_slice(body);
                    turn = Some(Turn::Reply(Reply { outcome, body, peak_mib }));
                }
                ToHost::Exit { cause, peak_mib } => return Err(Ended::Exit { cause, peak_mib }),
            }
            self.inbox.advance(size);
            if size > READ_SIZE {
                // An idle instance must not hold on to the room that one large frame took.
                self.inbox = BytesMut::from(&self.inbox[..]);
            }
            if let Some(turn) = turn {
                return Ok(turn);
            }
        }
    }

    /// Reads some more, and meanwhile writes. A guest may be unable to read until it has written.
    async fn fill(&mut self) -> Result<(), Ended> {
        let frame_size = frame::size(&self.inbox).map_err(violation)?.unwrap_or(0);
        self.inbox.reserve(frame_size.saturating_sub(self.inbox.len()) + READ_SIZE);
        let read = poll_fn(|cx| {
            while self.outbox.poll_flush(cx, &self.stream).is_ready() && self.gather_news(cx) {}
            self.port.iter_mut().for_each(Port::nudge);
            pin!(self.stream.read_buf(&mut self.inbox)).poll(cx)
        });
        match read.await.map_err(Ended::Lost)? {
            0 => Err(Ended::Lost(io::Error::new(io::ErrorKind::UnexpectedEof, "its VMM ended"))),
            _ => Ok(()),
        }
    }

    /// Moves what the port and the gateway have for the guest into the outbox, and says whether there was any.
    fn gather_news(&mut self, cx: &mut Context) -> bool {
        let (outbox, mut any) = (&mut self.outbox, false);
        while let Some(port) = self.port.as_mut().filter(|_| outbox.has_room())
            && port.poll_news(cx, |news| outbox.push_shm(news)).is_ready()
        {
            any = true;
        }
        while !self.holding
            && outbox.has_room()
            && self.gateway.poll_news(cx, |id, flow| outbox.push_flow(id, flow)).is_ready()
        {
            any = true;
        }
        any
    }
}

fn violation(what: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Ended {
    Ended::Lost(io::Error::new(io::ErrorKind::InvalidData, what))
}
