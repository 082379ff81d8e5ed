//! The files in which a pool holds its pages.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::contents::read_pages;
use crate::{Hash, PAGE_SIZE, ZERO, bytes};

/// Pages in a memory file that nobody can change. Its descriptor is read-only.
///
/// The memory is freed once no [`crate::Stored`] region uses the segment and no VMM maps it.
#[derive(Debug)]
pub struct Segment {
    file: File,
    /// The hash of each page. Zero pages are holes.
    pub(crate) hashes: Vec<Hash>,
    is_huge: AtomicBool,
}

impl Segment {
    /// Moves it onto huge pages, so that one fault can map 2 MiB of it. Its holes then take
    /// memory. This needs Linux 6.1, and free huge pages.
    pub fn use_huge_pages(&self) -> io::Result<()> {
        if !self.is_huge() {
            crate::region::collapse(&self.as_fd().try_clone_to_owned()?, self.hashes.len() as u32)?;
            self.is_huge.store(true, Relaxed);
        }
        Ok(())
    }

    /// Whether that has been done.
    pub fn is_huge(&self) -> bool {
        self.is_huge.load(Relaxed)
    }

    pub(crate) fn read(&self, offset: u32, page: &mut [u8; PAGE_SIZE]) -> io::Result<()> {
        read_pages(&self.file, offset, page)
    }
}

impl AsRef<[Hash]> for Segment {
    fn as_ref(&self) -> &[Hash] {
        &self.hashes
    }
}

impl AsFd for Segment {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// A segment that is still being written.
pub(crate) struct Draft(Segment);

impl Draft {
    pub fn new(pages: u32) -> io::Result<Self> {
        let (hashes, is_huge) = (vec![ZERO; pages as usize], AtomicBool::new(false));
        Ok(Self(Segment { file: memory_file(pages)?, hashes, is_huge }))
    }

    pub fn write(&mut self, offset: u32, hash: Hash, page: &[u8; PAGE_SIZE]) -> io::Result<()> {
        self.0.hashes[offset as usize] = hash;
        self.0.file.write_all_at(page, bytes(offset) as u64)
    }

    pub fn seal(self) -> io::Result<Segment> {
        Ok(Segment { file: seal(&self.0.file, SealFlags::WRITE)?, ..self.0 })
    }
}

/// A file of holes.
pub(crate) fn memory_file(pages: u32) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(memfd_create("quickmatch-segment", flags)?);
    file.set_len(bytes(pages) as u64).and(Ok(file))
}

/// Fixes the size of such a file, forbids `writes`, and gives a read-only descriptor.
pub(crate) fn seal(file: &File, writes: SealFlags) -> io::Result<File> {
    fcntl_add_seals(file, writes | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL)?;
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
