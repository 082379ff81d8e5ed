//! Named files that VMs are made from: kernels, initrds, disks and zips.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use jiff::Timestamp;
use serde::Serialize;
use tempfile::NamedTempFile;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;
use utoipa::ToSchema;

use super::scratch::Scratch;
use super::{Label, rfc3339};
use crate::data_dir::{create_private_dir, remove_dir, sync_parent};
use crate::error::{ApiError, Kind};
use crate::inflow::{BATCH, Inflow};

const MAX_BYTES: u64 = 64 << 30;

/// Of one domain.
const MAX_UPLOADS: usize = 1000;

const AT_ONCE: usize = 16;

/// An upload leaves this much of the disk to functions, templates and running VMs.
const SPARE_BYTES: u64 = 256 << 20;

/// This many zeros in a row become a hole.
static HOLE: [u8; 64 * 1024] = [0; _];

/// A stored file.
#[derive(Serialize, ToSchema)]
#[schema(as = Upload)]
pub struct UploadInfo {
    name: Label,
    bytes: u64,
    #[schema(format = DateTime)]
    uploaded_at: String,
}

pub struct Uploads {
    root: PathBuf,
    scratch: Arc<Scratch>,
    turns: Semaphore,
}

impl Uploads {
    pub(super) fn new(root: &Path, scratch: Arc<Scratch>) -> Self {
        Self { root: root.into(), scratch, turns: Semaphore::new(AT_ONCE) }
    }

    /// Stores `body` durably, in place of any upload of that name, and says whether there was one.
    /// Nothing changes unless all of it arrives, with the SHA-256 that is `declared`.
    pub async fn put(
        &self,
        domain: &str,
        name: &Label,
        body: Body,
        declared: Option<&str>,
    ) -> Result<(UploadInfo, bool), ApiError> {
        let _turn = self.turns.try_acquire().map_err(|_| {
            Kind::TooManyRequests.because(format!("At most {AT_ONCE} uploads may arrive at once"))
        })?;
        check_size(body.size_hint().lower())?;
        self.check_room(domain, name)?;
        let failed = |error| ApiError::host("store an upload", error);
        let file = block_in_place(|| NamedTempFile::new_in(&self.scratch.path)).map_err(failed)?;
        let (mut draft, mut inflow) = (Draft { file, len: 0 }, Inflow::new(body, declared));
        loop {
            let batch = inflow.batch().await?;
            check_size(draft.len + batch.len() as u64)?;
            block_in_place(|| draft.append(&batch)).map_err(failed)?;
            if batch.len() < BATCH {
                break;
            }
        }
        block_in_place(|| {
            let replaces = self.check_room(domain, name)?;
            let folders = [self.root.join(domain), self.dir(domain)];
            folders.iter().try_for_each(|it| create_private_dir(it)).map_err(failed)?;
            let stored = draft.keep(&self.dir(domain).join(name)).map_err(failed)?;
            Ok((describe(name.clone(), &stored), replaces))
        })
    }

    /// In order of name.
    pub fn list(&self, domain: &str) -> Result<Vec<UploadInfo>, ApiError> {
        let list = || {
            let entries = match fs::read_dir(self.dir(domain)) {
                Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
                entries => entries?.collect::<io::Result<_>>()?,
            };
            let describe = |entry: &fs::DirEntry| {
                Some(describe(Label::of_file(&entry.path())?, &entry.metadata().ok()?))
            };
            io::Result::Ok(Vec::from_iter(entries.iter().filter_map(describe)))
        };
        let mut all =
            block_in_place(list).map_err(|error| ApiError::host("list uploads", error))?;
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    pub fn get(&self, domain: &str, name: &Label) -> Result<UploadInfo, ApiError> {
        self.with(domain, name, |path| Ok(describe(name.clone(), &path.metadata()?)))
    }

    pub fn delete(&self, domain: &str, name: &Label) -> Result<(), ApiError> {
        self.with(domain, name, |path| fs::remove_file(path).and_then(|()| sync_parent(path)))
    }

    pub(super) fn clear(&self, domain: &str) -> Result<(), ApiError> {
        let removed = block_in_place(|| remove_dir(&self.root.join(domain)));
        removed.map_err(|error| ApiError::host("delete uploads", error))
    }

    pub fn read(&self, domain: &str, name: &Label) -> Result<File, ApiError> {
        self.with(domain, name, |path| File::open(path))
    }

    /// Gives `action` the path of an upload, which may be gone at any moment.
    pub fn with<T>(
        &self,
        domain: &str,
        name: &Label,
        action: impl FnOnce(&Path) -> io::Result<T>,
    ) -> Result<T, ApiError> {
        block_in_place(|| action(&self.dir(domain).join(name))).map_err(|error| {
            match error.kind() {
                ErrorKind::NotFound => {
                    Kind::ResourceNotFound.because(format!("There is no upload {name}"))
                }
                _ => ApiError::host(&format!("use the upload {name}"), error),
            }
        })
    }

    /// Says whether `name` is taken.
    fn check_room(&self, domain: &str, name: &Label) -> Result<bool, ApiError> {
        let all = self.list(domain)?;
        let is_taken = all.iter().any(|upload| upload.name == *name);
        if is_taken || all.len() < MAX_UPLOADS {
            return Ok(is_taken);
        }
        Err(Kind::TooManyRequests.because(format!("There are {MAX_UPLOADS} uploads; delete one")))
    }

    fn dir(&self, domain: &str) -> PathBuf {
        self.root.join(domain).join("uploads")
    }
}

/// An upload that is still arriving.
struct Draft {
    file: NamedTempFile,
    len: u64,
}

impl Draft {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let disk = rustix::fs::fstatvfs(&self.file)?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < SPARE_BYTES {
            return Err(io::Error::other("the data folder's disk is nearly full"));
        }
        for piece in bytes.chunks(HOLE.len()) {
            if piece != HOLE {
                self.file.as_file().write_all_at(piece, self.len)?;
            }
            self.len += piece.len() as u64;
        }
        Ok(())
    }

    fn keep(self, path: &Path) -> io::Result<Metadata> {
        self.file.as_file().set_len(self.len)?;
        self.file.as_file().sync_all()?;
        let file = self.file.persist(path)?;
        sync_parent(path)?;
        file.metadata()
    }
}

fn check_size(bytes: u64) -> Result<(), ApiError> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    Err(Kind::RequestEntityTooLarge
        .because(format!("An upload may have {MAX_BYTES} bytes at most")))
}

fn describe(name: Label, file: &Metadata) -> UploadInfo {
    let time = file.modified().ok().and_then(|time| Timestamp::try_from(time).ok());
    UploadInfo { name, bytes: file.len(), uploaded_at: rfc3339(time.unwrap_or_default()) }
}
