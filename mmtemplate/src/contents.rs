//! A region's pages, named by their hashes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::{Hash, MAX_PAGES, PAGE_SIZE, PoolError, ZERO, ZERO_PAGE, bytes, hash_pages};

/// How many pages are read at a time.
const BATCH: u32 = 64;

/// What a region holds, with no word on where: its size, and the BLAKE3 hash of each page.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Contents {
    pub(crate) pages: u32,
    /// The pages that are not zero, in order.
    pub(crate) nonzero: Vec<(u32, Hash)>,
}

impl Contents {
    /// A region of `pages`. `None` unless `nonzero` is in order, inside it and without [`ZERO`].
    pub fn new(pages: u32, nonzero: Vec<(u32, Hash)>) -> Option<Self> {
        let is_sound = pages <= MAX_PAGES
            && nonzero.is_sorted_by(|a, b| a.0 < b.0)
            && nonzero.iter().all(|&(page, hash)| page < pages && hash != ZERO);
        is_sound.then_some(Self { pages, nonzero })
    }

    /// The size of the region.
    pub fn pages(&self) -> u32 {
        self.pages
    }

    /// The number and hash of each page that is not zero, in order.
    pub fn nonzero(&self) -> &[(u32, Hash)] {
        &self.nonzero
    }

    /// Hashes a file, without reading its holes.
    pub fn of(file: &File) -> Result<Self, PoolError> {
        let size = file.metadata()?.len();
        if size > bytes(MAX_PAGES) as u64 {
            return Err(PoolError::TooLarge(size));
        }
        let pages = size.div_ceil(PAGE_SIZE as u64) as u32;
        let mut nonzero = Vec::new();
        let mut buffer = vec![ZERO_PAGE; BATCH as usize];
        let mut next = 0;
        while let Some(first) = next_data(file, next)?.filter(|&first| first < pages) {
            next = pages.min(first + BATCH);
            let batch = &mut buffer[..(next - first) as usize];
            read_pages(file, first, batch.as_flattened_mut())?;
            nonzero.extend((first..).zip(hash_pages(batch)).filter(|(_, hash)| *hash != ZERO));
        }
        Ok(Self { pages, nonzero })
    }

    /// One hash for the whole region.
    pub(crate) fn digest(&self) -> Hash {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.pages.to_le_bytes());
        for (page, hash) in &self.nonzero {
            hasher.update(&page.to_le_bytes()).update(hash.as_bytes());
        }
        hasher.finalize()
    }
}

/// The first page at or after `page` that is not in a hole.
fn next_data(file: &File, page: u32) -> io::Result<Option<u32>> {
    match seek(file, SeekFrom::Data(bytes(page) as u64)) {
        Ok(offset) => Ok(u32::try_from(offset / PAGE_SIZE as u64).ok().map(|at| at.max(page))),
        Err(Errno::NXIO) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Fills `buffer` from page `first` on. What lies past the end of the file is zero.
pub(crate) fn read_pages(file: &File, first: u32, buffer: &mut [u8]) -> io::Result<()> {
    let mut filled = 0;
    while filled < buffer.len() {
        match file.read_at(&mut buffer[filled..], (bytes(first) + filled) as u64)? {
            0 => break,
            count => filled += count,
        }
    }
    buffer[filled..].fill(0);
    Ok(())
}
