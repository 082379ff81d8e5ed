//! Frames on their way to a guest.

use std::io;
use std::task::{Context, Poll, ready};

use quickmatch_abi::flow::{Flow, FlowId, WINDOW};
use quickmatch_abi::frame::{self, ToGuest};
use quickmatch_abi::shm::News;
use rustix::io::Errno;
use rustix::net::SendFlags;
use tokio::io::Interest;
use tokio::net::UnixStream;

#[derive(Debug, Default)]
pub struct Outbox {
    bytes: Vec<u8>,
    /// How many of `bytes` have been written.
    sent: usize,
    written: u64,
    /// The socket has refused a write. Why is for its reader to find out.
    broken: bool,
}

impl Outbox {
    /// Adds a frame, and returns what [`Self::written`] will be once that has gone.
    pub fn push(&mut self, message: &ToGuest) -> io::Result<u64> {
        frame::encode(message, &mut self.bytes).map_err(io::Error::other)?;
        Ok(self.written + (self.bytes.len() - self.sent) as u64)
    }

    pub fn push_flow(&mut self, id: FlowId, flow: Flow) {
        self.push(&ToGuest::Flow(id, flow)).expect("a flow's data is far smaller than a frame");
    }

    pub fn push_shm(&mut self, news: News) {
        self.push(&ToGuest::Shm(news)).expect("a sidecar is far smaller than a frame");
    }

    /// Whether to take more news.
    pub fn has_room(&self) -> bool {
        !self.broken && self.bytes.len() < WINDOW
    }

    pub fn written(&self) -> u64 {
        self.written
    }

    /// Writes until nothing is left, or nothing ever can be written.
    pub fn poll_flush(&mut self, cx: &mut Context, stream: &UnixStream) -> Poll<()> {
        while !self.broken && self.sent < self.bytes.len() {
            let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
            let send = || rustix::net::send(stream, &self.bytes[self.sent..], flags);
            // Tokio would wait a turn of its reactor to learn that a new socket has room.
            let sent = match send() {
                Err(Errno::AGAIN) => ready!(stream.poll_write_ready(cx))
                    .and_then(|()| stream.try_io(Interest::WRITABLE, || Ok(send()?))),
                sent => sent.map_err(Into::into),
            };
            match sent {
                Ok(len) => (self.sent, self.written) = (self.sent + len, self.written + len as u64),
                Err(error) => self.broken = error.kind() != io::ErrorKind::WouldBlock,
            }
        }
        (self.bytes, self.sent) = (Vec::new(), 0);
        Poll::Ready(())
    }
}
