mod memory;
mod wire;

use std::io::ErrorKind::*;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use proptest::prelude::*;
use quickmatch_mmtemplate::{PAGE_SIZE, ZERO_PAGE, hash_pages};

use self::memory::{Memory, Store};
use super::lock::TERM;
use super::pack::{Label, Pack};
use super::*;
use crate::Part;
use crate::testing::{Heap, Visitor, assert_fails, domain, file, name, pull, push, seeded};

#[derive(Clone, Default)]
struct Cloud(Arc<Mutex<Store>>);

impl Cloud {
    fn node(&self, id: &str) -> S3 {
        S3::new(Memory(self.0.clone(), Box::new(|| Ok(()))), id).unwrap()
    }

    /// A node that calls `hook` before each request, with how many it has made.
    fn hooked(
        &self,
        id: &str,
        hook: impl Fn(usize) -> io::Result<()> + Send + Sync + 'static,
    ) -> S3 {
        let count = AtomicUsize::new(0);
        S3::new(Memory(self.0.clone(), Box::new(move || hook(count.fetch_add(1, SeqCst)))), id)
            .unwrap()
    }

    fn fork(&self) -> Self {
        Self(Arc::new(self.0.lock().clone().into()))
    }

    fn keys(&self, folder: &str) -> Vec<String> {
        self.0.lock().objects.keys().filter(|key| key.starts_with(folder)).cloned().collect()
    }

    fn edit(&self, key: &str, change: impl FnOnce(&mut Vec<u8>)) {
        change(&mut self.0.lock().objects.get_mut(key).unwrap().0);
    }

    /// One whose only pack is half garbage. The template `kept` has the pages 1 to 20.
    fn littered() -> Self {
        let cloud = Self::default();
        let node = cloud.node("first");
        push(&node, "a", "old", Part::Ram, &file(1..41)).unwrap();
        push(&node, "a", "kept", Part::Ram, &file(1..21)).unwrap();
        assert!(node.remove(&domain("a"), &name("old")).unwrap());
        cloud
    }
}

fn collect(node: &S3, owner: &str) -> io::Result<Collected> {
    node.collect(&domain(owner), &Progress::default())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn each_node_sees_just_what_either_has_kept(
        steps in prop::collection::vec(
            (0..2usize, 0..2usize, 0..2usize, 0..4usize, 0..60u32, 0..60u32),
            1..14,
        ),
    ) {
        let (cloud, mut kept) = (Cloud::default(), HashMap::new());
        let nodes = ["first", "second"].map(|id| cloud.node(id));
        for (node, owner, template, action, first, count) in steps {
            let (node, owner, template) = (&nodes[node], ["a", "b"][owner], ["x", "y:1"][template]);
            if let Some(&part) = [Part::Ram, Part::Runtime].get(action) {
                let bytes = file((first..first + count).map(|seed| seed % 70));
                push(node, owner, template, part, &bytes).unwrap();
                kept.insert((owner, template), bytes);
            } else {
                let existed = node.remove(&domain(owner), &name(template)).unwrap();
                prop_assert_eq!(existed, kept.remove(&(owner, template)).is_some());
                collect(node, owner).unwrap();
            }
            for ((owner, template), bytes) in &kept {
                for node in [&nodes[0], &nodes[1], &cloud.node("new")] {
                    prop_assert!(pull(node, owner, template).unwrap() == *bytes);
                }
            }
        }
        for (owner, template) in kept.keys() {
            nodes[0].remove(&domain(owner), &name(template)).unwrap();
        }
        prop_assert_eq!(["a", "b"].map(|it| collect(&nodes[1], it).unwrap().kept_bytes), [0, 0]);
        prop_assert_eq!(cloud.keys(""), [""; 0]);
    }

    #[test]
    fn a_table_with_a_right_checksum_and_wrong_contents_gives_no_wrong_page(
        changes in prop::collection::vec((0..40usize, any::<u8>()), 30),
    ) {
        let pages = file(1..21);
        let (pages, hashes) = (pages.as_chunks().0, hash_pages(pages.as_chunks().0));
        let (pack, sound) = Pack::build("", &hashes, pages).unwrap();
        let len = Label::parse(&pack.key).unwrap().table_len();
        for (at, byte) in changes {
            let mut bytes = sound.clone();
            bytes[at] = byte;
            let label = Label::parse(&format!("{}-20", blake3::hash(&bytes[..len]))).unwrap();
            let Ok(pack) = Pack::parse(String::new(), label, &bytes[..len]) else { continue };
            for (frame, right) in pages.chunks(16).enumerate() {
                prop_assert!(pack.unpack(frame, 0, &bytes).ok().is_none_or(|it| it == right));
            }
        }
    }
}

