//! Folders of files that never change. They are shared by hard links, so what a VM or a template
//! uses outlives the upload, the runtime or the template that it came from. Every call blocks.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::mem::take;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use rustix::fs::{CWD, RenameFlags};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use uuid::Uuid;

use crate::data_dir::create_private_dir;

/// A file in a [`Folder`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// The state of the CPUs and the devices.
    State,
    Ram,
    /// The disk as it was uploaded.
    Disk,
    /// All that has been written to the disk.
    Layer,
    /// A unikernel's images.
    Runtime,
    Code,
}

impl Part {
    pub fn name(self) -> &'static str {
        match self {
            Self::State => "state",
            Self::Ram => "ram",
            Self::Disk => "disk",
            Self::Layer => "layer",
            Self::Runtime => "runtime",
            Self::Code => "code",
        }
    }
}

/// The place for all that a restart may throw away.
pub struct Scratch {
    pub path: PathBuf,
}

impl Scratch {
    pub fn open(path: PathBuf) -> io::Result<Self> {
        unless_missing(fs::remove_dir_all(&path))?;
        create_private_dir(&path)?;
        Ok(Self { path })
    }

    /// An empty folder, which is deleted when it is dropped unless it has been kept.
    pub fn folder(&self) -> io::Result<Folder> {
        let path = self.unused_path();
        fs::create_dir(&path)?;
        Ok(Folder { dir: File::open(&path)?, doomed: Mutex::new(Some(path)) })
    }

    fn unused_path(&self) -> PathBuf {
        self.path.join(&Uuid::new_v4().simple().to_string()[16..])
    }
}

/// An open folder. Its files can be reached wherever it is moved.
pub struct Folder {
    dir: File,
    /// Its place in the scratch folder, if that is where it is.
    doomed: Mutex<Option<PathBuf>>,
}

impl Folder {
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { dir: File::open(path)?, doomed: Mutex::new(None) })
    }

    /// A path that is short, and good in this process for as long as the folder is open.
    pub fn join(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.dir.as_raw_fd()).into()
    }

    /// Its path for other processes, while it is in the scratch folder.
    pub fn scratch_path(&self) -> Option<PathBuf> {
        self.doomed.lock().clone()
    }

    pub fn path(&self, part: Part) -> PathBuf {
        self.join(part.name())
    }

    pub fn create(&self, part: Part) -> io::Result<File> {
        File::create_new(self.path(part))
    }

    pub fn read(&self, part: Part) -> io::Result<File> {
        File::open(self.path(part))
    }

    pub fn find(&self, part: Part) -> io::Result<Option<File>> {
        unless_missing(self.read(part))
    }

    /// Makes `file` a part of this folder too. It is copied only from another file system.
    pub fn link(&self, part: Part, file: &Path) -> io::Result<()> {
        match fs::hard_link(file, self.path(part)) {
            Err(error) if error.kind() == ErrorKind::CrossesDevices => {
                fs::copy(file, self.path(part)).map(drop)
            }
            linked => linked,
        }
    }

    /// Moves it out of the scratch folder, to a `path` that must be free. Even after a power cut
    /// it is there with all its names, or is not there.
    pub fn keep(&self, path: &Path) -> io::Result<()> {
        self.dir.sync_all()?;
        let mut doomed = self.doomed.lock();
        let from = doomed.as_deref().ok_or(ErrorKind::InvalidInput)?;
        rustix::fs::renameat_with(CWD, from, CWD, path, RenameFlags::NOREPLACE)?;
        *doomed = None;
        sync_parent(path)
    }

    /// Moves it from `path` to the scratch folder, where it stays until it is dropped.
    pub fn discard(&self, path: &Path, scratch: &Scratch) -> io::Result<()> {
        let to = scratch.unused_path();
        fs::rename(path, &to)?;
        *self.doomed.lock() = Some(to);
        sync_parent(path)
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        /// It also does its work if a runtime that is stopping drops it unused.
        struct Removal(PathBuf);

        impl Drop for Removal {
            fn drop(&mut self) {
                if let Err(error) = unless_missing(fs::remove_dir_all(&self.0)) {
                    tracing::warn!("Could not delete {}: {error}", self.0.display());
                }
            }
        }

        // Freeing a large file takes a while.
        let removal = take(self.doomed.get_mut()).map(Removal);
        if let (Some(removal), Ok(runtime)) = (removal, Handle::try_current()) {
            runtime.spawn_blocking(|| drop(removal));
        }
    }
}

pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().ok_or(ErrorKind::InvalidInput)?)?.sync_all()
}

pub fn unless_missing<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
