//! The cache of runtime images.
//!
//! ```text
//! python3.11/           published whole, by one rename
//!   manifest.json       what the image was made from
//!   <hash>.erofs
//!   lang/, runtime/     what was prepared for the image's /var/lang and /var/runtime
//!   container.json      in place of those and the manifest, if it came from a container image
//! python3.11.from       a link to the interpreter, if the operator chose one
//! python3.11.lock       held while checking, building or removing
//! python3.11.partial/   a build under way, or one that was killed
//! ```

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::imported::Imported;
use super::manifest::Manifest;
use super::{Addition, Runtime, RuntimeError, at, trust};
use crate::Source;

/// A folder of runtime images, each built on first use.
#[derive(Debug)]
pub struct RuntimeStore {
    folder: PathBuf,
    /// `None` keeps those that each image has, so that a command does not undo the server's choice.
    certificates: Option<String>,
    checked: Mutex<HashMap<Runtime, Arc<RuntimeImage>>>,
}

impl RuntimeStore {
    /// A store in `folder`, which is made when it is first needed.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        let folder = std::path::absolute(&folder).unwrap_or(folder);
        Self { folder, certificates: None, checked: Mutex::default() }
    }

    /// Makes its images trust the host's certificate authorities, those in these PEM files, and no
    /// others.
    pub fn with_certificates(self, files: &[PathBuf]) -> Result<Self, RuntimeError> {
        let certificates = files.iter().map(|file| trust::read(file)).collect::<Result<_, _>>()?;
        Ok(Self { certificates: Some(certificates), ..self })
    }

    /// The host's runtimes in the order of [`Runtime::available`], and then those that were added.
    pub fn available(&self) -> Vec<Runtime> {
        let mut runtimes = Runtime::available();
        let is_added = |it: &Runtime| {
            !runtimes.contains(it) && (self.chosen(*it).is_some() || self.is_imported(*it))
        };
        runtimes.extend(Runtime::all().filter(is_added).collect::<Vec<_>>());
        runtimes
    }

    /// The image of `runtime`.
    ///
    /// The first call compares the stored image with the host's installation, and takes some
    /// seconds to build one if they differ. Later calls return the same image at once, unless it
    /// has been removed.
    pub fn image(&self, runtime: Runtime) -> Result<Arc<RuntimeImage>, RuntimeError> {
        let known = || self.checked().get(&runtime).filter(|it| it.path.exists()).cloned();
        if let Some(image) = self.imported(runtime)?.map(Arc::new).or_else(known) {
            return Ok(image);
        }
        // Before anything is written, so that asking for a missing runtime leaves no trace.
        let interpreter = self.interpreter(runtime)?;
        let _lock = self.lock(runtime)?;
        let image = self.imported(runtime)?.map(Arc::new).or_else(known);
        image.map_or_else(|| self.publish(runtime, interpreter), Ok)
    }

    /// Builds `runtime` from the installation in `folder`, now and from now on.
    pub fn add(&self, runtime: Runtime, folder: &Path) -> Result<Arc<RuntimeImage>, RuntimeError> {
        if runtime.needs_image() {
            return Err(RuntimeError::NeedsImage(runtime));
        }
        let folder = folder.canonicalize().map_err(at(folder))?;
        let interpreter =
            runtime.find_in(&folder).ok_or(RuntimeError::NotIn { runtime, folder })?;
        let _lock = self.lock(runtime)?;
        let image = self.publish(runtime, Some(interpreter.clone()))?;
        let link = self.place(runtime, ".from");
        remove(&link)?;
        symlink(interpreter, &link).map_err(at(&link))?;
        Ok(image)
    }

    /// Makes a container image the root of `runtime` from now on. `origin` is its name for people.
    pub fn import(
        &self,
        runtime: Runtime,
        source: Source,
        origin: &str,
    ) -> Result<Arc<RuntimeImage>, RuntimeError> {
        let _lock = self.lock(runtime)?;
        let imported =
            self.replace(runtime, |folder| Imported::build(runtime, source, origin, folder))?;
        remove(&self.place(runtime, ".from"))?;
        // Unlike the others, this image could not be built again after a crash.
        File::open(&self.folder)?.sync_all()?;
        Ok(Arc::new(self.describe_imported(runtime, imported)))
    }

    /// Deletes the image of `runtime` and forgets where it came from. False if there was neither.
    pub fn remove(&self, runtime: Runtime) -> Result<bool, RuntimeError> {
        let places = ["", ".from"].map(|suffix| self.place(runtime, suffix));
        if places.iter().all(|place| place.symlink_metadata().is_err()) {
            return Ok(false);
        }
        let _lock = self.lock(runtime)?;
        places.iter().try_for_each(|place| remove(place)).map(|()| true)
    }

    /// The image that was last built, which may be out of date.
    pub fn stored(&self, runtime: Runtime) -> Option<RuntimeImage> {
        let built = Manifest::read(&self.place(runtime, "")).map(|it| self.describe(runtime, it));
        built.or_else(|| self.imported(runtime).ok()?)
    }

    /// The host's program that `runtime` is built from, if it needs one.
    pub fn interpreter(&self, runtime: Runtime) -> Result<Option<PathBuf>, RuntimeError> {
        if runtime.is_provided() || self.is_imported(runtime) {
            return Ok(None);
        }
        let missing = || RuntimeError::Missing { runtime, available: self.available() };
        self.chosen(runtime).or_else(|| runtime.find()).ok_or_else(missing).map(Some)
    }

    fn chosen(&self, runtime: Runtime) -> Option<PathBuf> {
        self.place(runtime, ".from").read_link().ok().filter(|program| program.is_file())
    }

    fn is_imported(&self, runtime: Runtime) -> bool {
        Imported::is_in(&self.place(runtime, ""))
    }

    fn imported(&self, runtime: Runtime) -> Result<Option<RuntimeImage>, RuntimeError> {
        let imported = Imported::read(&self.place(runtime, ""))?;
        Ok(imported.map(|imported| self.describe_imported(runtime, imported)))
    }

    /// Publishes the new folder that `build` fills. The caller holds the lock.
    fn replace<T>(
        &self,
        runtime: Runtime,
        build: impl FnOnce(&Path) -> Result<T, RuntimeError>,
    ) -> Result<T, RuntimeError> {
        let (published, partial) = (self.place(runtime, ""), self.place(runtime, ".partial"));
        remove(&partial)?;
        let built = build(&partial).or_else(|error| remove(&partial).and(Err(error)))?;
        // So that neither a reader nor a crash finds the runtime absent.
        if renameat_with(CWD, &partial, CWD, &published, RenameFlags::EXCHANGE).is_ok() {
            return remove(&partial).and(Ok(built));
        }
        // There was none before, or the file system cannot exchange.
        remove(&published)?;
        fs::rename(&partial, &published).map_err(at(&published))?;
        Ok(built)
    }

    /// Brings the stored image up to date. The caller holds the lock.
    fn publish(
        &self,
        runtime: Runtime,
        interpreter: Option<PathBuf>,
    ) -> Result<Arc<RuntimeImage>, RuntimeError> {
        let published = self.place(runtime, "");
        let stored = Manifest::read(&published);
        let kept = || stored.as_ref().map(|it| it.certificates.clone());
        let certificates = self.certificates.clone().or_else(kept).unwrap_or_default();
        let holds = |it: &Manifest| {
            (&it.interpreter, &it.certificates) == (&interpreter, &certificates)
                && it.is_current(&published)
        };
        let manifest = match stored.filter(holds) {
            Some(manifest) => manifest,
            None => self.replace(runtime, |folder| {
                Manifest::build(runtime, interpreter, certificates, folder)
            })?,
        };
        let image = Arc::new(self.describe(runtime, manifest));
        self.checked().insert(runtime, Arc::clone(&image));
        Ok(image)
    }

    fn describe(&self, runtime: Runtime, manifest: Manifest) -> RuntimeImage {
        let folder = self.place(runtime, "");
        let (path, interpreter) = (folder.join(manifest.image), manifest.interpreter);
        RuntimeImage { runtime, path, folder, interpreter, imported: None }
    }

    fn describe_imported(&self, runtime: Runtime, imported: Imported) -> RuntimeImage {
        let folder = self.place(runtime, "");
        let path = folder.join(&imported.image);
        RuntimeImage { runtime, path, folder, interpreter: None, imported: Some(imported) }
    }

    fn place(&self, runtime: Runtime, suffix: &str) -> PathBuf {
        self.folder.join(format!("{runtime}{suffix}"))
    }

    fn lock(&self, runtime: Runtime) -> Result<File, RuntimeError> {
        fs::create_dir_all(&self.folder).map_err(at(&self.folder))?;
        let path = self.place(runtime, ".lock");
        File::create(&path).and_then(|file| file.lock().map(|()| file)).map_err(at(&path))
    }

    fn checked(&self) -> MutexGuard<'_, HashMap<Runtime, Arc<RuntimeImage>>> {
        self.checked.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A runtime's root file system, and the way to start a function on it.
