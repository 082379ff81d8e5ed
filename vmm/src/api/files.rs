//! Opening what the API names, with errors that say which path it was.

use std::fmt::Display;
use std::fs::{self, File, Metadata};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use super::{Refusal, Result, require};

/// Makes an error into one about `path`.
pub fn at<E: Display>(path: &Path) -> impl Fn(E) -> Refusal {
    move |why| format_args!("{path:?}: {why}").into()
}

/// A file or a block device that exists.
pub fn open(path: &Path, writable: bool) -> Result<File> {
    // A pipe that was named by mistake must not stop the API.
    let file = File::options().read(true).write(writable).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.map_err(at(path))?;
    let is_seekable =
        !file.metadata().map_err(at(path))?.is_dir() && crate::host::length(&file).is_ok();
    require(is_seekable, format_args!("{path:?}: it is not a file or a block device")).and(Ok(file))
}

/// A file or a pipe to add lines to. A pipe needs no reader yet, and never blocks.
pub fn open_log(path: &Path) -> Result<File> {
    let mut options = File::options();
    options.read(true).append(true).create(true).custom_flags(libc::O_NONBLOCK);
    options.open(path).map_err(at(path))
}

/// A file, by whatever path it is reached.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Inode(u64, u64);

impl From<Metadata> for Inode {
    fn from(file: Metadata) -> Self {
        Self(file.dev(), file.ino())
    }
}

/// A listening socket, whose name goes when it does, unless another has taken that.
pub struct Listener {
    pub socket: UnixListener,
    path: PathBuf,
    inode: Inode,
}

impl Listener {
    pub fn bind(path: &Path) -> Result<Self> {
        let socket = UnixListener::bind(path).map_err(at(path))?;
        let inode = fs::symlink_metadata(path).map_err(at(path))?.into();
        let listener = Self { socket, path: path.into(), inode };
        listener.socket.set_nonblocking(true)?;
        Ok(listener)
    }

    pub fn is_at(&self, path: &Path) -> bool {
        fs::symlink_metadata(path).is_ok_and(|file| self.inode == file.into())
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if self.is_at(&self.path) {
            let _ = fs::remove_file(&self.path);
        }
    }
}
