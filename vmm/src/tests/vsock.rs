//! The vsock device, with real Unix sockets on the host's side.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};

use quickmatch_protocol::{Carrier, Difference, Request};
use tempfile::TempDir;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_QUEUE_NOTIFY;

use super::harness::{PATIENCE, Pooled, RAM_MIB, Vmm};
use super::puppet::Command::*;
use super::puppet::{DATA, Puppet};
use crate::devices::virtio::Vsock;
use crate::driver::{self, BUFFERS, Driver, ENTRIES, WRITABLE, descriptor};
use crate::map::{PAGE, VIRTIO_START};

const RX: u64 = 0;
const TX: u64 = 1;
const EVENTS: u64 = 2;

const REQUEST: u16 = 1;
const RESPONSE: u16 = 2;
const RESET: u16 = 3;
const SHUTDOWN: u16 = 4;
const RW: u16 = 5;
const CREDIT_UPDATE: u16 = 6;

const HEADER: usize = 44;
const FIRST_PORT: u32 = 1 << 30;

/// A listening socket in a folder of its own.
pub struct Listener {
    socket: UnixListener,
    folder: TempDir,
}

impl Listener {
    pub fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self { socket: UnixListener::bind(folder.path().join("v")).unwrap(), folder }
    }

    pub fn share(&self) -> OwnedFd {
        self.socket.try_clone().unwrap().into()
    }

    fn call(&self, greeting: &[u8]) -> UnixStream {
        let mut stream = UnixStream::connect(self.folder.path().join("v")).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(greeting).unwrap();
        stream
    }
}

/// A packet, as the guest sees it.
#[derive(Clone, Debug, Default, PartialEq)]
struct Packet {
    host_port: u32,
    op: u16,
    flags: u32,
    buffer: u32,
    forwarded: u32,
    data: Vec<u8>,
}

impl Packet {
    fn new(host_port: u32, op: u16) -> Self {
        Self { host_port, op, buffer: 4096, ..Self::default() }
    }

    fn encode(&self) -> Vec<u8> {
        let (len, kind) = (self.data.len() as u32, 1 | u32::from(self.op) << 16);
        let words =
            [3, 0, 2, 0, 52, self.host_port, len, kind, self.flags, self.buffer, self.forwarded];
        [&words.map(u32::to_le_bytes).concat()[..], &self.data].concat()
    }

    fn decode(bytes: &[u8]) -> Self {
        let word = |index: usize| u32::from_le_bytes(*bytes[4 * index..].first_chunk().unwrap());
        let data = bytes[HEADER..].to_vec();
        assert_eq!([0, 2, 5, 6].map(word), [2, 3, 52, data.len() as u32]);
        let [host_port, kind, flags, buffer, forwarded] = [4, 7, 8, 9, 10].map(word);
        Self { host_port, op: (kind >> 16) as u16, flags, buffer, forwarded, data }
    }
}

/// A guest whose one port is 52.
struct Guest {
    driver: Driver,
    listener: Listener,
}

impl Guest {
    fn new() -> Self {
        let listener = Listener::new();
        let mut guest =
            Self { driver: Driver::new(Vsock::new(listener.share(), 3, true).unwrap()), listener };
        (0..ENTRIES).for_each(|head| guest.lend(head));
        guest
    }

    fn buffer(head: u16) -> u64 {
        BUFFERS.start + u64::from(head) * PAGE
    }

    fn lend(&mut self, head: u16) {
        let buffer = descriptor(Self::buffer(head), PAGE as u32, WRITABLE, 0);
        self.driver.offer(RX, head, &buffer).unwrap();
    }

    fn send(&mut self, packet: Packet) {
        let (bytes, address) = (packet.encode(), Self::buffer(ENTRIES));
        self.driver.put(address, &bytes);
        self.driver.offer(TX, 0, &descriptor(address, bytes.len() as u32, 0, 0)).unwrap();
        assert_eq!(self.driver.collect(TX), Some((0, 0)));
    }

    fn receive(&mut self) -> Option<Packet> {
        self.driver.mmio.process(None).unwrap();
        let (head, len) = self.driver.collect(RX)?;
        let packet = Packet::decode(&self.driver.get(Self::buffer(head), len));
        self.lend(head);
        Some(packet)
    }

    fn next_op(&mut self) -> Option<u16> {
        self.receive().map(|packet| packet.op)
    }

    /// Takes the host's first call.
    fn accept(&mut self) -> UnixStream {
        let mut stream = self.listener.call(b"CONNECT 52\n");
        assert_eq!(self.next_op(), Some(REQUEST));
        self.send(Packet::new(FIRST_PORT, RESPONSE));
        expect(&mut stream, b"OK 1073741824\n");
        stream
    }
}

