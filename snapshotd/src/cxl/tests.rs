use std::fs::{self, File};
use std::io::ErrorKind::*;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;

use proptest::prelude::*;
use quickmatch_mmtemplate::hash_pages;
use tempfile::TempDir;

use super::head::{GENERATION, HEAD, slot};
use super::*;
use crate::Part;
use crate::testing::{Heap, assert_fails, domain, file, mapped, name, pull, push, seeded};

const DEVICE_BYTES: u64 = 2 * HEAD as u64;

/// Shared memory, with its writer and a reader.
struct Rack {
    _folder: TempDir,
    path: PathBuf,
    writer: Cxl,
    reader: Cxl,
}

impl Rack {
    fn new(is_folder: bool) -> Self {
        let folder = tempfile::tempdir_in("/dev/shm").unwrap();
        let path = if is_folder { folder.path().into() } else { folder.path().join("device") };
        if !is_folder {
            File::create(&path).unwrap().set_len(DEVICE_BYTES).unwrap();
        }
        Self { writer: open(&path, "1"), reader: open(&path, "2"), path, _folder: folder }
    }

    fn both() -> [Self; 2] {
        [true, false].map(Self::new)
    }

    fn collect(&self, owner: &str) -> Collected {
        self.writer.collect(&domain(owner), &Progress::default()).unwrap()
    }

    fn remove(&self, owner: &str, template: &str) {
        assert!(self.writer.remove(&domain(owner), &name(template)).unwrap());
    }

    fn map(&self, owner: &str, template: &str, part: Part) -> io::Result<InPlace> {
        let (owner, template) = (domain(owner), name(template));
        let blob = self.reader.manifest(&owner, &template)?.unwrap().parts[&part].blob;
        self.reader.map(&owner, &template, &blob).map(Option::unwrap)
    }

    fn head(&self) -> PathBuf {
        if self.path.is_dir() { self.path.join("head") } else { self.path.clone() }
    }

    /// The file that has the first segment, and the offset of that.
    fn first_segment(&self) -> (PathBuf, u64) {
        let first = &self.writer.watch.catalog().unwrap().segments[0];
        let file = self.path.join("a.pool").join(first.id.to_string());
        (if self.path.is_dir() { file } else { self.path.clone() }, first.start)
    }
}

fn open(path: &Path, node: &str) -> Cxl {
    Cxl { grace: Duration::ZERO, ..Cxl::open(path, node).unwrap() }
}

fn flip(path: &Path, at: u64, bit: u8) {
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
    file.read_exact_at(&mut byte, at).unwrap();
    file.write_all_at(&[byte[0] ^ 1 << bit], at).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn a_reader_sees_just_what_the_writer_has_kept(
        is_folder: bool,
        steps in prop::collection::vec(
            (0..2usize, 0..3usize, 0..6usize, prop::collection::vec((0..40u32, 1..30u32), 0..9)),
            1..12,
        ),
    ) {
        let (rack, mut kept) = (Rack::new(is_folder), HashMap::new());
        for (owner, template, action, runs) in steps {
            let (owner, template) = (["a", "b"][owner], ["x", "y", "z"][template]);
            if let Some(&part) = [Part::Ram, Part::Runtime, Part::Code, Part::Disk].get(action) {
                let run = |&(first, count): &(u32, u32)| (first..first + count).map(move |it| it * (first % 4).min(1));
                let bytes = file(runs.iter().flat_map(run));
                push(&rack.writer, owner, template, part, &bytes).unwrap();
                kept.insert((owner, template), (part, bytes));
            } else {
                let existed = rack.writer.remove(&domain(owner), &name(template)).unwrap();
                prop_assert_eq!(existed, kept.remove(&(owner, template)).is_some());
                rack.collect(owner);
            }
            for ((owner, template), (part, bytes)) in &kept {
                prop_assert!(pull(&rack.reader, owner, template).unwrap() == *bytes);
                if let Some(budget) = part.mappings().filter(|_| is_folder) {
                    let in_place = rack.map(owner, template, *part).unwrap();
                    prop_assert!(mapped(&in_place) == *bytes && (in_place.is_leased)());
                    prop_assert!(in_place.layout.extents.len() <= budget);
                }
            }
        }
        kept.keys().for_each(|(owner, template)| rack.remove(owner, template));
        prop_assert_eq!(["a", "b"].map(|owner| rack.collect(owner).kept_bytes), [0, 0]);
    }

    #[test]
    fn a_catalog_with_a_right_checksum_and_wrong_contents_harms_no_reader(
        is_folder: bool,
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 40),
    ) {
        let rack = Rack::new(is_folder);
        push(&rack.writer, "a", "t", Part::Ram, &file([1, 0, 2, 3])).unwrap();
        push(&rack.writer, "b", "t", Part::Ram, &file([9])).unwrap();
        let blob = rack.reader.manifest(&domain("a"), &name("t")).unwrap().unwrap().parts[&Part::Ram].blob;
        let sound = postcard::to_allocvec(&*rack.writer.watch.catalog().unwrap()).unwrap();
        let writer = Writer::claim(&rack.writer.space, rack.writer.node, None).unwrap();
        for (at, byte) in changes {
            let mut bytes = sound.clone();
            *at.get_mut(&mut bytes) = byte;
            let Ok(catalog) = postcard::from_bytes(&bytes) else { continue };
            writer.publish(&catalog).unwrap();
            prop_assert!(pull(&rack.reader, "a", "t").ok().is_none_or(|it| it == file([1, 0, 2, 3])));
            if let Ok(Some(in_place)) = rack.reader.map(&domain("a"), &name("t"), &blob) {
                prop_assert_eq!(mapped(&in_place).len(), 4 * PAGE_SIZE);
            }
        }
    }
}

