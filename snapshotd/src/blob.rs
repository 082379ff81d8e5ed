//! A file, as a tree of pages.
//!
//! Its *data* pages are the leaves. Above them are *index* pages, each of which holds the hashes of
//! 128 pages of the level below. Both kinds are pooled alike, so equal stretches of two files share
//! their index too, a stretch of zeros has none, and one hash vouches for every byte.

mod builder;
mod cursor;

use std::io::{self, Write};

use quickmatch_mmtemplate::{Contents, Hash, MAX_PAGES, PAGE_SIZE, Page, ZERO, ZERO_PAGE};
use serde::{Deserialize, Serialize};

pub use self::builder::Builder;
pub use self::cursor::Cursor;
use crate::Progress;

/// The most pages that are asked of anything at once.
pub const BATCH: usize = 256;

/// The most bytes in a file: 64 GiB.
pub const MAX_BYTES: u64 = MAX_PAGES as u64 * PAGE_SIZE as u64;

const FANOUT: usize = PAGE_SIZE / size_of::<Hash>();

/// Gives pages by their hashes.
pub trait Pages: Sync {
    /// Fills `pages` with exactly the pages that at most 256 `hashes` name, or fails. None of
    /// them is [`ZERO`].
    fn read(&self, hashes: &[Hash], pages: &mut [Page]) -> io::Result<()>;
}

/// The name of a file's content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blob {
    /// Its length, at most [`MAX_BYTES`]. The last page is filled out with zeros.
    pub bytes: u64,
    /// The hash of its top page.
    #[serde(with = "hex")]
    pub root: Hash,
}

/// Which kind of page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Level {
    /// One that holds hashes.
    Index,
    /// One of the file's own.
    Data,
}

/// A page, by its place in its level, and its hash.
pub type Node = (u32, Hash);

impl Blob {
    /// Its length, in pages.
    pub fn pages(&self) -> u32 {
        self.bytes.min(MAX_BYTES).div_ceil(PAGE_SIZE as u64) as u32
    }

    /// Visits every page that is not zero, at most [`BATCH`] at a time: the index from the top
    /// down, and then the data in order. An index page is visited before it is read from `source`.
    /// `progress` advances by [`Self::bytes`].
    pub(crate) fn walk(
        &self,
        source: &dyn Pages,
        progress: &Progress,
        mut visit: impl FnMut(Level, &[Node]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut nodes = self.top();
        for height in (2..=self.height()).rev() {
            nodes.chunks(BATCH).try_for_each(|batch| visit(Level::Index, batch))?;
            nodes = self.children(&nodes, height, source)?;
        }
        if self.height() > 0 {
            nodes.chunks(BATCH).try_for_each(|batch| visit(Level::Index, batch))?;
        }
        // The bottom level is 128 times the size of the rest, and is never held whole.
        let mut done = 0;
        for batch in nodes.chunks(BATCH / 4) {
            let data = if self.height() > 0 { &self.children(batch, 1, source)? } else { batch };
            for batch in data.chunks(BATCH) {
                visit(Level::Data, batch)?;
                let end = batch.last().map_or(0, |last| u64::from(last.0) * PAGE_SIZE as u64);
                progress.advance(end - done);
                done = end;
            }
        }
        progress.advance(self.bytes.saturating_sub(done));
        Ok(())
    }

    /// The hash of every data page.
    pub fn contents(&self, source: &dyn Pages) -> io::Result<Contents> {
        let mut nonzero = Vec::new();
        self.walk(source, &Progress::default(), |level, nodes| {
            nonzero.extend(nodes.iter().filter(|_| level == Level::Data));
            Ok(())
        })?;
        Contents::new(self.pages(), nonzero).ok_or(io::ErrorKind::InvalidData.into())
    }

    /// Gives `write` each run of pages that are not zero, in order, with its offset in bytes.
    pub fn read(
        &self,
        source: &dyn Pages,
        progress: &Progress,
        mut write: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        self.walk(source, progress, |level, nodes| {
            if level == Level::Index {
                return Ok(());
            }
            let pages = read_nodes(source, nodes)?;
            let mut rest = pages.as_flattened();
            for run in nodes.chunk_by(|a, b| a.0 + 1 == b.0) {
                let offset = u64::from(run[0].0) * PAGE_SIZE as u64;
                let (bytes, after) = rest.split_at(run.len() * PAGE_SIZE);
                write(offset, &bytes[..(self.bytes - offset).min(bytes.len() as u64) as usize])?;
                rest = after;
            }
            Ok(())
        })
    }

    /// Writes all of it to `out`, zeros too.
    pub fn write(&self, source: &dyn Pages, out: &mut dyn Write) -> io::Result<()> {
        static ZEROS: [u8; 64 * PAGE_SIZE] = [0; _];
        let mut done = 0;
        let mut write = |offset: u64, bytes: &[u8]| {
            for at in (done..offset).step_by(ZEROS.len()) {
                out.write_all(&ZEROS[..(offset - at).min(ZEROS.len() as u64) as usize])?;
            }
            done = offset + bytes.len() as u64;
            out.write_all(bytes)
        };
        self.read(source, &Progress::default(), &mut write)?;
        write(self.bytes, &[])
    }

    /// All of it, if that is at most `limit` bytes.
    pub fn to_vec(&self, source: &dyn Pages, limit: u64) -> io::Result<Vec<u8>> {
        if self.bytes > limit {
            let why = format!("a file of {} bytes is over its limit of {limit}", self.bytes);
            return Err(io::Error::new(io::ErrorKind::InvalidData, why));
        }
        let mut bytes = Vec::with_capacity(self.bytes as usize);
        self.write(source, &mut bytes).and(Ok(bytes))
    }

    /// The levels of index. A file of one page has none.
    fn height(&self) -> u32 {
        height(self.pages())
    }

    fn top(&self) -> Vec<Node> {
        Vec::from_iter((self.root != ZERO && self.bytes > 0).then_some((0, self.root)))
    }

    /// The nodes below `parents`, which are at `height`. Any that lie past the end are ignored, so
    /// a hostile tree is no larger than its length says.
    fn children(&self, parents: &[Node], height: u32, source: &dyn Pages) -> io::Result<Vec<Node>> {
        let width = self.pages().div_ceil((FANOUT as u32).pow(height - 1));
        let mut children = Vec::new();
        for batch in parents.chunks(BATCH) {
            for (parent, page) in batch.iter().zip(&read_nodes(source, batch)?) {
                let all = (parent.0 * FANOUT as u32..width).zip(entries(page));
                children.extend(all.filter(|child| child.1 != ZERO));
            }
        }
        Ok(children)
    }
}

/// The pages of at most [`BATCH`] `nodes`.
pub fn read_nodes(source: &dyn Pages, nodes: &[Node]) -> io::Result<Vec<Page>> {
    let mut pages = vec![ZERO_PAGE; nodes.len()];
    source.read(&Vec::from_iter(nodes.iter().map(|node| node.1)), &mut pages).and(Ok(pages))
}

/// The pages that at most [`BATCH`] `hashes` name, for a tier that is to store them by those names.
pub fn read_checked(source: &dyn Pages, hashes: &[Hash]) -> io::Result<Vec<Page>> {
    let mut pages = vec![ZERO_PAGE; hashes.len()];
    if !hashes.is_empty() {
        source.read(hashes, &mut pages)?;
    }
    if quickmatch_mmtemplate::hash_pages(&pages) != hashes {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "a page does not match its hash"));
    }
    Ok(pages)
}

