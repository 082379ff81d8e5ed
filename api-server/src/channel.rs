//! The host's end of a guest's channel: [`frame`]s over a Unix socket.
//!
//! The guest is hostile. A frame is bounded by [`frame::MAX_FRAME`], output by [`Log`], and time
//! by the caller, who may drop any future here. A frame out of turn ends the conversation.

mod refresh;
#[cfg(test)]
mod tests;

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use quickmatch_abi::frame::{self, Boot, Invoke, Outcome, ToGuest, ToHost};
use quickmatch_image::MOUNTS;
use rustix::net::{RecvFlags, SendFlags};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

pub use self::refresh::{refresh, tsc_khz};
use crate::backend::{Ended, Invocation, Log, PrepareError, Reply, Spec};

/// The least room offered to a read, and the most that an idle channel keeps.
const READ_SIZE: usize = 4096;

/// A conversation with one guest.
#[derive(Debug)]
pub struct Channel {
    stream: UnixStream,
    /// Bytes that have been read and not yet decoded.
    inbox: BytesMut,
    written: u64,
}

/// A frame that moves the conversation on.
enum Turn {
    Ready,
    Reply(Reply),
}

impl Channel {
    /// Talks over `stream`, whose next byte in each direction starts a frame.
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, inbox: BytesMut::new(), written: 0 }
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
            mounts: MOUNTS.to_vec(),
            argv: spec.argv.iter().map(String::as_str).collect(),
            env: spec.env.iter().map(String::as_str).collect(),
            cwd: &spec.cwd,
            memory_mib: spec.memory_mib,
            is_function: true,
            trace: false,
        };
        self.send(&ToGuest::Boot(boot)).await?;
        match self.next_turn(log).await? {
            Turn::Ready => Ok(()),
            Turn::Reply(Reply { outcome: Outcome::InitError, body, .. }) => {
                Err(PrepareError::Init(body))
            }
            Turn::Reply(_) => Err(violation("the guest replied before it was invoked").into()),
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
            payload: invocation.payload,
        };
        self.send(&ToGuest::Invoke(invoke)).await.map_err(Ended::Undelivered)?;
        match self.next_turn(log).await {
            Ok(Turn::Reply(reply)) => Ok(reply),
            Ok(Turn::Ready) => Err(violation("the guest asked for work without replying")),
            // Linux resets a Unix stream only if its peer closes with bytes unread. So a VMM that
            // was already dying when we wrote is told apart from one that ran the handler.
            Err(Ended::Lost(error)) if error.kind() == io::ErrorKind::ConnectionReset => {
                Err(Ended::Undelivered(error))
            }
            Err(ended) => Err(ended),
        }
    }

    /// Waits, after a reply, for the guest to ask for more work. Dropping the future loses nothing.
    pub async fn ready(&mut self, log: &mut Log) -> Result<(), Ended> {
        match self.next_turn(log).await? {
            Turn::Ready => Ok(()),
            Turn::Reply(_) => Err(violation("the guest replied twice")),
        }
    }

    /// Whether the other end is open and silent, as an idle guest's is.
    pub fn is_open(&self) -> bool {
        let peeked =
            rustix::net::recv(&self.stream, &mut [0; 1], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        matches!(peeked, Err(rustix::io::Errno::AGAIN))
    }

    /// How many bytes have been sent to the guest.
    pub fn written(&self) -> u64 {
        self.written
    }

    async fn send(&mut self, message: &ToGuest<'_>) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame::encode(message, &mut bytes).map_err(io::Error::other)?;
        // Tokio would wait a turn of its reactor to learn that a new socket has room.
        let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let sent = match rustix::net::send(&self.stream, &bytes, flags) {
            Err(rustix::io::Errno::AGAIN) => 0,
            sent => sent?,
        };
        self.stream.write_all(&bytes[sent..]).await?;
        self.written += bytes.len() as u64;
        Ok(())
    }

    /// Reads up to the next frame that is not output.
    async fn next_turn(&mut self, log: &mut Log) -> Result<Turn, Ended> {
        loop {
            let Some((message, size)) = frame::decode(&self.inbox).map_err(violation)? else {
                self.fill().await?;
                continue;
            };
            let turn = match message {
                ToHost::Output(_, output) => {
                    log.push(output);
                    None
                }
                ToHost::Ready => Some(Turn::Ready),
                ToHost::Reply { outcome, peak_mib, body } => {
                    let body = Bytes::copy_from_slice(body);
                    Some(Turn::Reply(Reply { outcome, body, peak_mib }))
                }
                ToHost::Exit { cause, peak_mib } => return Err(Ended::Exit { cause, peak_mib }),
            };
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

    async fn fill(&mut self) -> Result<(), Ended> {
        let frame_size = frame::size(&self.inbox).map_err(violation)?.unwrap_or(0);
        self.inbox.reserve(frame_size.saturating_sub(self.inbox.len()) + READ_SIZE);
        match self.stream.read_buf(&mut self.inbox).await.map_err(Ended::Lost)? {
            0 => Err(Ended::Lost(io::Error::new(io::ErrorKind::UnexpectedEof, "its VMM ended"))),
            _ => Ok(()),
        }
    }
}

fn violation(what: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Ended {
    Ended::Lost(io::Error::new(io::ErrorKind::InvalidData, what))
}