#[derive(Debug)]
pub struct RuntimeImage {
    pub(super) runtime: Runtime,
    path: PathBuf,
    /// All that was published with it.
    pub(super) folder: PathBuf,
    /// The host's copy of the interpreter, if the runtime has one.
    pub(super) interpreter: Option<PathBuf>,
    pub(super) imported: Option<Imported>,
}

impl RuntimeImage {
    /// The EROFS file. Its name is the hash of its content.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The container image that it came from, if it did. Such a runtime lacks our wrappers, so
    /// nothing reseeds its generators in a clone.
    pub fn origin(&self) -> Option<&str> {
        self.imported.as_ref().map(|imported| imported.origin.as_str())
    }

    /// Writes a variant of this image that also holds `additions`, and the shared libraries that
    /// they need. Folders are merged, and a later file takes the place of an earlier.
    pub fn write_with(&self, additions: &[Addition], out: impl Write) -> Result<(), RuntimeError> {
        if self.imported.is_some() {
            return Err(RuntimeError::Sealed(self.runtime));
        }
        let gone = || at(&self.folder)(io::ErrorKind::NotFound.into());
        let mut root = Manifest::read(&self.folder).ok_or_else(gone)?.root;
        additions.iter().try_for_each(|addition| root.merge(addition))?;
        root.write(&self.folder, out)
    }
}

/// Removes a folder, or a link without following it.
fn remove(path: &Path) -> Result<(), RuntimeError> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(at(path)(error)),
        _ => Ok(()),
    }
}
