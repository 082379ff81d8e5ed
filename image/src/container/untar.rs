//! Lays tars over one another, as an image's layers are.

use std::io::Read;
use std::path::Path;
use std::time::Instant;

use tar::EntryType;

use super::stream::{Allowance, Span, Spool};
use super::{ContainerError, MAX_ENTRIES};
use crate::erofs::{Attributes, MAX_PATH, PathError, Tree, steps};

/// The most that may come before an entry's data. The tar library holds it all in memory.
const MAX_HEADERS: u64 = 1 << 20;
/// The most bytes of paths and link targets in all the tars.
const MAX_NAMES: u64 = 64 << 20;

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";

/// The files of the tars so far.
pub struct Files {
    pub tree: Tree<Span>,
    pub spool: Spool,
    deadline: Instant,
    entries: Allowance,
    names: Allowance,
    /// Counted apart from the tars' own bytes, since a sparse file is larger than those.
    pub(super) contents: Allowance,
}

struct Entry {
    path: Vec<u8>,
    attributes: Attributes,
    kind: Kind,
}

enum Kind {
    Directory,
    File(Span),
    Symlink(Vec<u8>),
    HardLink(Vec<u8>),
    /// A device or a named pipe, which only hides what it replaces.
    Special,
}

impl Files {
    pub fn new(scratch: &Path, deadline: Instant) -> Result<Self, ContainerError> {
        Ok(Self {
            tree: Tree::with_limit(MAX_ENTRIES),
            spool: Spool::new(scratch)?,
            deadline,
            entries: Allowance::new(MAX_ENTRIES as u64, deadline, || {
                ContainerError::Limit(format!("{MAX_ENTRIES} files, folders and links"))
            }),
            names: Allowance::new(MAX_NAMES, deadline, || {
                ContainerError::Limit(format!("{MAX_NAMES} bytes of paths"))
            }),
            contents: Allowance::of_image(deadline),
        })
    }

    /// Lays `tar`, which is `part` of the image, over what is there.
    pub fn add(&mut self, tar: impl Read, part: &str) -> Result<(), ContainerError> {
        let mut entries = self.read(tar, part)?;
        // Wherever whiteouts come in a tar, they hide only what earlier ones have.
        entries.retain(|entry| !self.white_out(&entry.path));
        for Entry { path, attributes, kind } in entries {
            // Links make some paths slow to resolve, so keep an eye on the time.
            self.entries.spend(0)?;
            self.put(&path, attributes, kind)
                .map_err(|cause| ContainerError::path(&path, cause))?;
        }
        Ok(())
    }

    /// Makes a file with this text, in place of whatever is at `path`.
    pub fn put_text(&mut self, path: &str, text: &str) -> Result<(), ContainerError> {
        let file = Kind::File(self.spool.keep(text.as_bytes(), text.len() as u64, path)?);
        let put = self.put(path.as_bytes(), Attributes::READABLE, file);
        put.map_err(|cause| ContainerError::path(path.as_bytes(), cause))
    }