#[test]
fn pages_are_stored_once_under_their_own_domain_or_the_public_pool() {
    let cloud = Cloud::default();
    let moved = |owner, part, seeds: std::ops::Range<u32>| {
        push(&cloud.node("any"), owner, "t", part, &file(seeds.clone().chain(seeds))).unwrap()
    };
    // Each has one page of index.
    assert_eq!([moved("a", Part::Ram, 1..51), moved("a", Part::Ram, 1..61)], [51, 11]);
    assert_eq!(moved("b", Part::Ram, 1..11), 11);
    assert_eq!([moved("c", Part::Runtime, 70..90), moved("d", Part::Runtime, 70..90)], [21, 0]);
    let packs = ["a", "b", "c", "_public"].map(|it| cloud.keys(&format!("{it}/packs/")).len());
    assert_eq!(packs, [2, 1, 0, 1]);
    let hashes = hash_pages(file([5, 50, 70, 999]).as_chunks().0);
    let (node, b) = (cloud.node("any"), domain("b"));
    assert_eq!(node.holds(&b, &hashes).unwrap(), [true, false, true, false]);
    assert_eq!(node.read(&b, &hashes, &mut [ZERO_PAGE; 4]).unwrap(), [true, false, true, false]);
}

#[test]
fn scattered_hot_pages_come_in_one_short_request() {
    let (cloud, mut heap, a) = (Cloud::default(), Heap::default(), domain("a"));
    let (node, hot) = (cloud.node("any"), (0..2500).step_by(50));
    let mut manifest = heap.template([(Part::Ram, file(1..2501))]);
    manifest.parts.get_mut(&Part::Ram).unwrap().hot.read = hot.clone().collect();
    node.receive(&a, &name("t"), Clash::Replace, &manifest, &heap, &Progress::default()).unwrap();
    assert_eq!(cloud.keys("a/packs/").len(), 2);

    let hashes = hash_pages(file(hot.map(|page| page + 1)).as_chunks().0);
    (0..2).for_each(|_| Visitor(&node, &a).read(&hashes, &mut [ZERO_PAGE; 50]).unwrap());
    assert_eq!(cloud.0.lock().reads.len(), 1);
    assert!(node.received_bytes() < 65 * PAGE_SIZE as u64);
    assert!(pull(&cloud.node("new"), "a", "t").unwrap() == file(1..2501));
}

#[test]
fn a_node_that_dies_at_any_request_loses_nothing_and_is_cleared_up_after() {
    let littered = Cloud::littered();
    for last in 0.. {
        let cloud = littered.fork();
        let dying =
            cloud.hooked("first", move |at| if at < last { Ok(()) } else { Err(Other.into()) });
        let collected = collect(&dying, "a");
        let pushed = push(&dying, "a", "new", Part::Ram, &file(15..30));

        let node = cloud.node("first");
        collect(&node, "a").unwrap();
        assert!(pull(&node, "a", "kept").unwrap() == file(1..21));
        assert!(pull(&node, "a", "new").ok() == pushed.is_ok().then(|| file(15..30)));
        assert_eq!(cloud.keys("_locks/"), [""; 0]);
        if pushed.is_ok() {
            assert!(last > 15 && collected.unwrap().freed_bytes > 20 * PAGE_SIZE as u64);
            break;
        }
    }
}

#[test]
fn a_collection_at_any_point_of_a_push_or_a_pull_takes_nothing_from_it() {
    let (littered, refusals) = (Cloud::littered(), Arc::new(AtomicUsize::new(0)));
    for point in 0..11 {
        let interrupted = || {
            let (cloud, refusals) = (littered.fork(), refusals.clone());
            let other = cloud.node("second");
            let hook = move |at| {
                if at == point && collect(&other, "a").is_err_and(|it| it.kind() == ResourceBusy) {
                    refusals.fetch_add(1, SeqCst);
                }
                Ok(())
            };
            (cloud.hooked("first", hook), cloud)
        };
        assert!(pull(&interrupted().0, "a", "kept").unwrap() == file(1..21));
        // It counts on pages that are garbage until its manifest is written.
        let (node, cloud) = interrupted();
        push(&node, "a", "new", Part::Ram, &file(25..45)).unwrap();
        assert!(pull(&cloud.node("new"), "a", "new").unwrap() == file(25..45));
    }
    // Before every request of the push but its first.
    assert_eq!(refusals.load(SeqCst), 8);
}

