//! A real server and client on loopback, over a real disk.

mod hostile;
mod rdma;
mod relay;

use std::io::ErrorKind::*;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, Barrier, Once};
use std::time::Duration;
use std::{fs, thread};

use quickmatch_mmtemplate::hash_pages;
use tempfile::TempDir;

use self::relay::{Fate, Relay};
use super::link::{Link, Patience};
use super::share::Limits;
use super::*;
use crate::testing::{Heap, Visitor, assert_fails, bytes_of, domain, file, name};
use crate::{Disk, Part};

/// The keys that every server has a grant for, and what follows each in its grant.
const GRANTS: [(&str, &str); 4] =
    [("all", ""), ("a", ",domain=a"), ("b", ",domain=c,domain=b"), ("reader", ",read-only")];

struct Rig {
    share: Option<Share>,
    address: SocketAddr,
    disk: Arc<Disk>,
    folder: TempDir,
}

impl Rig {
    fn new() -> Self {
        Self::within(Limits::default(), "127.0.0.1:0")
    }

    fn within(limits: Limits, listen: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let disk = Arc::new(Disk::open(&folder.path().join("disk")).unwrap());
        let mut rig = Self { share: None, address: listen.parse().unwrap(), disk, folder };
        rig.serve(limits, rig.disk.clone());
        rig
    }

    /// Serves `tier` in place of any other, at the same address.
    fn serve(&mut self, limits: Limits, tier: Arc<dyn Tier>) {
        self.share = None;
        let grant = |(key, rest)| format!("{}{rest}", self.key(key).display()).parse().unwrap();
        let share = Share::within(limits, self.address, GRANTS.map(grant).into(), tier).unwrap();
        (self.address, self.share) = (share.address(), Some(share));
    }

    fn key(&self, name: &str) -> PathBuf {
        let path = self.folder.path().join(name);
        fs::write(&path, format!("{name:-<32}\n")).unwrap();
        path
    }

    fn peer(&self, key: &str) -> Peer {
        self.peer_at(self.address, key)
    }

    fn peer_at(&self, address: SocketAddr, key: &str) -> Peer {
        Peer::tcp(&address.to_string(), self.key(key)).unwrap()
    }

    /// Puts a template straight on the server's disk.
    fn store(&self, owner: &str, title: &str, seeds: impl IntoIterator<Item = u32>) -> Manifest {
        push(&*self.disk, owner, title, seeds).unwrap()
    }
}

fn push(
    tier: &dyn Tier,
    owner: &str,
    title: &str,
    seeds: impl IntoIterator<Item = u32>,
) -> io::Result<Manifest> {
    let mut heap = Heap::default();
    let manifest = heap.template([(Part::Ram, file(seeds))]);
    tier.receive(
        &domain(owner),
        &name(title),
        Clash::Replace,
        &manifest,
        &heap,
        &Progress::default(),
    )?;
    Ok(manifest)
}

fn hashes(seeds: impl IntoIterator<Item = u32>) -> Vec<Hash> {
    hash_pages(file(seeds).as_chunks().0)
}

/// Reads these pages, and checks those that come.
fn read(
    tier: &dyn Tier,
    owner: &str,
    seeds: impl IntoIterator<Item = u32>,
) -> io::Result<Vec<bool>> {
    let hashes = hashes(seeds);
    let mut pages = vec![ZERO_PAGE; hashes.len()];
    let found = tier.read(&domain(owner), &hashes, &mut pages)?;
    let expected = hashes.iter().zip(&found).map(|(hash, &is)| if is { *hash } else { ZERO });
    assert_eq!(hash_pages(&pages), Vec::from_iter(expected));
    Ok(found)
}

fn patience() -> Patience {
    Patience::new(Duration::from_mins(1), Duration::from_mins(1))
}

