//! Stock Firecracker, running our guest over vsock and pmem: a new process for each start, which
//! loads a full snapshot from memory. It has no jailer and no seccomp filter to pay for.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use quickmatch_abi::{VSOCK_PORT, ram_mib};
use quickmatch_api_server::backend::{
    Ended, Instance, Invocation, Log, PrepareError, Reply, Spec, Template, async_trait,
};
use quickmatch_api_server::channel::Channel;
use quickmatch_guest::KERNEL;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;

use crate::http;

/// Both are relative to each process's own folder, so a snapshot needs no override.
const API_SOCKET: &str = "api";
const VSOCK_SOCKET: &str = "vsock";

const RETRY: Duration = Duration::from_micros(50);
const PATIENCE: Duration = Duration::from_secs(10);

pub struct FirecrackerTemplate {
    binary: PathBuf,
    state: MemoryFile,
    ram: MemoryFile,
    /// The snapshot names them.
    _images: [MemoryFile; 2],
}

struct FirecrackerVm {
    process: Process,
    channel: Channel,
}

pub async fn prepare(
    binary: &Path,
    spec: &Spec,
    log: &mut Log,
) -> Result<FirecrackerTemplate, PrepareError> {
    let kernel = MemoryFile::holding(KERNEL)?;
    let runtime = MemoryFile(super::runtime_image(spec)?);
    let code = MemoryFile::holding(File::open(&spec.code_image)?)?;
    let (state, ram) = (MemoryFile::holding(io::empty())?, MemoryFile::holding(io::empty())?);
    let pmem = |id, image: &MemoryFile| json!({ "id": id, "path_on_host": image.path(), "read_only": true });
    let boot = vec![
        ("PUT /boot-source", json!({ "kernel_image_path": kernel.path() })),
        (
            "PUT /machine-config",
            json!({ "vcpu_count": 1, "mem_size_mib": ram_mib(spec.memory_mib) }),
        ),
        ("PUT /pmem/runtime", pmem("runtime", &runtime)),
        ("PUT /pmem/code", pmem("code", &code)),
        ("PUT /vsock", json!({ "guest_cid": 3, "uds_path": VSOCK_SOCKET })),
        ("PUT /actions", json!({ "action_type": "InstanceStart" })),
    ];
    let FirecrackerVm { process, mut channel } = launch(binary.to_owned(), boot).await?;
    channel.boot(spec, log).await?;

    let files = json!({ "snapshot_path": state.path(), "mem_file_path": ram.path() });
    let save = [("PATCH /vm", json!({ "state": "Paused" })), ("PUT /snapshot/create", files)];
    spawn_blocking(move || process.call(&save)).await.map_err(io::Error::from)??;
    Ok(FirecrackerTemplate { binary: binary.to_owned(), state, ram, _images: [runtime, code] })
}

/// Starts a process, makes `calls` that leave its guest running, and connects to the guest.
async fn launch(binary: PathBuf, calls: Vec<(&'static str, Value)>) -> io::Result<FirecrackerVm> {
    let launched = spawn_blocking(move || {
        let process = Process::spawn(&binary)?;
        process.call(&calls)?;
        let stream = retry(|| process.dial_guest())?;
        stream.set_nonblocking(true)?;
        let channel = Channel::new(tokio::net::UnixStream::from_std(stream)?);
        Ok(FirecrackerVm { process, channel })
    });
    launched.await?
}

/// A file in memory, which other processes can open by name.
struct MemoryFile(File);

impl MemoryFile {
    fn holding(mut bytes: impl Read) -> io::Result<Self> {
        let mut file = File::from(memfd_create("firecracker", MFdFlags::MFD_CLOEXEC)?);
        io::copy(&mut bytes, &mut file)?;
        Ok(Self(file))
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }
}

struct Process {
    child: Child,
    api: UnixStream,
    folder: TempDir,
}

impl Process {
    fn spawn(binary: &Path) -> io::Result<Self> {
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
        let child = Command::new(binary)
            .args(["--no-seccomp", "--level", "Off", "--api-sock", API_SOCKET])
            .current_dir(&folder)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()?;
        let api = retry(|| UnixStream::connect(folder.path().join(API_SOCKET)))?;
        api.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { child, api, folder })
    }

    fn call(&self, calls: &[(&str, Value)]) -> io::Result<()> {
        for (route, body) in calls {
            let request = http::encode(&format!("{route} HTTP/1.1"), body.to_string().as_bytes());
            http::exchange(&self.api, &request)
                .map_err(|error| io::Error::other(format!("Firecracker's {route}: {error}")))?;
        }
        Ok(())
    }

    fn dial_guest(&self) -> io::Result<UnixStream> {
        let mut stream = UnixStream::connect(self.folder.path().join(VSOCK_SOCKET))?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes())?;
        // The answer is one write, and the guest says nothing until it is spoken to.
        let mut answer = [0; 32];
        match http::read(&stream, &mut answer)? {
            count if answer.starts_with(b"OK ") && answer[..count].ends_with(b"\n") => Ok(stream),
            _ => Err(io::Error::other("the guest is not listening on vsock")),
        }
    }
}

fn retry<T>(attempt: impl Fn() -> io::Result<T>) -> io::Result<T> {
    let began = Instant::now();
    loop {
        match attempt() {
            Err(_) if began.elapsed() < PATIENCE => std::thread::sleep(RETRY),
            outcome => return outcome,
        }
    }
}

#[async_trait]
impl Template for FirecrackerTemplate {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        let load = json!({
            "snapshot_path": self.state.path(),
            "mem_backend": { "backend_type": "File", "backend_path": self.ram.path() },
            "resume_vm": true,
        });
        Ok(Box::new(launch(self.binary.clone(), vec![("PUT /snapshot/load", load)]).await?))
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

#[async_trait]
impl Instance for FirecrackerVm {
    async fn invoke(&mut self, invocation: &Invocation<'_>, log: &mut Log) -> Result<Reply, Ended> {
        self.channel.invoke(invocation, log).await
    }

    async fn ready(&mut self, log: &mut Log) -> Result<(), Ended> {
        self.channel.ready(log).await
    }

    fn rewind(&mut self) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn freeze(&mut self) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn is_alive(&mut self) -> bool {
        self.channel.is_open()
    }

    fn pid(&self) -> u32 {
        self.process.child.id().unwrap_or_default()
    }
}
