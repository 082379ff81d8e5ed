//! Strangers, a network that lies, and peers that hold a key but break the protocol.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::relay::Place;
use super::*;
use crate::Blob;
use crate::testing::seeded;

fn for_some<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let mut runner = TestRunner::new(ProptestConfig { cases, ..seeded() });
    let outcome = runner.run(&strategy, |value| {
        test(value);
        Ok(())
    });
    outcome.unwrap();
}

/// All that the server says to `bytes` before it hangs up.
fn answer_to(rig: &Rig, bytes: &[u8]) -> Vec<u8> {
    let (mut socket, mut answer) = (TcpStream::connect(rig.address).unwrap(), Vec::new());
    socket.write_all(bytes).unwrap();
    // It may end with a reset.
    let _ = socket.read_to_end(&mut answer);
    answer
}

/// Runs `test` on a client whose server answers any call with what `script` sends.
fn against(script: impl Fn(&Link) -> io::Result<()> + Sync, test: impl FnOnce(&Peer)) {
    let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
    let path = folder.path().join("key");
    fs::write(&path, [200; 32]).unwrap();
    let peer = Peer::tcp(&listener.local_addr().unwrap().to_string(), &path).unwrap();
    let key = Key::read(&path).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let socket = listener.accept()?.0.into();
            drop(listener);
            let (link, _) = Link::accept(socket, [&key].into_iter(), patience())?;
            while link.receive::<()>(patience()).is_ok() {
                script(&link)?;
            }
            io::Result::Ok(())
        });
        test(&{ peer });
    });
}

fn some_hashes() -> impl Strategy<Value = Vec<Hash>> {
    let len = prop::sample::select(vec![0, 1, 2, BATCH, BATCH + 1]);
    (len, 0..5u32).prop_map(|(len, seed)| hashes([seed]).repeat(len))
}

fn calls() -> impl Strategy<Value = Call> {
    let stage =
        |(bytes, seed, hot)| Call::Stage { blob: Blob { bytes, root: hashes([seed])[0] }, hot };
    prop_oneof![
        some_hashes().prop_map(Call::Holds),
        some_hashes().prop_map(Call::Read),
        Just(Call::Names { after: None }),
        prop::sample::select(vec![
            Call::Manifest,
            |name| Call::Receive(name, Clash::Refuse),
            Call::Remove
        ])
        .prop_map(|call: fn(Name) -> Call| call(name("t"))),
        Just(Call::Collect),
        (any::<u64>(), 0..5u32, vec(any::<u32>(), 0..3)).prop_map(stage),
    ]
}

fn replies() -> impl Strategy<Value = Reply> {
    prop_oneof![
        (any::<u8>(), "[a\\x1b\\n]{0,900}").prop_map(|(kind, why)| Reply::Failed { kind, why }),
        any::<[u64; 3]>().prop_map(|[done, total, moved]| Reply::Working(Work {
            done,
            total,
            moved
        })),
        some_hashes().prop_map(Reply::Wants),
        vec(any::<bool>(), 0..4).prop_map(Reply::Found),
        vec("[ab]", 0..4).prop_map(|all| Reply::Names(all.iter().map(|it| name(it)).collect())),
        any::<bool>().prop_map(Reply::Exists),
        Just(Reply::Staged(Default::default())),
    ]
}

#[test]
fn one_bit_flipped_anywhere_fails_the_call() {
    let rig = Rig::new();
    rig.store("a", "t", [1]);
    let plain = Relay::plain(rig.address);
    read(&rig.peer_at(plain.address, "a"), "a", [1]).unwrap();
    // A longer record would only be waited for.
    let is_length = |at| matches!(at, 56 | 57 | 74 | 75);
    let places = (0..plain.sent().len()).prop_filter("a length", move |&at| !is_length(at));
    for_some(64, (places, any::<bool>(), 0..8u8), |(at, is_sent, bit)| {
        let relay = Relay::new(rig.address, move |Place { sent, answered }| {
            if Some(at) == if is_sent { sent } else { answered } {
                Fate::Flip(bit)
            } else {
                Fate::Pass
            }
        });
        assert!(read(&rig.peer_at(relay.address, "a"), "a", [1]).is_err());
    });
}

