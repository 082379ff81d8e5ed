//! The server's half: pages found by their content.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::contents::read_pages;
use crate::placement::place;
use crate::segment::Draft;
use crate::{
    Contents, Extent, Hash, Layout, MAX_EXTENTS, MAX_PAGES, PAGE_SIZE, Page, Segment, Sharing,
    Source, Stored, ZERO, ZERO_PAGE, bytes, hash_pages, plan,
};

type Piece = crate::Piece<Segment>;

/// A page of a segment.
type Place = (Arc<Segment>, u32);

/// How many pages are asked for at a time.
const BATCH: usize = 256;

/// A node's pools: the public one, and one for each domain.
#[derive(Debug, Default)]
pub struct Pools {
    public: Arc<Shared>,
    domains: Mutex<HashMap<String, Arc<Shared>>>,
}

/// Where regions are stored. A hash resolves in this pool and the public one, and nowhere else,
/// so no region is given a segment that holds another domain's pages.
#[derive(Clone, Debug)]
pub struct Pool {
    own: Arc<Shared>,
    /// `None` in the public pool itself.
    public: Option<Arc<Shared>>,
}

#[derive(Debug, Default)]
struct Shared {
    index: Mutex<Index>,
    /// Regions are stored one at a time, so that each can share with all before it.
    storing: Mutex<()>,
}

/// Why a region could not be stored. The pool is as it was.
#[derive(Debug, thiserror::Error)]
pub enum PoolError {
    /// The file has this many bytes, which is over [`MAX_PAGES`].
    #[error("a region of {0} bytes is over the limit of {limit}", limit = bytes(MAX_PAGES))]
    TooLarge(u64),
    /// This page was written between being hashed and being copied.
    #[error("page {0} changed while it was being stored")]
    Changed(u32),
    /// The host refused.
    #[error("cannot store pages: {0}")]
    Io(#[from] io::Error),
}

impl Pools {
    /// The pool that every domain can read. Only the operator's runtimes belong in it.
    pub fn public(&self) -> Pool {
        Pool { own: self.public.clone(), public: None }
    }

    /// A domain's pool.
    pub fn domain(&self, name: &str) -> Pool {
        let own = lock(&self.domains).entry(name.to_owned()).or_default().clone();
        Pool { own, public: Some(self.public.clone()) }
    }

    /// The size of all their segments.
    pub fn held_bytes(&self) -> u64 {
        lock(&self.domains).values().chain([&self.public]).map(|pool| pool.held_bytes()).sum()
    }
}

impl Pool {
    /// Stores the pages of `file`, which may be sparse, as at most `budget` extents. A region
    /// that the pool already has is returned as it is.
    pub fn intern(&self, file: &File, budget: usize) -> Result<Arc<Stored>, PoolError> {
        self.fetch(Contents::of(file)?, budget, |wanted, pages| {
            let mut rest = &mut *pages;
            for run in wanted.chunk_by(|a, b| a.0 + 1 == b.0) {
                let (now, later) = rest.split_at_mut(run.len());
                read_pages(file, run[0].0, now.as_flattened_mut())?;
                rest = later;
            }
            // The file may be a VMM's, and a page under the wrong hash would reach others.
            let changed = wanted.iter().zip(hash_pages(pages)).find(|(it, hash)| it.1 != *hash);
            changed.map_or(Ok(()), |(it, _)| Err(PoolError::Changed(it.0)))
        })
    }

    /// The same for a region whose hashes are known. `read` is asked for the pages that the pool
    /// lacks, by number and hash, at most 256 at a time. It must give exactly those.
    pub fn fetch<E: From<io::Error>>(
        &self,
        contents: Contents,
        budget: usize,
        read: impl FnMut(&[(u32, Hash)], &mut [Page]) -> Result<(), E>,
    ) -> Result<Arc<Stored>, E> {
        let budget = budget.min(MAX_EXTENTS);
        let key = (contents.digest(), budget);
        let _storing = lock(&self.own.storing);
        lock(&self.own.index).forget_freed();
        if let Some(stored) = lock(&self.own.index).regions.get(&key).and_then(Weak::upgrade) {
            return Ok(stored);
        }
        let pieces = plan(&contents, budget, |hash| self.find(hash));
        let own = pieces.iter().filter(|piece| matches!(piece.source, Source::Own));
        let own = Vec::from_iter(own.map(|piece| piece.pages.clone()));
        let (offsets, size) = place(&own);
        let (segment, unique) =
            self.copy_own_pieces(&contents, own.iter().zip(&offsets), size, read)?;
        let stored = Arc::new(assemble(contents, pieces, (&segment, offsets), unique));
        let mut index = lock(&self.own.index);
        index.add(&segment);
        index.regions.insert(key, Arc::downgrade(&stored));
        Ok(stored)
    }

    /// Whether it has a page.
    pub fn holds(&self, hash: &Hash) -> bool {
        self.find(hash).is_some()
    }

    /// Copies out a page, and says whether it had it.
    pub fn read(&self, hash: &Hash, page: &mut Page) -> io::Result<bool> {
        self.find(hash).map_or(Ok(false), |(segment, at)| segment.read(at, page).and(Ok(true)))
    }

