//! Making a file's index as its pages go by.

use std::io;

use quickmatch_mmtemplate::{Hash, MAX_PAGES, Page, ZERO, ZERO_PAGE, hash_pages};

use super::{Blob, FANOUT, height, too_large};

/// The unfinished index page of each level. Finished ones are given to a function `keep`.
#[derive(Default)]
pub struct Builder {
    /// From the bottom up.
    levels: [Vec<Hash>; 5],
    pages: u32,
}

impl Builder {
    /// Adds the next data page.
    pub fn push(
        &mut self,
        hash: Hash,
        keep: &mut impl FnMut(Hash, &Page) -> io::Result<()>,
    ) -> io::Result<()> {
        if self.pages == MAX_PAGES {
            return Err(too_large());
        }
        self.pages += 1;
        self.add(0, hash, keep)
    }

    /// Adds zeros, up to the page with this number.
    pub fn skip_to(
        &mut self,
        page: u32,
        keep: &mut impl FnMut(Hash, &Page) -> io::Result<()>,
    ) -> io::Result<()> {
        while self.pages < page {
            if self.levels[0].is_empty() && page.min(MAX_PAGES) - self.pages >= FANOUT as u32 {
                self.pages += FANOUT as u32;
                self.add(1, ZERO, keep)?;
            } else {
                self.push(ZERO, keep)?;
            }
        }
        Ok(())
    }

    /// Ends the file at `bytes`, which must reach into the last page that was added, or beyond it.
    pub fn finish(
        mut self,
        bytes: u64,
        keep: &mut impl FnMut(Hash, &Page) -> io::Result<()>,
    ) -> io::Result<Blob> {
        self.skip_to(Blob { bytes, root: ZERO }.pages(), keep)?;
        let top = height(self.pages) as usize;
        for level in 0..top {
            if !self.levels[level].is_empty() {
                self.close(level, keep)?;
            }
        }
        Ok(Blob { bytes, root: self.levels[top].first().copied().unwrap_or(ZERO) })
    }

    fn add(
        &mut self,
        level: usize,
        hash: Hash,
        keep: &mut impl FnMut(Hash, &Page) -> io::Result<()>,
    ) -> io::Result<()> {
        self.levels[level].push(hash);
        if self.levels[level].len() == FANOUT { self.close(level, keep) } else { Ok(()) }
    }

    fn close(
        &mut self,
        level: usize,
        keep: &mut impl FnMut(Hash, &Page) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut page = ZERO_PAGE;
        for (entry, hash) in page.as_chunks_mut().0.iter_mut().zip(self.levels[level].drain(..)) {
            *entry = *hash.as_bytes();
        }
        let hash = hash_pages(std::slice::from_ref(&page))[0];
        if hash != ZERO {
            keep(hash, &page)?;
        }
        self.add(level + 1, hash, keep)
    }
}
