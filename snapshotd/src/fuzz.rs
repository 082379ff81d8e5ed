//! Entry points for fuzzing. Each panics if a parser breaks a promise, and has valid samples.

use std::fs;

use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, ZERO, ZERO_PAGE, hash_pages};
use tempfile::TempDir;

use crate::blob::{Builder, Cursor};
pub use crate::cxl::fuzz::{cxl_catalog, cxl_catalog_samples, cxl_head, cxl_head_samples};
use crate::disk::{Local, files};
pub use crate::peer::fuzz::{
    peer_calls, peer_calls_samples, peer_handshake, peer_handshake_samples, peer_replies,
    peer_replies_samples,
};
pub use crate::s3::fuzz::{s3_pack, s3_pack_samples};
use crate::testing::{Heap, domain, file, name, pull, push};
use crate::{Blob, Disk, MAX_BYTES, Manifest, Part, Progress, Tier};

/// The length of a manifest's first line, which is its checksum.
const SEAL: usize = 2 * blake3::OUT_LEN + 1;

/// A manifest's JSON, behind a right checksum.
pub(crate) fn sealed(json: &[u8]) -> Vec<u8> {
    [format!("{}\n", blake3::hash(json)).as_bytes(), json].concat()
}

pub(crate) fn unsealed(manifest: &Manifest) -> Vec<u8> {
    manifest.encode().unwrap().split_off(SEAL)
}

/// A folder in memory.
pub(crate) fn scratch() -> TempDir {
    tempfile::tempdir_in("/dev/shm").unwrap()
}

/// A manifest's JSON. What is accepted is within the limits, and reads back the same.
pub fn manifest(bytes: &[u8]) -> Option<()> {
    let manifest = Manifest::decode(&sealed(bytes)).ok()?;
    for (part, entry) in &manifest.parts {
        let hot = entry.hot.pages();
        assert!(entry.blob.bytes <= MAX_BYTES && (!entry.public || *part == Part::Runtime));
        assert!(hot.len() <= Manifest::MAX_FUNCTION_HOT_PAGES);
        assert!(hot.runs().iter().all(|run| run.start < run.end && run.end <= entry.blob.pages()));
    }
    match manifest.encode() {
        Ok(again) => assert_eq!(Manifest::decode(&again).unwrap().parts, manifest.parts),
        // A number may be longer in our spelling.
        Err(error) => assert!(error.to_string().contains("over the limit"), "{error}"),
    }
    Some(())
}

/// A function's, and an empty one.
pub fn manifest_samples() -> Vec<Vec<u8>> {
    let parts = [(Part::Ram, file(0..9)), (Part::Runtime, file([20])), (Part::State, vec![1; 5])];
    let mut manifest = Heap::default().template(parts);
    manifest.details = serde_json::json!({"handler": "app.main", "sizes": [128, null]});
    manifest.parts.entry(Part::Runtime).and_modify(|it| it.public = true);
    manifest.parts.entry(Part::Ram).and_modify(|it| {
        (it.hot.read, it.hot.written) = ([1, 2, 7].into_iter().collect(), (3..5).collect());
    });
    vec![unsealed(&manifest), unsealed(&Manifest::default())]
}

/// A file's tree, of any shape. Every way to read it agrees with a plain descent.
///
/// The bytes are a length, and then pages with 0xff between them, of which the last is the root.
/// Each byte of a page is an entry: zeros for 0, a data page for 1, and after that an earlier page.
pub fn blob(bytes: &[u8]) -> Option<()> {
    let (len, rest) = bytes.split_first_chunk()?;
    let mut heap = Heap::default();
    let mut known: Vec<(Hash, Page)> = vec![(ZERO, ZERO_PAGE)];
    known.push((heap.add(&[7; PAGE_SIZE]).root, [7; PAGE_SIZE]));
    for entries in rest.split(|&byte| byte == 0xff).take(8) {
        let mut page = ZERO_PAGE;
        for (entry, &byte) in page.as_chunks_mut().0.iter_mut().zip(entries) {
            *entry = *known[usize::from(byte) % known.len()].0.as_bytes();
        }
        known.push((heap.add(&page).root, page));
    }
    // Enough for three levels of index.
    let bytes = u64::from(u32::from_le_bytes(*len)) % (72 << 20);
    let blob = Blob { bytes, root: known[known.len() - 1].0 };
    let page_of = |hash: Hash| known.iter().find(|it| it.0 == hash).map(|it| &it.1);
    let spans = [128 * 128, 128, 1].into_iter().filter(|&span| blob.pages() > span);
    let descend = |number: u32| {
        spans.clone().try_fold(blob.root, |hash, span| {
            Some(Hash::from_bytes(page_of(hash)?.as_chunks().0[(number / span % 128) as usize]))
        })
    };
    let all = Vec::from_iter(0..blob.pages());
    let expected: Option<Vec<Hash>> = all.iter().map(|&number| descend(number)).collect();
    assert_eq!(Cursor::new(blob).hashes(&all, &heap).ok(), expected);
    let nonzero = expected.map(|it| Vec::from_iter((0..).zip(it).filter(|it| it.1 != ZERO)));
    assert_eq!(blob.contents(&heap).ok().map(|it| it.nonzero().to_vec()), nonzero);
    let nonzero = nonzero?;

    let occupied = Cursor::new(blob).occupied(&heap).unwrap();
    assert!(nonzero.iter().all(|&(number, _)| occupied.overlaps(number..number + 1)));
    if nonzero.len() <= 300 && nonzero.iter().all(|it| page_of(it.1).is_some()) {
        let mut pages = nonzero.iter();
        let read = blob.read(&heap, &Progress::default(), |offset, run| {
            assert!(offset + run.len() as u64 <= bytes);
            for (at, part) in (offset..).step_by(PAGE_SIZE).zip(run.chunks(PAGE_SIZE)) {
                let &(number, hash) = pages.next().unwrap();
                assert_eq!(at, u64::from(number) * PAGE_SIZE as u64);
                assert!(page_of(hash).unwrap().starts_with(part));
            }
            Ok(())
        });
        assert!(read.is_ok() && pages.next().is_none());

        let mut keep = |hash, page: &Page| {
            heap.insert(hash, page);
            Ok(())
        };
        let mut builder = Builder::default();
        for &(number, hash) in &nonzero {
            builder
                .skip_to(number, &mut keep)
                .and_then(|()| builder.push(hash, &mut keep))
                .unwrap();
        }
        let rebuilt = builder.finish(bytes, &mut keep).unwrap();
        assert_eq!(rebuilt.contents(&heap).unwrap().nonzero(), nonzero);
    }
    Some(())
}