fn expect(stream: &mut impl Read, expected: &[u8]) {
    let mut bytes = vec![0; expected.len()];
    stream.read_exact(&mut bytes).unwrap();
    assert_eq!(String::from_utf8_lossy(&bytes), String::from_utf8_lossy(expected));
}

fn is_closed(mut stream: UnixStream) -> bool {
    stream
        .read(&mut [0])
        .map_or_else(|error| error.kind() == ErrorKind::ConnectionReset, |n| n == 0)
}

#[test]
fn the_host_calls_talks_and_hangs_up() {
    let mut guest = Guest::new();
    let mut stream = guest.listener.call(b"conn");
    assert_eq!(guest.receive(), None);
    stream.write_all(b"ect 52\nping").unwrap();
    assert_eq!(guest.next_op(), Some(REQUEST));
    guest.send(Packet::new(FIRST_PORT, RESPONSE));
    assert_eq!(guest.receive().unwrap().data, b"ping");
    guest.send(Packet { data: b"pong".to_vec(), ..Packet::new(FIRST_PORT, RW) });
    expect(&mut stream, b"OK 1073741824\npong");
    drop(stream);
    assert!(matches!(guest.receive(), Some(Packet { op: SHUTDOWN, flags: 3, .. })));
    assert_eq!(guest.receive(), None);
}

#[test]
fn a_call_that_is_malformed_or_refused_is_closed() {
    let mut guest = Guest::new();
    for greeting in [&b"GET /\n"[..], b"CONNECT -1\n", b"CONNECT \xff\n", &[b' '; 40]] {
        let stream = guest.listener.call(greeting);
        assert_eq!(guest.receive(), None);
        assert!(is_closed(stream));
    }
    let stream = guest.listener.call(b"CONNECT 52\n");
    assert_eq!(guest.next_op(), Some(REQUEST));
    guest.send(Packet::new(FIRST_PORT, RESET));
    assert!(is_closed(stream));
}

#[test]
fn the_guest_reaches_the_socket_named_for_the_port_or_is_reset() {
    let mut guest = Guest::new();
    guest.send(Packet::new(81, REQUEST));
    assert!(matches!(guest.receive(), Some(Packet { host_port: 81, op: RESET, .. })));

    let service = UnixListener::bind(guest.listener.folder.path().join("v_80")).unwrap();
    guest.send(Packet::new(80, REQUEST));
    assert_eq!(guest.next_op(), Some(RESPONSE));
    guest.send(Packet { data: b"ask".to_vec(), ..Packet::new(80, RW) });
    guest.send(Packet { flags: 2, ..Packet::new(80, SHUTDOWN) });
    let (mut stream, mut asked) = (service.accept().unwrap().0, String::new());
    stream.read_to_string(&mut asked).unwrap();
    assert_eq!(asked, "ask");

    stream.write_all(b"answer").unwrap();
    assert_eq!(guest.receive().unwrap().data, b"answer");
    guest.send(Packet { flags: 3, ..Packet::new(80, SHUTDOWN) });
    assert_eq!(guest.next_op(), Some(RESET));
}

#[test]
fn the_guest_is_sent_no_more_than_its_credit() {
    let mut guest = Guest::new();
    let mut stream = guest.accept();
    stream.write_all(&[1; 10_000]).unwrap();
    for (forwarded, expected) in [(0, 4096), (100, 100), (4196, 4096), (8292, 1708)] {
        guest.send(Packet { forwarded, ..Packet::new(FIRST_PORT, CREDIT_UPDATE) });
        let sent: usize = std::iter::from_fn(|| guest.receive()).map(|got| got.data.len()).sum();
        assert_eq!(sent, expected);
    }
}

#[test]
fn a_slow_host_loses_nothing_and_returns_credit() {
    const CHUNK: u32 = 32 << 10;
    let mut guest = Guest::new();
    let mut stream = guest.accept();
    let (mut sent, mut limit, mut read) = (0, 256 << 10, 0);
    while read < 64 * CHUNK {
        while sent + CHUNK <= limit {
            let data = vec![(sent / CHUNK) as u8; CHUNK as usize];
            guest.send(Packet { data, ..Packet::new(FIRST_PORT, RW) });
            sent += CHUNK;
            while let Some(update) = guest.receive() {
                limit = update.forwarded + update.buffer;
            }
        }
        expect(&mut stream, &[(read / CHUNK) as u8; CHUNK as usize]);
        read += CHUNK;
        while let Some(update) = guest.receive() {
            assert_eq!(update.op, CREDIT_UPDATE);
            limit = update.forwarded + update.buffer;
        }
    }
}

