//! Fuzzing each end of a connection, over a pair of sockets.
//!
//! Behind the handshake, an input is a *script*: messages, each after its length in two bytes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Hash, PAGE_SIZE, ZERO_PAGE, hash_pages};
use serde::Serialize;

use super::Peer;
use super::dialer::Dialer;
use super::key::Key;
use super::link::{GREETING, Link, Patience};
use super::message::{Call, Reply, Work};
use super::session::Session;
use super::stage::Stage;
use crate::fuzz::{scratch, sealed, unsealed};
use crate::testing::{Heap, domain, file, name, pull, push};
use crate::{Blob, Clash, Disk, Domain, Manifest, Part, Progress, Tier};

const KEY: Key = Key([1; 32]);

/// The page of the template that is pushed, and the seed of one that must never be sent.
const OFFERED: [u8; PAGE_SIZE] = [7; PAGE_SIZE];
const SECRET: [u32; 1] = [1];

/// The longest script. It fits a socket's buffer, so its sender never waits.
const MAX_SCRIPT: usize = 32 << 10;

fn sockets() -> [TcpStream; 2] {
    <[UnixStream; 2]>::from(UnixStream::pair().unwrap()).map(|it| OwnedFd::from(it).into())
}

fn patience() -> Patience {
    Patience::new(Duration::from_mins(1), Duration::from_mins(1))
}

fn hashes() -> Vec<Hash> {
    hash_pages([&OFFERED[..], &file(SECRET)].concat().as_chunks().0)
}

fn offer() -> (Heap, Manifest) {
    let mut heap = Heap::default();
    heap.add(&file(SECRET));
    let manifest = heap.template([(Part::Ram, OFFERED.into())]);
    (heap, manifest)
}

fn message(head: &impl Serialize, body: &[u8]) -> Vec<u8> {
    let bytes = [&postcard::to_allocvec(head).unwrap(), body].concat();
    [&(bytes.len() as u16).to_le_bytes(), &bytes[..]].concat()
}

/// Sends a script and no more, and gives all that comes back. `manifest_in` finds where a message's
/// manifest begins, so that it can be given its checksum.
fn play(link: &Link, script: &[u8], manifest_in: impl Fn(&[u8]) -> Option<&[u8]>) -> Vec<Vec<u8>> {
    let mut rest = &script[..script.len().min(MAX_SCRIPT)];
    for _ in 0..16 {
        let Some((len, after)) = rest.split_first_chunk() else { break };
        let bytes;
        (bytes, rest) = after.split_at(after.len().min(u16::from_le_bytes(*len).into()));
        let with_sum = |json: &[u8]| [&bytes[..bytes.len() - json.len()], &sealed(json)].concat();
        // The far end may have heard enough.
        _ = link.send(&(), &manifest_in(bytes).map_or(bytes.into(), with_sum), patience());
    }
    _ = link.socket().shutdown(Shutdown::Write);
    let heard = std::iter::from_fn(|| link.receive::<()>(patience()).ok());
    let (heard, secret) = (Vec::from_iter(heard.map(|it| it.1)), file(SECRET));
    assert!(heard.iter().all(|it| !it.rchunks(PAGE_SIZE).any(|page| page == secret)));
    heard
}

/// What a stranger sends to a server, and to a client. Neither takes it for a holder of the key.
pub fn peer_handshake(bytes: &[u8]) -> Option<()> {
    let [(server, mut stranger), (client, _server)] = [(); 2].map(|()| {
        let [ours, mut theirs] = sockets();
        theirs.write_all(&bytes[..bytes.len().min(MAX_SCRIPT)]).unwrap();
        theirs.shutdown(Shutdown::Write).unwrap();
        (ours, theirs)
    });
    assert!(Link::accept(server.into(), [&KEY].into_iter(), patience()).is_err());
    assert!(Link::connect(client, &KEY, Arc::default(), patience()).is_err());
    // The server says more than its greeting only to a first half that was made with the key.
    let mut answer = Vec::new();
    _ = stranger.read_to_end(&mut answer);
    (answer.len() > GREETING.len()).then_some(())
}

/// A replay of a client's half, and an empty record to follow it. A [`Link`]'s would be random.
pub fn peer_handshake_samples() -> Vec<Vec<u8>> {
    let noise = snow::Builder::new("Noise_NNpsk0_25519_AESGCM_SHA256".parse().unwrap());
    let noise = noise.prologue(&GREETING).unwrap().psk(0, &KEY.0).unwrap();
    let mut noise = noise.fixed_ephemeral_key_for_testing_only(&[2; 32]).build_initiator().unwrap();
    let mut half = [0; 64];
    let len = noise.write_message(&[], &mut half).unwrap();
    vec![[&GREETING[..], &half[..len], &[0, 16], &[0; 16]].concat()]
}