#[test]
fn a_recorded_call_cannot_be_played_again() {
    let rig = Rig::new();
    let relay = Relay::plain(rig.address);
    rig.store("a", "t", [1]);
    assert!(rig.peer_at(relay.address, "a").remove(&domain("a"), &name("t")).unwrap());
    rig.store("a", "t", [1]);
    // Its greeting and its half of the handshake, at most.
    assert!(answer_to(&rig, &relay.sent()).len() <= 56);
    assert_eq!(rig.disk.names(&domain("a")).unwrap(), [name("t")]);
}

#[test]
fn a_server_must_prove_the_key_and_speak_this_version() {
    let rig = Rig::new();
    let relay = Relay::plain(rig.address);
    rig.peer_at(relay.address, "a").names(&domain("a")).unwrap();
    for (answer, kind, words) in [
        (&relay.answered()[..], PermissionDenied, "does not know this key"),
        (b"QMPEER\0\x02", Unsupported, "version 2"),
        (b"HTTP/1.1 400 Bad Request", InvalidData, "does not speak"),
    ] {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = rig.peer_at(listener.local_addr().unwrap(), "a");
        thread::scope(|scope| {
            scope.spawn(|| assert_fails(peer.names(&domain("a")), kind, words));
            let (mut socket, _) = listener.accept().unwrap();
            socket.read_exact(&mut [0; 56]).and_then(|()| socket.write_all(answer)).unwrap();
        });
    }
    assert_eq!(answer_to(&rig, b"QMPEER\0\x02"), link::GREETING);
}

#[test]
fn strangers_who_say_nothing_are_sent_away_and_keep_nobody_out() {
    let rig = Rig::new();
    let connect = |_| TcpStream::connect(rig.address).unwrap();
    let mut strangers = Vec::from_iter((0..admission::MAX_STRANGERS).map(connect));
    assert_eq!(rig.peer("a").names(&domain("a")).unwrap(), []);
    assert!(!link::is_open(&strangers[0]));
    assert!(strangers.iter_mut().all(|stranger| stranger.read(&mut [0]).unwrap() == 0));
}

#[test]
fn one_key_at_its_limit_of_connections_leaves_room_for_another() {
    let rig = Rig::within(Limits { connections: 2, ..Limits::default() }, "127.0.0.1:0");
    let peers = [rig.peer("a"), rig.peer("a"), rig.peer("a")];
    assert!(peers[..2].iter().all(|peer| peer.names(&domain("a")).is_ok()));
    assert_fails(peers[2].names(&domain("a")), ResourceBusy, "its limit of 2 connections");
    assert_eq!(rig.peer("all").names(&domain("a")).unwrap(), []);
}

#[test]
fn a_call_to_stage_may_name_the_largest_working_set_and_no_more() {
    let (rig, a) = (Rig::new(), domain("a"));
    let (peer, blob) = (rig.peer("a"), rig.store("a", "t", [1]).parts[&Part::Ram].blob);
    let stage = |pages| peer.ask(&a, Call::Stage { blob, hot: vec![0; pages] }, |_, _| Ok(()));
    assert_fails(stage(Manifest::MAX_FUNCTION_HOT_PAGES), Other, "there is no queue pair");
    assert_fails(stage(Manifest::MAX_FUNCTION_HOT_PAGES + 1), Other, "at most 65536 pages");
}

#[test]
fn a_pushed_page_that_is_not_what_it_is_called_is_refused() {
    let (rig, mut heap) = (Rig::new(), Heap::default());
    let manifest = heap.template([(Part::Ram, file(1..4))]);
    heap.insert(hashes([2])[0], &[9; PAGE_SIZE]);
    let peer = rig.peer("a");
    let pushed = peer.receive(
        &domain("a"),
        &name("t"),
        Clash::Replace,
        &manifest,
        &heap,
        &Progress::default(),
    );
    assert_fails(pushed, InvalidData, "does not match its hash");
    assert_eq!(peer.names(&domain("a")).unwrap(), []);
    assert_eq!(read(&peer, "a", [2]).unwrap(), [false]);
}

