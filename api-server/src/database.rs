//! A redb file whose format is numbered.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use parking_lot::{RwLock, RwLockWriteGuard};
use redb::{ReadableTable, TableDefinition, TableError, WriteTransaction};

use crate::data_dir::sync_parent;
use crate::versioned::check_format;

/// `format`, and any counters.
pub const META: TableDefinition<&str, u64> = TableDefinition::new("meta");

/// redb's default is 1 GiB.
const CACHE_BYTES: usize = 16 << 20;

/// Makes the tables of a new one.
type Furnish = fn(&WriteTransaction) -> Result<(), TableError>;

/// redb refuses all work once a write has failed, so this opens it again. A full disk then does no
/// harm once there is room.
pub struct Database {
    path: PathBuf,
    format: u64,
    furnish: Furnish,
    opened: RwLock<Option<redb::Database>>,
}

impl Database {
    /// Opens the one at `path`, making it if there is none.
    pub fn open(path: &Path, format: u64, furnish: Furnish) -> io::Result<Self> {
        let opened = Some(open(path, format, furnish)?).into();
        Ok(Self { path: path.into(), format, furnish, opened })
    }

    /// After an error, a write that `work` made may or may not be there. It blocks.
    pub fn with<T>(
        &self,
        work: impl FnOnce(&redb::Database) -> Result<T, redb::Error>,
    ) -> io::Result<T> {
        let mut opened = self.opened.read();
        if opened.is_none() {
            drop(opened);
            let mut closed = self.opened.write();
            if closed.is_none() {
                *closed = Some(open(&self.path, self.format, self.furnish)?);
            }
            opened = RwLockWriteGuard::downgrade(closed);
        }
        let outcome = work(opened.as_ref().ok_or(io::ErrorKind::NotConnected)?);
        drop(opened);
        outcome.map_err(|error| {
            self.opened.write().take();
            io::Error::other(format!("{}: {error}", self.path.display()))
        })
    }
}

fn open(path: &Path, format: u64, furnish: Furnish) -> io::Result<redb::Database> {
    // Keys, environments and events are all secret.
    let file = File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)?;
    let initialise = || {
        let database = redb::Database::builder().set_cache_size(CACHE_BYTES).create_file(file)?;
        let transaction = database.begin_write()?;
        let found = transaction.open_table(META)?.get("format")?.map(|format| format.value());
        if found.is_none() {
            transaction.open_table(META)?.insert("format", format)?;
            furnish(&transaction)?;
            transaction.commit()?;
        }
        Ok::<_, redb::Error>((database, found.unwrap_or(format)))
    };
    let name = path.display().to_string();
    let (database, found) =
        initialise().map_err(|error| io::Error::other(format!("cannot open {name}: {error}")))?;
    check_format(&name, found, format)?;
    sync_parent(path).and(Ok(database))
}
