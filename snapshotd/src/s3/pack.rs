//! One object of pages.
//!
//! It is a *table* and then *frames*. A frame is 16 pages, or what is left, compressed by zstd. The
//! table is [`MAGIC`], a version, 8 random bytes, the length of each frame in 4 bytes, and the hash
//! of each page. Its name is `HASH-PAGES`, so a listing says how much to read for the table, and
//! what that must be. The random bytes keep a name from being used twice.

use std::io::{self, ErrorKind};
use std::ops::Range;

use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, ZERO_PAGE, hash_pages};

use super::damaged;

/// Enough to compress well, and little enough to fetch for one fault.
pub const FRAME_PAGES: usize = 16;

/// The most pages in a pack: 8 MiB.
pub const PACK_PAGES: usize = 2048;

const MAGIC: [u8; 7] = *b"QMPACK\0";
/// Raised whenever an older Quickmatch would misread a pack.
const VERSION: u8 = 1;
const PREAMBLE: usize = 16;

/// More than zstd makes of the worst frame.
const MAX_FRAME: u32 = ((FRAME_PAGES + 1) * PAGE_SIZE) as u32;

/// What a pack's table says.
pub struct Pack {
    pub key: String,
    pub hashes: Vec<Hash>,
    /// Where each frame begins, and where the last ends.
    offsets: Vec<u64>,
}

/// What a pack's name says.
#[derive(Clone, Copy)]
pub struct Label {
    table: Hash,
    pages: usize,
}

impl Label {
    /// `None` for an object that is not ours.
    pub fn parse(name: &str) -> Option<Self> {
        let (table, pages) = name.split_once('-')?;
        let pages = pages.parse().ok().filter(|it| (1..=PACK_PAGES).contains(it))?;
        Some(Self { table: table.parse().ok()?, pages })
    }

    pub fn table_len(self) -> usize {
        PREAMBLE + self.pages.div_ceil(FRAME_PAGES) * 4 + self.pages * size_of::<Hash>()
    }
}

impl Pack {
    /// Makes one of at most [`PACK_PAGES`] for `folder`, and gives its bytes.
    pub fn build(folder: &str, hashes: &[Hash], pages: &[Page]) -> io::Result<(Self, Vec<u8>)> {
        let mut compressor = zstd::bulk::Compressor::new(zstd::DEFAULT_COMPRESSION_LEVEL)?;
        let frames = pages.chunks(FRAME_PAGES).map(|it| compressor.compress(it.as_flattened()));
        let frames = frames.collect::<io::Result<Vec<_>>>()?;
        let mut bytes = [&MAGIC[..], &[VERSION], &getrandom::u64()?.to_le_bytes()].concat();
        bytes.extend(frames.iter().flat_map(|frame| (frame.len() as u32).to_le_bytes()));
        bytes.extend(hashes.iter().flat_map(Hash::as_bytes));
        let label = Label { table: blake3::hash(&bytes), pages: pages.len() };
        let pack = Self::parse(format!("{folder}{}-{}", label.table, label.pages), label, &bytes)?;
        frames.iter().for_each(|frame| bytes.extend_from_slice(frame));
        Ok((pack, bytes))
    }

    /// Reads a table from a stranger.
    pub fn parse(key: String, label: Label, table: &[u8]) -> io::Result<Self> {
        // Another version may have a table of another length, so this comes before the checksum.
        if let Some(&[magic @ .., version]) = table.first_chunk::<8>()
            && (magic == MAGIC && version > VERSION)
        {
            let why = format!(
                "the pack {key} is in format {version}, and this version of Quickmatch reads \
                 format {VERSION}"
            );
            return Err(io::Error::new(ErrorKind::Unsupported, why));
        }
        let is_ours = table.starts_with(&MAGIC) && table.get(MAGIC.len()) == Some(&VERSION);
        if !is_ours || table.len() != label.table_len() || blake3::hash(table) != label.table {
            return Err(damaged(format!("the table of the pack {key} is damaged")));
        }
        let (lengths, hashes) = table[PREAMBLE..].split_at(label.pages.div_ceil(FRAME_PAGES) * 4);
        let mut offsets = vec![table.len() as u64];
        for len in lengths.as_chunks().0.iter().copied().map(u32::from_le_bytes) {
            if !(1..=MAX_FRAME).contains(&len) {
                return Err(damaged(format!("the table of the pack {key} is malformed")));
            }
            offsets.push(offsets[offsets.len() - 1] + u64::from(len));
        }
        let hashes = hashes.as_chunks().0.iter().copied().map(Hash::from_bytes).collect();
        Ok(Self { key, hashes, offsets })
    }

    /// The size of the object, if it is whole.
    pub fn bytes(&self) -> u64 {
        self.offsets[self.offsets.len() - 1]
    }

    /// Where some frames are in the object.
    pub fn span(&self, frames: Range<usize>) -> Range<u64> {
        self.offsets[frames.start]..self.offsets[frames.end]
    }

    /// The pages of a frame, checked, from `bytes` that begin at the offset `base`.
    pub fn unpack(&self, frame: usize, base: u64, bytes: &[u8]) -> io::Result<Vec<Page>> {
        let hashes = &self.hashes[frame * FRAME_PAGES..];
        let hashes = &hashes[..hashes.len().min(FRAME_PAGES)];
        let (span, mut pages) = (self.span(frame..frame + 1), vec![ZERO_PAGE; hashes.len()]);
        let packed = bytes.get((span.start - base) as usize..(span.end - base) as usize);
        match packed.map(|it| zstd::bulk::decompress_to_buffer(it, pages.as_flattened_mut())) {
            Some(Ok(_)) if hash_pages(&pages) == hashes => Ok(pages),
            _ => {
                Err(damaged(format!("the pack {} is damaged. Delete it, and push again", self.key)))
            }
        }
    }
}