#[test]
fn a_template_is_pushed_read_removed_and_collected() {
    let (rig, a, title) = (Rig::new(), domain("a"), name("t"));
    let peer = rig.peer("a");
    let manifest = push(&peer, "a", "t", 0..600).unwrap();
    assert_eq!(peer.names(&a).unwrap(), [name("t")]);
    assert_eq!(peer.manifest(&a, &title).unwrap().as_ref(), Some(&manifest));
    assert!(
        bytes_of(&manifest.parts[&Part::Ram].blob, &Visitor(&peer, &a)).unwrap() == file(0..600)
    );
    assert_eq!(read(&peer, "a", [900, 5, 901, 7]).unwrap(), [false, true, false, true]);
    assert_eq!(peer.holds(&a, &hashes([900, 5])).unwrap(), [false, true]);

    assert!(peer.remove(&a, &title).unwrap() && !peer.remove(&a, &title).unwrap());
    assert_eq!(peer.manifest(&a, &title).unwrap(), None);
    assert!(peer.collect(&a, &Progress::default()).unwrap().freed_bytes >= 599 * PAGE_SIZE as u64);
    assert_eq!(read(&peer, "a", [5]).unwrap(), [false]);
}

#[test]
fn a_push_moves_only_what_the_peer_lacks_and_shows_its_progress() {
    let (rig, mut heap, progress) = (Rig::new(), Heap::default(), Progress::default());
    rig.store("a", "old", 1..101);
    let manifest = heap.template([(Part::Ram, file(1..111))]);
    let relay = Relay::plain(rig.address);
    progress.expect(manifest.bytes());
    let peer = rig.peer_at(relay.address, "a");
    peer.receive(&domain("a"), &name("new"), Clash::Replace, &manifest, &heap, &progress).unwrap();
    // Ten pages, and the index.
    assert_eq!(progress.moved_bytes(), 11 * PAGE_SIZE as u64);
    assert_eq!(progress.bytes(), (manifest.bytes(), manifest.bytes()));
    assert!(relay.sent().len() < 13 * PAGE_SIZE);
}

#[test]
fn pages_travel_encrypted_with_little_beside_them_and_every_byte_is_counted() {
    let rig = Rig::new();
    rig.store("a", "t", 1..257);
    let relay = Relay::plain(rig.address);
    let peer = rig.peer_at(relay.address, "a");
    assert_eq!(read(&peer, "a", 1..257).unwrap(), [true; 256]);
    assert_eq!(read(&peer, "a", [1]).unwrap(), [true]);
    let (seen, page) = (relay.answered(), file([1]));
    assert_eq!(peer.received_bytes(), seen.len() as u64);
    assert!(seen.len() < 258 * PAGE_SIZE);
    assert!(!seen.windows(16).any(|bytes| bytes == &page[..16]));
}

#[test]
fn a_message_of_any_length_arrives_whole() {
    let rig = Rig::new();
    let link = rig.peer("a").dialer.dial().unwrap();
    let call = (domain("a"), Call::Holds(Vec::new()));
    let head = postcard::to_allocvec(&call).unwrap().len();
    for len in [65_518, 65_519, 65_520, 2 * 65_519, link::MAX_MESSAGE] {
        link.send(&call, &vec![0; len - head], patience()).unwrap();
        while !matches!(link.receive(patience()).unwrap().0, Reply::Found(_)) {}
    }
    let sent = link.send(&call, &vec![0; link::MAX_MESSAGE], patience());
    assert!(sent.and_then(|()| link.receive::<Reply>(patience())).is_err());
}

#[test]
fn a_key_learns_and_changes_nothing_of_another_domain() {
    let (rig, a, title) = (Rig::new(), domain("a"), name("t"));
    let manifest = rig.store("a", "t", 1..4);
    let peer = rig.peer("b");
    let on_link = |call| peer.ask(&a, call, |_, _| Ok(()));
    for outcome in [
        peer.holds(&a, &hashes([1])).map(drop),
        read(&peer, "a", [1]).map(drop),
        peer.names(&a).map(drop),
        peer.manifest(&a, &title).map(drop),
        push(&peer, "a", "t", [9]).map(drop),
        peer.remove(&a, &title).map(drop),
        peer.collect(&a, &Progress::default()).map(drop),
        on_link(Call::Pair(Default::default())),
        on_link(Call::Stage { blob: manifest.parts[&Part::Ram].blob, hot: Vec::new() }),
    ] {
        assert_fails(outcome, PermissionDenied, "not entitled to the domain a");
    }
    // Nor does it help to know the hashes.
    assert_eq!(read(&peer, "b", 1..4).unwrap(), [false; 3]);
    let copied = peer.receive(
        &domain("b"),
        &title,
        Clash::Replace,
        &manifest,
        &Heap::default(),
        &Progress::default(),
    );
    assert_eq!(copied.unwrap_err().to_string(), io::Error::from(NotFound).to_string());
    assert_eq!(peer.names(&domain("b")).unwrap(), []);
    assert_eq!(rig.peer("all").manifest(&a, &title).unwrap(), Some(manifest));
}

