//! A connection that is authenticated and encrypted, and that carries whole messages.
//!
//! Each side opens with [`GREETING`] and its half of a Noise handshake. From then on there are
//! records: a length of two bytes, big-endian, and that much ciphertext. A message ends with the
//! first record that is not full.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::Serialize;
use serde::de::DeserializeOwned;
use snow::{HandshakeState, StatelessTransportState};

use super::key::Key;
use super::message::nonsense;

/// Its last byte is the protocol's version.
pub const GREETING: [u8; 8] = *b"QMPEER\0\x01";
const NOISE: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// The most bytes in a message.
pub const MAX_MESSAGE: usize = 2 << 20;

const TAG: usize = 16;
const HANDSHAKE: usize = 32 + TAG;
const FULL_RECORD: usize = u16::MAX as usize - TAG;

/// How long to wait for the far end.
#[derive(Clone, Copy)]
pub struct Patience {
    silence: Duration,
    deadline: Instant,
}

impl Patience {
    /// Up to `silence` for each byte, and up to `total` from now for them all.
    pub fn new(silence: Duration, total: Duration) -> Self {
        Self { silence, deadline: Instant::now() + total }
    }
}

/// One end of a connection. One thread may send while another receives. After an error it is of no
/// more use.
pub struct Link {
    wire: Wire,
    noise: StatelessTransportState,
    /// The records that have gone each way, which are their nonces.
    sent: Mutex<u64>,
    received: Mutex<u64>,
}

impl Link {
    /// Proves `key` to the server at the end of `socket`, and has it do the same. `count` grows by
    /// every byte that is received.
    pub fn connect(
        socket: TcpStream,
        key: &Key,
        count: Arc<AtomicU64>,
        patience: Patience,
    ) -> io::Result<Self> {
        let wire = Wire::new(Arc::new(socket), count)?;
        let mut noise = handshake(key, snow::Builder::build_initiator)?;
        wire.write(&[&GREETING[..], &half(&mut noise)?].concat(), patience)?;
        check_greeting(wire.array(patience)?)?;
        let theirs: [u8; HANDSHAKE] = wire.array(patience).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                denied("it hung up in the handshake, as one that does not accept this key would")
            }
            _ => error,
        })?;
        noise.read_message(&theirs, &mut []).map_err(|_| denied("it does not know this key"))?;
        let link = Self::new(wire, noise)?;
        link.send(&(), &[], patience).and(Ok(link))
    }

    /// The server's side of that. It says which of `keys` the client holds.
    pub fn accept<'a>(
        socket: Arc<TcpStream>,
        keys: impl Iterator<Item = &'a Key>,
        patience: Patience,
    ) -> io::Result<(Self, usize)> {
        let wire = Wire::new(socket, Arc::default())?;
        let greeting = wire.array(patience)?;
        wire.write(&GREETING, patience)?;
        check_greeting(greeting)?;
        let theirs: [u8; HANDSHAKE] = wire.array(patience)?;
        for (index, key) in keys.enumerate() {
            let mut noise = handshake(key, snow::Builder::build_responder)?;
            if noise.read_message(&theirs, &mut []).is_ok() {
                wire.write(&half(&mut noise)?, patience)?;
                let link = Self::new(wire, noise)?;
                // Anyone can replay a first half. Only the key's holder can make a record.
                link.receive_record(&mut Vec::new(), patience)?;
                return Ok((link, index));
            }
        }
        Err(denied("it holds none of the keys"))
    }

    fn new(wire: Wire, noise: HandshakeState) -> io::Result<Self> {
        let noise = noise.into_stateless_transport_mode().map_err(io::Error::other)?;
        Ok(Self { wire, noise, sent: Mutex::new(0), received: Mutex::new(0) })
    }

    /// Its socket.
    pub fn socket(&self) -> &Arc<TcpStream> {
        &self.wire.socket
    }

    /// Sends a message: `head`, and then `body` as it is.
    pub fn send(&self, head: &impl Serialize, body: &[u8], patience: Patience) -> io::Result<()> {
        let mut message = postcard::to_allocvec(head).map_err(io::Error::other)?;
        message.extend_from_slice(body);
        let mut record = vec![0; 2 + message.len().min(FULL_RECORD) + TAG];
        let mut nonce = self.sent.lock();
        for start in (0..=message.len()).step_by(FULL_RECORD) {
            let plain = &message[start..message.len().min(start + FULL_RECORD)];
            let len = self.noise.write_message(*nonce, plain, &mut record[2..]);
            let len = len.map_err(io::Error::other)?;
            *nonce += 1;
            record[..2].copy_from_slice(&(len as u16).to_be_bytes());
            self.wire.write(&record[..2 + len], patience)?;
        }
        Ok(())
    }

    /// Receives a message's head and body.
    pub fn receive<T: DeserializeOwned>(&self, patience: Patience) -> io::Result<(T, Vec<u8>)> {
        let mut message = Vec::new();
        while self.receive_record(&mut message, patience)? == FULL_RECORD {}
        let (head, body) = postcard::take_from_bytes(&message).map_err(|_| nonsense())?;
        message.drain(..message.len() - body.len());
        Ok((head, message))
    }

    /// Adds a record to `message`, and gives its length.
    fn receive_record(&self, message: &mut Vec<u8>, patience: Patience) -> io::Result<usize> {
        let mut nonce = self.received.lock();
        let mut record = vec![0; u16::from_be_bytes(self.wire.array(patience)?).into()];
        let (start, len) = (message.len(), record.len().saturating_sub(TAG));
        if start + len > MAX_MESSAGE {
            return Err(invalid(format!("it sent a message of over {MAX_MESSAGE} bytes")));
        }
        self.wire.read(&mut record, patience)?;
        message.resize(start + len, 0);
        if self.noise.read_message(*nonce, &record, &mut message[start..]).is_err() {
            return Err(invalid("a message from it was altered on the way".into()));
        }
        *nonce += 1;
        Ok(len)
    }
}