/// The error for a file of over [`MAX_BYTES`].
pub fn too_large() -> io::Error {
    let why = format!("a file is over the limit of {} GiB", MAX_BYTES >> 30);
    io::Error::new(io::ErrorKind::FileTooLarge, why)
}

fn height(pages: u32) -> u32 {
    pages.saturating_sub(1).checked_ilog(FANOUT as u32).map_or(0, |log| log + 1)
}

fn entries(index: &Page) -> impl Iterator<Item = Hash> {
    index.as_chunks().0.iter().copied().map(Hash::from_bytes)
}

mod hex {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};

    use super::Hash;

    pub fn serialize<S: Serializer>(hash: &Hash, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&hash.to_hex())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Hash, D::Error> {
        Hash::from_hex(String::deserialize(from)?).map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{Heap, bytes_of, file, seeded};

    fn lengths() -> impl Strategy<Value = usize> {
        let edges = prop::sample::select(vec![0, 1, FANOUT, 2 * FANOUT]);
        (edges, 0..3usize, 0..3usize)
            .prop_map(|(pages, more, less)| ((pages + more) * PAGE_SIZE).saturating_sub(less))
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..seeded() })]

        #[test]
        fn a_file_reads_back_whole_and_page_by_page(
            len in lengths(),
            runs in prop::collection::vec((0..3u32, 1..200usize), 1..6),
        ) {
            let seeds = runs.iter().flat_map(|&(seed, count)| std::iter::repeat_n(seed, count));
            let bytes = &file(seeds.cycle().take(len.div_ceil(PAGE_SIZE)))[..len];
            let mut heap = Heap::default();
            let blob = heap.add(bytes);
            prop_assert!(bytes_of(&blob, &heap).unwrap() == bytes);
            let all = Vec::from_iter(0..blob.pages());
            let found = all.iter().copied().zip(Cursor::new(blob).hashes(&all, &heap).unwrap());
            let found = Vec::from_iter(found.filter(|node| node.1 != ZERO));
            prop_assert_eq!(found, blob.contents(&heap).unwrap().nonzero().to_vec());
        }

        #[test]
        fn any_page_may_be_called_the_root_of_any_length(pages in 0..40_000u64, seed in 0..4u32) {
            let mut heap = Heap::default();
            let root = heap.add(&file((0..300).map(|page| page % 5 * seed))).root;
            let blob = Blob { bytes: pages * 4000, root };
            let outcome = blob.read(&heap, &Progress::default(), |at, bytes| {
                assert!(at + bytes.len() as u64 <= blob.bytes);
                Ok(())
            });
            // Under a taller tree its data is taken for an index, of pages that nobody has.
            prop_assert_eq!(outcome.is_ok(), seed == 0 || blob.height() <= 2);
        }
    }

    #[test]
    fn the_largest_file_has_an_index_only_where_it_has_data() {
        let (mut heap, mut builder) = (Heap::default(), Builder::default());
        let data = heap.add(&file([1])).root;
        let mut keep = |hash, page: &Page| {
            heap.insert(hash, page);
            Ok(())
        };
        builder.skip_to(MAX_PAGES - 1, &mut keep).unwrap();
        builder.push(data, &mut keep).unwrap();
        assert!(builder.push(data, &mut keep).is_err());
        let blob = builder.finish(MAX_BYTES, &mut keep).unwrap();
        assert_eq!(blob.contents(&heap).unwrap().nonzero(), [(MAX_PAGES - 1, data)]);
        assert_eq!(heap.len(), 5);
        let last = MAX_PAGES - FANOUT as u32..MAX_PAGES;
        assert_eq!(Cursor::new(blob).occupied(&heap).unwrap().runs(), [last]);
    }
}
