//! The Unix socket on which the host dials a guest, with Firecracker's handshake.

use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::scratch::{Folder, Scratch};

const NAME: &str = "vsock";

/// The longest path that a socket's address holds, with its NUL to spare.
const MAX_PATH: usize = 107;

/// More than `OK <port>\n`.
const MAX_ANSWER: usize = 32;

/// How long a guest has to accept or refuse.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Vsock {
    folder: Folder,
    /// A short name for the folder, if the data folder's is too long.
    alias: Option<NamedTempFile<()>>,
}

impl Vsock {
    /// A new socket, and the listener to give to its VMM. It blocks.
    pub fn bind(scratch: &Scratch) -> io::Result<(Self, UnixListener)> {
        let folder = scratch.folder()?;
        let listener = UnixListener::bind(folder.join(NAME))?;
        listener.set_nonblocking(true)?;
        let is_too_long = folder.path().join(NAME).as_os_str().len() > MAX_PATH;
        // The link gives nobody a way in: the folders that it leads through are private. Without
        // it the socket can still be reached, through the API or from its own folder.
        let link = |path: &Path| symlink(folder.path(), path);
        let alias = is_too_long
            .then(|| tempfile::Builder::new().prefix("quickmatch-").make_in("/tmp", link));
        let alias = alias.and_then(Result::ok);
        Ok((Self { folder, alias }, listener))
    }

    /// Where other programs on this host can connect.
    pub fn path(&self) -> PathBuf {
        self.alias.as_ref().map_or(self.folder.path(), NamedTempFile::path).join(NAME)
    }

    /// Connects to `port` in the guest. Gives `None` if nothing listens there.
    pub async fn dial(&self, port: u32) -> io::Result<Option<UnixStream>> {
        let handshake = async {
            let mut stream = UnixStream::connect(self.folder.join(NAME)).await?;
            stream.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
            // A byte at a time, since what follows the line is the guest's.
            let mut answer = Vec::new();
            while answer.last() != Some(&b'\n') && answer.len() < MAX_ANSWER {
                match stream.read_u8().await {
                    Ok(byte) => answer.push(byte),
                    Err(_) => return Ok(None),
                }
            }
            Ok(answer.starts_with(b"OK ").then_some(stream))
        };
        let late = |_| io::Error::new(ErrorKind::TimedOut, "the guest did not answer on vsock");
        timeout(PATIENCE, handshake).await.map_err(late)?
    }
}
