//! The server's half: pages found by their content.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::contents::read_pages;
use crate::segment::Draft;
use crate::{
    Contents, Extent, Hash, Layout, MAX_EXTENTS, MAX_PAGES, PAGE_SIZE, Segment, Sharing, Source,
    Stored, ZERO, bytes, plan,
};

type Piece = crate::Piece<Segment>;

/// A page of a segment.
type Place = (Arc<Segment>, u32);

/// A node's pools: the public one, and one for each domain.
#[derive(Debug, Default)]
pub struct Pools {
    public: Arc<Mutex<Index>>,
    domains: Mutex<HashMap<String, Arc<Mutex<Index>>>>,
}

/// Where regions are stored. A hash resolves in this pool and the public one, and nowhere else,
/// so no region is given a segment that holds another domain's pages.
#[derive(Clone, Debug)]
pub struct Pool {
    own: Arc<Mutex<Index>>,
    /// Locked after `own`. `None` in the public pool itself.
    public: Option<Arc<Mutex<Index>>>,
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
    /// This page's hash is in neither this pool nor the public one.
    #[error("page {0} is not in the pool")]
    Unknown(u32),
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
}

impl Pool {
    /// Stores the pages of `file`, which may be sparse, as at most `budget` extents. A region
    /// that the pool already has is returned as it is.
    pub fn intern(&self, file: &File, budget: usize) -> Result<Arc<Stored>, PoolError> {
        self.store(Contents::of(file)?, budget, Some(file))
    }

    /// Lays out a region from its hashes alone, as at most `budget` extents.
    pub fn resolve(&self, contents: &Contents, budget: usize) -> Result<Arc<Stored>, PoolError> {
        self.store(contents.clone(), budget, None)
    }

    /// The size of this pool's segments, with any pages in them that no region needs now.
    pub fn held_bytes(&self) -> u64 {
        let index = lock(&self.own);
        let segments = index.segments.iter().filter_map(Weak::upgrade);
        segments.map(|segment| (segment.hashes.len() * PAGE_SIZE) as u64).sum()
    }

    fn store(
        &self,
        contents: Contents,
        budget: usize,
        file: Option<&File>,
    ) -> Result<Arc<Stored>, PoolError> {
        let budget = budget.min(MAX_EXTENTS);
        let key = (contents.digest(), budget);
        let mut own = lock(&self.own);
        own.forget_freed();
        if let Some(stored) = own.regions.get(&key).and_then(Weak::upgrade) {
            return Ok(stored);
        }
        let find = |hash: &Hash| {
            let public = self.public.as_ref().and_then(|public| lock(public).find(hash));
            public.or_else(|| own.find(hash))
        };
        let pieces = plan(&contents, budget, find);
        let (segment, unique) = copy_own_pieces(&contents, &pieces, file, find)?;
        let stored = Arc::new(assemble(contents, pieces, &segment, unique));
        own.add(&segment);
        own.regions.insert(key, Arc::downgrade(&stored));
        Ok(stored)
    }
}

/// Writes the new segment. Also returns how many of its pages the pool had not seen.
fn copy_own_pieces(
    contents: &Contents,
    pieces: &[Piece],
    file: Option<&File>,
    find: impl Fn(&Hash) -> Option<Place>,
) -> Result<(Arc<Segment>, usize), PoolError> {
    let own = || pieces.iter().filter(|piece| matches!(piece.source, Source::Own));
    let mut draft = Draft::new(own().map(|piece| piece.pages.len() as u32).sum())?;
    let mut unseen = HashSet::new();
    let mut buffer = [0; PAGE_SIZE];
    let mut offset = 0;
    for Piece { pages, .. } in own() {
        let rest = &contents.nonzero[contents.nonzero.partition_point(|at| at.0 < pages.start)..];
        for &(page, hash) in rest.iter().take_while(|at| at.0 < pages.end) {
            if let Some((segment, at)) = find(&hash) {
                segment.read(at, &mut buffer)?;
            } else {
                read_pages(file.ok_or(PoolError::Unknown(page))?, page, &mut buffer)?;
                // The file may be a VMM's, and a page under the wrong hash would reach others.
                if blake3::hash(&buffer) != hash {
                    return Err(PoolError::Changed(page));
                }
                unseen.insert(hash);
            }
            draft.write(offset + page - pages.start, hash, &buffer)?;
        }
        offset += pages.end - pages.start;
    }
    Ok((Arc::new(draft.seal()?), unseen.len()))
}

fn assemble(contents: Contents, pieces: Vec<Piece>, own: &Arc<Segment>, unique: usize) -> Stored {
    let unique = (unique * PAGE_SIZE) as u64;
    let cache = (own.hashes.len() * PAGE_SIZE) as u64 - unique;
    let mut sharing = Sharing { unique, cache, ..Sharing::default() };
    let mut layout = Layout { pages: contents.pages, extents: Vec::new() };
    let mut segments: Vec<Arc<Segment>> = Vec::new();
    let mut own_offset = 0;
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
            Source::Own => {
                own_offset += pages;
                (own.clone(), own_offset - pages)
            }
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
