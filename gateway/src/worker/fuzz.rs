//! A hostile worker on another node.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;

use quickmatch_abi::shm::connection::{ACCEPTED, BUFFER_SIZE, FINISHED, Side};
use quickmatch_abi::shm::device::{CHUNK, MAX_REGION};
use quickmatch_ivshmem_device::Monitor;
use quickmatch_protocol::Socket;
use tokio::io::Interest;
use tokio::task::{LocalSet, spawn_local};

use super::cipher::Cipher;
use super::frame::{HEAD, Head, Kind, Label, MAX_MESSAGES, STATES};
use super::line::{Line, MAX_BYTES};
use super::office::Office;
use super::stream::Stream;
use super::tunnel::carry;
use crate::orders::{Keys, OWN, Report};
use crate::span::Spans;
use crate::watched::watch;

const SECRET: [u8; 32] = [7; 32];

/// How the bytes reach the worker.
const PLAIN: u8 = 0;
const SEALED: u8 = 1;
const FORGED: u8 = 2;

type Message = (Label, Vec<u8>);

/// A head lists only what a connection can carry, and is written again as it was read.
pub fn tunnel_head(bytes: &[u8]) -> Option<()> {
    let mut whole = [0; HEAD];
    whole.iter_mut().zip(bytes).for_each(|(place, &byte)| *place = byte);
    let head = Head::decode(&whole).ok()?;
    assert!(head.state & !STATES == 0 && head.labels.len() <= MAX_MESSAGES);
    for &Label { kind, len, chunks } in &head.labels {
        let (room, most_chunks) = match kind {
            Kind::Bytes => (MAX_BYTES, 0),
            Kind::Buffer => (BUFFER_SIZE, 0),
            Kind::Region | Kind::SharedRegion => (usize::from(chunks) * CHUNK, MAX_REGION),
        };
        assert!((1..=room).contains(&(len as usize)) && chunks <= most_chunks);
    }
    let used = 8 * (1 + head.labels.len());
    assert_eq!(head.encode()[..used], whole[..used]);
    Some(())
}

/// One of each kind.
pub fn tunnel_head_samples() -> Vec<Vec<u8>> {
    vec![frame(&[Kind::Bytes, Kind::Buffer, Kind::Region, Kind::SharedRegion], 0)[..HEAD].into()]
}

/// A byte that says whether they are encrypted, and then what the peer sends. The guest gets each
/// whole frame up to the first bad one, and nothing that was not sent or not sealed.
pub fn tunnel(bytes: &[u8]) -> Option<()> {
    let (how, bytes) = bytes.split_first().map(|(how, rest)| (how % 3, rest))?;
    let (sent, whole) = if how == FORGED { (vec![], 0) } else { read(bytes)? };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let heard = LocalSet::new().block_on(&runtime, deliver(how, bytes));
    assert!(heard.len() >= whole && sent.starts_with(&heard));
    (!heard.is_empty()).then_some(())
}

/// Frames of every kind, plain and sealed. The last sample is hostile: its record is forged.
pub fn tunnel_samples() -> Vec<Vec<u8>> {
    let small = [frame(&[Kind::Bytes], ACCEPTED), frame(&[Kind::Buffer; 14], FINISHED)].concat();
    let large = frame(&[Kind::Region, Kind::Bytes, Kind::SharedRegion], 0);
    let record = [&(HEAD as u32).to_le_bytes()[..], &[0; HEAD + 16]].concat();
    let all = [(PLAIN, &small), (SEALED, &small), (PLAIN, &large), (FORGED, &record)];
    all.map(|(how, bytes)| [&[how], &bytes[..]].concat()).into()
}

fn frame(kinds: &[Kind], state: u64) -> Vec<u8> {
    let chunks = |kind| matches!(kind, Kind::Region | Kind::SharedRegion).into();
    let labels = kinds.iter().map(|&kind| Label::new(kind, 9, chunks(kind)).unwrap()).collect();
    let head = Head { labels, state };
    head.encode().into_iter().chain((0..head.bytes()).map(|at| at as u8)).collect()
}

/// The messages, and how many are in whole frames. There are none if regions would take long to clear.
fn read(mut bytes: &[u8]) -> Option<(Vec<Message>, usize)> {
    let (mut messages, mut whole) = (Vec::new(), 0);
    while let Some((head, rest)) = bytes.split_first_chunk()
        && let Ok(head) = Head::decode(head)
    {
        bytes = rest;
        for label in head.labels {
            (label.chunks <= 2).then_some(())?;
            let Some(payload) = bytes.split_off(..label.len as usize) else {
                return Some((messages, whole));
            };
            messages.push((label, payload.into()));
        }
        whole = messages.len();
    }
    Some((messages, whole))
}

/// What a guest gets from a worker whose peer sends `bytes`.
async fn deliver(how: u8, bytes: &[u8]) -> Vec<Message> {
    let (monitor, (control, server)) = (Monitor::new(64 << 20).unwrap(), Socket::pair().unwrap());
    let (office, [a, b]) = (Office::open(control, None).unwrap(), monitor.connect().unwrap());
    spawn_local(lend(monitor, server, office.clone()));
    let [worker, guest] = [(a, Side::Caller), (b, Side::Callee)]
        .map(|(end, side)| Line::new(end.into_parts(), side, OWN, office.clone()).unwrap());
    let [near, far] = <[_; 2]>::from(UnixStream::pair().unwrap()).map(|socket| {
        socket.set_nonblocking(true).unwrap();
        Stream::new(OwnedFd::from(socket), office.clone()).unwrap()
    });
    let keys = (how != PLAIN).then_some(Keys { sending: SECRET, receiving: SECRET });
    spawn_local(async move { carry(&worker, Side::Caller, &near, keys).await });
    let mut bytes = bytes.to_vec();
    spawn_local(async move {
        let mut spans = Spans::from(&mut bytes[..]);
        far.write(&mut [0].as_mut_slice().into(), false).await?;
        match how {
            SEALED => Cipher::new(SECRET).write(&far, &mut spans).await,
            _ => far.write(&mut spans, false).await,
        }
    });
    let mut heard = Vec::new();
    while let Some(batch) = guest.collect().await.unwrap() {
        for parcel in &batch.parcels {
            let mut payload = vec![0; parcel.label.len as usize];
            Spans::from(&mut payload[..]).copy_from(&mut parcel.spans().collect());
            heard.push((parcel.label, payload));
        }
        guest.release(batch).await;
    }
    heard
}

/// The server's part.
async fn lend(monitor: Monitor, server: Socket, office: Rc<Office>) {
    server.set_nonblocking(true).unwrap();
    let server = watch(server, Interest::READABLE).unwrap();
    while let Ok((report, _)) = server.async_io(Interest::READABLE, Socket::recv_any).await {
        if let Report::Allocate { id, chunks, .. } = report {
            office.deliver(id, monitor.allocate(chunks)).unwrap();
        }
    }
}
