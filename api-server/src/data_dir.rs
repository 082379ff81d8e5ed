//! A server's folder, and how clients on the same host find the server from it.
//!
//! | Name | Holds |
//! |---|---|
//! | `lock` | Nothing. The server has it locked |
//! | `credentials.json` | A copy of the operator's newest key |
//! | `endpoint` | The last server's URL, and its certificate's path if it needs one. It is locked while that server runs |
//! | `metadata.redb` | The store of a lone server |
//! | `cluster.json` | The cluster that it is a node of, whose store is in etcd |
//! | `events.redb` | The queue of events |
//! | `code/` | The code of functions and of layers |
//! | `byways/` | The programs that byways have taken from uploads |
//! | `logs/` | What functions have printed |
//! | `runtimes/` | Runtime images |
//! | `jails/` | Links to the cgroups in use, by which a successor finds them |
//! | `templates/` | Every template, and its pages |
//! | `vms/` | Uploads, and what running VMs use |

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::account::{Key, REGION};
use crate::versioned::Versioned;

pub const METADATA: &str = "metadata.redb";
const CREDENTIALS: &str = "credentials.json";
const ENDPOINT: &str = "endpoint";

/// What a client needs to call a server.
#[derive(Clone)]
pub struct Access {
    /// The server's URL.
    pub endpoint: String,
    /// The key id for SigV4.
    pub access_key_id: String,
    /// The secret for SigV4.
    pub secret_access_key: String,
    /// The region in the server's ARNs.
    pub region: String,
    /// The token for `Authorization: Bearer`.
    pub token: String,
    /// A PEM file to trust, if no public authority vouches for the server.
    pub ca_bundle: Option<String>,
}

/// Whether a data folder has a server.
pub enum Presence {
    /// One is answering.
    Running(Access),
    /// One was, and this is where.
    Stopped(Access),
    /// None has ever finished starting.
    Never,
}

impl Access {
    pub(crate) fn new(endpoint: String, ca_bundle: Option<String>, key: Key) -> Self {
        let Key { access_key_id, secret_access_key, token, .. } = key;
        Self { endpoint, access_key_id, secret_access_key, region: REGION.into(), token, ca_bundle }
    }
}

impl Presence {
    /// Looks in `data_dir`, without disturbing a server that is starting.
    pub fn of(data_dir: &Path) -> io::Result<Self> {
        let mut file = match File::open(data_dir.join(ENDPOINT)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::Never),
            file => file?,
        };
        let mut endpoint = String::new();
        file.read_to_string(&mut endpoint)?;
        let (mut lines, path) = (endpoint.lines().map(String::from), data_dir.join(CREDENTIALS));
        let key = Key::decode(&fs::read(&path)?, &path.display().to_string())?;
        let access = Access::new(lines.next().unwrap_or_default(), lines.next(), key);
        match file.try_lock_shared() {
            Ok(()) => Ok(Self::Stopped(access)),
            Err(TryLockError::WouldBlock) => Ok(Self::Running(access)),
            Err(TryLockError::Error(error)) => Err(error),
        }
    }
}

/// A data folder that this process alone is serving.
pub struct DataDir {
    path: PathBuf,
    /// The death of the process unlocks them too.
    locks: Vec<File>,
}

impl DataDir {
    /// Makes the folder if need be, and takes it.
    pub fn lock(path: &Path) -> io::Result<Self> {
        create_private_dir(path)?;
        // It is not changed, since it may be a folder that has other uses.
        if !is_private(path)? {
            let path = path.display();
            tracing::warn!("Other users can enter {path}, which holds secrets. Give it mode 0700");
        }
        let lock = File::options().create(true).append(true).open(path.join("lock"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.canonicalize()?, locks: vec![lock] }),
            Err(TryLockError::WouldBlock) => {
                Err(io::Error::new(io::ErrorKind::ResourceBusy, "another server is using it"))
            }
            Err(TryLockError::Error(error)) => Err(error),
        }
    }

    /// The absolute path of `name` in the folder.
    pub fn join(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    /// Where the operator's key is copied to, for [`Presence::of`].
    pub fn credentials(&self) -> PathBuf {
        self.join(CREDENTIALS)
    }

    /// Tells clients how the server is reached, until this is dropped.
    pub fn announce(&mut self, access: &Access) -> io::Result<()> {
        let mut file = NamedTempFile::new_in(&self.path)?;
        let mut lines = [&access.endpoint].into_iter().chain(&access.ca_bundle);
        lines.try_for_each(|line| writeln!(file, "{line}"))?;
        file.as_file().lock()?;
        self.locks.push(file.persist(self.join(ENDPOINT))?);
        Ok(())
    }
}

impl Drop for DataDir {
    fn drop(&mut self) {
        // Closing is not enough while a child that is being spawned shares the descriptors.
        self.locks.iter().for_each(|lock| _ = lock.unlock());
    }
}

/// Makes a folder that only its owner may enter, and that a power cut will not lose.
pub fn create_private_dir(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    File::open(path.join(".."))?.sync_all()
}

fn is_private(path: &Path) -> io::Result<bool> {
    Ok(path.metadata()?.mode() & 0o077 == 0)
}

/// Deletes a folder and all in it, if it is there.
pub fn remove_dir(path: &Path) -> io::Result<()> {
    match fs::remove_dir_all(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    }
}

/// Writes a file of mode 0600 that, even after a power cut, is whole or absent.
pub fn write_durably(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let dir = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut file = NamedTempFile::new_in(dir)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    sync_parent(path)
}

/// Makes a file's name, or its removal, outlast a power cut.
pub fn sync_parent(path: &Path) -> io::Result<()> {
    File::open(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?.sync_all()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_second_server_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let _first = DataDir::lock(dir.path()).unwrap();
        assert_eq!(DataDir::lock(dir.path()).err().unwrap().kind(), io::ErrorKind::ResourceBusy);
    }

    #[test]
    fn a_new_folder_is_private_and_one_that_others_can_enter_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("data");
        drop(DataDir::lock(&path).unwrap());
        assert!(is_private(&path).unwrap());
        fs::set_permissions(&path, fs::Permissions::from_mode(0o710)).unwrap();
        assert!(!is_private(&path).unwrap());
    }

    #[test]
    fn clients_see_a_server_come_and_go() {
        let dir = tempfile::tempdir().unwrap();
        let mut data = DataDir::lock(dir.path()).unwrap();
        let key = Key::generate().unwrap();
        write_durably(&data.credentials(), &key.encode().unwrap()).unwrap();
        assert_eq!(data.credentials().metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(matches!(Presence::of(dir.path()), Ok(Presence::Never)));
        data.announce(&Access::new("http://127.0.0.1:1".into(), None, key)).unwrap();
        let Ok(Presence::Running(access)) = Presence::of(dir.path()) else { panic!("not running") };
        assert_eq!(access.endpoint, "http://127.0.0.1:1");
        drop(data);
        assert!(matches!(Presence::of(dir.path()), Ok(Presence::Stopped(_))));
    }
}
