//! Serving a template's RAM to Firecracker, or to any VMM with its userfaultfd backend.

mod areas;
pub(crate) mod session;

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use quickmatch_protocol::greeting;
use serde::Serialize;
use tempfile::{NamedTempFile, TempDir};
use utoipa::ToSchema;

use crate::sources::Sources;
use crate::store::Teacher;
use crate::{Part, Template};

const SOCKET: &str = "socket";
const STATE: &str = "state";

/// The longest path that a socket's address holds, with its NUL to spare.
const MAX_PATH: usize = 107;

/// The most VMs that one template serves at once.
const MAX_SESSIONS: usize = 1024;

/// What `PUT /snapshot/load` needs. Both are paths on the server's host, in a folder that only the
/// server's user can enter. For a jailed Firecracker, link them into its jail.
#[derive(Debug, Serialize, ToSchema)]
pub struct Paging {
    /// For `mem_backend`, whose `backend_type` is `Uffd`.
    #[schema(value_type = String)]
    pub backend_path: PathBuf,
    /// The state file.
    #[schema(value_type = String)]
    pub snapshot_path: PathBuf,
}

/// A socket for one template. Dropping it refuses new VMs, and goes on serving the others.
pub(crate) struct PageServer {
    listener: Arc<UnixListener>,
    folder: TempDir,
    /// A short name for the folder, if its own is too long.
    alias: Option<NamedTempFile<()>>,
}

impl PageServer {
    pub fn start(
        template: &Arc<Template>,
        sources: &Arc<Sources>,
        teacher: &Teacher,
    ) -> io::Result<Self> {
        let folder = TempDir::new_in(&sources.disk.scratch)?;
        let mut state = BufWriter::new(File::create_new(folder.path().join(STATE))?);
        let reader = sources.reader(template.domain());
        template.manifest().part(Part::State)?.blob.write(&reader, &mut state)?;
        state.flush()?;

        let open = File::open(folder.path())?;
        let listener = UnixListener::bind(format!("/proc/self/fd/{}/{SOCKET}", open.as_raw_fd()))?;
        // The folders above keep strangers out, and a link in a jail must let its user in.
        fs::set_permissions(folder.path().join(SOCKET), Permissions::from_mode(0o666))?;
        fs::set_permissions(folder.path().join(STATE), Permissions::from_mode(0o444))?;
        let alias = (folder.path().join(SOCKET).as_os_str().len() > MAX_PATH).then(|| {
            let link = |path: &Path| symlink(folder.path(), path);
            tempfile::Builder::new().prefix("quickmatch-").make_in("/tmp", link)
        });
        let server = Self { listener: listener.into(), folder, alias: alias.transpose()? };

        let (listener, template) = (server.listener.clone(), Arc::downgrade(template));
        let (sources, teacher) = (sources.clone(), teacher.clone());
        let accept = move || accept(&listener, &template, &sources, &teacher);
        thread::Builder::new().name("page-server".into()).spawn(accept).and(Ok(server))
    }

    pub fn paths(&self) -> Paging {
        let folder = self.alias.as_ref().map_or(self.folder.path(), NamedTempFile::path);
        Paging { backend_path: folder.join(SOCKET), snapshot_path: folder.join(STATE) }
    }
}

impl Drop for PageServer {
    fn drop(&mut self) {
        _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Both);
    }
}

fn accept(
    listener: &UnixListener,
    template: &Weak<Template>,
    sources: &Arc<Sources>,
    teacher: &Teacher,
) {
    let seats = Arc::new(());
    let admit = |socket: UnixStream| {
        let template = template.upgrade().ok_or(ErrorKind::NotFound)?;
        if Arc::strong_count(&seats) > MAX_SESSIONS {
            return Err(io::Error::other(format!("one template has {MAX_SESSIONS} already")));
        }
        let (seat, sources, teacher) = (seats.clone(), sources.clone(), teacher.clone());
        let serve = move || {
            let process = greeting::peer(&socket);
            if let Err(error) = session::serve(&socket, process, &template, &sources, &teacher) {
                tracing::warn!(
                    "Stopped serving pages to a VMM: {}",
                    error.to_string().escape_debug()
                );
            }
            drop(seat);
        };
        thread::Builder::new().name("pages".into()).spawn(serve).map(drop)
    };
    loop {
        match listener.accept().and_then(|(socket, _)| admit(socket)) {
            Ok(()) => {}
            // It has been shut.
            Err(error) if error.kind() == ErrorKind::InvalidInput => return,
            Err(error) => {
                tracing::warn!("Could not serve pages to a VMM: {error}");
                thread::sleep(Duration::from_millis(100));
            }
        }
    }
}