#[test]
fn a_guest_with_a_small_buffer_gets_credit_before_it_has_sent_that_much() {
    let mut guest = Guest::new();
    let _stream = guest.accept();
    guest.send(Packet { data: vec![0; 2048], ..Packet::new(FIRST_PORT, RW) });
    assert!(matches!(guest.receive(), Some(Packet { op: CREDIT_UPDATE, forwarded: 2048, .. })));
}

#[test]
fn a_guest_that_ignores_its_credit_is_reset() {
    let mut guest = Guest::new();
    let _unread = guest.accept();
    let reset = (0..1000).any(|_| {
        guest.send(Packet { data: vec![0; 64 << 10], ..Packet::new(FIRST_PORT, RW) });
        std::iter::from_fn(|| guest.next_op()).any(|op| op == RESET)
    });
    assert!(reset);
}

#[test]
fn a_restore_ends_every_stream_and_new_ones_wait_for_the_guest_to_know() {
    let mut guest = Guest::new();
    let event = Guest::buffer(2 * ENTRIES);
    guest.driver.put(event, &[0xff; 4]);
    guest.driver.offer(EVENTS, 0, &descriptor(event, 4, WRITABLE, 0)).unwrap();
    let old = guest.accept();

    let state = guest.driver.mmio.save();
    // Its count of calls must come from the state, as it does in a new process.
    guest.driver.mmio.device.restore(&7u32.to_le_bytes()).unwrap();
    guest.driver.mmio.restore(&state).unwrap();
    assert!(is_closed(old));
    let _new = guest.listener.call(b"CONNECT 52\n");
    assert_eq!(guest.receive(), None);
    assert_eq!(guest.driver.collect(EVENTS), Some((0, 4)));
    assert_eq!(guest.driver.get(event, 4), [0; 4]);
    guest.driver.write(VIRTIO_MMIO_QUEUE_NOTIFY, EVENTS as u32).unwrap();
    assert_eq!(guest.receive().map(|it| (it.op, it.host_port)), Some((REQUEST, FIRST_PORT + 1)));
}

#[test]
fn a_running_clone_answers_a_call_before_and_after_a_rewind() {
    let [rx, event, response, data] = [4, 5, 6, 7].map(|page| DATA + page * PAGE);
    let accept = Packet::new(FIRST_PORT, RESPONSE);
    let hello = Packet { data: b"hello".to_vec(), ..Packet::new(FIRST_PORT, RW) };
    let notify = |queue| Store32(VIRTIO_START + u64::from(VIRTIO_MMIO_QUEUE_NOTIFY), queue as u32);
    let start_up = driver::start_up(3).into_iter();
    let start_up =
        start_up.map(|(register, value)| Store32(VIRTIO_START + u64::from(register), value));
    let puppet = Puppet::bare()
        .with(driver::descriptors(RX), &descriptor(rx, 1024, WRITABLE, 0))
        .with(driver::available(RX), &[0, 0, 1, 0])
        .with(driver::descriptors(EVENTS), &descriptor(event, 4, WRITABLE, 0))
        .with(driver::available(EVENTS), &[0, 0, 1, 0])
        .with(
            driver::descriptors(TX),
            &[descriptor(response, 44, 0, 0), descriptor(data, 49, 0, 0)].concat(),
        )
        .with(driver::available(TX), &[0, 0, 0, 0, 0, 0, 1, 0])
        .with(response, &accept.encode())
        .with(data, &hello.encode())
        .then(&Vec::from_iter(start_up))
        .then(&[Out8(0x3f8, b'\n'), Await(driver::used(EVENTS) + 2, 1), notify(EVENTS)])
        .then(&[Await(driver::used(RX) + 2, 1), Store32(driver::available(TX), 2 << 16)])
        .then(&[notify(TX), Count(event)]);

    let (listener, images) = (Listener::new(), Pooled::images(&[]));
    let carrier = || Carrier::Vsock(listener.socket.as_fd());
    let mut booted = Vmm::boot_on(&puppet.elf(), RAM_MIB, &images, carrier());
    expect(&mut booted.console, b"\n");
    let template = booted.snapshot(images);
    assert!(booted.hang_up());

    let clone = Vmm::spawn();
    clone.send(Request::Attach(template.attach(carrier())));
    for _ in 0..2 {
        let mut stream = listener.call(b"CONNECT 52\n");
        expect(&mut stream, b"OK 1073741824\nhello");
        clone.send(Request::Rewind(carrier()));
        assert_eq!(clone.verify(), Difference::default());
        assert!(is_closed(stream));
    }
}
