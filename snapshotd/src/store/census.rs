//! Counting a template's pages: what it shares, where they are, and how it differs from another.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::Arc;

use quickmatch_mmtemplate::{Hash, PAGE_SIZE, PageSet, ZERO};
use serde::Serialize;
use utoipa::ToSchema;

use super::Store;
use crate::blob::Cursor;
use crate::{Blob, Level, Medium, Node, Pages, Part, Progress, Region, Template};

const PAGE: u64 = PAGE_SIZE as u64;

/// The most ranges that a difference lists for one part.
const MAX_RANGES: usize = 1000;

/// How many pages are compared at a time.
const STRIDE: usize = 1 << 14;

/// A template's bytes, in whole pages.
#[derive(Debug, Serialize, ToSchema)]
pub struct Census {
    /// Of all of it.
    pub total: Tally,
    /// Of each of its files.
    #[schema(value_type = BTreeMap<String, Tally>)]
    pub parts: BTreeMap<Part, Tally>,
    /// Of what each tier has, nearest first. A page may be in several.
    pub tiers: Vec<TierTally>,
}

/// Some bytes. `shared_bytes`, `unique_bytes` and `zero_bytes` add up to `bytes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
pub struct Tally {
    pub bytes: u64,
    /// In pages that another of this host's templates has, or that this one has already.
    pub shared_bytes: u64,
    /// In pages that are stored for this template alone.
    pub unique_bytes: u64,
    /// In pages of zeros, which no tier stores.
    pub zero_bytes: u64,
    /// In the working set.
    pub hot_bytes: u64,
}

/// What one tier has.
#[derive(Debug, Serialize, ToSchema)]
pub struct TierTally {
    pub name: String,
    pub medium: Medium,
    #[serde(flatten)]
    pub tally: Tally,
    /// Why it could not be asked about all.
    pub error: Option<String>,
}

/// How one part of two templates differs, in whole pages. What is absent counts as zeros.
#[derive(Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
pub struct Difference {
    /// The part's length in the first.
    pub first_bytes: Option<u64>,
    /// And in the second.
    pub second_bytes: Option<u64>,
    /// In the pages that differ.
    pub changed_bytes: u64,
    /// Where the first 1,000 runs of them start and end.
    pub ranges: Vec<[u64; 2]>,
}

impl Store {
    /// Counts a template's pages. It takes about ten bytes of memory for each.
    pub fn inspect(&self, template: &Arc<Template>, progress: &Progress) -> io::Result<Census> {
        let (domain, manifest, resident) =
            (template.domain(), template.manifest(), template.peek());
        let (reader, mut taken) =
            (self.sources.reader(domain), self.find_shared(template, progress)?);
        let tiers = self.sources.tiers.iter().map(|it| (it.name.to_string(), it.tier.medium()));
        let tiers = [("memory".into(), Medium::Memory)].into_iter().chain(tiers);
        let tiers = tiers.map(|(name, medium)| TierTally {
            name,
            medium,
            tally: Tally::default(),
            error: None,
        });
        let mut census =
            Census { total: Tally::default(), parts: BTreeMap::new(), tiers: tiers.collect() };

        for (index, (&part, entry)) in manifest.parts.iter().enumerate() {
            let (hot, mut own) = (entry.hot.pages(), Tally::default());
            let region = resident.as_ref().and_then(|it| it.regions.all().get(index));
            data(&entry.blob, &reader, progress, |nodes| {
                let kinds = nodes
                    .iter()
                    .map(|&(page, hash)| (taken.take(&hash), hot.overlaps(page..page + 1)));
                let (kinds, hashes) =
                    (Vec::from_iter(kinds), Vec::from_iter(nodes.iter().map(|it| it.1)));
                kinds.iter().for_each(|&kind| own.count(kind));
                let in_memory = |(page, hash): &Node| match region {
                    Some(Region::Paged(paged)) => paged.holds(*page),
                    _ => reader.pool.holds(hash),
                };
                let (memory, others) = census.tiers.split_at_mut(1);
                memory[0].count(&kinds, Ok(nodes.iter().map(in_memory).collect()));
                for (tally, source) in
                    others.iter_mut().zip(&self.sources.tiers).filter(|it| it.0.error.is_none())
                {
                    tally.count(&kinds, source.tier.holds(domain, &hashes));
                }
            })?;
            let (bytes, hot_bytes) =
                (u64::from(entry.blob.pages()) * PAGE, hot.len() as u64 * PAGE);
            let own = Tally { bytes, zero_bytes: bytes - own.bytes, hot_bytes, ..own };
            census.total.add(own);
            census.parts.insert(part, own);
        }
        Ok(census)
    }