    /// The bytes of the file that `path` leads to.
    pub fn open(&self, path: &str) -> Option<impl Read + use<'_>> {
        self.tree.file(self.tree.resolve(path).ok()?).map(|&span| self.spool.read(span))
    }

    fn read(&mut self, tar: impl Read, part: &str) -> Result<Vec<Entry>, ContainerError> {
        let failed = ContainerError::reading(part);
        let headers = Allowance::new(MAX_HEADERS, self.deadline, || {
            ContainerError::Limit(format!("{MAX_HEADERS} bytes of headers for one file"))
        });
        let (mut archive, mut entries) = (tar::Archive::new(headers.meter(tar)), Vec::new());
        for entry in archive.entries().map_err(&failed)? {
            // The library's own words quote the bytes that it took for a header.
            let mut entry = entry.map_err(|error| {
                let damaged = |_| ContainerError::unreadable(part, "it is no tar, or is damaged");
                error.downcast().unwrap_or_else(damaged)
            })?;
            self.entries.spend(1)?;
            let path = entry.path_bytes().into_owned();
            let target = entry.link_name_bytes().unwrap_or_default().into_owned();
            self.names.spend((path.len() + target.len()) as u64)?;
            if path.len().max(target.len()) > MAX_PATH {
                return Err(ContainerError::path(&path, PathError::TooLong));
            }
            let kind = match entry.header().entry_type() {
                EntryType::XGlobalHeader => continue,
                EntryType::Directory => Kind::Directory,
                EntryType::Regular if path.ends_with(b"/") => Kind::Directory,
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    let mut extensions =
                        entry.pax_extensions().map_err(&failed)?.into_iter().flatten();
                    if extensions
                        .any(|it| it.is_ok_and(|it| it.key_bytes().starts_with(b"GNU.sparse.")))
                    {
                        return Err(ContainerError::unreadable(part, "it has a sparse pax file"));
                    }
                    let size = entry.size();
                    self.contents.spend(size)?;
                    headers.reset(size);
                    Kind::File(self.spool.keep(&mut entry, size, part)?)
                }
                EntryType::Symlink => Kind::Symlink(target),
                EntryType::Link => Kind::HardLink(target),
                EntryType::Char | EntryType::Block | EntryType::Fifo => Kind::Special,
                other => {
                    let cause =
                        format!("it has an entry of type {:?}", char::from(other.as_byte()));
                    return Err(ContainerError::unreadable(part, cause));
                }
            };
            // The function does not own its files, so the owner's rights go to everyone.
            let header = entry.header();
            let is_open =
                matches!(kind, Kind::Directory) || header.mode().unwrap_or(0) & 0o111 != 0;
            let base = if is_open { Attributes::EXECUTABLE } else { Attributes::READABLE };
            let attributes = Attributes { mtime: header.mtime().unwrap_or(0), ..base };
            entries.push(Entry { path, attributes, kind });
            headers.reset(MAX_HEADERS);
        }
        Ok(entries)
    }

    /// Obeys `path` if it is a whiteout. It follows no link: a folder that takes a link's place is
    /// marked opaque, and that must not empty the link's target.
    fn white_out(&mut self, path: &[u8]) -> bool {
        let (folder, name) = split(path);
        match name.strip_prefix(WHITEOUT) {
            None => return false,
            Some(_) if name == OPAQUE => self.tree.clear(&folder),
            Some(b"" | b".") => {}
            Some(hidden) => self.tree.remove([&folder, hidden].join(&b'/')),
        }
        true
    }

    fn put(&mut self, path: &[u8], attributes: Attributes, kind: Kind) -> Result<(), PathError> {
        let path = self.locate(path)?;
        let stays = match kind {
            Kind::Directory => self.tree.is_directory(&path),
            // It may be a link to itself.
            Kind::HardLink(_) => true,
            _ => false,
        };
        if !stays {
            self.tree.remove(&path);
        }
        match kind {
            Kind::Directory => self.tree.add_directory(path, attributes),
            Kind::File(span) => self.tree.add_file(path, attributes, span.size, span),
            Kind::Symlink(target) => self.tree.add_symlink(path, &target, attributes.mtime),
            Kind::HardLink(target) => self.tree.add_hard_link(&path, &self.locate(&target)?),
            Kind::Special => Ok(()),
        }
    }

    /// Where `path` is, through every link but one at its end.
    fn locate(&self, path: &[u8]) -> Result<Vec<u8>, PathError> {
        if steps(path).any(|name| name == b"..") {
            return Err(PathError::Escapes);
        }
        let (folder, name) = split(path);
        let folder = self.tree.resolve(folder)?;
        Ok(if folder.is_empty() { name.into() } else { [&folder, name].join(&b'/') })
    }
}

/// A path's folder and its last name. Both are empty for the root.
fn split(path: &[u8]) -> (Vec<u8>, &[u8]) {
    let mut names = Vec::from_iter(steps(path));
    let name = names.pop().unwrap_or_default();
    (names.join(&b'/'), name)
}
