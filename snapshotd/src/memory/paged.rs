//! A region whose pages are fetched as guests touch them, once for all of those guests.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Extent, Layout, PAGE_SIZE, PageSet, SparseSegment, ZERO_PAGE};

use crate::blob::Cursor;
use crate::sources::Reader;
use crate::{BATCH, Blob};

/// Each costs a start one mapping and one registration.
const MAX_EXTENTS: usize = 32;

/// A region, and as much of it as has come.
pub struct Paged {
    pub(super) layout: Layout,
    /// Each page lies in it where it does in the region.
    pub(super) segment: SparseSegment,
    cursor: Cursor,
    reader: Reader,
    /// The pages of its extents that have not come. It is held while any are on their way.
    holes: Mutex<Vec<bool>>,
    held: AtomicU64,
}

impl Paged {
    /// `occupied` must hold every page that is not zero.
    pub(super) fn new(blob: Blob, occupied: &PageSet, reader: Reader) -> io::Result<Self> {
        let (pages, covered) = (blob.pages(), cover(occupied));
        let mut holes = vec![false; pages as usize];
        covered.pages().for_each(|page| holes[page as usize] = true);
        let extents = covered.runs().iter().map(|run| Extent {
            page: run.start,
            pages: run.end - run.start,
            segment: 0,
            offset: run.start,
        });
        Ok(Self {
            layout: Layout { pages, extents: extents.collect() },
            segment: SparseSegment::new(pages)?,
            cursor: Cursor::new(blob),
            reader,
            holes: holes.into(),
            held: 0.into(),
        })
    }

    /// Fetches those of `wanted` that are holes.
    pub(super) fn fill(&self, wanted: &PageSet) -> io::Result<()> {
        let mut holes = self.holes.lock();
        let wanted =
            Vec::from_iter(wanted.pages().filter(|&page| holes.get(page as usize) == Some(&true)));
        let mut pages = vec![ZERO_PAGE; wanted.len().min(BATCH)];
        for batch in wanted.chunks(BATCH) {
            self.cursor.read(batch, &mut pages[..batch.len()], &self.reader)?;
            let mut rest = &pages[..];
            for run in batch.chunk_by(|a, b| a + 1 == *b) {
                let (now, later) = rest.split_at(run.len());
                self.segment.fill(run[0], now)?;
                holes[run[0] as usize..][..run.len()].fill(false);
                self.held.fetch_add((run.len() * PAGE_SIZE) as u64, Relaxed);
                rest = later;
            }
        }
        Ok(())
    }

    /// Whether a page that is not zero has come.
    pub(crate) fn holds(&self, page: u32) -> bool {
        self.holes.lock().get(page as usize) == Some(&false)
    }

    pub(super) fn held_bytes(&self) -> u64 {
        self.held.load(Relaxed)
    }
}

/// `occupied`, with its shortest gaps closed until it has few enough runs.
fn cover(occupied: &PageSet) -> PageSet {
    let mut gaps =
        Vec::from_iter(occupied.runs().windows(2).map(|pair| pair[0].end..pair[1].start));
    gaps.sort_by_key(|gap| std::cmp::Reverse(gap.len()));
    occupied.union(&gaps.into_iter().skip(MAX_EXTENTS - 1).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_gaps_stay_open() {
        let covered = cover(&(0..100u32).map(|number| number * number).collect());
        assert_eq!((covered.runs().len(), &covered.runs()[0]), (MAX_EXTENTS, &(0..68 * 68 + 1)));
    }
}