#[test]
fn pages_are_shared_within_a_domain_and_with_the_public_pool_alone() {
    for rack in Rack::both() {
        let moved = |owner, template, part, seeds: std::ops::Range<u32>| {
            push(&rack.writer, owner, template, part, &file(seeds)).unwrap()
        };
        // Each has one page of index.
        assert_eq!(moved("a", "first", Part::Ram, 1..101), 101);
        assert_eq!(moved("a", "same", Part::Ram, 1..101), 0);
        assert_eq!(moved("a", "longer", Part::Ram, 1..111), 11);
        assert_eq!(moved("b", "first", Part::Ram, 1..11), 11);
        assert_eq!(moved("a", "runtime", Part::Runtime, 200..250), 51);
        assert_eq!(moved("b", "runtime", Part::Runtime, 200..250), 0);
        let hashes = hash_pages(file([5, 50, 200, 999]).as_chunks().0);
        assert_eq!(rack.reader.holds(&domain("b"), &hashes).unwrap(), [true, false, true, false]);
        assert_eq!(rack.reader.names(&domain("b")).unwrap(), [name("first"), name("runtime")]);
    }
}

#[test]
fn a_runtime_is_one_extent_that_lies_on_huge_pages_as_in_the_guest() {
    let rack = Rack::new(true);
    for bytes in [file(1..40), file(3..40), file(0..40), file([0, 0, 77, 0, 78, 0])] {
        push(&rack.writer, "a", "t", Part::Runtime, &bytes).unwrap();
        let in_place = rack.map("a", "t", Part::Runtime).unwrap();
        let [extent] = in_place.layout.extents[..] else { panic!("{:?}", in_place.layout) };
        assert!(extent.page == extent.offset && mapped(&in_place) == bytes);
        assert!(in_place.segments[0].write_at(b"x", 0).is_err());
    }
}

#[test]
fn a_device_is_never_given_to_a_guest() {
    let (rack, bytes) = (Rack::new(false), file(1..1200));
    push(&rack.writer, "a", "t", Part::Ram, &bytes).unwrap();
    let blob = Heap::default().add(&bytes);
    assert!(rack.reader.map(&domain("a"), &name("t"), &blob).unwrap().is_none());
    assert!(pull(&rack.reader, "a", "t").unwrap() == bytes);
    assert!(rack.reader.received_bytes() > bytes.len() as u64);
}

