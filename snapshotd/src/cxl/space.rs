//! Where the bytes are: in a folder's files, or at offsets on a device.

use std::collections::HashSet;
use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FallocateFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;

use super::catalog::{Catalog, Id, Listed, Owner};
use super::head::{HEAD, Writer};
use super::window::Window;
use super::{about, damaged};
use crate::Domain;
use crate::disk::files;

pub const HUGE_PAGE: u64 = 2 << 20;

/// The smallest device.
const MIN_BYTES: usize = 2 * HEAD;

#[derive(Clone)]
pub struct Space {
    path: PathBuf,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    /// It has `head`, once there is a writer, and `DOMAIN.pool/ID` for each segment.
    Folder(Arc<Mutex<Option<HeadFile>>>),
    /// All of it, mapped read-only.
    Device(Arc<Window>),
}

struct HeadFile {
    /// Its device and inode, which change if the folder is emptied or mounted over.
    identity: (u64, u64),
    window: Arc<Window>,
}

/// The room for a segment that is being written.
pub enum Room {
    File(File),
    Span(Arc<Window>, Range<usize>),
}

impl Space {
    pub fn open(path: &Path) -> io::Result<Self> {
        let kind = || match fs::metadata(path)? {
            metadata if metadata.is_dir() => Ok(Kind::Folder(Arc::default())),
            metadata => {
                let len = device_len(&metadata)?;
                Ok(Kind::Device(Window::new(&File::open(path)?, len, false)?.into()))
            }
        };
        Ok(Self { path: path.into(), kind: kind().map_err(about(path.display()))? })
    }

    pub fn is_folder(&self) -> bool {
        matches!(self.kind, Kind::Folder(_))
    }

    /// A read-only window that begins with the head, if there is one.
    pub fn head(&self) -> io::Result<Option<Arc<Window>>> {
        let mut known = match &self.kind {
            Kind::Device(window) => return Ok(Some(window.clone())),
            Kind::Folder(known) => known.lock(),
        };
        let path = self.path.join("head");
        let identity = match fs::metadata(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            metadata => metadata.map(|it| (it.dev(), it.ino())).map_err(about(path.display()))?,
        };
        if known.as_ref().is_none_or(|it| it.identity != identity) {
            *known = Some(HeadFile { identity, window: map_file(&path, HEAD, false)?.into() });
        }
        Ok(known.as_ref().map(|it| it.window.clone()))
    }

    /// The same, writable, and made if need be.
    pub fn writable_head(&self) -> io::Result<Window> {
        if let Kind::Device(window) = &self.kind {
            let file = File::options().read(true).write(true).open(&self.path);
            let file = file.map_err(about(self))?;
            if file.metadata()?.is_file() {
                reserve(&file, window.len() as u64).map_err(about(self))?;
            }
            return Window::new(&file, window.len(), true);
        }
        let path = self.path.join("head");
        if !path.try_exists()? {
            // Its blocks are written now and never move, so that a host whose view of the file
            // system is out of date still sees each new catalog.
            let staged = files::stage(&self.path, &vec![0; HEAD]).map_err(about(self))?;
            match staged.persist_noclobber(&path) {
                Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => {
                    return Err(lost.error);
                }
                _ => files::sync_folder(&self.path)?,
            }
        }
        map_file(&path, HEAD, true)
    }

    /// A window that has a segment, and the segment's offset in it.
    pub fn window(&self, listed: &Listed) -> io::Result<(Arc<Window>, usize)> {
        if let Kind::Device(window) = &self.kind {
            return Ok((window.clone(), listed.start as usize));
        }
        match map_file(&self.path_of(listed), listed.bytes() as usize, false) {
            Err(error) if error.kind() == ErrorKind::NotFound => Err(damaged(format!(
                "{error}. If it was written since this host mounted the file system, mount it again"
            ))),
            window => Ok((window?.into(), 0)),
        }
    }

    /// A read-only descriptor of a folder's segment. One of a device would show every domain's.
    pub fn file(&self, listed: &Listed) -> io::Result<File> {
        File::open(self.path_of(listed)).map_err(about(self))
    }

    /// Finds room for a segment beside those of `catalog`, and notes in `listed` where.
    pub fn room(
        &self,
        writer: &Writer,
        catalog: &Catalog,
        listed: &mut Listed,
    ) -> io::Result<Room> {
        let bytes = listed.bytes();
        let full = || {
            let why = format!(
                "{self} is full: it has no room for {} KiB more. Delete templates, and collect",
                bytes >> 10
            );
            io::Error::new(ErrorKind::StorageFull, why)
        };
        if let Kind::Device(window) = &self.kind {
            listed.start = catalog.gap(HEAD as u64, window.len() as u64, bytes).ok_or_else(full)?;
            let span = listed.start as usize..(listed.start + bytes) as usize;
            return Ok(Room::Span(writer.window.clone(), span));
        }
        let create = || {
            files::create_folder(&self.folder(&listed.owner))?;
            let mut options = File::options();
            let file =
                options.write(true).create_new(true).mode(0o400).open(self.path_of(listed))?;
            // ext4 starts a file on a huge page only if it is asked for a whole number of them.
            let padded = if bytes < HUGE_PAGE { bytes } else { bytes.next_multiple_of(HUGE_PAGE) };
            let reserved = reserve(&file, padded).and_then(|()| file.set_len(bytes));
            reserved.inspect_err(|_| self.discard(listed)).and(Ok(Room::File(file)))
        };
        create().map_err(|it| if it.kind() == ErrorKind::StorageFull { full() } else { it })
    }

