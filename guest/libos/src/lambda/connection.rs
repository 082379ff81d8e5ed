//! One connection to the Runtime API. It has one request in hand at a time.

use alloc::rc::Rc;
use alloc::vec::Vec;

use super::Refusal;
use super::http::{self, Event, Parser, Request, Status};
use crate::Errno;
use crate::file::File;
use crate::net::Socket;
use crate::wait::Waker;

/// A request whose answer waits for an invocation.
#[derive(Clone, Copy)]
pub enum Parked {
    Next,
    Restore,
}

pub struct Closed;

pub struct Connection {
    socket: Socket,
    parser: Parser,
    parked: Option<Parked>,
    output: Vec<u8>,
    sent: usize,
    /// Whether to close once the request in hand is answered.
    closing: bool,
}

impl Connection {
    pub fn new(socket: Socket) -> Self {
        let (parser, output) = Default::default();
        Self { socket, parser, parked: None, output, sent: 0, closing: false }
    }

    /// Sends and receives as far as it can. With no request yet, it subscribes `waker`.
    pub fn next_request(&mut self, waker: &Rc<Waker>) -> Result<Option<Request>, Closed> {
        match self.pump() {
            Ok(request) => Ok(Some(request)),
            Err(Errno::EAGAIN) => {
                self.socket.subscribe(waker);
                Ok(None)
            }
            Err(_) => Err(Closed),
        }
    }

    /// The request whose body is arriving.
    pub fn partial(&mut self) -> Option<&mut Request> {
        self.parser.partial()
    }

    fn pump(&mut self) -> crate::Result<Request> {
        loop {
            self.flush()?;
            if self.parked.is_some() {
                return Err(Errno::EAGAIN);
            }
            if self.closing {
                return Err(Errno::EPIPE);
            }
            match self.parser.next() {
                Ok(Some(Event::Request(request))) => {
                    self.closing = request.close;
                    return Ok(request);
                }
                Ok(Some(Event::Continue)) => self.output = http::CONTINUE.into(),
                Ok(None) => {
                    let before = self.parser.input.len();
                    self.socket.read(&mut self.parser.input)?;
                    self.closing = self.parser.input.len() == before;
                }
                Err(http::Malformed) => {
                    self.refuse(Refusal::MALFORMED);
                    self.closing = true;
                }
            }
        }
    }

    fn flush(&mut self) -> crate::Result<()> {
        if !self.output.is_empty() {
            let mut rest = &self.output[self.sent..];
            let result = self.socket.write(&mut rest);
            self.sent = self.output.len() - rest.len();
            result?;
            (self.output, self.sent) = Default::default();
        }
        Ok(())
    }

    pub fn reply(&mut self, status: Status, body: &str) {
        self.output = http::response(status, &[], body.as_bytes());
    }

    pub fn refuse(&mut self, refusal: Refusal) {
        self.reply(refusal.status, &refusal.body());
    }

    pub fn park(&mut self, parked: Parked) {
        self.parked = Some(parked);
    }

    pub fn awaits_restore(&self) -> bool {
        matches!(self.parked, Some(Parked::Restore))
    }

    /// Answers a parked request, now that there is an invocation. `next` takes `undelivered`.
    pub fn resume(&mut self, undelivered: &mut Option<Vec<u8>>) {
        match self.parked.take() {
            Some(Parked::Restore) => self.reply(Status::OK, ""),
            Some(Parked::Next) => match undelivered.take() {
                Some(response) => self.output = response,
                None => self.refuse(Refusal::OUT_OF_ORDER),
            },
            None => {}
        }
    }
}