#[test]
fn a_lease_ends_while_the_memory_is_still_there() {
    let mut rack = Rack::new(true);
    push(&rack.writer, "a", "t", Part::Ram, &file(1..9)).unwrap();
    let (in_place, (path, _)) = (rack.map("a", "t", Part::Ram).unwrap(), rack.first_segment());
    assert_eq!(rack.collect("a").freed_bytes, 0);
    rack.remove("a", "t");
    assert!((in_place.is_leased)());

    // A writer that gets no further than its wait.
    let waiting = Cxl { grace: Duration::MAX, ..open(&rack.path, "1") };
    std::thread::spawn(move || waiting.collect(&domain("a"), &Progress::default()));
    while (in_place.is_leased)() {
        std::thread::yield_now();
    }
    assert!(path.exists());

    rack.writer = open(&rack.path, "1");
    assert!(rack.collect("a").freed_bytes > 8 * PAGE_SIZE as u64 && !path.exists());
    push(&rack.writer, "a", "t", Part::Ram, &file(1..9)).unwrap();
    assert!(!(in_place.is_leased)());
}

#[test]
fn a_second_writer_is_refused_until_it_takes_over() {
    for Rack { writer, reader, _folder, .. } in Rack::both() {
        let refusal = "only its writer, the node 0000000000000001, can change it";
        assert_eq!(reader.collect(&domain("a"), &Progress::default()).unwrap().kept_bytes, 0);
        push(&writer, "a", "t", Part::Ram, &file([1])).unwrap();
        assert_fails(push(&reader, "a", "u", Part::Ram, &file([2])), PermissionDenied, refusal);
        assert_fails(reader.remove(&domain("a"), &name("t")), PermissionDenied, refusal);
        assert_fails(reader.collect(&domain("a"), &Progress::default()), PermissionDenied, refusal);
        assert_fails(reader.take_over("3"), PermissionDenied, refusal);
        assert_fails(reader.take_over("first"), InvalidInput, "hexadecimal");

        (0..2).for_each(|_| reader.take_over("1").unwrap());
        push(&reader, "a", "u", Part::Ram, &file([2])).unwrap();
        assert_fails(writer.remove(&domain("a"), &name("t")), PermissionDenied, "0000000000000002");
        assert_eq!(writer.names(&domain("a")).unwrap(), [name("t"), name("u")]);
    }
}

#[test]
fn a_full_device_changes_nothing_and_has_room_again_after_a_collection() {
    let (rack, first, second) = (Rack::new(false), file(1..900), file(1000..2200));
    push(&rack.writer, "a", "first", Part::Ram, &first).unwrap();
    let head = fs::read(&rack.path).unwrap()[..HEAD].to_vec();
    assert_fails(push(&rack.writer, "a", "second", Part::Ram, &second), StorageFull, "is full");
    assert!(fs::read(&rack.path).unwrap()[..HEAD] == head);
    assert!(pull(&rack.reader, "a", "first").unwrap() == first);

    rack.remove("a", "first");
    assert!(rack.collect("a").freed_bytes > first.len() as u64);
    push(&rack.writer, "a", "second", Part::Ram, &second).unwrap();
    assert!(pull(&rack.reader, "a", "second").unwrap() == second);
}

#[test]
fn a_push_whose_source_lies_leaves_no_file() {
    let (rack, mut heap) = (Rack::new(true), Heap::default());
    let manifest = heap.template([(Part::Ram, file(1..9)), (Part::State, file([20]))]);
    heap.insert(manifest.parts[&Part::State].blob.root, &[7; PAGE_SIZE]);
    let pushed = rack.writer.receive(
        &domain("a"),
        &name("t"),
        Clash::Replace,
        &manifest,
        &heap,
        &Progress::default(),
    );
    assert_fails(pushed, InvalidData, "does not match its hash");
    assert_eq!(fs::read_dir(rack.path.join("a.pool")).unwrap().count(), 0);
    assert_eq!(rack.reader.names(&domain("a")).unwrap(), []);
}

