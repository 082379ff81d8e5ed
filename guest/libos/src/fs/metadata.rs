//! What `stat` tells of a file.

use linux_raw_sys::general::{S_IFCHR, S_IFDIR, S_IFIFO, S_IFLNK, S_IFREG, S_IFSOCK};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    Device,
    Pipe,
    Socket,
    /// An `epoll` set, or the like.
    Anonymous,
}

impl Kind {
    /// Its bits in a mode.
    pub fn bits(self) -> u32 {
        match self {
            Self::File => S_IFREG,
            Self::Directory => S_IFDIR,
            Self::Symlink => S_IFLNK,
            Self::Device => S_IFCHR,
            Self::Pipe => S_IFIFO,
            Self::Socket => S_IFSOCK,
            Self::Anonymous => 0,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub volume: u32,
    pub number: u64,
    pub kind: Kind,
    pub permissions: u32,
    pub links: u32,
    /// Whether the program's user owns it. Root owns the rest.
    pub owned: bool,
    pub size: usize,
    /// The bytes of storage that it takes.
    pub stored: usize,
    /// For a device, its major and minor numbers.
    pub device: (u32, u32),
    /// Nanoseconds since the Unix epoch.
    pub accessed: i64,
    pub modified: i64,
    pub changed: i64,
}

impl Metadata {
    /// For a file that has no name, such as a pipe. Its address tells it from the others.
    pub fn unnamed<T>(kind: Kind, identity: &T) -> Self {
        Self {
            volume: 0,
            number: core::ptr::from_ref(identity).addr() as u32 as u64,
            kind,
            permissions: 0o600,
            links: 1,
            owned: true,
            size: 0,
            stored: 0,
            device: (0, 0),
            accessed: 0,
            modified: 0,
            changed: 0,
        }
    }

    /// Whether the program has all of `access`, which is made of `R_OK`, `W_OK` and `X_OK`.
    pub fn allows(&self, access: u32) -> bool {
        let granted = if self.owned { self.permissions >> 6 } else { self.permissions };
        granted & access == access
    }
}
