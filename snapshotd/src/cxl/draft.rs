//! A template on its way to the shared memory.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::io;
use std::sync::Arc;

use parking_lot::RwLock;
use quickmatch_mmtemplate::{
    Contents, Extent, Hash, Layout, PAGE_SIZE, Page, Piece, Source, ZERO, ZERO_PAGE, hash_pages,
    plan,
};

use super::catalog::{Catalog, Id, Listed, Region, Template};
use super::head::Writer;
use super::pool::{Place, Pool};
use super::segment::Segment;
use super::space::HUGE_PAGE;
use crate::blob::read_checked;
use crate::{BATCH, Blob, Domain, Entry, Level, Name, Pages, Part, Progress};

/// The most pages in a segment that guests do not map. Small ones are freed sooner, and fit the
/// gaps on a device.
const LOOSE_PAGES: usize = 1024;

const HUGE_PAGES: u32 = HUGE_PAGE as u32 / PAGE_SIZE as u32;

/// Segments that nobody else can see yet. Dropping it changes nothing.
pub struct Draft<'a> {
    writer: &'a Writer<'a>,
    catalog: Catalog,
    domain: &'a Domain,
    /// The public pool, and the domain's.
    pools: [Arc<RwLock<Pool>>; 2],
    /// What it adds to each.
    added: [Pool; 2],
    unpublished: Vec<Listed>,
    /// Whether each segment that it has thought of sharing is sound.
    checked: RefCell<HashMap<Id, bool>>,
    regions: Vec<Region>,
    needs: BTreeSet<Id>,
}

/// The part that is being added.
#[derive(Clone, Copy)]
struct Incoming<'a> {
    public: bool,
    source: &'a dyn Pages,
    progress: &'a Progress,
}

impl<'a> Draft<'a> {
    pub fn new(
        writer: &'a Writer,
        catalog: Catalog,
        domain: &'a Domain,
        pools: [Arc<RwLock<Pool>>; 2],
    ) -> Self {
        let (added, unpublished, checked, regions, needs) = Default::default();
        Self { writer, catalog, domain, pools, added, unpublished, checked, regions, needs }
    }

    /// Adds a part. In a folder, a region is laid out for guests to map. All other pages are
    /// *loose*: each is stored once, wherever it falls.
    pub fn add(
        &mut self,
        part: Part,
        &Entry { blob, public, .. }: &Entry,
        source: &dyn Pages,
        progress: &Progress,
    ) -> io::Result<()> {
        let incoming = Incoming { public, source, progress };
        let budget = part.mappings().filter(|_| self.writer.space.is_folder());
        if let Some(budget) = budget {
            let region = match self.same_region(blob, budget, public) {
                Some(region) => region,
                None => self.lay_out(blob, budget, incoming)?,
            };
            self.needs.extend(&region.segments);
            self.regions.push(region);
        }
        let (mut loose, mut seen) = (Vec::new(), HashSet::new());
        blob.walk(source, progress, |level, nodes| {
            for (_, hash) in nodes.iter().filter(|_| level == Level::Index || budget.is_none()) {
                if let Some((segment, _)) = self.find(hash, public) {
                    self.needs.insert(segment.listed.id);
                } else if seen.insert(*hash) {
                    loose.push(*hash);
                }
                if loose.len() == LOOSE_PAGES {
                    self.copy(&std::mem::take(&mut loose), incoming)?;
                    seen.clear();
                }
            }
            Ok(())
        })?;
        if loose.is_empty() { Ok(()) } else { self.copy(&loose, incoming).map(drop) }
    }

    /// Stores an encoded manifest, and gives it `name` in one step.
    pub fn publish(mut self, name: &Name, manifest: &[u8]) -> io::Result<()> {
        let mut pages = vec![ZERO_PAGE; manifest.len().div_ceil(PAGE_SIZE)];
        pages.as_flattened_mut()[..manifest.len()].copy_from_slice(manifest);
        let hashes = hash_pages(&pages);
        let id = match self.find(&hashes[0], false).filter(|it| it.0.hashes == hashes) {
            Some((same, _)) => same.listed.id,
            None => self.write(&hashes, false, |first, batch| {
                batch.copy_from_slice(&pages[first..][..batch.len()]);
                Ok(())
            })?,
        };
        self.needs.insert(id);
        let (regions, needs) = (std::mem::take(&mut self.regions), std::mem::take(&mut self.needs));
        let template = Template { manifest: (id, manifest.len()), regions, needs };
        self.catalog.templates.insert((self.domain.clone(), name.clone()), template);
        for listed in &mut self.catalog.segments {
            if self.checked.get_mut().get(&listed.id) == Some(&false) {
                tracing::warn!("The segment {} of {} is damaged", listed.id, self.writer.space);
                listed.is_damaged = true;
            }
        }
        let owners = BTreeSet::from_iter(self.unpublished.iter().map(|it| &it.owner));
        self.writer.space.settle(owners)?;
        let staged = self.writer.stage(&self.catalog)?;
        // From here on a reader may be using them, even if we are told of an error.
        self.unpublished.clear();
        staged.commit()
    }

    /// The layout of an equal region, which planning might not arrive at again.
    fn same_region(&self, blob: Blob, budget: usize, public: bool) -> Option<Region> {
        let is_usable = |&id: &Id| {
            let pools = &self.pools[..=usize::from(!public)];
            let segment = pools.iter().find_map(|pool| pool.read().segment(id)?.ok());
            segment.is_some_and(|it| self.is_sound(&it))
        };
        let all = self.catalog.templates.values().flat_map(|it| &it.regions);
        let mut equal = all.filter(|it| it.blob == blob && it.layout.extents.len() <= budget);
        equal.find(|it| it.segments.iter().all(is_usable)).cloned()
    }

