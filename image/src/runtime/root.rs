//! The plan of a root file system: what is at each path, and where its bytes are on the host.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};

use super::{RuntimeError, at, library, run};
use crate::erofs::{Attributes, Tree};

/// The x86-64 ABI fixes this path, on the host and in the guest.
pub const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

/// The guest mounts its own file systems on these.
pub const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "sys", "tmp"];

/// Linux's limit on the symbolic links in one path.
const MAX_LINKS: usize = 40;

/// A file or folder of the host's, and its place in an image.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Addition {
    /// What to add.
    pub host: PathBuf,
    /// Its absolute path in the guest.
    pub guest: String,
}

#[derive(Clone, Serialize, Deserialize)]
enum Entry {
    Directory,
    Symlink(PathBuf),
    Text(String),
    Host(PathBuf),
}

/// A runtime image in the making. Paths have no leading `/`, and the later of two entries wins.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Root {
    entries: BTreeMap<String, Entry>,
    /// A user's files keep their times, by which Python knows that their bytecode is good. Ours
    /// have none, so that a rebuild gives the same pages.
    #[serde(skip)]
    dated: BTreeSet<PathBuf>,
}

impl Root {
    pub fn add_directory(&mut self, path: &str) {
        self.entries.insert(path.into(), Entry::Directory);
    }

    pub fn add_symlink(&mut self, path: &str, target: impl Into<PathBuf>) {
        self.entries.insert(path.into(), Entry::Symlink(target.into()));
    }

    pub fn add_text(&mut self, path: &str, text: impl Into<String>) {
        self.entries.insert(path.into(), Entry::Text(text.into()));
    }

    pub fn add_file(&mut self, path: &str, file: &Path) {
        self.entries.insert(path.into(), Entry::Host(file.into()));
    }

    /// Adds the host's file or folder `source` at `path`, and lists its files. A link to a file
    /// outside `source` becomes a copy; other links stay links.
    pub fn add(&mut self, path: &str, source: &Path) -> Result<Vec<PathBuf>, RuntimeError> {
        let top = source.canonicalize().map_err(at(source))?;
        let (mut files, mut pending) = (Vec::new(), vec![(path.to_owned(), top.clone())]);
        while let Some((path, source)) = pending.pop() {
            let leaves = |target: &PathBuf| {
                target.is_absolute() || source.canonicalize().is_ok_and(|it| !it.starts_with(&top))
            };
            let link = source.read_link().ok();
            if let Some(target) = link.filter(|target| !(source.is_file() && leaves(target))) {
                self.add_symlink(&path, target);
            } else if source.is_dir() {
                let path = self.resolve(&path);
                self.add_directory(&path);
                for entry in fs::read_dir(&source).map_err(at(&source))? {
                    let entry = entry.map_err(at(&source))?;
                    let name = entry.file_name().display().to_string();
                    pending.push((format!("{path}/{name}").trim_matches('/').into(), entry.path()));
                }
            } else if source.is_file() {
                self.add_file(&path, &source);
                files.push(source);
            } else {
                return Err(at(source)(io::Error::other("it is not a file, folder or link")));
            }
        }
        Ok(files)
    }

    /// Adds what a user asked for, with the libraries that its programs need.
    pub fn merge(&mut self, Addition { host, guest }: &Addition) -> Result<(), RuntimeError> {
        let refuse = |cause| Err(RuntimeError::Place { path: guest.clone(), cause });
        let Some((folder, name)) = guest.rsplit_once('/').filter(|_| guest.starts_with('/')) else {
            return refuse("the path must be absolute");
        };
        let path = format!("{}/{name}", self.resolve(folder));
        let path = path.trim_matches('/');
        if MOUNT_POINTS.iter().any(|mount| Path::new(path).starts_with(mount)) {
            return refuse("the guest mounts its own /dev, /proc, /sys and /tmp");
        }
        for file in self.add(path, host)? {
            self.add_dependencies(&file)?;
            self.dated.insert(file);
        }
        Ok(())
    }