    /// The size of this pool's segments, with any pages in them that no region needs now.
    pub fn held_bytes(&self) -> u64 {
        self.own.held_bytes()
    }

    fn find(&self, hash: &Hash) -> Option<Place> {
        self.public.iter().chain([&self.own]).find_map(|pool| lock(&pool.index).find(hash))
    }

    /// Writes the new segment, of `size` pages, with each piece at its offset. Also returns how many
    /// of its pages the pool had not seen.
    fn copy_own_pieces<'a, E: From<io::Error>>(
        &self,
        contents: &Contents,
        pieces: impl Iterator<Item = (&'a Range<u32>, &'a u32)>,
        size: u32,
        mut read: impl FnMut(&[(u32, Hash)], &mut [Page]) -> Result<(), E>,
    ) -> Result<(Arc<Segment>, usize), E> {
        let mut draft = Draft::new(size)?;
        let (mut buffer, mut unseen) = (vec![ZERO_PAGE; BATCH], HashSet::new());
        for (pages, offset) in pieces {
            let place = |page: u32| offset + page - pages.start;
            let index = |page: u32| contents.nonzero.partition_point(|it| it.0 < page);
            for batch in contents.nonzero[index(pages.start)..index(pages.end)].chunks(BATCH) {
                let mut lacking = Vec::new();
                for &(page, hash) in batch {
                    match self.read(&hash, &mut buffer[0])? {
                        true => draft.write(place(page), hash, &buffer[0])?,
                        false => lacking.push((page, hash)),
                    }
                }
                if !lacking.is_empty() {
                    read(&lacking, &mut buffer[..lacking.len()])?;
                }
                for (&(page, hash), bytes) in lacking.iter().zip(&buffer) {
                    draft.write(place(page), hash, bytes)?;
                    unseen.insert(hash);
                }
            }
        }
        Ok((Arc::new(draft.seal()?), unseen.len()))
    }
}

impl Shared {
    fn held_bytes(&self) -> u64 {
        let index = lock(&self.index);
        let segments = index.segments.iter().filter_map(Weak::upgrade);
        segments.map(|segment| (segment.hashes.len() * PAGE_SIZE) as u64).sum()
    }
}

fn assemble(
    contents: Contents,
    pieces: Vec<Piece>,
    (own, offsets): (&Arc<Segment>, Vec<u32>),
    unique: usize,
) -> Stored {
    let unique = (unique * PAGE_SIZE) as u64;
    let cache = (own.hashes.len() * PAGE_SIZE) as u64 - unique;
    let mut sharing = Sharing { unique, cache, ..Sharing::default() };
    let mut layout = Layout { pages: contents.pages, extents: Vec::new() };
    let mut segments: Vec<Arc<Segment>> = Vec::new();
    let mut offsets = offsets.into_iter();
    for piece in pieces {
        let (page, pages) = (piece.pages.start, piece.pages.len() as u32);
        let (segment, offset) = match piece.source {
            Source::Zero => {
                sharing.zero += bytes(pages) as u64;
                continue;
            }
            Source::Pooled(segment, offset) => {
                sharing.shared += bytes(pages) as u64;
                (segment, offset)
            }
            Source::Own => (own.clone(), offsets.next().expect("each has been placed")),
        };
        let known = segments.iter().position(|known| Arc::ptr_eq(known, &segment));
        let index = known.unwrap_or_else(|| {
            segments.push(segment);
            segments.len() - 1
        });
        layout.extents.push(Extent { page, pages, segment: index as u32, offset });
    }
    Stored { contents, layout, segments, sharing }
}

/// What one pool holds. It keeps nothing alive.
#[derive(Debug, Default)]
struct Index {
    /// Oldest first.
    segments: Vec<Weak<Segment>>,
    /// The oldest copy of each page.
    pages: HashMap<Hash, (Weak<Segment>, u32)>,
    /// Whole regions, by digest and budget.
    regions: HashMap<(Hash, usize), Weak<Stored>>,
}

impl Index {
    fn find(&self, hash: &Hash) -> Option<Place> {
        let (segment, offset) = self.pages.get(hash)?;
        Some((segment.upgrade()?, *offset))
    }

    fn add(&mut self, segment: &Arc<Segment>) {
        if segment.hashes.is_empty() {
            return;
        }
        self.segments.push(Arc::downgrade(segment));
        for (offset, hash) in (0..).zip(&segment.hashes).filter(|(_, hash)| **hash != ZERO) {
            self.pages.entry(*hash).or_insert_with(|| (Arc::downgrade(segment), offset));
        }
    }

    /// Starts afresh if a segment has gone, since another may hold copies of its pages.
    fn forget_freed(&mut self) {
        self.regions.retain(|_, stored| stored.strong_count() > 0);
        if self.segments.iter().any(|segment| segment.strong_count() == 0) {
            self.pages.clear();
            let segments = std::mem::take(&mut self.segments);
            segments.iter().filter_map(Weak::upgrade).for_each(|segment| self.add(&segment));
        }
    }
}

/// Every entry is true by itself, so a panic half-way through an update leaves nothing wrong.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