    fn lay_out(&mut self, blob: Blob, budget: usize, incoming: Incoming) -> io::Result<Region> {
        let contents = blob.contents(incoming.source)?;
        let mut pieces = plan(&contents, budget, |hash| self.find(hash, incoming.public));
        if budget == 1 && !pieces.iter().all(is_aligned) {
            pieces = vec![Piece { pages: 0..blob.pages(), source: Source::Own }];
        }
        let hashes = own_hashes(&contents, &pieces);
        let own = (!hashes.is_empty()).then(|| self.copy(&hashes, incoming)).transpose()?;

        let layout = Layout { pages: blob.pages(), extents: Vec::new() };
        let (mut region, mut filled) = (Region { blob, layout, segments: Vec::new() }, 0);
        for piece in pieces {
            let (page, pages) = (piece.pages.start, piece.pages.len() as u32);
            let (id, offset) = match (piece.source, own) {
                (Source::Pooled(segment, offset), _) => (segment.listed.id, offset),
                (Source::Own, Some(own)) => {
                    filled += pages;
                    (own, filled - pages)
                }
                _ => continue,
            };
            let segment = region.segments.iter().position(|&it| it == id).unwrap_or_else(|| {
                region.segments.push(id);
                region.segments.len() - 1
            });
            region.layout.extents.push(Extent { page, pages, segment: segment as u32, offset });
        }
        Ok(region)
    }

    /// A sound copy of a page, in a pool that the part may use.
    fn find(&self, hash: &Hash, public: bool) -> Option<Place> {
        (0..=usize::from(!public)).find_map(|pool| {
            let old = self.pools[pool].read().find(hash);
            old.filter(|it| self.is_sound(&it.0)).or_else(|| self.added[pool].find(hash))
        })
    }

    /// Nothing is acknowledged on the strength of pages that have since gone bad.
    fn is_sound(&self, segment: &Segment) -> bool {
        let Listed { id, is_damaged, .. } = segment.listed;
        !is_damaged && *self.checked.borrow_mut().entry(id).or_insert_with(|| segment.is_sound())
    }

    /// Makes a segment of the pages that `hashes` name, which may include zeros.
    fn copy(&mut self, hashes: &[Hash], incoming: Incoming) -> io::Result<Id> {
        self.write(hashes, incoming.public, |first, batch| {
            let hashes = &hashes[first..][..batch.len()];
            let wanted = Vec::from_iter(hashes.iter().copied().filter(|hash| *hash != ZERO));
            let mut taken = read_checked(incoming.source, &wanted)?.into_iter();
            for (page, hash) in batch.iter_mut().zip(hashes) {
                *page = (*hash != ZERO).then(|| taken.next()).flatten().unwrap_or(ZERO_PAGE);
            }
            incoming.progress.moved(wanted.len());
            Ok(())
        })
    }

    /// Makes a segment and flushes it. `fill` gives its pages, a batch at a time.
    fn write(
        &mut self,
        hashes: &[Hash],
        public: bool,
        mut fill: impl FnMut(usize, &mut [Page]) -> io::Result<()>,
    ) -> io::Result<Id> {
        let table = Vec::from_iter(hashes.iter().flat_map(|hash| *hash.as_bytes()));
        let mut listed = Listed {
            id: Id(getrandom::u64()?),
            owner: (!public).then(|| self.domain.clone()),
            start: 0,
            pages: hashes.len() as u32,
            table: blake3::hash(&table),
            is_damaged: false,
        };
        let space = self.writer.space;
        let room = space.room(self.writer, &self.catalog, &mut listed)?;
        self.unpublished.push(listed.clone());
        let mut buffer = vec![ZERO_PAGE; BATCH.min(hashes.len())];
        for first in (0..hashes.len()).step_by(BATCH) {
            let batch = &mut buffer[..BATCH.min(hashes.len() - first)];
            fill(first, batch)?;
            self.writer.check()?;
            room.write(first * PAGE_SIZE, batch.as_flattened())?;
        }
        room.write(hashes.len() * PAGE_SIZE, &table)?;
        room.flush()?;

        self.added[usize::from(!public)].add(Segment::open(space, &listed)?.into());
        self.needs.insert(listed.id);
        self.catalog.segments.push(listed.clone());
        Ok(listed.id)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        self.unpublished.iter().for_each(|listed| self.writer.space.discard(listed));
    }
}

/// Whether a region's only extent would lie on huge pages as it does in the guest.
fn is_aligned(piece: &Piece<Segment>) -> bool {
    match piece.source {
        Source::Zero => true,
        Source::Pooled(_, offset) => offset % HUGE_PAGES == piece.pages.start % HUGE_PAGES,
        Source::Own => piece.pages.start.is_multiple_of(HUGE_PAGES),
    }
}

/// The pages of a region's new segment.
fn own_hashes(contents: &Contents, pieces: &[Piece<Segment>]) -> Vec<Hash> {
    let (mut hashes, all) = (Vec::new(), contents.nonzero());
    for Piece { pages, .. } in pieces.iter().filter(|it| matches!(it.source, Source::Own)) {
        let base = hashes.len();
        hashes.resize(base + pages.len(), ZERO);
        let rest = &all[all.partition_point(|it| it.0 < pages.start)..];
        for &(page, hash) in rest.iter().take_while(|it| it.0 < pages.end) {
            hashes[base + (page - pages.start) as usize] = hash;
        }
    }
    hashes
}