    /// Where `path` leads through the image's own links.
    fn resolve(&self, path: &str) -> String {
        let mut pending: Vec<_> = path.rsplit('/').map(str::to_owned).collect();
        let (mut names, mut links) = (Vec::new(), 0);
        while let Some(name) = pending.pop() {
            match name.as_str() {
                "" | "." => continue,
                ".." => drop(names.pop()),
                _ => names.push(name),
            }
            if let Some(Entry::Symlink(target)) = self.entries.get(&names.join("/"))
                && links < MAX_LINKS
            {
                links += 1;
                names.truncate(if target.is_absolute() { 0 } else { names.len() - 1 });
                pending.extend(target.to_string_lossy().rsplit('/').map(str::to_owned));
            }
        }
        names.join("/")
    }

    /// Adds every shared library that loading the host's `file` would load, if it is dynamic.
    pub fn add_dependencies(&mut self, file: &Path) -> Result<(), RuntimeError> {
        let mut magic = Vec::new();
        File::open(file).and_then(|it| it.take(4).read_to_end(&mut magic)).map_err(at(file))?;
        if magic != b"\x7fELF" {
            return Ok(());
        }
        // As `ldd` does: 0 is a dynamic program, and 2 a library.
        let verdict =
            Command::new(LOADER).arg("--verify").arg(file).output().map_err(at(LOADER))?;
        if matches!(verdict.status.code(), Some(0 | 2)) {
            for (name, path) in trace(Command::new(LOADER).arg(file))? {
                self.add_library(&name, &path);
            }
        }
        Ok(())
    }

    /// Of two libraries with one name, the first stays.
    pub fn add_library(&mut self, name: &str, file: &Path) {
        self.entries.entry(format!("usr/lib/{name}")).or_insert(Entry::Host(file.into()));
    }

    /// Makes the paths of files in `folder` relative, so that it can move. Returns the others.
    pub fn detach(&mut self, folder: &Path) -> BTreeSet<PathBuf> {
        let mut others = BTreeSet::new();
        for entry in self.entries.values_mut() {
            let Entry::Host(file) = entry else { continue };
            match file.strip_prefix(folder) {
                Ok(relative) => *file = relative.into(),
                Err(_) => _ = others.insert(file.clone()),
            }
        }
        others
    }

    /// Writes the image. `folder` is where the one given to [`Self::detach`] is now.
    pub fn write(&self, folder: &Path, out: impl Write) -> Result<(), RuntimeError> {
        let mut tree = Tree::new();
        for (path, entry) in &self.entries {
            let added = match entry {
                Entry::Directory => tree.add_directory(path, Attributes::EXECUTABLE),
                Entry::Symlink(to) => tree.add_symlink(path, to.as_os_str().as_encoded_bytes(), 0),
                Entry::Text(text) => {
                    tree.add_file(path, Attributes::READABLE, text.len() as u64, entry)
                }
                Entry::Host(file) => {
                    let metadata = fs::metadata(folder.join(file)).map_err(at(file))?;
                    let mut attributes = match metadata.permissions().mode() & 0o100 {
                        0 => Attributes::READABLE,
                        _ => Attributes::EXECUTABLE,
                    };
                    attributes.anchor = library::constant_part(path, &folder.join(file));
                    if self.dated.contains(file) {
                        attributes.mtime = metadata.mtime().try_into().unwrap_or(0);
                    }
                    tree.add_file(path, attributes, metadata.len(), entry)
                }
            };
            added.map_err(|cause| at(format!("/{path}"))(io::Error::other(cause)))?;
        }
        tree.write(out, |entry, out| match entry {
            Entry::Text(text) => Ok(out.write_all(text.as_bytes())?),
            Entry::Host(file) => {
                io::copy(&mut File::open(folder.join(file)).map_err(at(file))?, out)?;
                Ok(())
            }
            Entry::Directory | Entry::Symlink(_) => Ok(()),
        })
    }
}

/// The libraries that the loader finds, by name. It lists them in place of running the program.
pub fn trace(loader: &mut Command) -> Result<Vec<(String, PathBuf)>, RuntimeError> {
    let listing =
        run("list shared libraries", loader.env_clear().env("LD_TRACE_LOADED_OBJECTS", "1"))?;
    let found = listing.lines().filter_map(|line| {
        let (name, place) = line.trim().split_once(" => ")?;
        let (path, _address) = place.rsplit_once(" (0x")?;
        (!name.contains('/')).then(|| (name.to_owned(), path.into()))
    });
    Ok(found.collect())
}