#[test]
fn a_key_that_may_only_read_changes_nothing() {
    let (rig, a) = (Rig::new(), domain("a"));
    rig.store("a", "t", [1]);
    let peer = rig.peer("reader");
    assert_fails(push(&peer, "a", "t", [2]), PermissionDenied, "may only read");
    assert_fails(peer.remove(&a, &name("t")), PermissionDenied, "may only read");
    assert_fails(peer.collect(&a, &Progress::default()), PermissionDenied, "may only read");
    assert_eq!(read(&peer, "a", [1, 2]).unwrap(), [true, false]);
}

#[test]
fn only_a_key_for_every_domain_fills_the_public_pool() {
    let rig = Rig::new();
    for (key, seed, is_public) in [("a", 1, false), ("all", 2, true)] {
        let mut heap = Heap::default();
        let mut manifest = heap.template([(Part::Runtime, file([seed]))]);
        manifest.parts.values_mut().for_each(|entry| entry.public = true);
        let peer = rig.peer(key);
        peer.receive(
            &domain("a"),
            &name(key),
            Clash::Replace,
            &manifest,
            &heap,
            &Progress::default(),
        )
        .unwrap();
        assert_eq!(read(&peer, "a", [seed]).unwrap(), [true]);
        assert_eq!(read(&rig.peer("b"), "b", [seed]).unwrap(), [is_public]);
    }
}

#[test]
fn a_wrong_key_or_setting_is_named() {
    let rig = Rig::new();
    assert_fails(rig.peer("unknown").names(&domain("a")), PermissionDenied, "accept this key");
    for address in ["host", ":1", "host:", "host:0", "host:65536"] {
        assert_fails(Peer::tcp(address, rig.key("a")), InvalidInput, "HOST:PORT");
    }
    let path = rig.folder.path().join("odd");
    assert_fails(Peer::tcp("host:1", &path), NotFound, "odd");
    for content in ["short".into(), " ".repeat(64), "x".repeat(4097)] {
        fs::write(&path, content).unwrap();
        assert_fails(Peer::tcp("host:1", &path), InvalidInput, "32 to 4096 bytes");
    }
    let grant: Grant = rig.key("a").to_str().unwrap().parse().unwrap();
    let start = |grants| Share::start(rig.address, grants, rig.disk.clone());
    assert_fails(start(vec![]), InvalidInput, "at least one grant");
    assert_fails(start(vec![grant.clone(), grant.clone()]), InvalidInput, "the same key");
    assert_fails(start(vec![grant]), AddrInUse, "cannot listen for peers");
}

#[test]
fn a_client_finds_its_peer_again_by_itself() {
    // No other test binds this address, so none can take the port meanwhile.
    let mut rig = Rig::within(Limits::default(), "127.0.0.2:0");
    rig.store("a", "t", [1]);
    let peer = rig.peer("a");
    assert_eq!(read(&peer, "a", [1]).unwrap(), [true]);
    rig.serve(Limits::default(), rig.disk.clone());
    assert_eq!(read(&peer, "a", [1]).unwrap(), [true]);
    rig.share = None;
    assert_fails(read(&peer, "a", [1]), ConnectionRefused, "the peer at 127.0.0.2:");
    rig.serve(Limits::default(), rig.disk.clone());
    assert_eq!(read(&peer, "a", [1]).unwrap(), [true]);
}

#[test]
fn a_peer_that_dies_or_falls_silent_in_a_read_fails_it() {
    let rig = Rig::new();
    rig.store("a", "t", 1..101);
    for (fate, kind, words) in [(Fate::Cut, UnexpectedEof, "hung up"), (Fate::Lose, TimedOut, "2s")]
    {
        let relay = Relay::new(rig.address, move |place| match place.answered {
            Some(100_000) => fate,
            _ => Fate::Pass,
        });
        let peer = rig.peer_at(relay.address, "a");
        assert_fails(read(&peer, "a", 1..101), kind, words);
        assert_eq!(read(&peer, "a", [1]).unwrap(), [true]);
    }
}

