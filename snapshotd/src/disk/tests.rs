use std::collections::HashSet;
use std::fs::File;
use std::io::BufReader;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use quickmatch_mmtemplate::PAGE_SIZE;
use tempfile::TempDir;

use super::*;
use crate::Part;
use crate::testing::{Heap, bytes_of, domain, file, name, seeded};

const PAGE: u64 = PAGE_SIZE as u64;

struct Rig {
    disk: Disk,
    folder: TempDir,
    progress: Progress,
}

impl Rig {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { disk: Disk::open(folder.path()).unwrap(), folder, progress: Progress::default() }
    }

    fn reopen(&mut self) {
        self.disk = Disk::open(self.folder.path()).unwrap();
    }

    fn begin(&self, ram: &[u8]) -> (Draft<'_>, Manifest) {
        let mut draft = self.disk.draft(&domain("a"), &self.progress).unwrap();
        // So that some pages straddle two buffers.
        let blob = draft.add(BufReader::with_capacity(50_000, ram)).unwrap();
        (draft, Manifest { parts: [(Part::Ram, blob.into())].into(), ..Manifest::default() })
    }

    fn put(&self, called: &str, ram: &[u8]) -> Arc<Template> {
        let (draft, manifest) = self.begin(ram);
        draft.publish(&name(called), manifest, Clash::Replace).unwrap()
    }

    fn ram(&self, template: &Template) -> io::Result<Vec<u8>> {
        bytes_of(&template.manifest().parts[&Part::Ram].blob, &Local(&self.disk, template.domain()))
    }

    fn get(&self, called: &str) -> io::Result<Vec<u8>> {
        self.ram(&self.disk.find(&domain("a"), &name(called)).unwrap().unwrap())
    }

    fn remove(&self, called: &str) -> bool {
        self.disk.remove(&domain("a"), &name(called)).unwrap()
    }

    fn collect(&self) -> io::Result<Collected> {
        self.disk.collect(&domain("a"), &self.progress)
    }

    fn flip(&self, extension: &str, offset: u64) {
        let mut all = files::entries(&self.folder.path().join("pools/a")).unwrap().into_iter();
        let path = all.find(|path| path.extension().unwrap() == extension).unwrap();
        let (file, mut byte) = (File::options().read(true).write(true).open(path).unwrap(), [0]);
        file.read_exact_at(&mut byte, offset).unwrap();
        file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
    }
}

#[derive(Clone, Debug)]
enum Step {
    Put(u8, Vec<u32>),
    Abandon(Vec<u32>),
    Remove(u8),
    Collect,
    Reopen,
}

fn step() -> impl Strategy<Value = Step> {
    let seeds = || prop::collection::vec(0..24u32, 0..12);
    prop_oneof![
        3 => (0..3u8, seeds()).prop_map(|(name, seeds)| Step::Put(name, seeds)),
        1 => seeds().prop_map(Step::Abandon),
        2 => (0..3u8).prop_map(Step::Remove),
        2 => Just(Step::Collect),
        1 => Just(Step::Reopen),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, ..seeded() })]

    #[test]
    fn it_is_a_map_that_holds_each_page_once(steps in prop::collection::vec(step(), 1..14)) {
        let (mut rig, mut model) = (Rig::new(), BTreeMap::new());
        for step in steps {
            match step {
                Step::Put(name, seeds) => {
                    rig.put(&name.to_string(), &file(seeds.clone()));
                    model.insert(name, seeds);
                }
                Step::Abandon(seeds) => drop(rig.begin(&file(seeds))),
                Step::Remove(it) => prop_assert_eq!(rig.remove(&it.to_string()), model.remove(&it).is_some()),
                Step::Collect => {
                    let distinct = HashSet::<&u32>::from_iter(model.values().flatten());
                    let needed = (distinct.len() + model.len()) as u64 * PAGE;
                    prop_assert!(rig.collect().unwrap().kept_bytes * 9 <= needed * 10);
                }
                Step::Reopen => rig.reopen(),
            }
            prop_assert_eq!(rig.disk.list(&domain("a")).len(), model.len());
            for (name, seeds) in &model {
                prop_assert!(rig.get(&name.to_string()).unwrap() == file(seeds.clone()));
            }
            prop_assert!(files::entries(&rig.disk.scratch).unwrap().is_empty());
        }
    }
}

