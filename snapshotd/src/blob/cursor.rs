//! Finding some pages of a file, with only as much of its index as they need.

use std::collections::HashMap;
use std::io;

use parking_lot::RwLock;
use quickmatch_mmtemplate::{Hash, Page, PageSet, ZERO};

use super::{BATCH, Blob, FANOUT, Pages, read_nodes};

/// A file, and the index pages that have been read of it.
pub struct Cursor {
    blob: Blob,
    index: RwLock<HashMap<Hash, Box<Page>>>,
}

impl Cursor {
    /// One that has read nothing.
    pub fn new(blob: Blob) -> Self {
        Self { blob, index: RwLock::default() }
    }

    /// The hashes of the data pages with these `numbers`. Past the end they are [`ZERO`].
    pub fn hashes(&self, numbers: &[u32], source: &dyn Pages) -> io::Result<Vec<Hash>> {
        let root = |&number: &u32| if number < self.blob.pages() { self.blob.root } else { ZERO };
        let mut hashes = Vec::from_iter(numbers.iter().map(root));
        for below in (0..self.blob.height()).rev() {
            self.fetch(&hashes, source)?;
            let index = self.index.read();
            for (hash, &number) in hashes.iter_mut().zip(numbers) {
                let entry = number as usize / FANOUT.pow(below) % FANOUT;
                let child = |page: &Page| Hash::from_bytes(page.as_chunks().0[entry]);
                *hash = index.get(hash).map_or(ZERO, |page| child(page));
            }
        }
        Ok(hashes)
    }

    /// Reads at most [`BATCH`] of those pages.
    pub fn read(&self, numbers: &[u32], pages: &mut [Page], source: &dyn Pages) -> io::Result<()> {
        let hashes = self.hashes(numbers, source)?;
        if !hashes.is_empty() && !hashes.contains(&ZERO) {
            return source.read(&hashes, pages);
        }
        pages.as_flattened_mut().fill(0);
        let nonzero = Vec::from_iter((0..).zip(hashes).filter(|node| node.1 != ZERO));
        for (node, page) in nonzero.iter().zip(read_nodes(source, &nonzero)?) {
            pages[node.0 as usize] = page;
        }
        Ok(())
    }

    /// The stretches of 128 pages that are not all zero. It reads none of the bottom index.
    pub fn occupied(&self, source: &dyn Pages) -> io::Result<PageSet> {
        let mut nodes = self.blob.top();
        for height in (2..=self.blob.height()).rev() {
            nodes = self.blob.children(&nodes, height, source)?;
        }
        let starts = nodes.iter().map(|node| node.0 * FANOUT as u32);
        Ok(starts.map(|start| start..self.blob.pages().min(start + FANOUT as u32)).collect())
    }

    fn fetch(&self, hashes: &[Hash], source: &dyn Pages) -> io::Result<()> {
        let mut unread = Vec::from_iter(hashes.iter().map(|&hash| (0, hash)));
        unread.dedup();
        unread.retain(|(_, hash)| *hash != ZERO && !self.index.read().contains_key(hash));
        for batch in unread.chunks(BATCH) {
            let pages = read_nodes(source, batch)?.into_iter().map(Box::new);
            self.index.write().extend(batch.iter().map(|node| node.1).zip(pages));
        }
        Ok(())
    }
}
