//! The API's socket and its clients, none of which can hold up the others or the devices.

use std::io::{ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use rustix::event::{PollFd, PollFlags};

use super::files::Listener;
use super::{Refusal, Result, routes};
use crate::http::{self, Parsed, Request, Response};

/// One more takes the place of the client that has been quiet for longest.
const MAX_CLIENTS: usize = 64;

const READ_SIZE: usize = 16 << 10;

pub struct Server {
    listener: Option<Listener>,
    /// The one that was last answered is last.
    clients: Vec<Client>,
    max_body: usize,
}

struct Client {
    stream: UnixStream,
    unread: Vec<u8>,
    unsent: Vec<u8>,
    /// It has been told to send the body of the request that is arriving.
    has_leave: bool,
    /// Nothing more of its is read.
    is_done: bool,
    /// It has just been answered.
    is_fresh: bool,
}

impl Server {
    pub fn new(path: Option<&Path>, max_body: usize) -> Result<Self> {
        Ok(Self { listener: path.map(Listener::bind).transpose()?, clients: Vec::new(), max_body })
    }

    pub fn interest(&self) -> Vec<PollFd<'_>> {
        let clients = self.clients.iter().map(|client| {
            PollFd::new(
                &client.stream,
                if client.unsent.is_empty() { PollFlags::IN } else { PollFlags::OUT },
            )
        });
        clients
            .chain(self.listener.iter().map(|it| PollFd::new(&it.socket, PollFlags::IN)))
            .collect()
    }

    /// Does what can be done without waiting.
    pub fn serve(&mut self, mut answer: impl FnMut(&Request) -> Response) {
        if let Some(Ok((stream, _))) = self.listener.as_ref().map(|it| it.socket.accept())
            && stream.set_nonblocking(true).is_ok()
        {
            self.clients.drain(..self.clients.len().saturating_sub(MAX_CLIENTS - 1));
            let (unread, unsent) = Default::default();
            self.clients.push(Client {
                stream,
                unread,
                unsent,
                has_leave: false,
                is_done: false,
                is_fresh: false,
            });
        }
        self.clients.retain_mut(|client| client.converse(self.max_body, &mut answer).is_some());
        self.clients.sort_by_key(|client| client.is_fresh);
        self.clients.iter_mut().for_each(|client| client.is_fresh = false);
    }
}

impl Client {
    /// Reads once, and answers all that has come. Gives `None` when the connection is over.
    fn converse(
        &mut self,
        max_body: usize,
        answer: &mut impl FnMut(&Request) -> Response,
    ) -> Option<()> {
        let mut may_read = true;
        loop {
            if !self.unsent.is_empty() {
                match self.stream.write(&self.unsent) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => return Some(()),
                    sent => _ = self.unsent.drain(..sent.ok()?),
                }
                continue;
            } else if self.is_done {
                return self.linger();
            }
            let response;
            (response, self.is_done) = match http::parse(&mut self.unread, max_body) {
                Ok(Parsed::Whole(request)) => (answer(&request), request.is_last),
                Err(why) => (routes::refuse(&Refusal::from(why)), true),
                Ok(Parsed::Partial { awaits_leave: true }) if !self.has_leave => {
                    (self.unsent, self.has_leave) = (b"HTTP/1.1 100 Continue\r\n\r\n".into(), true);
                    continue;
                }
                Ok(Parsed::Partial { .. }) if !std::mem::take(&mut may_read) => return Some(()),
                Ok(Parsed::Partial { .. }) => {
                    let mut bytes = [0; READ_SIZE];
                    match self.stream.read(&mut bytes) {
                        Err(error) if error.kind() == ErrorKind::WouldBlock => return Some(()),
                        len => self.unread.extend(&bytes[..len.ok().filter(|&len| len > 0)?]),
                    }
                    continue;
                }
            };
            (self.unsent, self.has_leave) = (response.encode(self.is_done), false);
            self.is_fresh = true;
        }
    }

    /// Drops what it still sends. To close now would fail its write before it had read the answer.
    fn linger(&mut self) -> Option<()> {
        self.stream.shutdown(Shutdown::Write).ok()?;
        match self.stream.read(&mut [0; READ_SIZE]) {
            Ok(len) => (len > 0).then_some(()),
            Err(error) => (error.kind() == ErrorKind::WouldBlock).then_some(()),
        }
    }
}