#[test]
fn a_sparse_file_is_the_same_blob_as_its_bytes() {
    let (rig, sparse) = (Rig::new(), tempfile::tempfile().unwrap());
    let mut bytes = vec![0; 700 * PAGE_SIZE + 5];
    sparse.set_len(bytes.len() as u64).unwrap();
    for at in [5000, 300 * PAGE_SIZE - 1, bytes.len() - 2] {
        bytes[at..][..2].fill(7);
        sparse.write_all_at(&[7; 2], at as u64).unwrap();
    }
    let (mut draft, manifest) = rig.begin(&bytes);
    assert_eq!(draft.add_file(&sparse).unwrap(), manifest.parts[&Part::Ram].blob);
    assert!(rig.ram(&draft.finish(manifest).unwrap()).unwrap() == bytes);
}

#[test]
fn a_collection_spares_what_a_vm_holds_and_what_a_draft_counts_on() {
    let rig = Rig::new();
    let running = rig.put("running", &file(1..10));
    rig.put("old", &file(10..20));
    assert!(rig.remove("running") && rig.remove("old"));
    let (draft, manifest) = rig.begin(&file(15..25));
    assert_eq!(rig.collect().unwrap().freed_bytes, 0);
    draft.publish(&name("new"), manifest, Clash::Refuse).unwrap();
    assert_eq!(rig.collect().unwrap(), Collected { freed_bytes: 6 * PAGE, kept_bytes: 21 * PAGE });
    assert!(rig.ram(&running).unwrap() == file(1..10) && rig.get("new").unwrap() == file(15..25));
    drop(running);
    assert_eq!(rig.collect().unwrap().kept_bytes, 11 * PAGE);
}

#[test]
fn writers_and_collections_at_once_lose_nothing() {
    let rig = &Rig::new();
    std::thread::scope(|scope| {
        let writers = ["x", "y"].map(|called| {
            scope.spawn(move || {
                for round in 0..40 {
                    let ram = file((1..20).map(|page| (round * 7 + page) % 45));
                    rig.put(called, &ram);
                    assert!(rig.get(called).unwrap() == ram);
                    assert!(round % 2 == 0 || rig.remove(called));
                }
            })
        });
        while !writers.iter().all(|writer| writer.is_finished()) {
            rig.collect().unwrap();
        }
    });
}

#[test]
fn a_domain_reads_its_own_pages_and_the_public_ones() {
    let (rig, mut heap) = (Rig::new(), Heap::default());
    let mut manifest = heap.template([(Part::Ram, file(1..5)), (Part::Runtime, file(5..9))]);
    manifest.parts.get_mut(&Part::Runtime).unwrap().public = true;
    rig.disk
        .receive(&domain("b"), &name("t"), Clash::Replace, &manifest, &heap, &rig.progress)
        .unwrap();
    let roots = Vec::from_iter(manifest.parts.values().map(|entry| entry.blob.root));
    assert_eq!(rig.collect().unwrap().freed_bytes, 0);
    assert_eq!(rig.disk.holds(&domain("a"), &roots).unwrap(), [false, true]);
    assert_eq!(rig.disk.holds(&domain("b"), &roots).unwrap(), [true, true]);
}

#[test]
fn a_damaged_page_is_never_given_and_is_stored_again_by_the_next_to_have_it() {
    let rig = Rig::new();
    rig.put("first", &file(1..9));
    rig.flip("pages", 3 * PAGE);
    assert!(rig.get("first").is_err());
    // No read has come upon this one.
    rig.flip("pages", 5 * PAGE);
    rig.put("second", &file(1..9));
    rig.collect().unwrap();
    assert!(rig.get("first").unwrap() == file(1..9));
}