#[test]
fn no_message_from_a_client_harms_the_server_or_reaches_another_domain() {
    let rig = Rig::new();
    let manifest = rig.store("a", "t", 1..5);
    let (peer, body) = (rig.peer("b"), manifest.encode().unwrap());
    let damage = vec((any::<prop::sample::Index>(), any::<u8>()), 0..3);
    for_some(256, (calls(), "[ab]", any::<bool>(), damage), |(call, owner, has_body, damage)| {
        let mut bytes = postcard::to_allocvec(&(domain(&owner), call)).unwrap();
        bytes.extend(if has_body { &body[..] } else { &[] });
        damage.into_iter().for_each(|(at, byte)| *at.get_mut(&mut bytes) = byte);
        let link = peer.dialer.dial().unwrap();
        link.send(&(), &bytes, patience()).unwrap();
        while let Ok((reply, body)) = link.receive(patience()) {
            assert!(body.is_empty());
            match reply {
                Reply::Working(_) => continue,
                Reply::Wants(_) => link.send(&(), &bytes, patience()).unwrap(),
                Reply::Found(found) => return assert!(!found.contains(&true)),
                Reply::Names(names) => return assert_eq!(names, []),
                Reply::Exists(exists) => return assert!(!exists),
                _ => return,
            }
        }
    });
    assert_eq!(rig.peer("a").manifest(&domain("a"), &name("t")).unwrap(), Some(manifest));
    // A panic on any connection ends the server's own thread with one.
    assert!({ rig }.share.take().unwrap().stop());
}

#[test]
fn no_reply_from_a_server_harms_the_client() {
    let (a, title, mut heap) = (domain("a"), name("t"), Heap::default());
    let manifest = heap.template([(Part::Ram, file(1..3))]);
    let lengths = prop::sample::select(vec![0, 1, PAGE_SIZE, 2 * PAGE_SIZE]);
    for_some(256, (vec((replies(), lengths), 1..4), 0..7), |(script, call)| {
        let script = |link: &Link| {
            script.iter().try_for_each(|(it, len)| link.send(it, &vec![1; *len], patience()))?;
            link.send(&Reply::Exists(false), &[], patience())
        };
        against(script, |peer| {
            let (progress, two) = (Progress::default(), hashes(1..3));
            let outcome = match call {
                0 => peer.holds(&a, &two).map(|found| assert_eq!(found.len(), 2)),
                1 => peer.read(&a, &two, &mut [ZERO_PAGE; 2]).map(|it| assert_eq!(it.len(), 2)),
                2 => peer.names(&a).map(|names| assert!(names.is_sorted_by(|a, b| a < b))),
                3 => peer.manifest(&a, &title).map(|manifest| assert_eq!(manifest, None)),
                4 => peer.receive(&a, &title, Clash::Replace, &manifest, &heap, &progress),
                5 => peer.remove(&a, &title).map(drop),
                _ => peer.collect(&a, &progress).map(drop),
            };
            let said = outcome.err().map(|error| error.to_string()).unwrap_or_default();
            assert!(said.len() < 600 && !said.contains(char::is_control), "{said}");
        });
    });
}

#[test]
fn a_server_cannot_draw_out_a_push_or_a_listing_for_ever() {
    let wants = |link: &Link| link.send(&Reply::Wants(hashes([1])), &[], patience());
    against(wants, |peer| assert_fails(push(peer, "a", "t", [1]), InvalidData, "breaks the"));

    let pages = parking_lot::Mutex::new(0..);
    let names = |link: &Link| {
        let page = pages.lock().next().unwrap();
        let names = (0..message::NAMES).map(|at| name(&format!("{page:03}{at:04}")));
        link.send(&Reply::Names(names.collect()), &[], patience())
    };
    against(names, |peer| assert_fails(peer.names(&domain("a")), Other, "over 262144 templates"));
}
