//! A closed loop on one thread. It shares the cores with all that it measures, so a request costs it
//! one write, one read, and no allocation.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::fd::OwnedFd;
use rustix::io::{read, retry_on_intr};

use super::servers::{Dialogue, Server};
use crate::figures::{micros, percentile};

const CONNECTIONS: usize = 64;

/// More than any right reply.
const MAX_REPLY: usize = 4096;

/// Longer than starting a server should take.
const PATIENCE: Duration = Duration::from_secs(60);

const TRICKLE_PERIOD: Duration = Duration::from_millis(10);

pub struct Load {
    epoll: OwnedFd,
    connections: Vec<Connection>,
    replies: u64,
}

struct Connection {
    stream: TcpStream,
    dialogue: Dialogue,
    sent: Instant,
    received: Vec<u8>,
}

pub struct Window {
    pub rps: f64,
    pub p99_us: f64,
}

impl Load {
    pub fn connect(address: SocketAddr, server: Server) -> Result<Self> {
        let epoll = epoll::create(CreateFlags::CLOEXEC)?;
        let mut load = Self { epoll, connections: Vec::new(), replies: 0 };
        for index in 0..CONNECTIONS {
            let stream = TcpStream::connect_timeout(&address, PATIENCE)
                .with_context(|| format!("cannot connect to {address}"))?;
            stream.set_nodelay(true)?;
            stream.set_nonblocking(true)?;
            epoll::add(&load.epoll, &stream, EventData::new_u64(index as u64), EventFlags::IN)?;
            load.connections.push(Connection {
                stream,
                dialogue: Dialogue::new(server, index),
                sent: Instant::now(),
                received: Vec::with_capacity(MAX_REPLY),
            });
            // The rest then find an instance running, and start no other.
            if index == 0 {
                load.apply(Duration::ZERO)?;
            }
        }
        Ok(load)
    }

    /// Keeps a request in flight on each connection. Those that outlast `length` are waited for, and
    /// count for latency alone.
    pub fn apply(&mut self, length: Duration) -> Result<Window> {
        let (mut events, patience) =
            (Vec::with_capacity(CONNECTIONS), Timespec::try_from(PATIENCE)?);
        let (mut latencies, mut in_flight) = (Vec::with_capacity(1 << 20), self.connections.len());
        let until = Instant::now() + length;
        self.connections.iter_mut().try_for_each(|it| it.ask(Instant::now()))?;
        while in_flight > 0 {
            retry_on_intr(|| {
                epoll::wait(&self.epoll, spare_capacity(&mut events), Some(&patience))
            })?;
            ensure!(!events.is_empty(), "{in_flight} requests were never answered");
            for event in events.drain(..) {
                let connection = &mut self.connections[event.data.u64() as usize];
                if !connection.receive()? {
                    continue;
                }
                let now = Instant::now();
                latencies.push(micros(now - connection.sent));
                if now < until {
                    connection.ask(now)?;
                } else {
                    in_flight -= 1;
                }
            }
        }
        self.replies += latencies.len() as u64;
        let rps = (latencies.len() - self.connections.len()) as f64 / length.as_secs_f64();
        Ok(Window { rps, p99_us: percentile(latencies, 99) })
    }

    /// Gives how many replies it has had in all.
    pub fn close(self) -> u64 {
        self.replies
    }
}

impl Connection {
    fn ask(&mut self, now: Instant) -> Result<()> {
        self.sent = now;
        self.received.clear();
        Ok(self.stream.write_all(self.dialogue.next_request()?)?)
    }

    /// Whether the reply is now whole.
    fn receive(&mut self) -> Result<bool> {
        let count = read(&self.stream, spare_capacity(&mut self.received))?;
        ensure!(count > 0, "the server hung up");
        self.dialogue.is_answered(&self.received)
    }
}

/// Sends a SYN every so often. That needs no answer, so it goes on while a byway drops everything.
pub fn trickle(address: SocketAddr, length: Duration) -> Result<()> {
    let until = Instant::now() + length;
    while Instant::now() < until {
        match TcpStream::connect_timeout(&address, TRICKLE_PERIOD) {
            Err(error) if error.kind() == ErrorKind::TimedOut => {}
            outcome => {
                outcome.with_context(|| format!("cannot send to {address}"))?;
                thread::sleep(TRICKLE_PERIOD);
            }
        }
    }
    Ok(())
}
