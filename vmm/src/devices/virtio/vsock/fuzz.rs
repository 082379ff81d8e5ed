//! The entry point for fuzzing vsock's packets.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::net::{self, AddressFamily, SendFlags, SocketAddrUnix, SocketType};
use zerocopy::{FromZeros, IntoBytes, transmute};

use super::*;
use crate::driver::{BUFFERS, Driver, WRITABLE, descriptor};
use crate::fuzz::{padded, pattern, step, steps};
use crate::map::PAGE;

const PACKET: u8 = 0;
const INPUT: u8 = 1;
const HANG_UP: u8 = 2;

const GUEST_PORT: u32 = 52;
const ROOM: usize = 200;

/// What is known of a stream that the host has dialled.
#[derive(Default)]
struct Stream {
    host: Option<UnixStream>,
    /// All that the host has read, and all that it may have.
    read: Vec<u8>,
    readable: Vec<u8>,
    /// How many bytes the host has written, and how many the guest has been given.
    written: usize,
    given: usize,
    /// The guest's last word on what it can hold, and on what it has passed on.
    credit: (u32, u32),
}

/// Steps in which a guest sends a packet, or the host writes to one of two streams or hangs up.
/// Each side gets the other's bytes in order, and the guest no more than it has room for.
pub fn vsock(bytes: &[u8]) -> Option<()> {
    let socket = || net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
    let listener = socket();
    net::bind(&listener, &SocketAddrUnix::new_unnamed())
        .and_then(|()| net::listen(&listener, 2))
        .unwrap();
    let mut streams = [0, 1].map(|number| {
        let mut host = UnixStream::from(socket());
        net::connect(&host, &net::getsockname(&listener).unwrap()).unwrap();
        writeln!(host, "CONNECT {GUEST_PORT}").and_then(|()| host.set_nonblocking(true)).unwrap();
        let readable = format!("OK {}\n", FIRST_HOST_PORT + number).into();
        Stream { host: Some(host), readable, ..Stream::default() }
    });
    let mut driver = Driver::new(Vsock::pooled(listener).unwrap());
    let inbox = descriptor(BUFFERS.start + PAGE, (HEADER + ROOM) as u32, WRITABLE, 0);
    driver.offer(RX as u64, 0, &inbox).unwrap();

    for (kind, body) in steps(bytes) {
        let [number, len] = padded(body).map(usize::from);
        match kind % 3 {
            PACKET => send(&mut driver, &mut streams, body)?,
            INPUT => {
                let Stream { host, written, .. } = &mut streams[number % 2];
                let input = Vec::from_iter((*written..*written + len).map(pattern));
                *written += host
                    .as_ref()
                    .and_then(|host| net::send(host, &input, SendFlags::NOSIGNAL).ok())
                    .unwrap_or(0);
            }
            HANG_UP => streams[number % 2].host = None,
            _ => {}
        }
        driver.mmio.process(None).unwrap();
        while let Some((_, len)) = driver.collect(RX as u64) {
            check(&driver.get(BUFFERS.start + PAGE, len), &mut streams);
            driver.offer(RX as u64, 0, &inbox).unwrap();
        }
        for Stream { host, read, readable, .. } in &mut streams {
            _ = host.as_mut().map(|host| host.read_to_end(read));
            assert!(readable.starts_with(read));
        }
    }
    // The first line that the host reads is the device's own.
    let has_read = |it: &Stream| it.read.split_inclusive(|&byte| byte == b'\n').count() > 1;
    streams.iter().any(|it| it.given > 0 && has_read(it)).then_some(())
}

/// Inputs for [`vsock`].
pub fn vsock_samples() -> Vec<Vec<u8>> {
    let packet = |number: u32, op: u16, flags: u32, data: &[u8]| {
        let header = Header {
            from_cid: u64::from(Vsock::POOLED_CID).into(),
            to_cid: HOST_CID.into(),
            from_port: GUEST_PORT.into(),
            to_port: (FIRST_HOST_PORT + number).into(),
            len: (data.len() as u32).into(),
            kind: STREAM.into(),
            op: op.into(),
            flags: flags.into(),
            buffer: 300.into(),
            ..Header::new_zeroed()
        };
        step(PACKET, &[header.as_bytes(), data].concat())
    };
    let talk = |number: u32| {
        let (answer, input) =
            (packet(number, op::RESPONSE, 0, b""), step(INPUT, &[number as u8, 250]));
        [answer, packet(number, op::DATA, 0, b"hello"), input.clone(), input].concat()
    };
    vec![
        [talk(0), packet(0, op::CREDIT_REQUEST, 0, b""), packet(0, op::SHUTDOWN, NO_SEND, b"")]
            .concat(),
        [talk(1), talk(0), step(HANG_UP, &[0]), packet(1, op::RESET, 0, b"")].concat(),
    ]
}

fn stream_of(streams: &mut [Stream], host_port: u32, guest_port: u32) -> Option<&mut Stream> {
    streams
        .get_mut(host_port.wrapping_sub(FIRST_HOST_PORT) as usize)
        .filter(|_| guest_port == GUEST_PORT)
}

/// `None` if the device has failed, as it must just when the packet is cut short.
fn send(driver: &mut Driver, streams: &mut [Stream], bytes: &[u8]) -> Option<()> {
    let packet: Header = transmute!(padded::<HEADER>(bytes));
    let data = bytes.get(HEADER..HEADER + packet.len.get() as usize);
    driver.put(BUFFERS.start, bytes);
    let outcome = driver.offer(TX as u64, 0, &descriptor(BUFFERS.start, bytes.len() as u32, 0, 0));
    assert_eq!(outcome.is_ok(), data.is_some());
    let data = data?;
    assert_eq!(driver.collect(TX as u64), Some((0, 0)));

    let is_ours =
        (packet.from_cid.get(), packet.to_cid.get()) == (Vsock::POOLED_CID.into(), HOST_CID);
    if let Some(stream) =
        stream_of(streams, packet.to_port.get(), packet.from_port.get()).filter(|_| is_ours)
    {
        stream.credit = (packet.buffer.get(), packet.forwarded.get());
        stream.readable.extend(if packet.op == op::DATA { data } else { &[] });
    }
    Some(())
}

/// Checks a packet that the guest has been given.
fn check(bytes: &[u8], streams: &mut [Stream]) {
    let (packet, data): (Header, _) = (transmute!(padded::<HEADER>(bytes)), &bytes[HEADER..]);
    assert_eq!((packet.from_cid.get(), packet.to_cid.get()), (HOST_CID, Vsock::POOLED_CID.into()));
    assert!(packet.len.get() as usize == data.len() && data.len() <= ROOM);
    assert_eq!(packet.op == op::DATA, !data.is_empty());
    match stream_of(streams, packet.from_port.get(), packet.to_port.get()) {
        Some(Stream { given, written, credit: (buffer, forwarded), .. }) if !data.is_empty() => {
            assert!((*given..).zip(data).all(|(place, &byte)| byte == pattern(place)));
            *given += data.len();
            assert!(given <= written && (*given as u32).wrapping_sub(*forwarded) <= *buffer);
        }
        Some(_) => {}
        None => assert_eq!(packet.op, op::RESET),
    }
}
