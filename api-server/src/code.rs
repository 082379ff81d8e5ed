//! The code of functions and of layers on disk: a file for each hash, in a folder for each domain.
//!
//! A file lasts while a record names it or a request holds it. Every call may block.

mod unpack;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::*;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

pub use self::unpack::{Code, refusal};
use crate::account::Account;
use crate::data_dir::{create_private_dir, remove_dir, sync_parent};
use crate::error::{ApiError, Kind};
use crate::function::Function;

/// A stored file, by its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Blob {
    #[serde(with = "hex")]
    pub sha256: [u8; 32],
    pub size: u64,
}

/// The folder of all code.
#[derive(Clone)]
pub struct CodeStore {
    dir: PathBuf,
    /// By domain.
    counts: Arc<Mutex<HashMap<String, Counts>>>,
}

#[derive(Default)]
struct Counts {
    /// How many need each file.
    needs: HashMap<Blob, usize>,
    /// Of those files together, so that no deploy has to add them up.
    bytes: u64,
}

/// Keeps a file for a request that is under way.
pub struct Hold {
    pub blob: Blob,
    domain: String,
    store: CodeStore,
}

impl Blob {
    fn of(mut file: &File) -> io::Result<Self> {
        let mut hash = Sha256::new();
        let size = file.rewind().and_then(|()| io::copy(&mut file, &mut hash))?;
        Ok(Self { sha256: hash.finalize().into(), size })
    }

    /// Its hash, as Lambda writes it.
    pub fn base64(&self) -> String {
        BASE64_STANDARD.encode(self.sha256)
    }
}

impl CodeStore {
    pub fn open(dir: PathBuf) -> io::Result<Self> {
        create_private_dir(&dir).map(|()| Self { dir, counts: Arc::default() })
    }

    /// Stores what `write` writes, durably, if `account` has room for it.
    pub fn put<T>(
        &self,
        account: &Account,
        write: impl FnOnce(&File) -> Result<T, ApiError>,
    ) -> Result<(Hold, T), ApiError> {
        let (domain, failed) = (&account.id, |error| ApiError::host("store the code", error));
        let file = self.scratch(domain).map_err(failed)?;
        let written = write(file.as_file())?;
        let blob = Blob::of(file.as_file()).map_err(failed)?;
        let is_new = self.retain(domain, &blob);
        let hold = Hold { blob, domain: domain.clone(), store: self.clone() };
        if is_new && self.bytes(domain) > u64::from(account.quotas.code_mib) << 20 {
            return Err(Kind::CodeStorageExceeded.because(format!(
                "Code storage limit exceeded. The account may have {} MiB of code",
                account.quotas.code_mib
            )));
        }
        // Even over a file that is there, which mends it if it was damaged.
        let path = self.path(domain, &blob);
        let keep = || file.as_file().sync_all().and_then(|()| Ok(file.persist(&path)?));
        keep().and_then(|_| sync_parent(&path)).map_err(failed)?;
        Ok((hold, written))
    }

    /// Keeps a file that is stored, if it still is.
    pub fn hold(&self, domain: &str, blob: &Blob) -> Result<Hold, ApiError> {
        let gone = || Kind::ResourceConflict.because("Another request deleted the code meanwhile");
        let mut counts = self.counts.lock();
        *counts.get_mut(domain).and_then(|it| it.needs.get_mut(blob)).ok_or_else(gone)? += 1;
        Ok(Hold { blob: *blob, domain: domain.into(), store: self.clone() })
    }

    /// The same for a function's code and its layers'.
    pub fn hold_all(&self, function: &Function) -> Result<Vec<Hold>, ApiError> {
        function.blobs().map(|blob| self.hold(&function.domain, blob)).collect()
    }

    /// Notes that a record names `blob`, and says whether nothing did. This is not a [`Hold`],
    /// since the end of the process must not undo it.
    pub fn retain(&self, domain: &str, blob: &Blob) -> bool {
        let mut counts = self.counts.lock();
        let Counts { needs, bytes } = counts.entry(domain.into()).or_default();
        let count = needs.entry(*blob).or_default();
        *count += 1;
        *bytes += if *count == 1 { blob.size } else { 0 };
        *count == 1
    }

    /// The reverse. The last one deletes the file.
    pub fn release(&self, domain: &str, blob: &Blob) {
        let mut counts = self.counts.lock();
        let Some(Counts { needs, bytes }) = counts.get_mut(domain) else { return };
        match needs.get_mut(blob) {
            Some(count @ 2..) => *count -= 1,
            Some(_) => {
                needs.remove(blob);
                *bytes -= blob.size;
                remove(&self.path(domain, blob));
            }
            None => {}
        }
    }

    /// Whether the file is here. In a cluster, one that a record names may not be yet.
    pub fn has(&self, domain: &str, blob: &Blob) -> bool {
        let is_named = self.counts.lock().get(domain).is_some_and(|it| it.needs.contains_key(blob));
        is_named && self.path(domain, blob).exists()
    }

    /// All that is named or held, with its domain.
    pub fn all(&self) -> Vec<(String, Blob)> {
        let counts = self.counts.lock();
        counts
            .iter()
            .flat_map(|(domain, it)| it.needs.keys().map(|blob| (domain.clone(), *blob)))
            .collect()
    }

    /// The room that a domain's code takes.
    pub fn bytes(&self, domain: &str) -> u64 {
        self.counts.lock().get(domain).map_or(0, |it| it.bytes)
    }

    pub fn path(&self, domain: &str, blob: &Blob) -> PathBuf {
        self.dir.join(domain).join(hex::encode(blob.sha256))
    }

    /// Deletes what a crash left. Call it when all records are known, and no request has begun.
    pub fn sweep(&self) -> io::Result<()> {
        let counts = self.counts.lock();
        for folder in fs::read_dir(&self.dir)? {
            let folder = folder?;
            let known = folder.file_name().to_str().and_then(|it| counts.get_key_value(it));
            let Some((domain, own)) = known else {
                remove_dir(&folder.path())?;
                continue;
            };
            let wanted: HashSet<_> = own.needs.keys().map(|blob| self.path(domain, blob)).collect();
            for entry in fs::read_dir(folder.path())? {
                Some(entry?.path()).filter(|path| !wanted.contains(path)).inspect(|it| remove(it));
            }
        }
        Ok(())
    }

    /// A domain's folder, in which temporary files may be made too.
    pub fn folder(&self, domain: &str) -> io::Result<PathBuf> {
        let folder = self.dir.join(domain);
        create_private_dir(&folder).and(Ok(folder))
    }

    fn scratch(&self, domain: &str) -> io::Result<NamedTempFile> {
        NamedTempFile::new_in(self.folder(domain)?)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.store.release(&self.domain, &self.blob);
    }
}

/// A failure only wastes room until the next sweep.
fn remove(path: &Path) {
    match fs::remove_file(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!("Could not delete {}: {error}", path.display());
        }
        _ => {}
    }
}