/// Trees of one, two and three levels.
pub fn blob_samples() -> Vec<Vec<u8>> {
    let tree = |len: u32, pages: &[u8]| [&len.to_le_bytes(), pages].concat();
    vec![
        tree(10_000, &[1, 0, 1]),
        tree(1 << 20, &[1, 0, 1, 0xff, 2, 2]),
        tree(70 << 20, &[0, 1, 0xff, 2, 0, 2, 0xff, 3, 3]),
    ]
}

/// The pages of the template in [`disk_folder`].
const STORED: [u32; 4] = [1, 0, 2, 3];

/// A folder's `node`, a template's record and a pack's list of hashes, with a NUL after each of the
/// first two. Whatever they say, no wrong page is given, and a check finds all that are there.
pub fn disk_folder(bytes: &[u8]) -> Option<()> {
    let [node, record, list] = Vec::from_iter(bytes.splitn(3, |&byte| byte == 0))[..] else {
        return None;
    };
    let (folder, a, progress) = (scratch(), domain("a"), Progress::default());
    push(&Disk::open(folder.path()).unwrap(), "a", "t", Part::Ram, &file(STORED)).unwrap();
    let [node_path, record_path, list_path] = files_in(&folder);
    let pages = fs::read(list_path.with_extension("pages")).unwrap();
    fs::write(node_path, node).unwrap();
    fs::write(record_path, sealed(record)).unwrap();
    fs::write(list_path, [list, blake3::hash(list).as_bytes()].concat()).unwrap();
    let disk = Disk::open(folder.path()).ok()?;
    assert!(node.starts_with(b"quickmatch templates 1") && disk.names(&a).unwrap() == [name("t")]);

    let real = hash_pages(pages.as_chunks().0);
    let listed = list.get(8..).unwrap_or_default().as_chunks().0.iter().take(8);
    let asked = Vec::from_iter(listed.map(|it| Hash::from_bytes(*it)).chain(real.clone()));
    let mut given = vec![ZERO_PAGE; asked.len()];
    let found = disk.read(&a, &asked, &mut given).unwrap();
    assert!(hash_pages(&given).iter().zip(&asked).zip(found).all(|((a, b), is)| !is || a == b));
    disk.check(&a, &progress).unwrap();
    assert!(!disk.holds(&a, &real).unwrap().contains(&false));

    // A collection keeps all that the template needs, unless that is lent.
    let template = disk.find(&a, &name("t"))?.ok()?;
    let is_whole = |blob: &Blob| {
        let contents = blob.contents(&Local(&disk, &a));
        contents.is_ok_and(|all| all.nonzero().iter().all(|it| disk.holds(&a, &[it.1]).unwrap()[0]))
    };
    template.claim.blobs.iter().all(is_whole).then_some(())?;
    disk.collect(&a, &progress).unwrap();
    assert!(template.claim.blobs.iter().all(is_whole));
    Some(())
}

/// The files as a push leaves them.
pub fn disk_folder_samples() -> Vec<Vec<u8>> {
    let folder = scratch();
    let disk = Disk::open(folder.path()).unwrap();
    push(&disk, "a", "t", Part::Ram, &file(STORED)).unwrap();
    assert!(pull(&disk, "a", "t").unwrap() == file(STORED));
    let [node, record, list] = files_in(&folder).map(|path| fs::read(path).unwrap());
    let node = String::from_utf8(node).unwrap().replace(disk.node(), "1f");
    vec![[node.as_bytes(), &record[SEAL..], &list[..list.len() - blake3::OUT_LEN]].join(&0)]
}

fn files_in(folder: &TempDir) -> [std::path::PathBuf; 3] {
    let pack = files::entries(&folder.path().join("pools/a")).unwrap().remove(0);
    [folder.path().join("node"), folder.path().join("templates/a/t"), pack.with_extension("hashes")]
}
