//! Real verbs, from a device to itself. tests/test_tier_rdma.py runs these in the lab, with
//! `RDMA_ADDRESS` set to the device's address.

use super::super::dialer::{exchange, only_wait};
use super::super::verbs::{Protection, Remote, Requester, STALE};
use super::*;

fn rig(pinned_pages: usize) -> Rig {
    let listen = format!("{}:0", std::env::var("RDMA_ADDRESS").unwrap());
    Rig::within(Limits { pinned_pages, ..Limits::default() }, &listen)
}

impl Rig {
    fn rdma(&self) -> Peer {
        Peer::rdma(&self.address.to_string(), self.key("all")).unwrap()
    }

    /// Empties the domain `a`, after which its pages can come only from staged copies.
    fn empty(&self) {
        let a = domain("a");
        for name in self.disk.names(&a).unwrap() {
            self.disk.remove(&a, &name).unwrap();
        }
        self.disk.collect(&a, &Progress::default()).unwrap();
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_expected_template_is_read_without_asking() {
    let (rig, a) = (rig(1000), domain("a"));
    let (manifest, peer) = (rig.store("a", "t", 0..300), rig.rdma());
    rig.store("a", "unexpected", [500]);
    peer.expect(&a, &manifest).unwrap();
    assert_eq!(read(&peer, "a", [7, 500, 501, 7]).unwrap(), [true, true, false, true]);
    rig.empty();

    let before = peer.received_bytes();
    peer.expect(&a, &manifest).unwrap();
    assert_eq!(read(&peer, "a", (1..300).step_by(2)).unwrap(), [true; 150]);
    assert_eq!(peer.received_bytes() - before, 150 * PAGE_SIZE as u64);
    assert!(
        bytes_of(&manifest.parts[&Part::Ram].blob, &Visitor(&peer, &a)).unwrap() == file(0..300)
    );
    assert_eq!(read(&peer, "a", [500]).unwrap(), [false]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_queue_pair_cannot_use_the_key_to_another_domains_memory() {
    let rig = rig(1000);
    let open = |owner: &str, seed| -> (Requester, Remote, Link) {
        let blob = rig.store(owner, "t", [seed]).parts[&Part::Ram].blob;
        let (link, address) = (rig.peer(owner).dialer.dial().unwrap(), rig.address.ip());
        let ask = |call| exchange(&link, Pace::Long, &domain(owner), &call, &[], &mut only_wait);
        let mut requester = Requester::new(&Protection::open(address).unwrap()).unwrap();
        let paired = ask(Call::Pair(requester.endpoint())).unwrap().reply;
        let staged = ask(Call::Stage { blob, hot: Vec::new() }).unwrap().reply;
        let (Reply::Paired(theirs), Reply::Staged(start)) = (paired, staged) else { panic!() };
        requester.connect(&theirs, address).unwrap();
        (requester, start, link)
    };
    let ((mut a, of_a, _link), (mut b, of_b, _other)) = (open("a", 1), open("b", 2));
    let wait = Duration::from_mins(1);
    assert!(a.read(&[of_a], wait).unwrap().as_flattened() == file([1]));
    assert!(b.read(&[of_b], wait).unwrap().as_flattened() == file([2]));
    assert_fails(b.read(&[of_a], wait), STALE, "remote access error");
    assert_fails(a.read(&[of_a.page(1)], wait), STALE, "remote access error");
}

#[test]
#[ignore = "needs an RDMA device"]
fn an_evicted_copy_is_asked_for_and_then_staged_again() {
    let (rig, a) = (rig(24), domain("a"));
    let manifests = [1, 11, 21].map(|at| rig.store("a", &at.to_string(), at..at + 10));
    let peer = rig.rdma();
    manifests.iter().for_each(|manifest| peer.expect(&a, manifest).unwrap());
    assert_eq!(read(&peer, "a", [1, 11, 21]).unwrap(), [true; 3]);
    peer.expect(&a, &manifests[0]).unwrap();
    rig.empty();

    // Two fit, so the second has made way for the first.
    manifests.iter().for_each(|manifest| peer.expect(&a, manifest).unwrap());
    assert_eq!(read(&peer, "a", [1, 11, 21]).unwrap(), [true, false, true]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn of_a_file_too_large_to_stage_the_hot_pages_are() {
    let (rig, a) = (rig(8), domain("a"));
    let (mut manifest, peer) = (rig.store("a", "t", 0..100), rig.rdma());
    manifest.parts.get_mut(&Part::Ram).unwrap().hot.read = [60, 99].into_iter().collect();
    peer.expect(&a, &manifest).unwrap();
    assert_eq!(read(&peer, "a", [50, 60, 99]).unwrap(), [true; 3]);
    rig.empty();
    assert_eq!(read(&peer, "a", [50, 60, 99]).unwrap(), [false, true, true]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_peer_that_starts_again_is_paired_with_again() {
    let (mut rig, a) = (rig(1000), domain("a"));
    let (manifest, peer) = (rig.store("a", "t", 1..9), rig.rdma());
    peer.expect(&a, &manifest).unwrap();
    rig.share = None;
    assert_fails(read(&peer, "a", [1]), ConnectionRefused, "the peer at");
    assert_fails(peer.expect(&a, &manifest), ConnectionRefused, "the peer at");
    rig.serve(Limits::default(), rig.disk.clone());
    peer.expect(&a, &manifest).unwrap();
    rig.empty();
    assert_eq!(read(&peer, "a", 1..9).unwrap(), [true; 8]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn at_an_address_without_rdma_pages_are_asked_for() {
    let rig = Rig::new();
    let (manifest, peer) = (rig.store("a", "t", 1..9), rig.rdma());
    assert_fails(Protection::open(rig.address.ip()), Unsupported, "has the address 127.0.0.1");
    peer.expect(&domain("a"), &manifest).unwrap();
    assert_eq!(read(&peer, "a", 1..9).unwrap(), [true; 8]);
}
