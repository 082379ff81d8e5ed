//! Files and pages for this crate's tests and fuzz targets.

use std::collections::HashMap;
use std::io;

#[cfg(test)]
use proptest::test_runner::{Config, RngSeed};
use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, ZERO, ZERO_PAGE, hash_pages};

use crate::blob::Builder;
pub(crate) use crate::sources::Visitor;
use crate::{Blob, Clash, Domain, Manifest, Name, Pages, Part, Progress, Tier};

/// Property tests are seeded, so that a failure repeats.
#[cfg(test)]
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

pub fn name(text: &str) -> Name {
    text.parse().unwrap()
}

pub fn domain(text: &str) -> Domain {
    Domain(name(text))
}

/// A page of noise for each seed, or of zeros for 0.
pub fn file(seeds: impl IntoIterator<Item = u32>) -> Vec<u8> {
    let page = |seed: u32| {
        let mut page = ZERO_PAGE;
        if seed != 0 {
            blake3::Hasher::new().update(&seed.to_le_bytes()).finalize_xof().fill(&mut page);
        }
        page
    };
    Vec::from_iter(seeds.into_iter().map(page)).into_flattened()
}

pub fn bytes_of(blob: &Blob, source: &dyn Pages) -> io::Result<Vec<u8>> {
    blob.to_vec(source, u64::MAX)
}

/// Pages in memory.
#[derive(Default)]
pub struct Heap(HashMap<Hash, Page>);

impl Heap {
    #[cfg(test)]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn insert(&mut self, hash: Hash, page: &Page) {
        self.0.insert(hash, *page);
    }

    pub fn add(&mut self, bytes: &[u8]) -> Blob {
        let mut pages = vec![ZERO_PAGE; bytes.len().div_ceil(PAGE_SIZE)];
        pages.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
        let mut keep = |hash, page: &Page| {
            self.insert(hash, page);
            Ok(())
        };
        let mut builder = Builder::default();
        for (page, hash) in pages.iter().zip(hash_pages(&pages)) {
            builder.push(hash, &mut keep).unwrap();
            if hash != ZERO {
                keep(hash, page).unwrap();
            }
        }
        builder.finish(bytes.len() as u64, &mut keep).unwrap()
    }

    pub fn template<const N: usize>(&mut self, parts: [(Part, Vec<u8>); N]) -> Manifest {
        let parts = parts.iter().map(|(part, bytes)| (*part, self.add(bytes).into())).collect();
        Manifest { parts, ..Manifest::default() }
    }
}

impl Pages for Heap {
    fn read(&self, hashes: &[Hash], pages: &mut [Page]) -> io::Result<()> {
        for (hash, page) in hashes.iter().zip(pages) {
            *page = *self.0.get(hash).ok_or(io::ErrorKind::NotFound)?;
        }
        Ok(())
    }
}

/// Pushes a template of one part, which is public if it is a runtime. Gives the pages moved.
pub fn push(
    tier: &dyn Tier,
    owner: &str,
    template: &str,
    part: Part,
    bytes: &[u8],
) -> io::Result<u64> {
    let (mut heap, progress) = (Heap::default(), Progress::default());
    let mut manifest = heap.template([(part, bytes.to_vec())]);
    manifest.parts.values_mut().for_each(|entry| entry.public = part == Part::Runtime);
    progress.expect(u64::MAX);
    tier.receive(&domain(owner), &name(template), Clash::Replace, &manifest, &heap, &progress)?;
    assert_eq!(progress.bytes().0, manifest.bytes());
    Ok(progress.moved_bytes() / PAGE_SIZE as u64)
}

pub fn pull(tier: &dyn Tier, owner: &str, template: &str) -> io::Result<Vec<u8>> {
    let owner = domain(owner);
    let manifest = tier.manifest(&owner, &name(template))?.ok_or(io::ErrorKind::NotFound)?;
    bytes_of(&manifest.parts.values().next().unwrap().blob, &Visitor(tier, &owner))
}

#[cfg(test)]
#[track_caller]
pub fn assert_fails<T>(outcome: io::Result<T>, kind: io::ErrorKind, text: &str) {
    let error = outcome.err().expect("it succeeded");
    assert!(error.kind() == kind && error.to_string().contains(text), "{error:?}");
}

/// What a guest would see.
#[cfg(test)]
pub fn mapped(crate::InPlace { layout, segments, .. }: &crate::InPlace) -> Vec<u8> {
    use std::os::unix::fs::FileExt;

    let mut pages = vec![ZERO_PAGE; layout.pages as usize];
    for (number, page) in (0..).zip(&mut pages) {
        if let Some((segment, at)) = layout.locate(number) {
            segments[segment].read_exact_at(page, u64::from(at) * PAGE_SIZE as u64).unwrap();
        }
    }
    pages.into_flattened()
}
