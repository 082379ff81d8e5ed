//! The root file system that every runtime shares: the host's C library, and a made-up `/etc`.
//!
//! Host files enter only by name or as a dependency of one that did, and never from `/etc`.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{RuntimeError, at, run};
use crate::erofs::{Attributes, PathError, Tree};

/// The x86-64 ABI fixes this path, on the host and in the guest.
const LOADER: &str = "/lib64/ld-linux-x86-64.so.2";

/// What wheels and prebuilt programs take for granted. Those that the host lacks are left out.
const LIBRARIES: &[&str] = &[
    "libanl.so.1",
    "libc.so.6",
    "libcrypt.so.1",
    "libdl.so.2",
    "libgcc_s.so.1",
    "libm.so.6",
    "libmvec.so.1",
    "libnss_files.so.2",
    "libpthread.so.0",
    "libresolv.so.2",
    "librt.so.1",
    "libssl.so.3",
    "libstdc++.so.6",
    "libutil.so.1",
    "libz.so.1",
];

const DIRECTORIES: &[&str] = &["dev", "opt", "proc", "tmp", "var/runtime", "var/task"];

/// Where the C library and Python look for time zones, on the host and in the guest.
const ZONES: &str = "usr/share/zoneinfo";

/// Libraries live in `/usr/lib`, and every distribution's loader finds them there by these.
const SYMLINKS: &[(&str, &str)] = &[
    ("lib", "usr/lib"),
    ("lib64", "usr/lib"),
    ("usr/lib64", "lib"),
    ("usr/lib/x86_64-linux-gnu", "."),
    ("usr/lib/locale/en_US.utf8", "C.utf8"),
];

const TEXTS: &[(&str, &str)] = &[
    ("etc/group", "root:x:0:\nsbx_user1051:x:990:\n"),
    ("etc/hosts", "127.0.0.1 localhost\n"),
    ("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files\n"),
    (
        "etc/passwd",
        "root:x:0:0:root:/root:/sbin/nologin\n\
         sbx_user1051:x:993:990::/home/sbx_user1051:/sbin/nologin\n",
    ),
];

/// Changes whenever the tables above do.
pub fn recipe() -> String {
    format!("{LIBRARIES:?}{DIRECTORIES:?}{SYMLINKS:?}{TEXTS:?}{ZONES}")
}

enum Source {
    Text(&'static str),
    Host(PathBuf),
}

/// A runtime image in the making.
pub struct Root {
    tree: Tree<Source>,
    libraries: BTreeSet<String>,
    /// The host's files that the image is made from.
    pub inputs: BTreeSet<PathBuf>,
}

impl Root {
    pub fn new() -> Self {
        Self { tree: Tree::new(), libraries: BTreeSet::new(), inputs: BTreeSet::new() }
    }

    /// Adds what every runtime has. Call it last: a library that an interpreter brought along
    /// takes the place of the system's.
    pub fn add_system(&mut self) -> Result<(), RuntimeError> {
        for path in DIRECTORIES {
            self.tree.add_directory(path, Attributes::EXECUTABLE).map_err(refused(path))?;
        }
        for (path, target) in SYMLINKS {
            self.tree.add_symlink(path, target.as_bytes(), 0).map_err(refused(path))?;
        }
        for (path, text) in TEXTS {
            let (size, source) = (text.len() as u64, Source::Text(text));
            self.tree.add_file(path, Attributes::READABLE, size, source).map_err(refused(path))?;
        }

        self.add_library("ld-linux-x86-64.so.2", Path::new(LOADER))?;
        // The loader knows where this host keeps each: ask it, as if a shell needed them all.
        let wanted = LIBRARIES.join(" ");
        for (name, path) in trace(Command::new(LOADER).args(["--preload", &wanted, "/bin/sh"]))? {
            if LIBRARIES.contains(&name.as_str()) {
                self.add_library(&name, &path)?;
                self.add_dependencies(&path)?;
            }
        }

        let locales = ["/usr/lib/locale/C.utf8", "/usr/lib/locale/C.UTF-8"].map(Path::new);
        if let Some(locale) = locales.into_iter().find(|locale| locale.is_dir()) {
            let files = self.add_folder("usr/lib/locale/C.utf8", locale)?;
            self.inputs.extend(files);
        }
        self.add_time_zones()
    }