#[test]
fn a_page_that_once_failed_to_read_is_not_taken_for_garbage() {
    let rig = Rig::new();
    rig.put("t", &file(1..9));
    rig.flip("pages", 3 * PAGE);
    assert!(rig.get("t").is_err());
    rig.flip("pages", 3 * PAGE);
    assert!(rig.collect().unwrap_err().to_string().starts_with("the template t is damaged"));
    rig.disk.check(&domain("a"), &rig.progress).unwrap();
    assert!(rig.get("t").unwrap() == file(1..9));
}

#[test]
fn a_page_that_was_listed_wrongly_is_found_once_a_read_has_come_upon_it() {
    let mut rig = Rig::new();
    rig.put("t", &file(1..9));
    rig.flip("pages", 3 * PAGE);
    rig.disk.check(&domain("a"), &rig.progress).unwrap();
    rig.flip("pages", 3 * PAGE);
    rig.reopen();
    let mut flipped = file([4]);
    flipped[0] ^= 1;
    let listed = [blake3::hash(&flipped)];
    assert_eq!(rig.disk.holds(&domain("a"), &listed).unwrap(), [true]);
    assert_eq!(rig.disk.read(&domain("a"), &listed, &mut [[0; PAGE_SIZE]]).unwrap(), [false]);
    assert!(rig.get("t").unwrap() == file(1..9));
}

#[test]
fn to_ask_about_a_domain_makes_no_pool_for_it() {
    let rig = Rig::new();
    assert_eq!(rig.disk.holds(&domain("b"), &[blake3::hash(b"")]).unwrap(), [false]);
    assert!(!rig.folder.path().join("pools/b").exists());
}

#[test]
fn a_damaged_list_loses_nothing() {
    let mut rig = Rig::new();
    rig.put("t", &file(1..9));
    rig.flip("hashes", 50);
    assert_eq!(rig.disk.check(&domain("a"), &rig.progress).unwrap(), 1);
    assert!(rig.get("t").unwrap() == file(1..9));
    rig.flip("hashes", 90);
    rig.reopen();
    assert!(rig.get("t").unwrap() == file(1..9));
}

#[test]
fn nothing_is_freed_while_a_template_cannot_say_what_it_needs() {
    let mut rig = Rig::new();
    rig.put("t", &file(1..9));
    rig.flip("pages", 8 * PAGE);
    assert!(rig.collect().unwrap_err().to_string().starts_with("the template t is damaged"));
    fs::write(rig.folder.path().join("templates/a/t"), "").unwrap();
    rig.reopen();
    assert!(rig.collect().unwrap_err().to_string().starts_with("the template t is unusable"));
    assert!(rig.remove("t"));
    assert_eq!(rig.collect().unwrap().kept_bytes, 0);
}

/// Written out by hand, so that no change to the code can change it.
#[test]
fn a_folder_of_format_1_opens() {
    let folder = tempfile::tempdir().unwrap();
    let write = |path: &str, bytes: &[u8]| {
        fs::create_dir_all(folder.path().join(path).parent().unwrap()).unwrap();
        fs::write(folder.path().join(path), bytes).unwrap();
    };
    let (data, mut index) = ([7; PAGE_SIZE], [0; PAGE_SIZE]);
    index[32..64].copy_from_slice(blake3::hash(&data).as_bytes());
    let json = format!(
        r#"{{"format":1,"parts":{{"ram":{{"bytes":8192,"root":"{}","hot":{{"read":[[1,2]],"written":[]}}}}}},"details":5}}"#,
        blake3::hash(&index)
    );
    write("node", b"quickmatch templates 1\n00ff\n");
    write("pools/a/01.pages", &[data, index].concat());
    write("templates/a/t", format!("{}\n{json}", blake3::hash(json.as_bytes())).as_bytes());
    let rig =
        Rig { disk: Disk::open(folder.path()).unwrap(), folder, progress: Progress::default() };
    assert!(rig.get("t").unwrap() == [[0; PAGE_SIZE], data].concat());
    let manifest = rig.disk.manifest(&domain("a"), &name("t")).unwrap().unwrap();
    assert_eq!((manifest.parts[&Part::Ram].hot.len(), manifest.details), (1, 5.into()));
}
