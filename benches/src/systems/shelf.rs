//! Where the baselines keep their files: in memory, or on a disk.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Contents, PAGE_SIZE, PageSet, Pools, Split};
use rustix::fs::{Advice, MemfdFlags, fadvise, memfd_create};

pub struct Shelf {
    /// A folder on a disk.
    disk: PathBuf,
    pub is_on_disk: bool,
    /// Every baseline and function that uses an image maps the same copy.
    images: Mutex<HashMap<PathBuf, File>>,
    splits: Mutex<HashMap<PathBuf, Arc<Split>>>,
}

impl Shelf {
    pub fn new(disk: &Path, is_on_disk: bool) -> Self {
        Self { disk: disk.into(), is_on_disk, images: Mutex::default(), splits: Mutex::default() }
    }

    /// An empty file with no name.
    pub fn file(&self) -> io::Result<File> {
        if self.is_on_disk { self.file_on_disk() } else { memory_file() }
    }

    pub fn file_on_disk(&self) -> io::Result<File> {
        tempfile::tempfile_in(&self.disk)
    }

    /// Puts a snapshot's RAM, which is in memory, where it belongs.
    pub fn put(&self, ram: File) -> io::Result<File> {
        if self.is_on_disk { copy(&ram, self.file()?) } else { Ok(ram) }
    }

    /// A code image, unless it must first be [split](Self::split).
    pub fn code(&self, path: &Path) -> io::Result<Option<Arc<Split>>> {
        if self.is_on_disk || path.metadata()?.len() < Split::WORTHWHILE {
            return Ok(Some(Split::cold(self.image(path, false)?.into())?.into()));
        }
        Ok(self.splits.lock().get(path).cloned())
    }

    /// Puts the huge pages of a code image that are `used` in memory, and leaves the rest on disk.
    pub fn split(&self, path: &Path, used: &PageSet) -> io::Result<Arc<Split>> {
        let split = Split::new(File::open(path)?.into(), used, &Pools::default().public())?;
        Ok(self.splits.lock().entry(path.into()).or_insert(split.into()).clone())
    }

    /// A whole image. In memory it is on huge pages wherever ours can be. A runtime's always is in
    /// memory, as ours is.
    pub fn image(&self, path: &Path, is_runtime: bool) -> io::Result<File> {
        if self.is_on_disk && !is_runtime {
            return File::open(path);
        }
        let mut images = self.images.lock();
        if let Some(known) = images.get(path) {
            return known.try_clone();
        }
        let image = File::open(path)?;
        let stored = Pools::default().public().intern(&image, 1).map_err(io::Error::other)?;
        let [segment] = stored.segments() else {
            return Err(io::Error::other("an image is empty"));
        };
        let _ = segment.use_huge_pages();
        images
            .entry(path.into())
            .or_insert(segment.as_fd().try_clone_to_owned()?.into())
            .try_clone()
    }
}

pub fn memory_file() -> io::Result<File> {
    Ok(memfd_create("baseline", MemfdFlags::CLOEXEC)?.into())
}

/// A name by which any process can open a file.
pub fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

pub fn bytes(pages: u32) -> u64 {
    u64::from(pages) * PAGE_SIZE as u64
}

pub fn pages_of(file: &File) -> io::Result<u32> {
    Ok(file.metadata()?.len().div_ceil(PAGE_SIZE as u64) as u32)
}

pub fn nonzero(file: &File) -> io::Result<PageSet> {
    let contents = Contents::of(file).map_err(io::Error::other)?;
    Ok(contents.nonzero().iter().map(|&(page, _)| page).collect())
}

/// Copies `from`, with holes for its zeros.
pub fn copy(from: &File, to: File) -> io::Result<File> {
    to.set_len(from.metadata()?.len())?;
    for run in nonzero(from)?.runs() {
        to.write_all_at(&read(from, run)?, bytes(run.start))?;
    }
    Ok(to)
}

/// Writes `runs` of `from` back to back.
pub fn gather(from: &File, runs: &[std::ops::Range<u32>], mut to: File) -> io::Result<File> {
    runs.iter().try_for_each(|run| io::Write::write_all(&mut to, &read(from, run)?)).and(Ok(to))
}

fn read(file: &File, pages: &std::ops::Range<u32>) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; pages.len() * PAGE_SIZE];
    file.read_exact_at(&mut buffer, bytes(pages.start)).and(Ok(buffer))
}

/// Drops a file from the page cache. It does nothing to one in memory.
pub fn uncache(file: &File) -> io::Result<()> {
    file.sync_data()?;
    Ok(fadvise(file, 0, None, Advice::DontNeed)?)
}
