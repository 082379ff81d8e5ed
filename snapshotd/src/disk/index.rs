//! Where a pool's pages may be, in eight bytes a page.
//!
//! A slot holds 32 bits of a hash and a place, so whoever looks must confirm a match in the pack.
//! A large table is a mapped file with no name: like the packs it is then page cache, which the
//! kernel may drop, and the heap does not grow with the pool.

#![allow(unsafe_code)]

use std::io;
use std::path::{Path, PathBuf};

use memmap2::MmapMut;
use quickmatch_mmtemplate::Hash;
use rustix::fs::FallocateFlags;

const SMALLEST: usize = 512;

/// The slots of the largest table that is not a file.
const SMALL: usize = 1 << 15;

/// A page of a pack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub pack: u16,
    pub page: u16,
}

/// Open addressing with linear probes. A slot of zeros is empty.
pub struct Index {
    table: MmapMut,
    len: usize,
    /// Odd and secret, so that nobody can make pages that crowd one slot.
    multiplier: u64,
    scratch: PathBuf,
}

impl Index {
    pub fn new(scratch: &Path) -> io::Result<Self> {
        let multiplier = getrandom::u64().map_err(io::Error::other)? | 1;
        Ok(Self { table: table(scratch, SMALLEST)?, len: 0, multiplier, scratch: scratch.into() })
    }

    pub fn candidates(&self, hash: &Hash) -> impl Iterator<Item = Place> {
        let tag = self.tag(hash);
        let slots = self.probe(tag).map(|at| u64::from_ne_bytes(self.slots()[at]));
        slots.take_while(|&slot| slot != 0).filter(move |slot| slot >> 32 == tag).map(place)
    }

    pub fn insert(&mut self, hash: &Hash, Place { pack, page }: Place) -> io::Result<()> {
        if self.len >= self.slots().len() / 4 * 3 {
            self.rebuild(2 * self.slots().len(), |_| true)?;
        }
        self.put(self.tag(hash) << 32 | u64::from(pack) << 16 | u64::from(page));
        Ok(())
    }

    pub fn retain(&mut self, is_kept: impl Fn(Place) -> bool) -> io::Result<()> {
        self.rebuild(self.slots().len(), is_kept)
    }

    fn rebuild(&mut self, slots: usize, is_kept: impl Fn(Place) -> bool) -> io::Result<()> {
        let old = std::mem::replace(&mut self.table, table(&self.scratch, slots)?);
        self.len = 0;
        let old = old.as_chunks().0.iter().copied().map(u64::from_ne_bytes);
        old.filter(|&slot| slot != 0 && is_kept(place(slot))).for_each(|slot| self.put(slot));
        Ok(())
    }

    fn put(&mut self, slot: u64) {
        let free = self.probe(slot >> 32).find(|&at| self.slots()[at] == [0; 8]);
        let free = free.expect("a quarter of the table is empty");
        self.table.as_chunks_mut().0[free] = slot.to_ne_bytes();
        self.len += 1;
    }

    fn probe(&self, tag: u64) -> impl Iterator<Item = usize> + use<> {
        let slots = self.slots().len();
        let home = ((tag * slots as u64) >> 32) as usize;
        (home..slots).chain(0..home)
    }

    fn tag(&self, hash: &Hash) -> u64 {
        let start = u64::from_ne_bytes(hash.as_bytes().as_chunks().0[0]);
        (start.wrapping_mul(self.multiplier) >> 32).max(1)
    }

    fn slots(&self) -> &[[u8; 8]] {
        self.table.as_chunks().0
    }
}

fn place(slot: u64) -> Place {
    Place { pack: (slot >> 16) as u16, page: slot as u16 }
}

fn table(scratch: &Path, slots: usize) -> io::Result<MmapMut> {
    let in_a_file = || {
        let file = tempfile::tempfile_in(scratch)?;
        // Otherwise a store to it could find the disk full, and be answered by a signal.
        rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, 8 * slots as u64)?;
        // SAFETY: the file has no name, and this is its only descriptor.
        unsafe { MmapMut::map_mut(&file) }
    };
    // A store must open on a full disk, so that room can be made.
    (slots > SMALL)
        .then(in_a_file)
        .and_then(Result::ok)
        .map_or_else(|| MmapMut::map_anon(8 * slots), Ok)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_place_is_found_as_the_table_grows_into_a_file_and_loses_a_pack() {
        let scratch = tempfile::tempdir().unwrap();
        let mut index = Index::new(scratch.path()).unwrap();
        let entry = |page: u16| (blake3::hash(&page.to_le_bytes()), Place { pack: page % 3, page });
        let all = Vec::from_iter((0..40_000).map(entry));
        all.iter().for_each(|(hash, place)| index.insert(hash, *place).unwrap());
        index.retain(|place| place.pack != 1).unwrap();
        for (hash, place) in all {
            assert_eq!(index.candidates(&hash).any(|it| it == place), place.pack != 1);
        }
    }
}