    /// Only zones have capitalised names. The rest are tables, variants and a link into `/etc`.
    fn add_time_zones(&mut self) -> Result<(), RuntimeError> {
        let folder = Path::new("/").join(ZONES);
        for entry in fs::read_dir(&folder).into_iter().flatten() {
            let entry = entry.map_err(at(&folder))?;
            let (name, source) = (entry.file_name().display().to_string(), entry.path());
            if !name.starts_with(char::is_uppercase) {
                continue;
            }
            let path = format!("{ZONES}/{name}");
            if source.is_dir() {
                let files = self.add_folder(&path, &source)?;
                self.inputs.extend(files);
            } else {
                self.add_file(&path, &source)?;
                self.inputs.insert(source);
            }
        }
        Ok(())
    }

    /// Adds the host's `file` at `path`.
    pub fn add_file(&mut self, path: &str, file: &Path) -> Result<(), RuntimeError> {
        let metadata = fs::metadata(file).map_err(at(file))?;
        let executable = metadata.permissions().mode() & 0o100 != 0;
        let attributes = if executable { Attributes::EXECUTABLE } else { Attributes::READABLE };
        let source = Source::Host(file.to_owned());
        self.tree.add_file(path, attributes, metadata.len(), source).map_err(refused(path))
    }

    /// Adds the files under the host's `folder` at `path`, and lists them.
    pub fn add_folder(&mut self, path: &str, folder: &Path) -> Result<Vec<PathBuf>, RuntimeError> {
        let mut files = Vec::new();
        for entry in fs::read_dir(folder).map_err(at(folder))? {
            let entry = entry.map_err(at(folder))?;
            let path = format!("{path}/{}", entry.file_name().display());
            if entry.file_type().map_err(at(entry.path()))?.is_dir() {
                files.extend(self.add_folder(&path, &entry.path())?);
            } else {
                self.add_file(&path, &entry.path())?;
                files.push(entry.path());
            }
        }
        Ok(files)
    }

    pub fn add_symlink(&mut self, path: &str, target: &str) -> Result<(), RuntimeError> {
        self.tree.add_symlink(path, target.as_bytes(), 0).map_err(refused(path))
    }

    /// Adds every shared library that loading the host's `elf` would load.
    pub fn add_dependencies(&mut self, elf: &Path) -> Result<(), RuntimeError> {
        let libraries = trace(Command::new(LOADER).arg(elf))?;
        libraries.iter().try_for_each(|(name, path)| self.add_library(name, path))
    }

    fn add_library(&mut self, name: &str, file: &Path) -> Result<(), RuntimeError> {
        if self.libraries.insert(name.to_owned()) {
            self.add_file(&format!("usr/lib/{name}"), file)?;
            self.inputs.insert(file.to_owned());
        }
        Ok(())
    }

    pub fn write(&self, out: impl Write) -> Result<(), RuntimeError> {
        self.tree.write(out, |source, out| match source {
            Source::Text(text) => Ok(out.write_all(text.as_bytes())?),
            Source::Host(file) => {
                io::copy(&mut File::open(file).map_err(at(file))?, out)?;
                Ok(())
            }
        })
    }
}

/// The libraries that the loader finds, by name. It lists them in place of running the program.
fn trace(loader: &mut Command) -> Result<Vec<(String, PathBuf)>, RuntimeError> {
    let listing =
        run("list shared libraries", loader.env_clear().env("LD_TRACE_LOADED_OBJECTS", "1"))?;
    let found = listing.lines().filter_map(|line| {
        let (name, place) = line.trim().split_once(" => ")?;
        let (path, _address) = place.rsplit_once(" (0x")?;
        (!name.contains('/')).then(|| (name.to_owned(), path.into()))
    });
    Ok(found.collect())
}

fn refused(path: &str) -> impl FnOnce(PathError) -> RuntimeError {
    move |cause| at(path)(io::Error::other(cause))
}
