//! What the shared memory holds. Nothing in it is an address, or depends on the host that reads it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::{fmt, io};

use quickmatch_mmtemplate::{Hash, Layout, MAX_PAGES, PAGE_SIZE};
use serde::{Deserialize, Serialize};

use super::damaged;
use crate::{Blob, Domain, Manifest, Name};

/// The most segments that a VMM takes for one region.
const MAX_REGION_SEGMENTS: usize = 16;

/// Whose pool a segment is in. `None` is the public one.
pub type Owner = Option<Domain>;

/// Names a segment. It is random, so that none is used twice even if a writer is killed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Id(pub u64);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Catalog {
    /// Raised before any memory is freed.
    pub collections: u64,
    /// Oldest first.
    pub segments: Vec<Listed>,
    pub templates: BTreeMap<(Domain, Name), Template>,
}

/// A segment: its pages, and after them a table of their hashes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub id: Id,
    pub owner: Owner,
    /// Its offset in bytes: on the device, or in its own file.
    pub start: u64,
    pub pages: u32,
    /// The hash of its table.
    pub table: Hash,
    /// The writer has found a wrong page in it, so any other copy is better.
    pub is_damaged: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Template {
    /// The segment that holds its manifest, and the length of that.
    pub manifest: (Id, usize),
    /// Those that guests can map. There are none on a device.
    pub regions: Vec<Region>,
    /// Segments that between them have all its pages.
    pub needs: BTreeSet<Id>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Region {
    pub blob: Blob,
    pub layout: Layout,
    pub segments: Vec<Id>,
}

impl Catalog {
    /// Reads one whose checksum is right, but whose writer may not have been. No segment may pass
    /// the offset `end`.
    pub fn decode(bytes: &[u8], end: u64) -> io::Result<Self> {
        let catalog = postcard::from_bytes::<Self>(bytes).ok().filter(|it| it.is_sound(end));
        catalog.ok_or_else(|| damaged("its catalog is malformed"))
    }

    pub fn template(&self, domain: &Domain, name: &Name) -> Option<&Template> {
        self.templates.get(&(domain.clone(), name.clone()))
    }

    pub fn segment(&self, id: Id) -> Option<&Listed> {
        self.segments.iter().find(|it| it.id == id)
    }

    /// The room that some pools take.
    pub fn bytes(&self, owners: &[Owner]) -> u64 {
        self.segments.iter().filter(|it| owners.contains(&it.owner)).map(Listed::bytes).sum()
    }

    /// Where on a device, from `floor` to `end`, the first gap of at least `bytes` begins.
    pub fn gap(&self, floor: u64, end: u64, bytes: u64) -> Option<u64> {
        let mut free = floor;
        for (start, after) in self.spans().into_iter().chain([(end, end)]) {
            if start.saturating_sub(free) >= bytes {
                return Some(free);
            }
            free = free.max(after);
        }
        None
    }

    /// Whether no two segments have the same bytes of a device, nor any those below `floor`.
    pub fn is_apart(&self, floor: u64) -> bool {
        let next = |free, &(start, after): &(u64, u64)| (start >= free).then_some(after);
        self.spans().iter().try_fold(floor, next).is_some()
    }

    fn spans(&self) -> Vec<(u64, u64)> {
        let mut all = Vec::from_iter(self.segments.iter().map(|it| (it.start, it.end())));
        all.sort_unstable();
        all
    }

    fn is_sound(&self, end: u64) -> bool {
        let by_id = HashMap::<_, _>::from_iter(self.segments.iter().map(|it| (it.id, it)));
        let fits = |it: &Listed| (1..=MAX_PAGES).contains(&it.pages) && it.end() <= end;
        let is_whole = |((domain, _), template): (&(Domain, Name), &Template)| {
            // The size of a segment that the template keeps, and that its domain may read.
            let pages = |id: &Id| {
                let listed = by_id.get(id).filter(|_| template.needs.contains(id))?;
                listed.owner.as_ref().is_none_or(|it| it == domain).then_some(listed.pages.into())
            };
            let is_backed = |Region { blob, layout, segments }: &Region| {
                let sizes: Option<Vec<u64>> = segments.iter().map(pages).collect();
                segments.len() <= MAX_REGION_SEGMENTS
                    && layout.pages == blob.pages()
                    && sizes.is_some_and(|sizes| layout.check(MAX_PAGES, &sizes).is_ok())
            };
            let (id, len) = template.manifest;
            len <= Manifest::MAX_LEN
                && pages(&id) == Some(len.div_ceil(PAGE_SIZE) as u64)
                && template.regions.iter().all(is_backed)
        };
        by_id.len() == self.segments.len()
            && self.segments.iter().all(fits)
            && self.templates.iter().all(is_whole)
    }
}

impl Listed {
    /// The room that it takes, in whole pages.
    pub fn bytes(&self) -> u64 {
        let with_table = u64::from(self.pages) * (PAGE_SIZE + size_of::<Hash>()) as u64;
        with_table.next_multiple_of(PAGE_SIZE as u64)
    }

    fn end(&self) -> u64 {
        self.start.saturating_add(self.bytes())
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