    /// Compares each part that either has.
    pub fn diff(
        &self,
        first: &Template,
        second: &Template,
        progress: &Progress,
    ) -> io::Result<BTreeMap<Part, Difference>> {
        let (reader, manifests) =
            (self.sources.reader(first.domain()), [first.manifest(), second.manifest()]);
        let mut differences = BTreeMap::new();
        for &part in HashSet::<_>::from_iter(manifests.iter().flat_map(|it| it.parts.keys())) {
            let blobs = manifests.each_ref().map(|it| it.parts.get(&part).map(|entry| entry.blob));
            let [first_bytes, second_bytes] = blobs.map(|blob| blob.map(|it| it.bytes));
            let mut difference = Difference { first_bytes, second_bytes, ..Difference::default() };
            if blobs[0] != blobs[1] {
                difference.compare(
                    blobs.map(|it| it.unwrap_or(Blob { bytes: 0, root: ZERO })),
                    &reader,
                    progress,
                )?;
            }
            differences.insert(part, difference);
        }
        Ok(differences)
    }

    fn find_shared(&self, template: &Arc<Template>, progress: &Progress) -> io::Result<Taken> {
        let (domain, manifest) = (template.domain(), template.manifest());
        let others = self.disk().list(domain).into_iter().flat_map(|(_, listed)| listed);
        let others = others.filter(|other| !Arc::ptr_eq(other, template));
        let others = HashSet::<Blob>::from_iter(
            others.flat_map(|it| Vec::from_iter(it.manifest().parts.values().map(|it| it.blob))),
        );
        progress.expect(2 * manifest.bytes() + others.iter().map(|blob| blob.bytes).sum::<u64>());

        let (reader, mut keys) = (self.sources.reader(domain), Vec::new());
        for entry in manifest.parts.values() {
            data(&entry.blob, &reader, progress, |nodes| {
                keys.extend(nodes.iter().map(|it| key(&it.1)))
            })?;
        }
        keys.sort_unstable();
        keys.dedup();
        let mut taken = Taken { is_taken: vec![false; keys.len()], keys };
        for blob in others {
            // What cannot be read shares nothing.
            _ = data(&blob, &reader, progress, |nodes| {
                nodes.iter().for_each(|it| _ = taken.take(&it.1))
            });
        }
        Ok(taken)
    }
}

/// Which of a template's distinct pages have been counted for someone.
struct Taken {
    /// In order.
    keys: Vec<u64>,
    is_taken: Vec<bool>,
}

impl Taken {
    /// Says whether it was already.
    fn take(&mut self, hash: &Hash) -> bool {
        self.keys
            .binary_search(&key(hash))
            .is_ok_and(|at| std::mem::replace(&mut self.is_taken[at], true))
    }
}

/// Enough of a hash to count by.
fn key(hash: &Hash) -> u64 {
    u64::from_ne_bytes(hash.as_bytes().as_chunks().0[0])
}

fn data(
    blob: &Blob,
    source: &dyn Pages,
    progress: &Progress,
    mut visit: impl FnMut(&[Node]),
) -> io::Result<()> {
    blob.walk(source, progress, |level, nodes| {
        if level == Level::Data {
            visit(nodes);
        }
        Ok(())
    })
}

impl Tally {
    fn count(&mut self, (is_shared, is_hot): (bool, bool)) {
        self.bytes += PAGE;
        *(if is_shared { &mut self.shared_bytes } else { &mut self.unique_bytes }) += PAGE;
        self.hot_bytes += u64::from(is_hot) * PAGE;
    }

    fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.shared_bytes += other.shared_bytes;
        self.unique_bytes += other.unique_bytes;
        self.zero_bytes += other.zero_bytes;
        self.hot_bytes += other.hot_bytes;
    }
}

impl TierTally {
    fn count(&mut self, kinds: &[(bool, bool)], held: io::Result<Vec<bool>>) {
        match held {
            Ok(held) => {
                kinds.iter().zip(held).filter(|it| it.1).for_each(|it| self.tally.count(*it.0))
            }
            Err(error) => self.error = Some(error.to_string()),
        }
    }
}

impl Difference {
    fn compare(
        &mut self,
        blobs: [Blob; 2],
        source: &dyn Pages,
        progress: &Progress,
    ) -> io::Result<()> {
        let [first, second] = blobs.map(|blob| Cursor::new(blob).occupied(source));
        let occupied: PageSet = first?.union(&second?);
        progress.expect(occupied.len() as u64 * PAGE);
        let mut pages = occupied.pages().peekable();
        while pages.peek().is_some() {
            let batch = Vec::from_iter(pages.by_ref().take(STRIDE));
            // New cursors, since each keeps all the index that it has read.
            let [first, second] = blobs.map(|blob| Cursor::new(blob).hashes(&batch, source));
            let pairs = batch.iter().zip(first?.into_iter().zip(second?));
            pairs
                .filter(|(_, (a, b))| a != b)
                .for_each(|(&page, _)| self.add(u64::from(page) * PAGE));
            progress.advance(batch.len() as u64 * PAGE);
        }
        Ok(())
    }

    fn add(&mut self, offset: u64) {
        self.changed_bytes += PAGE;
        let is_full = self.ranges.len() == MAX_RANGES;
        match self.ranges.last_mut() {
            Some([_, end]) if *end == offset => *end += PAGE,
            _ if is_full => {}
            _ => self.ranges.push([offset, offset + PAGE]),
        }
    }
}
