//! The stored samples in `fixtures/`, which every later release must open. None may be made again.

use std::fs;
use std::io::ErrorKind::Unsupported;
use std::path::{Path, PathBuf};

use quickmatch_mmtemplate::PAGE_SIZE;
use serde_json::json;
use tempfile::TempDir;

use crate::disk::files::entries;
use crate::testing::{Visitor, assert_fails, bytes_of, domain, name};
use crate::{Cxl, Disk, Lender, Part, Progress, Tier};

/// What each sample holds as the template `whole` of the domain `a`.
pub fn parts() -> [(Part, Vec<u8>); 3] {
    let page = |number: usize| format!("page {number:<3}").repeat(PAGE_SIZE / 8).into_bytes();
    // Two levels of index, with zeros and a page that comes twice.
    let mut ram = vec![0; 300 * PAGE_SIZE];
    for (at, number) in [(0, 1), (1, 2), (7, 1), (299, 3)] {
        ram[at * PAGE_SIZE..][..PAGE_SIZE].copy_from_slice(&page(number));
    }
    [(Part::Ram, ram), (Part::Runtime, [page(4), page(5)].concat()), (Part::State, b"state".into())]
}

/// Every file of a sample, by its path in it. Those that end in `.zst` are decompressed.
pub fn files(sample: &str) -> Vec<(PathBuf, Vec<u8>)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/v1").join(sample);
    let (mut pending, mut files) = (vec![root.clone()], Vec::new());
    while let Some(path) = pending.pop() {
        let inner = path.strip_prefix(&root).unwrap();
        if path.is_dir() {
            pending.extend(entries(&path).unwrap());
        } else if path.extension().is_some_and(|it| it == "zst") {
            let bytes = zstd::decode_all(fs::File::open(&path).unwrap()).unwrap();
            files.push((inner.with_extension(""), bytes));
        } else {
            files.push((inner.into(), fs::read(&path).unwrap()));
        }
    }
    files
}

fn copy(sample: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (path, bytes) in files(sample) {
        let path = folder.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, bytes)).unwrap();
    }
    folder
}

/// Checks all of the template, and that another domain can read only its runtime.
pub fn assert_is_whole(tier: &dyn Tier) {
    let (a, other) = (domain("a"), domain("other"));
    let manifest = tier.manifest(&a, &name("whole")).unwrap().unwrap();
    assert_eq!(manifest.details, json!({"kind": "sample", "sizes": [1, 2]}));
    assert_eq!(manifest.parts.len(), 3);
    for (part, bytes) in parts() {
        let entry = &manifest.parts[&part];
        assert!(bytes_of(&entry.blob, &Visitor(tier, &a)).unwrap() == bytes, "{part}");
        assert_eq!(entry.public, part == Part::Runtime);
        assert_eq!(bytes_of(&entry.blob, &Visitor(tier, &other)).is_ok(), entry.public);
        let hot = [&entry.hot.read, &entry.hot.written].map(|it| Vec::from_iter(it.pages()));
        assert_eq!(
            hot,
            if part == Part::Ram { [vec![0, 1, 299], vec![7]] } else { [vec![], vec![]] }
        );
    }
    assert_eq!(tier.collect(&a, &Progress::default()).unwrap().freed_bytes, 0);
}

#[test]
fn a_disks_folder_opens_as_it_is() {
    let (folder, a) = (copy("disk"), domain("a"));
    let disk = Disk::open(folder.path()).unwrap();
    assert_eq!(disk.node(), "00000000000000a1");
    assert_eq!(disk.names(&a).unwrap(), [name("lent"), name("whole")]);
    let [lent, whole] = ["lent", "whole"].map(|it| disk.find(&a, &name(it)).unwrap().unwrap());
    assert_eq!(lent.lender, Some(Lender { tier: name("cold"), name: name("function:hello:3") }));
    assert_eq!((lent.manifest(), &whole.lender), (whole.manifest(), &None));
    // No list of hashes had to be made again.
    assert!(files("disk").iter().all(|it| fs::read(folder.path().join(&it.0)).unwrap() == it.1));
    assert_eq!(disk.check(&a, &Progress::default()).unwrap(), 0);
    assert_is_whole(&disk);
}

#[test]
fn a_disks_folder_of_another_version_is_refused() {
    let folder = copy("disk");
    fs::write(folder.path().join("node"), "quickmatch templates 2\n00000000000000a1\n").unwrap();
    let refusal = Disk::open(folder.path()).err().unwrap().to_string();
    assert!(refusal.contains("in a newer format than \"quickmatch templates 1\""), "{refusal}");
}

#[test]
fn a_list_of_hashes_of_another_version_is_made_again() {
    let folder = copy("disk");
    let (path, list) = files("disk").into_iter().find(|it| it.1.starts_with(b"QMPK")).unwrap();
    let (path, mut newer) = (folder.path().join(path), list[..list.len() - 32].to_vec());
    newer[4] = 2;
    fs::write(&path, [&newer[..], blake3::hash(&newer).as_bytes()].concat()).unwrap();
    Disk::open(folder.path()).unwrap();
    assert!(fs::read(path).unwrap() == list);
}

#[test]
fn cxl_opens_as_a_folder_and_as_a_device() {
    let (sample, a) = (copy("cxl"), domain("a"));
    for (path, head) in [("folder", "folder/head"), ("device", "device")] {
        let [path, head] = [path, head].map(|it| sample.path().join(it));
        // Only its writer can collect.
        let cxl = Cxl::open(&path, "a1").unwrap();
        assert_eq!(cxl.names(&a).unwrap(), [name("whole")]);
        assert_is_whole(&cxl);

        let manifest = cxl.manifest(&a, &name("whole")).unwrap().unwrap();
        for (part, bytes) in &parts()[..2] {
            let in_place = cxl.map(&a, &name("whole"), &manifest.parts[part].blob).unwrap();
            assert!(
                in_place.map(|it| crate::testing::mapped(&it)).as_ref()
                    == path.is_dir().then_some(bytes)
            );
        }
        let head = fs::File::options().write(true).open(head).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&head, &[2], 7).unwrap();
        assert_fails(Cxl::open(&path, "a1"), Unsupported, "it is in format 2");
    }
}