/// A script from a client whose key is for the domain `b`. It learns nothing of `a` and changes
/// nothing there, and whatever it stores is whole.
pub fn peer_calls(bytes: &[u8]) -> Option<()> {
    let (folder, [ours, theirs]) = (scratch(), sockets());
    let disk = Disk::open(folder.path()).unwrap();
    push(&disk, "a", "secret", Part::Ram, &file(SECRET)).unwrap();
    let heard = thread::scope(|scope| {
        scope.spawn(|| {
            let (link, _) = Link::accept(theirs.into(), [&KEY].into_iter(), patience()).unwrap();
            Session::run(&link, &"key,domain=b".parse().unwrap(), &disk, &Stage::new(0))
        });
        let link = Link::connect(ours, &KEY, Arc::default(), patience()).unwrap();
        play(&link, bytes, |bytes| match postcard::take_from_bytes::<(Domain, Call)>(bytes) {
            Ok(((_, Call::Receive(..)), json)) => Some(json),
            _ => None,
        })
    });
    let (b, secret) = (domain("b"), hashes()[1]);
    for bytes in heard {
        match postcard::take_from_bytes(&bytes).unwrap() {
            (Reply::Found(found), body) if !body.is_empty() => {
                assert_eq!(body.len(), found.iter().filter(|is| **is).count() * PAGE_SIZE);
            }
            (Reply::Exists(true), body) if !body.is_empty() => {
                assert!(Manifest::decode(body).unwrap().parts.values().all(|it| !it.public));
            }
            (_, body) => assert!(body.is_empty()),
        }
    }
    assert!(pull(&disk, "a", "secret").unwrap() == file(SECRET));
    assert_eq!(
        (disk.names(&domain("a")).unwrap().len(), disk.holds(&b, &[secret]).unwrap()[0]),
        (1, false)
    );
    let stored = disk.names(&b).unwrap();
    for name in &stored {
        for entry in disk.manifest(&b, name).unwrap().unwrap().parts.values() {
            let contents = entry.blob.contents(&crate::disk::Local(&disk, &b)).unwrap();
            assert!(contents.nonzero().iter().all(|it| disk.holds(&b, &[it.1]).unwrap()[0]));
        }
    }
    (!stored.is_empty()).then_some(())
}

/// Every call. The last two are hostile: one is for the domain `a`, and one withholds its page.
pub fn peer_calls_samples() -> Vec<Vec<u8>> {
    let script = |owner| {
        let call = |call: Call, body: &[u8]| message(&(domain(owner), call), body);
        let blob = Blob { bytes: 1, root: hashes()[1] };
        [
            call(Call::Holds(hashes()), &[]),
            call(Call::Pair(Default::default()), &[]),
            call(Call::Stage { blob, hot: vec![0] }, &[]),
            call(Call::Remove(name("secret")), &[]),
            call(Call::Receive(name("t"), Clash::Refuse), &unsealed(&offer().1)),
            message(&(), &OFFERED),
            call(Call::Read(hashes()), &[]),
            call(Call::Names { after: Some(name("s")) }, &[]),
            call(Call::Manifest(name("t")), &[]),
            call(Call::Collect, &[]),
        ]
    };
    // The last is short, so that most changes to it fall on a call.
    vec![
        script("b").concat(),
        script("a").concat(),
        [&script("b")[..5], &script("b")[6..]].concat().concat(),
    ]
}

/// A byte that chooses a call, and a script from the server. The client gives an answer of the
/// right shape or an error that is fit to show, and sends no page that it did not offer.
pub fn peer_replies(bytes: &[u8]) -> Option<()> {
    let (call, script) = bytes.split_first().map(|it| (it.0 % 7, it.1))?;
    let [ours, theirs] = sockets();
    let ours = Mutex::new(Some(ours));
    let connect = move |_: &str| ours.lock().take().ok_or(io::ErrorKind::NotConnected.into());
    let (a, title, progress, (heap, manifest)) =
        (domain("a"), name("t"), Progress::default(), offer());
    thread::scope(|scope| {
        let peer = Peer { dialer: Dialer::over("peer", KEY, Box::new(connect)), readers: None };
        scope.spawn(|| {
            let (link, _) = Link::accept(theirs.into(), [&KEY].into_iter(), patience()).unwrap();
            play(&link, script, |bytes| match postcard::take_from_bytes(bytes) {
                Ok((Reply::Exists(true), json)) => Some(json),
                _ => None,
            })
        });
        let outcome = match call {
            0 => peer.holds(&a, &hashes()).map(|found| assert_eq!(found.len(), 2)),
            1 => {
                let mut pages = [ZERO_PAGE; 2];
                let found = peer.read(&a, &hashes(), &mut pages);
                found.map(|it| {
                    assert!(it.len() == 2 && (0..2).all(|at| it[at] || pages[at] == ZERO_PAGE))
                })
            }
            2 => peer.names(&a).map(|names| assert!(names.is_sorted_by(|a, b| a < b))),
            3 => peer
                .manifest(&a, &title)
                .map(|it| assert!(it.is_none_or(|it| it.checked().is_ok()))),
            4 => peer.receive(&a, &title, Clash::Replace, &manifest, &heap, &progress),
            5 => peer.remove(&a, &title).map(drop),
            _ => peer.collect(&a, &progress).map(drop),
        };
        let said = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default();
        assert!(said.chars().count() < 600 && !said.contains(char::is_control), "{said:?}");
        outcome.ok()
    })
}

/// A good answer to each call, and then a refusal and a hostile request.
pub fn peer_replies_samples() -> Vec<Vec<u8>> {
    let reply = |reply: Reply| message(&reply, &[]);
    let working = reply(Reply::Working(Work { done: 1, total: 2, moved: 1 }));
    let scripts = [
        reply(Reply::Found(vec![true, false])),
        message(&Reply::Found(vec![true, false]), &OFFERED),
        reply(Reply::Names(vec![name("a"), name("b")])),
        message(&Reply::Exists(true), &unsealed(&offer().1)),
        [reply(Reply::Wants(hashes()[..1].into())), working.clone(), reply(Reply::Exists(true))]
            .concat(),
        reply(Reply::Exists(false)),
        [working, reply(Reply::Collected { freed_bytes: 1, kept_bytes: 2 })].concat(),
        reply(Reply::failed(&io::ErrorKind::StorageFull.into())),
    ];
    // The last asks for a page that the client has, and has not offered.
    let prying = [vec![4], reply(Reply::Wants(hashes()))].concat();
    (0..).zip(scripts).map(|(call, script)| [vec![call], script].concat()).chain([prying]).collect()
}