#[test]
fn those_who_queue_for_a_silent_peer_fail_with_the_first() {
    let rig = Rig::new();
    let relay = Relay::new(rig.address, |_| Fate::Lose);
    let (peer, callers) = (rig.peer_at(relay.address, "a"), 4 * dialer::POOLED);
    let start = Barrier::new(callers);
    thread::scope(|scope| {
        for _ in 0..callers {
            scope.spawn(|| {
                start.wait();
                assert!(read(&peer, "a", [1]).is_err());
            });
        }
    });
    assert!(relay.connections() < 2 * dialer::POOLED);
}

#[test]
fn a_peer_that_is_only_slow_is_waited_for() {
    let (far, mut near) = (Rig::new(), Rig::new());
    far.store("a", "t", [1]);
    let relay = Relay::new(far.address, |place| match place.answered {
        Some(1000 | 2000 | 3000) => Fate::Delay(dialer::SILENCE / 2),
        _ => Fate::Pass,
    });
    near.address.set_port(0);
    near.serve(Limits::default(), Arc::new(far.peer_at(relay.address, "a")));
    assert_eq!(read(&near.peer("a"), "a", [1]).unwrap(), [true]);
}

#[test]
fn faults_go_on_while_a_push_is_held_up() {
    struct Busy<'a>(Heap, &'a Peer, Once);

    impl Pages for Busy<'_> {
        fn read(&self, hashes: &[Hash], pages: &mut [Page]) -> io::Result<()> {
            let fault = |seed| assert_eq!(read(self.1, "a", [seed]).unwrap(), [true]);
            self.2.call_once(|| {
                thread::scope(|all| (1..65).for_each(|seed| drop(all.spawn(move || fault(seed)))));
            });
            self.0.read(hashes, pages)
        }
    }

    let (rig, mut heap) = (Rig::new(), Heap::default());
    rig.store("a", "t", 1..65);
    let relay = Relay::plain(rig.address);
    let peer = rig.peer_at(relay.address, "a");
    let manifest = heap.template([(Part::Ram, file(100..110))]);
    let source = Busy(heap, &peer, Once::new());
    peer.receive(
        &domain("a"),
        &name("new"),
        Clash::Replace,
        &manifest,
        &source,
        &Progress::default(),
    )
    .unwrap();
    assert!(source.2.is_completed() && relay.connections() <= 1 + dialer::POOLED);
}

#[test]
fn version_1_of_the_protocol_keeps_its_bytes() {
    let (hash, title) = (Hash::from_bytes([7; 32]), || name("t"));
    let calls = [
        Call::Holds(vec![]),
        Call::Read(vec![hash]),
        Call::Names { after: Some(title()) },
        Call::Manifest(title()),
        Call::Receive(title(), Clash::Replace),
        Call::Remove(title()),
        Call::Collect,
        Call::Pair(Default::default()),
        Call::Stage { blob: crate::Blob { bytes: 9, root: hash }, hot: vec![300] },
    ];
    let expected: [&[u8]; _] = [
        b"\x01a\0\0\x01\x01",
        &[7; 32],
        b"\x02\x01\x01t\x03\x01t\x04\x01t\x01\x05\x01t\x06\x07",
        &[0; 22],
        b"\x08\x09\x40",
        &b"07".repeat(32),
        b"\x01\xac\x02",
    ];
    assert_eq!(postcard::to_allocvec(&(domain("a"), calls)).unwrap(), expected.concat());
    let replies = [
        Reply::failed(&io::Error::new(StorageFull, "x")),
        Reply::Working(Work { done: 1, total: 2, moved: 3 }),
        Reply::Wants(vec![]),
        Reply::Found(vec![true, false]),
        Reply::Names(vec![title()]),
        Reply::Exists(true),
        Reply::Collected { freed_bytes: 1, kept_bytes: 2 },
        Reply::Paired(Default::default()),
        Reply::Staged(verbs::Remote::default().page(1)),
    ];
    let expected: [&[u8]; _] = [
        b"\0\x05\x01x\x01\x01\x02\x03\x02\0\x03\x02\x01\0\x04\x01\x01t\x05\x01\x06\x01\x02\x07",
        &[0; 22],
        b"\x08\0\x80\x20",
    ];
    assert_eq!(postcard::to_allocvec(&replies).unwrap(), expected.concat());
}
