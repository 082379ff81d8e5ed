//! Pages on their way to a pool.

use std::collections::HashSet;
use std::io;

use quickmatch_mmtemplate::{Hash, Page};

use super::bucket::Bucket;
use super::pack::{PACK_PAGES, Pack};
use super::pool::Pool;

/// The next pack. Pages keep the order in which they are added.
pub struct Packer<'a> {
    bucket: &'a dyn Bucket,
    pool: &'a Pool,
    hashes: Vec<Hash>,
    pages: Vec<Page>,
    waiting: HashSet<Hash>,
    /// The size of the packs that it has stored.
    pub stored_bytes: u64,
}

impl<'a> Packer<'a> {
    pub fn new(bucket: &'a dyn Bucket, pool: &'a Pool) -> Self {
        let (hashes, pages, waiting) = Default::default();
        Self { bucket, pool, hashes, pages, waiting, stored_bytes: 0 }
    }

    /// The distinct hashes whose pages neither it nor the pool has. They must be added next.
    pub fn lacking(&mut self, hashes: &[Hash]) -> Vec<Hash> {
        let is_new = |hash: &Hash| self.pool.find(hash).is_none() && self.waiting.insert(*hash);
        hashes.iter().copied().filter(is_new).collect()
    }

    pub fn add<'p>(&mut self, pages: impl Iterator<Item = (&'p Hash, &'p Page)>) -> io::Result<()> {
        for (hash, page) in pages {
            self.hashes.push(*hash);
            self.pages.push(*page);
            if self.pages.len() == PACK_PAGES {
                self.flush()?;
            }
        }
        Ok(())
    }

    /// Returns once the store has every page that was added.
    pub fn flush(&mut self) -> io::Result<()> {
        if self.pages.is_empty() {
            return Ok(());
        }
        let (pack, bytes) = Pack::build(&self.pool.folder, &self.hashes, &self.pages)?;
        self.bucket.put(&pack.key, &bytes)?;
        self.stored_bytes += pack.bytes();
        self.pool.add(pack);
        self.pages.clear();
        self.hashes.drain(..).for_each(|hash| _ = self.waiting.remove(&hash));
        Ok(())
    }
}