#[test]
fn what_is_not_ours_is_left_alone() {
    for at in [0, 1080, DEVICE_BYTES - 4096] {
        let rack = Rack::new(false);
        flip(&rack.path, at, 0);
        let before = fs::read(&rack.path).unwrap();
        assert_fails(Cxl::open(&rack.path, "1"), Unsupported, "holds something other");
        assert_fails(push(&rack.writer, "a", "t", Part::Ram, &[1]), Unsupported, "something other");
        assert!(fs::read(&rack.path).unwrap() == before);
    }
    let rack = Rack::new(false);
    push(&rack.writer, "a", "t", Part::Ram, &[1]).unwrap();
    flip(&rack.path, 7, 1);
    assert_fails(Cxl::open(&rack.path, "1"), Unsupported, "in format 3");
    let small = rack.path.with_file_name("small");
    assert_fails(Cxl::open(&small, "1"), NotFound, "small");
    fs::write(&small, "").unwrap();
    assert_fails(Cxl::open(&small, "1"), InvalidInput, "at least 16 MiB");
    assert_fails(Cxl::open(Path::new("/dev/null"), "1"), InvalidInput, "neither a folder");
}

#[test]
fn a_flipped_bit_in_the_head_is_found_and_an_unpublished_catalog_is_not_seen() {
    for rack in Rack::both() {
        push(&rack.writer, "a", "t", Part::Ram, &file(1..4)).unwrap();
        push(&rack.writer, "a", "u", Part::Ram, &file(1..5)).unwrap();
        let writer = Writer::claim(&rack.writer.space, rack.writer.node, None).unwrap();
        writer.stage(&Catalog::default()).unwrap();
        let slot = slot(writer.window.load(GENERATION));
        for at in (GENERATION..GENERATION + 8).chain((slot..slot + 200).step_by(3)) {
            flip(&rack.head(), at as u64, at as u8 % 4);
            assert_fails(open(&rack.path, "2").names(&domain("a")), InvalidData, "is damaged");
            flip(&rack.head(), at as u64, at as u8 % 4);
        }
        assert_eq!(rack.reader.names(&domain("a")).unwrap().len(), 2);
    }
}

#[test]
fn another_push_replaces_a_damaged_segment() {
    // In a page, and in the table.
    for pages in [3, 9] {
        for rack in Rack::both() {
            let (bytes, is_folder) = (file(1..10), rack.path.is_dir());
            push(&rack.writer, "a", "t", Part::Ram, &bytes).unwrap();
            let (path, start) = rack.first_segment();
            flip(&path, start + (pages + u64::from(!is_folder)) * PAGE_SIZE as u64, 0);
            assert_eq!(pull(&rack.reader, "a", "t").unwrap_err().kind(), InvalidData);
            assert!(push(&rack.writer, "a", "t", Part::Ram, &bytes).unwrap() >= 9);
            assert!(pull(&rack.reader, "a", "t").unwrap() == bytes);
            assert!(rack.collect("a").freed_bytes > bytes.len() as u64);
        }
    }
}

#[test]
fn a_segment_that_this_host_cannot_see_yet_is_looked_for_again() {
    let rack = Rack::new(true);
    push(&rack.writer, "a", "t", Part::Ram, &file(1..4)).unwrap();
    let (path, hidden) = (rack.first_segment().0, rack.path.join("hidden"));
    fs::rename(&path, &hidden).unwrap();
    assert_fails(pull(&rack.reader, "a", "t"), InvalidData, "mount it again");
    fs::rename(&hidden, &path).unwrap();
    assert!(pull(&rack.reader, "a", "t").unwrap() == file(1..4));
}

#[test]
fn a_reader_is_never_given_what_has_taken_the_place_of_a_page() {
    let (rack, is_done) = (Rack::new(false), AtomicBool::new(false));
    let (own, other) = (file(1..33), file(101..133));
    let hashes = hash_pages(own.as_chunks().0);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for (owner, bytes) in [("a", &own), ("b", &other)].repeat(40) {
                push(&rack.writer, owner, "t", Part::Ram, bytes).unwrap();
                rack.remove(owner, "t");
                rack.collect(owner);
            }
            is_done.store(true, Relaxed);
        });
        let mut pages = vec![ZERO_PAGE; hashes.len()];
        while !is_done.load(Relaxed) {
            match rack.reader.read(&domain("a"), &hashes, &mut pages) {
                Ok(found) => assert!(!found.contains(&true) || pages.as_flattened() == own),
                Err(error) => assert_eq!(error.kind(), ResourceBusy),
            }
        }
    });
}