#[test]
fn pushes_share_and_a_dead_nodes_lock_lapses_by_the_stores_clock() {
    let cloud = Cloud::default();
    let node = cloud.node("first");
    let pushed = || push(&node, "a", "t", Part::Ram, &file([1]));
    node.bucket.put("_locks/push.0.second", &[]).unwrap();
    pushed().unwrap();
    assert_fails(collect(&node, "a"), ResourceBusy, "\"second\" has locked it to push");
    node.bucket.put("_locks/collect.0.third", &[]).unwrap();
    cloud.0.lock().now += TERM;
    assert_fails(pushed(), ResourceBusy, "lapses in 1 seconds");
    cloud.0.lock().now += Duration::from_secs(1);
    pushed().unwrap();
    assert_eq!(cloud.keys("_locks/"), [""; 0]);
}

#[test]
fn a_lock_that_may_have_lapsed_is_never_used_again() {
    let cloud = Cloud::littered();
    let (node, packs) = (cloud.node("first"), cloud.keys("a/packs/"));
    let outcome = Lock::hold(&*node.bucket, &node.node, Purpose::Collect, |lock| {
        lock.renew()?;
        *lock.renewed.lock() -= TERM;
        assert!(lock.renew().is_err());
        collect::collect(&node, lock, &domain("a"), &Progress::default())
    });
    assert_fails(outcome, TimedOut, "could not be renewed");
    assert!(packs.iter().all(|key| cloud.keys(key).len() == 1));
}

#[test]
fn damage_is_named_and_stops_a_collection_until_a_push_repairs_it() {
    let flip_table = |bytes: &mut Vec<u8>| bytes[40] ^= 1;
    for change in [flip_table, |bytes: &mut Vec<u8>| bytes.truncate(5000)] {
        let cloud = Cloud::default();
        push(&cloud.node("first"), "a", "t", Part::Ram, &file(1..9)).unwrap();
        let (key, node) = (cloud.keys("a/packs/").remove(0), cloud.node("second"));
        cloud.edit(&key, change);
        assert_fails(collect(&node, "a"), InvalidData, "the template t is unreadable");
        assert_eq!(push(&node, "a", "t", Part::Ram, &file(1..9)).unwrap(), 9);
        assert!(collect(&node, "a").unwrap().freed_bytes >= 5000 && cloud.keys(&key).is_empty());

        let key = cloud.keys("a/packs/").remove(0);
        cloud.edit(&key, |bytes| bytes[9000] ^= 1);
        assert_fails(pull(&cloud.node("new"), "a", "t"), InvalidData, &key);
        cloud.edit(&key, |bytes| bytes[7] = 2);
        assert_fails(collect(&cloud.node("new"), "a"), Unsupported, "in format 2");
    }
}

#[test]
fn the_public_pool_is_left_alone_while_any_domain_has_a_damaged_manifest() {
    let cloud = Cloud::default();
    let node = cloud.node("first");
    push(&node, "b", "t", Part::Runtime, &file(1..9)).unwrap();
    cloud.edit("b/templates/t", Vec::clear);
    assert_eq!(collect(&node, "a").unwrap().freed_bytes, 0);
    assert!(node.remove(&domain("b"), &name("t")).unwrap());
    assert_eq!(collect(&node, "a").unwrap().kept_bytes, 0);
}

#[test]
fn the_stored_sample_of_a_bucket_opens() {
    let cloud = Cloud::default();
    let node = cloud.node("any");
    for (key, bytes) in crate::fixtures::files("s3") {
        node.bucket.put(key.to_str().unwrap(), &bytes).unwrap();
    }
    // It also has the lock of a node that died in a push.
    assert_fails(collect(&node, "a"), ResourceBusy, "\"00000000000000a1\" has locked it to push");
    cloud.0.lock().now += 2 * TERM;
    assert_eq!(node.names(&domain("a")).unwrap(), [name("whole")]);
    crate::fixtures::assert_is_whole(&node);
}