/// Whether the far end has neither closed `socket` nor reset it.
pub fn is_open(socket: &TcpStream) -> bool {
    poll(&mut [PollFd::new(socket, PollFlags::RDHUP)], Some(&Timespec::default())) == Ok(0)
}

fn handshake<'a>(
    key: &'a Key,
    build: fn(snow::Builder<'a>) -> Result<HandshakeState, snow::Error>,
) -> io::Result<HandshakeState> {
    let state = || build(snow::Builder::new(NOISE.parse()?).prologue(&GREETING)?.psk(0, &key.0)?);
    state().map_err(io::Error::other)
}

fn half(noise: &mut HandshakeState) -> io::Result<[u8; HANDSHAKE]> {
    let mut half = [0; HANDSHAKE];
    noise.write_message(&[], &mut half).map_err(io::Error::other).and(Ok(half))
}

fn check_greeting([name @ .., theirs]: [u8; GREETING.len()]) -> io::Result<()> {
    let [expected @ .., ours] = GREETING;
    if name != expected {
        return Err(invalid("it does not speak Quickmatch's peer protocol".into()));
    }
    if theirs != ours {
        let why = format!("it speaks version {theirs} of the peer protocol, and this host {ours}");
        return Err(io::Error::new(ErrorKind::Unsupported, why));
    }
    Ok(())
}

fn denied(why: &str) -> io::Error {
    io::Error::new(ErrorKind::PermissionDenied, why)
}

fn invalid(why: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why)
}

/// A socket on which every wait is bounded.
struct Wire {
    socket: Arc<TcpStream>,
    count: Arc<AtomicU64>,
}

impl Wire {
    fn new(socket: Arc<TcpStream>, count: Arc<AtomicU64>) -> io::Result<Self> {
        // Only speed depends on it, and the socket of a fuzz target lacks it.
        _ = socket.set_nodelay(true);
        socket.set_nonblocking(true)?;
        Ok(Self { socket, count })
    }

    fn array<const N: usize>(&self, patience: Patience) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read(&mut bytes, patience).and(Ok(bytes))
    }

    fn read(&self, bytes: &mut [u8], patience: Patience) -> io::Result<()> {
        self.transfer(bytes.len(), PollFlags::IN, patience, |mut socket, done| {
            let len = socket.read(&mut bytes[done..])?;
            self.count.fetch_add(len as u64, Relaxed);
            Ok(len)
        })
    }

    fn write(&self, bytes: &[u8], patience: Patience) -> io::Result<()> {
        self.transfer(bytes.len(), PollFlags::OUT, patience, |mut socket, done| {
            socket.write(&bytes[done..])
        })
    }

    fn transfer(
        &self,
        len: usize,
        ready: PollFlags,
        Patience { silence, deadline }: Patience,
        mut step: impl FnMut(&TcpStream, usize) -> io::Result<usize>,
    ) -> io::Result<()> {
        let mut done = 0;
        while done < len {
            let left = deadline.checked_duration_since(Instant::now());
            let left = left.ok_or_else(|| io::Error::new(ErrorKind::TimedOut, "it is too slow"))?;
            match step(&self.socket, done) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "it hung up")),
                Ok(more) => done += more,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let wait = Timespec::try_from(silence.min(left)).map_err(io::Error::other)?;
                    let woken = poll(&mut [PollFd::new(&self.socket, ready)], Some(&wait));
                    if woken == Ok(0) && silence <= left {
                        let why = format!("it was silent for {silence:?}");
                        return Err(io::Error::new(ErrorKind::TimedOut, why));
                    }
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
