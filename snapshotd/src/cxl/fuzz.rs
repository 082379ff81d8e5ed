//! Fuzzing the head and the catalog.

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use quickmatch_mmtemplate::{ZERO_PAGE, hash_pages};
use rustix::fs::{MemfdFlags, memfd_create};

use super::Cxl;
use super::catalog::{Catalog, Id};
use super::head::{GENERATION, HEAD, checksum, slot};
use crate::fuzz::scratch;
use crate::testing::{domain, file, pull, push};
use crate::{Part, Tier};

/// As much of the head as comes before the slots and means anything.
const WORDS: usize = GENERATION + 8;

/// A device after [`fill`]: its first words and its catalog, and then its segments.
static SAMPLE: LazyLock<(Vec<u8>, Vec<u8>)> = LazyLock::new(|| {
    let (device, path) = device();
    let catalog = fill(&Cxl::open(path.as_ref(), "1").unwrap());
    let (mut words, mut segments) = (vec![0; WORDS], vec![0; 128 << 10]);
    device.read_exact_at(&mut words, 0).unwrap();
    device.read_exact_at(&mut segments, HEAD as u64).unwrap();
    ([words, catalog].concat(), segments)
});

fn device() -> (File, String) {
    let device = File::from(memfd_create("device", MemfdFlags::CLOEXEC).unwrap());
    device.set_len(2 * HEAD as u64).unwrap();
    let path = format!("/proc/self/fd/{}", device.as_raw_fd());
    (device, path)
}

/// Pushes some templates, and gives the catalog with its random ids replaced.
fn fill(cxl: &Cxl) -> Vec<u8> {
    push(cxl, "a", "t", Part::Ram, &file([1, 0, 2, 3])).unwrap();
    push(cxl, "b", "t", Part::Runtime, &file([4, 5])).unwrap();
    let mut catalog = Catalog::clone(&cxl.watch.catalog().unwrap());
    let ids =
        HashMap::<_, _>::from_iter(catalog.segments.iter().map(|it| it.id).zip((1..).map(Id)));
    catalog.segments.iter_mut().for_each(|it| it.id = ids[&it.id]);
    for template in catalog.templates.values_mut() {
        template.manifest.0 = ids[&template.manifest.0];
        template.needs = template.needs.iter().map(|id| ids[id]).collect();
        template.regions.iter_mut().flat_map(|it| &mut it.segments).for_each(|id| *id = ids[id]);
    }
    postcard::to_allocvec(&catalog).unwrap()
}

/// A folder's catalog. No region leads outside its segments, or into another domain's.
pub fn cxl_catalog(bytes: &[u8]) -> Option<()> {
    let catalog = Catalog::decode(bytes, u64::MAX).ok()?;
    for ((domain, _), template) in &catalog.templates {
        let pages = |id| {
            let listed = catalog.segment(id).unwrap();
            assert!(listed.owner.iter().all(|it| it == domain) && template.needs.contains(&id));
            u64::from(listed.pages)
        };
        assert!(template.manifest.1 as u64 <= pages(template.manifest.0) * ZERO_PAGE.len() as u64);
        for region in &template.regions {
            for extent in &region.layout.extents {
                let end = |start: u32| u64::from(start) + u64::from(extent.pages);
                assert!(end(extent.offset) <= pages(region.segments[extent.segment as usize]));
                assert!(end(extent.page) <= region.blob.pages().into());
            }
        }
    }
    let encoded = postcard::to_allocvec(&catalog).unwrap();
    let again = Catalog::decode(&encoded, u64::MAX).unwrap();
    assert_eq!(postcard::to_allocvec(&again).unwrap(), encoded);
    Some(())
}

/// One with regions, and an empty one.
pub fn cxl_catalog_samples() -> Vec<Vec<u8>> {
    let (folder, empty) = (scratch(), postcard::to_allocvec(&Catalog::default()).unwrap());
    vec![fill(&Cxl::open(folder.path(), "1").unwrap()), empty]
}

/// A device's first words, and then its catalog. A reader gets the pages that were pushed, or none.
pub fn cxl_head(bytes: &[u8]) -> Option<()> {
    let (words, catalog) = bytes.split_first_chunk::<WORDS>()?;
    let catalog = &catalog[..catalog.len().min(1 << 20)];
    let word = u64::from_le_bytes(*words.last_chunk().unwrap());
    let (len, (device, path)) = ((catalog.len() as u32).to_le_bytes(), device());
    let contents = [&checksum(word, catalog).as_bytes()[..], &len, catalog].concat();
    for (at, bytes) in [(0, &words[..]), (slot(word), &contents), (HEAD, &SAMPLE.1)] {
        device.write_all_at(bytes, at as u64).unwrap();
    }
    let cxl = Cxl::open(path.as_ref(), "2").ok()?;
    let pushed = [file([1, 0, 2, 3]), file([4, 5])];
    let hashes = hash_pages(file(1..7).as_chunks().0);
    let mut pulled = 0;
    for owner in ["a", "b"] {
        for name in cxl.names(&domain(owner)).unwrap_or_default() {
            assert!(words.starts_with(b"QMCXL\0\0\x01"));
            let Ok(template) = pull(&cxl, owner, name.as_str()) else { continue };
            assert!(pushed.contains(&template));
            pulled += 1;
        }
        let mut pages = vec![ZERO_PAGE; hashes.len()];
        if let Ok(found) = cxl.read(&domain(owner), &hashes, &mut pages) {
            assert!(
                hash_pages(&pages).iter().zip(&hashes).zip(found).all(|((a, b), is)| !is || a == b)
            );
        }
    }
    (pulled == pushed.len()).then_some(())
}

/// What two pushes leave.
pub fn cxl_head_samples() -> Vec<Vec<u8>> {
    vec![SAMPLE.0.clone()]
}
