//! The cache of runtime images.
//!
//! ```text
//! python3.11/           published whole, by one rename
//!   manifest.json       what the image was made from
//!   <hash>.erofs
//!   runtime/            the image's /var/runtime, for running on the host
//! python3.11.lock       held while checking or building
//! python3.11.partial/   a build under way, or one that was killed
//! ```

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::root::{self, Root};
use super::{Runtime, RuntimeError, at, python};

/// Raise it when the manifest or the image's layout changes. Any other version is rebuilt.
const FORMAT: u32 = 1;
const MANIFEST: &str = "manifest.json";
const CLIENT: &str = "runtime";

/// A folder of runtime images, each built on first use.
#[derive(Debug)]
pub struct RuntimeStore {
    folder: PathBuf,
    checked: Mutex<HashMap<Runtime, Arc<RuntimeImage>>>,
}

impl RuntimeStore {
    /// A store in `folder`, which is made when it is first needed.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into(), checked: Mutex::default() }
    }

    /// The image of `runtime`.
    ///
    /// The first call compares the stored image with the host's installation, and takes some
    /// seconds to build one if they differ. Later calls return the same image at once.
    pub fn image(&self, runtime: Runtime) -> Result<Arc<RuntimeImage>, RuntimeError> {
        if let Some(image) = self.checked().get(&runtime) {
            return Ok(Arc::clone(image));
        }
        let folder = std::path::absolute(&self.folder).map_err(at(&self.folder))?;
        let beside = |suffix| folder.join(format!("{runtime}{suffix}"));
        let (published, lock, partial) = (beside(""), beside(".lock"), beside(".partial"));

        // Before anything is written, so that asking for a missing runtime leaves no trace.
        let interpreter = interpreter(runtime)?;
        fs::create_dir_all(&folder).map_err(at(&folder))?;
        let _lock = File::create(&lock).and_then(|f| f.lock().map(|()| f)).map_err(at(&lock))?;

        let stored = Manifest::read(&published).filter(|stored| stored.interpreter == interpreter);
        let manifest = match stored.filter(|stored| stored.is_current(&published)) {
            Some(manifest) => manifest,
            None => {
                remove(&partial)?;
                let built = build(runtime, interpreter, &partial);
                let manifest = built.or_else(|error| remove(&partial).and(Err(error)))?;
                remove(&published)?;
                fs::rename(&partial, &published).map_err(at(&published))?;
                manifest
            }
        };
        let image = RuntimeImage {
            runtime,
            path: published.join(manifest.image),
            client: published.join(CLIENT),
            interpreter: manifest.interpreter,
        };
        Ok(Arc::clone(self.checked().entry(runtime).or_insert(Arc::new(image))))
    }

    fn checked(&self) -> MutexGuard<'_, HashMap<Runtime, Arc<RuntimeImage>>> {
        self.checked.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A runtime's root file system, and the way to start a function on it.
#[derive(Debug)]
pub struct RuntimeImage {
    pub(super) runtime: Runtime,
    pub(super) path: PathBuf,
    /// The host's copy of `/var/runtime`.
    pub(super) client: PathBuf,
    /// The host's copy of the interpreter, if the runtime has one.
    pub(super) interpreter: Option<PathBuf>,
}

impl RuntimeImage {
    /// The EROFS file. Its name is the hash of its content.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

#[derive(Serialize, Deserialize)]
struct Manifest {
    format: u32,
    /// The hash of what we add to the host's files.
    recipe: String,
    /// The image's file name.
    image: String,
    interpreter: Option<PathBuf>,
    inputs: Vec<Input>,
}

impl Manifest {
    fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(MANIFEST)).ok()?).ok()
    }

    fn is_current(&self, folder: &Path) -> bool {
        self.format == FORMAT
            && self.recipe == recipe()
            && folder.join(&self.image).is_file()
            && self.inputs.iter().all(|input| Input::of(&input.path).is_ok_and(|now| now == *input))
    }
}

/// A host file, and enough about it to notice an upgrade.
#[derive(PartialEq, Serialize, Deserialize)]
struct Input {
    path: PathBuf,
    size: u64,
    mtime: i64,
}

impl Input {
    fn of(path: &Path) -> Result<Self, RuntimeError> {
        let metadata = fs::metadata(path).map_err(at(path))?;
        Ok(Self { path: path.to_owned(), size: metadata.size(), mtime: metadata.mtime() })
    }
}

fn recipe() -> String {
    blake3::hash((root::recipe() + &python::recipe()).as_bytes()).to_string()
}

fn interpreter(runtime: Runtime) -> Result<Option<PathBuf>, RuntimeError> {
    let Runtime::Python(minor) = runtime else { return Ok(None) };
    let missing = || RuntimeError::Missing { runtime, available: Runtime::available() };
    python::find(minor).ok_or_else(missing).map(Some)
}

/// Fills the new `folder` with all that is published.
fn build(
    runtime: Runtime,
    interpreter: Option<PathBuf>,
    folder: &Path,
) -> Result<Manifest, RuntimeError> {
    let (lang, client) = (folder.join("lang"), folder.join(CLIENT));
    for folder in [&lang, &client] {
        fs::create_dir_all(folder).map_err(at(folder))?;
    }
    let mut root = Root::new();
    if let (Runtime::Python(minor), Some(interpreter)) = (runtime, &interpreter) {
        python::install(&mut root, minor, interpreter, &lang, &client)?;
    }
    root.add_system()?;

    let unnamed = folder.join("image");
    let file = File::create(&unnamed).map_err(at(&unnamed))?;
    root.write(&file)?;
    file.sync_all()?;
    remove(&lang)?;
    let hash = blake3::Hasher::new().update_reader(File::open(&unnamed)?)?.finalize();
    let image = format!("{}.erofs", &hash.to_hex()[..32]);
    fs::rename(&unnamed, folder.join(&image))?;

    let manifest = Manifest {
        format: FORMAT,
        recipe: recipe(),
        image,
        interpreter,
        inputs: root.inputs.iter().map(|path| Input::of(path)).collect::<Result<_, _>>()?,
    };
    // Not synced: a manifest that a crash has torn does not parse, and is rebuilt.
    fs::write(folder.join(MANIFEST), serde_json::to_vec(&manifest).map_err(io::Error::from)?)?;
    Ok(manifest)
}

fn remove(folder: &Path) -> Result<(), RuntimeError> {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(at(folder)(error)),
        _ => Ok(()),
    }
}
