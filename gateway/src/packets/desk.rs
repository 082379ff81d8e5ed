//! What the path sleeps on, and its reports to the server.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use quickmatch_protocol::Socket;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;

use super::orders::{Id, Post, Report};

/// How many of a domain's packets may wait for the server. More are dropped.
const MAX_STRAYS: usize = 64;

/// What may wake the path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Control,
    Wire,
    Card(Id),
    /// A connection's guest has rung.
    Bell(Id),
    /// It has gone.
    Line(Id),
    Function(Post),
}

pub struct Desk {
    pub control: Socket,
    epoll: OwnedFd,
    events: Vec<epoll::Event>,
    unsent: VecDeque<Report>,
}

impl Token {
    fn encode(self) -> u64 {
        match self {
            Self::Control => 0,
            Self::Wire => 1,
            Self::Card(id) => id << 8 | 2,
            Self::Bell(id) => id << 8 | 3,
            Self::Line(id) => id << 8 | 4,
            Self::Function((id, position)) => id << 8 | (5 + position as u64),
        }
    }

    fn decode(word: u64) -> Self {
        match (word >> 8, word as u8) {
            (_, 0) => Self::Control,
            (_, 1) => Self::Wire,
            (id, 2) => Self::Card(id),
            (id, 3) => Self::Bell(id),
            (id, 4) => Self::Line(id),
            (id, kind) => Self::Function((id, usize::from(kind - 5))),
        }
    }
}

impl Desk {
    pub fn open(control: Socket) -> io::Result<Self> {
        control.set_nonblocking(true)?;
        let (epoll, events) = (epoll::create(CreateFlags::CLOEXEC)?, Vec::with_capacity(256));
        let desk = Self { control, epoll, events, unsent: VecDeque::new() };
        desk.watch(&desk.control, Token::Control)?;
        Ok(desk)
    }

    /// Another process may have `source` open too, so [`Self::forget`] it before it is closed.
    pub fn watch(&self, source: impl AsFd, token: Token) -> io::Result<()> {
        let flags = match token {
            Token::Control | Token::Card(_) => EventFlags::IN | EventFlags::OUT | EventFlags::ET,
            Token::Wire | Token::Bell(_) => EventFlags::IN | EventFlags::ET,
            Token::Line(_) => EventFlags::RDHUP | EventFlags::ET,
            Token::Function(_) => EventFlags::IN,
        };
        Ok(epoll::add(&self.epoll, source, EventData::new_u64(token.encode()), flags)?)
    }

    pub fn forget(&self, source: impl AsFd) {
        _ = epoll::delete(&self.epoll, source);
    }

    /// Adds what has happened to `tokens`, once anything has or `limit` has passed.
    pub fn wait(&mut self, limit: Option<Duration>, tokens: &mut Vec<Token>) -> io::Result<()> {
        let limit = limit.and_then(|it| Timespec::try_from(it).ok());
        match epoll::wait(&self.epoll, spare_capacity(&mut self.events), limit.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        tokens.extend(self.events.drain(..).map(|event| Token::decode(event.data.u64())));
        Ok(())
    }

    pub fn report(&mut self, report: Report) {
        self.unsent.push_back(report);
    }

    pub fn report_stray(&mut self, domain: &str, packet: &[u8]) {
        let own = self
            .unsent
            .iter()
            .filter(|it| matches!(it, Report::Stray(owner, _) if owner == domain));
        if own.count() < MAX_STRAYS {
            self.report(Report::Stray(domain.into(), packet.into()));
        }
    }

    /// Sends what the server has room for. More room wakes the path.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(report) = self.unsent.front() {
            match self.control.send(report, &[] as &[OwnedFd]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                sent => _ = (sent?, self.unsent.pop_front()),
            }
        }
        Ok(())
    }

    #[cfg(any(test, feature = "fuzz"))]
    pub fn reports(&mut self) -> Vec<Report> {
        self.unsent.drain(..).collect()
    }
}
