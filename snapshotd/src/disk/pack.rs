//! Pages on disk.
//!
//! `ID.pages` is up to 65,536 pages, and nothing else. It is synced before it has that name, and
//! never changes. `ID.hashes` lists them: a header, a hash for each page, and a hash of all that. It
//! follows from the pages, so it is never synced, and is made again if it is wrong or of another
//! version.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use blake3::{Hasher, OUT_LEN};
use quickmatch_mmtemplate::{Hash, PAGE_SIZE, Page, ZERO_PAGE, hash_pages};

use crate::BATCH;

pub const MAX_PAGES: u32 = 1 << 16;

/// A magic word, and the version.
const HEADER: &[u8; 8] = b"QMPK\x01\0\0\0";

pub const PAGES: &str = "pages";
pub const HASHES: &str = "hashes";

pub struct Pack {
    /// Its path in its pool, with no extension.
    pub path: PathBuf,
    pages: File,
    hashes: File,
    len: AtomicU32,
    /// The draft that alone may use it, or 0 once it is durable.
    pub owner: AtomicU64,
    /// How many drafts count on its pages.
    pins: AtomicUsize,
    /// Whether any has since the present collection began.
    pub is_wanted: AtomicBool,
    /// A collection is about to delete it, so no draft may count on it.
    pub is_condemned: AtomicBool,
}

/// Keeps a pack's pages from being collected.
pub struct Pin(pub Arc<Pack>);

impl Pack {
    /// One whose `pages` are about to be written.
    pub fn begin(path: PathBuf, pages: File, hashes: File, owner: u64) -> io::Result<Self> {
        hashes.write_all_at(HEADER, 0)?;
        Ok(Self::new(path, pages, hashes, 0, owner))
    }

    pub fn open(path: &Path) -> io::Result<Self> {
        let pages = File::open(path.with_extension(PAGES))?;
        let len = (pages.metadata()?.len() / PAGE_SIZE as u64).min(MAX_PAGES.into()) as u32;
        let mut options = File::options();
        let hashes =
            options.read(true).write(true).create(true).open(path.with_extension(HASHES))?;
        let pack = Self::new(path.into(), pages, hashes, len, 0);
        let (mut header, mut stored) = ([0; HEADER.len()], [0; OUT_LEN]);
        let is_sound = pack.hashes.read_exact_at(&mut header, 0).is_ok()
            && header == *HEADER
            && pack.hashes.read_exact_at(&mut stored, offset(len)).is_ok()
            && pack.checksum()? == stored;
        if !is_sound {
            tracing::warn!("Listing the pages of {} again", path.display());
            pack.hashes.write_all_at(HEADER, 0)?;
            pack.hashes.set_len(offset(len))?;
            pack.check(|_, _| Ok(()))?;
        }
        Ok(pack)
    }

    fn new(path: PathBuf, pages: File, hashes: File, len: u32, owner: u64) -> Self {
        let (pins, is_wanted, is_condemned) = Default::default();
        let (len, owner) = (len.into(), owner.into());
        Self { path, pages, hashes, len, owner, pins, is_wanted, is_condemned }
    }

    /// Its pages.
    pub fn len(&self) -> u32 {
        self.len.load(SeqCst)
    }

    pub fn bytes(&self) -> u64 {
        u64::from(self.len()) * PAGE_SIZE as u64
    }

    pub fn is_pinned(&self) -> bool {
        self.pins.load(SeqCst) > 0
    }

    /// The listed hashes of up to `count` pages from `first`.
    pub fn hashes(&self, first: u32, count: usize) -> io::Result<Vec<Hash>> {
        let mut list = vec![[0; OUT_LEN]; count.min(self.len().saturating_sub(first) as usize)];
        self.hashes.read_exact_at(list.as_flattened_mut(), offset(first))?;
        Ok(list.into_iter().map(Hash::from_bytes).collect())
    }

    /// Reads from page `first` on. What the disk cannot give is zero, and so fails its hash.
    pub fn read(&self, first: u32, pages: &mut [Page]) {
        if let Err(error) = self.read_exactly(first, pages) {
            tracing::warn!("Could not read {}: {error}", self.path.display());
            for (number, page) in (first..).zip(pages.chunks_mut(1)) {
                self.read_exactly(number, page).unwrap_or_else(|_| page[0] = ZERO_PAGE);
            }
        }
    }

    pub fn read_exactly(&self, first: u32, pages: &mut [Page]) -> io::Result<()> {
        self.pages.read_exact_at(pages.as_flattened_mut(), u64::from(first) * PAGE_SIZE as u64)
    }

    /// Lists `hashes` for the pages from `first`, which may follow the last.
    pub fn list(&self, first: u32, hashes: &[Hash]) -> io::Result<()> {
        let list = Vec::from_iter(hashes.iter().map(|hash| *hash.as_bytes()));
        self.hashes.write_all_at(list.as_flattened(), offset(first))?;
        self.len.fetch_max(first + hashes.len() as u32, SeqCst);
        Ok(())
    }

    /// Ends the list with its checksum.
    pub fn seal(&self) -> io::Result<()> {
        self.hashes.write_all_at(self.checksum()?.as_bytes(), offset(self.len()))
    }

    /// Hashes every page, and corrects the list. So a damaged page is no longer held, and one that
    /// has been put right is again. `corrected` is told of each entry that changes.
    pub fn check(&self, mut corrected: impl FnMut(u32, &Hash) -> io::Result<()>) -> io::Result<()> {
        // The page cache may be right where the disk is not.
        _ = rustix::fs::fadvise(&self.pages, 0, None, rustix::fs::Advice::DontNeed);
        let mut pages = vec![ZERO_PAGE; BATCH];
        for first in (0..self.len()).step_by(BATCH) {
            let listed = self.hashes(first, BATCH)?;
            self.read(first, &mut pages[..listed.len()]);
            let found = hash_pages(&pages[..listed.len()]);
            if found != listed {
                self.list(first, &found)?;
                let mut changed = (first..).zip(&found).zip(listed).filter(|((_, a), b)| *a != b);
                changed.try_for_each(|((page, hash), _)| corrected(page, hash))?;
            }
        }
        self.seal()
    }

    /// Whoever has it open can still read it.
    pub fn delete(&self) -> io::Result<()> {
        [PAGES, HASHES].iter().try_for_each(|kind| fs::remove_file(self.path.with_extension(kind)))
    }

    fn checksum(&self) -> io::Result<Hash> {
        let list = super::files::reopen(&self.hashes)?.take(offset(self.len()));
        Ok(Hasher::new().update_reader(list)?.finalize())
    }
}

fn offset(page: u32) -> u64 {
    (HEADER.len() + page as usize * OUT_LEN) as u64
}

impl Pin {
    /// The caller holds its pool's lock.
    pub fn new(pack: &Arc<Pack>) -> Self {
        pack.pins.fetch_add(1, SeqCst);
        pack.is_wanted.store(true, SeqCst);
        Self(pack.clone())
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        self.0.pins.fetch_sub(1, SeqCst);
    }
}
