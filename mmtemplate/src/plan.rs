//! Choosing which pages of a region to share, when each extent costs a mapping.
//!
//! A region is first cut into pieces: zeros, runs that some segment already has, and new pages.
//! Sharing every run could take thousands of mappings. So we start from one extent, a new segment
//! that holds everything, and take pieces out of it, longest first, while the budget lasts. The
//! scraps that remain stay in line among the new pages, and so need no mapping of their own.

use std::cmp::Reverse;
use std::ops::Range;
use std::sync::Arc;

use crate::{Contents, Hash, ZERO};

/// The most segments that one region shares. Each costs a descriptor in every start.
const MAX_SHARED_SEGMENTS: usize = 15;

/// Where a piece's pages are to be.
pub enum Source<S> {
    /// Nowhere.
    Zero,
    /// In a segment that exists, from this page of it on.
    Pooled(Arc<S>, u32),
    /// In the region's new segment, after the pieces before it. They may include zeros.
    Own,
}

/// A stretch of a region.
pub struct Piece<S> {
    /// Its pages in the region.
    pub pages: Range<u32>,
    /// Where they are to be.
    pub source: Source<S>,
}

/// Covers the region with pieces, of which at most `budget`, or one, are not zero. A segment is
/// anything that gives the hash of each of its pages, and `find` gives a page of one.
pub fn plan<S: AsRef<[Hash]>>(
    contents: &Contents,
    budget: usize,
    find: impl Fn(&Hash) -> Option<(Arc<S>, u32)>,
) -> Vec<Piece<S>> {
    let pieces = cut(contents, find);
    let kept = choose(&pieces, budget.max(1));
    let mut plan: Vec<Piece<S>> = Vec::new();
    for (piece, kept) in pieces.into_iter().zip(kept) {
        match plan.last_mut() {
            _ if kept => plan.push(piece),
            Some(Piece { pages, source: Source::Own }) => pages.end = piece.pages.end,
            _ => plan.push(Piece { source: Source::Own, ..piece }),
        }
    }
    plan
}

fn cut<S: AsRef<[Hash]>>(
    contents: &Contents,
    find: impl Fn(&Hash) -> Option<(Arc<S>, u32)>,
) -> Vec<Piece<S>> {
    let mut pieces: Vec<Piece<S>> = Vec::new();
    let mut end = 0;
    for &(page, hash) in &contents.nonzero {
        match pieces.last_mut() {
            Some(last) if last.continues(page, hash) => last.pages.end = page + 1,
            _ => {
                pieces.push(Piece { pages: end..page, source: Source::Zero });
                let source = find(&hash).map_or(Source::Own, |(it, at)| Source::Pooled(it, at));
                pieces.push(Piece { pages: page..page + 1, source });
            }
        }
        end = page + 1;
    }
    pieces.push(Piece { pages: end..contents.pages, source: Source::Zero });
    pieces.retain(|piece| !piece.pages.is_empty());
    pieces
}

impl<S: AsRef<[Hash]>> Piece<S> {
    /// Whether this run's segment goes on as the region does: zeros up to `page`, then `hash`.
    fn continues(&self, page: u32, hash: Hash) -> bool {
        let Source::Pooled(segment, offset) = &self.source else { return false };
        let at = |page: u32| (offset + page - self.pages.start) as usize;
        let next =
            S::as_ref(segment).get(at(self.pages.end)..=at(page)).and_then(<[_]>::split_last);
        next.is_some_and(|(last, gap)| *last == hash && gap.iter().all(|hash| *hash == ZERO))
    }
}

/// Which pieces to keep out of the new segment.
fn choose<S>(pieces: &[Piece<S>], budget: usize) -> Vec<bool> {
    let mut order = Vec::from_iter(0..pieces.len());
    order.retain(|&index| !matches!(pieces[index].source, Source::Own));
    order.sort_by_key(|&index| Reverse(pieces[index].pages.len()));

    let mut kept = vec![false; pieces.len()];
    let mut segments = Vec::new();
    let mut mappings = 1;
    for index in order {
        let segment = match &pieces[index].source {
            Source::Pooled(segment, _) => Some(Arc::as_ptr(segment)),
            _ => None,
        };
        let another = segment.filter(|segment| !segments.contains(segment));
        // The extent that held this piece gives way to one for each side on which it goes on.
        let sides = [index.wrapping_sub(1), index + 1].map(|side| kept.get(side) == Some(&false));
        let added = sides.into_iter().chain([segment.is_some()]).filter(|&added| added).count();
        if mappings - 1 + added <= budget
            && (another.is_none() || segments.len() < MAX_SHARED_SEGMENTS)
        {
            mappings = mappings - 1 + added;
            segments.extend(another);
            kept[index] = true;
        }
    }
    kept
}