    /// Gives back the room of a segment that was never published.
    pub fn discard(&self, listed: &Listed) {
        if self.is_folder() {
            // Failing that, the next collection will.
            let _ = fs::remove_file(self.path_of(listed));
        }
    }

    /// Makes the names of new segments in these pools durable, and there for another host to find.
    pub fn settle<'a>(&self, owners: impl IntoIterator<Item = &'a Owner>) -> io::Result<()> {
        if !self.is_folder() {
            return Ok(());
        }
        owners.into_iter().try_for_each(|owner| files::sync_folder(&self.folder(owner)))?;
        let head = File::open(self.path.join("head"))?;
        let status = rustix::fs::statx(&head, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
        if status.stx_attributes.contains(StatxAttributes::DAX) {
            // Another host does not read this one's journal.
            rustix::fs::syncfs(&head)?;
        }
        Ok(())
    }

    /// The files of some pools' segments, but for those that are `needed`, with their sizes.
    pub fn unlisted(
        &self,
        owners: &[Owner],
        needed: &HashSet<Id>,
    ) -> io::Result<Vec<(PathBuf, u64)>> {
        let mut unlisted = Vec::new();
        for folder in owners.iter().map(|it| self.folder(it)).filter(|it| it.is_dir()) {
            for path in files::entries(&folder)? {
                let name = path.file_name().and_then(|it| it.to_str()).filter(|it| it.len() == 16);
                let id = name.and_then(|it| u64::from_str_radix(it, 16).ok());
                if id.is_some_and(|id| !needed.contains(&Id(id))) {
                    let bytes = fs::symlink_metadata(&path)?.len();
                    unlisted.push((path, bytes));
                }
            }
        }
        Ok(unlisted)
    }

    fn folder(&self, owner: &Owner) -> PathBuf {
        self.path.join(format!("{}.pool", owner.as_ref().map_or(Domain::PUBLIC, Domain::as_str)))
    }

    fn path_of(&self, listed: &Listed) -> PathBuf {
        self.folder(&listed.owner).join(listed.id.to_string())
    }
}

impl fmt::Display for Space {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.path.display().fmt(f)
    }
}

impl Room {
    pub fn write(&self, at: usize, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::File(file) => file.write_all_at(bytes, at as u64),
            Self::Span(window, span) => {
                window.write(span.start + at, bytes);
                Ok(())
            }
        }
    }

    /// On a DAX file system, the kernel flushes the processor's caches for a sync.
    pub fn flush(self) -> io::Result<()> {
        match self {
            Self::File(file) => file.sync_all(),
            Self::Span(window, span) => window.flush(span),
        }
    }
}

/// The size of a DAX device, or of a file that stands in for one.
fn device_len(metadata: &fs::Metadata) -> io::Result<usize> {
    let refusal = |why: String| Err(io::Error::new(ErrorKind::InvalidInput, why));
    let (major, minor) = (rustix::fs::major(metadata.rdev()), rustix::fs::minor(metadata.rdev()));
    let device = PathBuf::from(format!("/sys/dev/char/{major}:{minor}"));
    let is_dax = || fs::read_link(device.join("subsystem")).is_ok_and(|it| it.ends_with("dax"));
    let len = if metadata.is_file() {
        metadata.len() as usize
    } else if metadata.file_type().is_char_device() && is_dax() {
        fs::read_to_string(device.join("size"))?.trim().parse().map_err(io::Error::other)?
    } else {
        return refusal("it is neither a folder, a DAX device nor a plain file".into());
    };
    if len < MIN_BYTES {
        return refusal(format!("it has {len} bytes, and needs at least {} MiB", MIN_BYTES >> 20));
    }
    Ok(len)
}

/// Maps a file that should have `len` bytes.
fn map_file(path: &Path, len: usize, is_writable: bool) -> io::Result<Window> {
    let map = || {
        // A pipe in its place must not make us wait.
        let mut options = File::options();
        let file =
            options.read(true).write(is_writable).custom_flags(libc::O_NONBLOCK).open(path)?;
        match file.metadata()?.len() {
            found if found == len as u64 => Window::new(&file, len, is_writable),
            found => Err(damaged(format!("it has {found} bytes in place of {len}"))),
        }
    };
    map().map_err(about(path.display()))
}

/// Has the file system set blocks aside, so that it is full now if ever.
fn reserve(file: &File, bytes: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, FallocateFlags::empty(), 0, bytes) {
        Err(Errno::OPNOTSUPP) => file.set_len(bytes),
        outcome => Ok(outcome?),
    }
}
