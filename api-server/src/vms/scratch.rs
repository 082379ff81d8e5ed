//! The place for all that a restart may throw away. Every call blocks.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::data_dir::{create_private_dir, remove_dir};

pub struct Scratch {
    pub path: PathBuf,
}

/// An open folder, which is deleted when it is dropped.
pub struct Folder {
    dir: File,
    place: TempDir,
}

impl Scratch {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        remove_dir(&path).and_then(|()| create_private_dir(&path))?;
        Ok(Self { path })
    }

    pub fn folder(&self) -> io::Result<Folder> {
        let place = TempDir::new_in(&self.path)?;
        Ok(Folder { dir: File::open(&place)?, place })
    }
}

impl Folder {
    /// A path that is short, and good in this process alone.
    pub fn join(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.dir.as_raw_fd()).into()
    }

    /// Its path for other processes.
    pub fn path(&self) -> &Path {
        self.place.path()
    }
}
