//! Stock Firecracker, running our guest over vsock and pmem: a new process for each start, which
//! loads a full snapshot. It has no jailer and no seccomp filter to pay for.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::{Duration, Instant};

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

use super::shelf::{Shelf, copy, memory_file, path_of};
use crate::http;

/// Both are relative to each process's own folder, so a snapshot needs no override.
const API_SOCKET: &str = "api";
const VSOCK_SOCKET: &str = "vsock";

const RETRY: Duration = Duration::from_micros(50);
const PATIENCE: Duration = Duration::from_secs(60);

pub struct FirecrackerTemplate {
    binary: PathBuf,
    state: File,
    ram: File,
    /// The snapshot names them.
    images: [File; 2],
}

struct FirecrackerVm {
    process: Process,
    channel: Channel,
}

pub async fn prepare(
    binary: &Path,
    shelf: &Shelf,
    spec: &Spec,
    log: &mut Log,
) -> Result<FirecrackerTemplate, PrepareError> {
    let (mut kernel, state, ram) = (memory_file()?, memory_file()?, memory_file()?);
    kernel.write_all(KERNEL)?;
    let runtime = shelf.image(&spec.runtime_image, true)?;
    let code = shelf.image(&spec.code_image, false)?;
    let pmem = |id, image| json!({ "id": id, "path_on_host": path_of(image), "read_only": true });
    let boot = vec![
        ("PUT /boot-source", json!({ "kernel_image_path": path_of(&kernel) })),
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

    let save = saving(&state, &ram);
    spawn_blocking(move || process.call(&save)).await.map_err(io::Error::from)??;
    // It writes out its zeros, which an operator would turn into holes.
    let ram = copy(&ram, shelf.file()?)?;
    Ok(FirecrackerTemplate { binary: binary.to_owned(), state, ram, images: [runtime, code] })
}

impl FirecrackerTemplate {
    /// All that a start may read.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.images.iter().chain([&self.ram])
    }
}

/// The calls that stop a VM and write its snapshot.
pub fn saving(state: &File, ram: &File) -> [(&'static str, Value); 2] {
    let files = json!({ "snapshot_path": path_of(state), "mem_file_path": path_of(ram) });
    [("PATCH /vm", json!({ "state": "Paused" })), ("PUT /snapshot/create", files)]
}

/// The call that runs that snapshot.
pub fn loading(state: &File, ram: &File) -> (&'static str, Value) {
    let load = json!({
        "snapshot_path": path_of(state),
        "mem_backend": { "backend_type": "File", "backend_path": path_of(ram) },
        "resume_vm": true,
    });
    ("PUT /snapshot/load", load)
}

/// Starts a process, makes `calls` that leave its guest running, and connects to the guest.
async fn launch(binary: PathBuf, calls: Vec<(&'static str, Value)>) -> io::Result<FirecrackerVm> {
    let launched = spawn_blocking(move || {
        let process = Process::spawn(&binary, Stdio::null(), Stdio::null())?;
        process.call(&calls)?;
        let stream = retry(|| process.dial_guest())?;
        stream.set_nonblocking(true)?;
        let channel = Channel::new(tokio::net::UnixStream::from_std(stream)?);
        Ok(FirecrackerVm { process, channel })
    });
    launched.await?
}

/// It is killed when it is dropped, which must be inside a Tokio runtime.
pub struct Process {
    child: Child,
    api: UnixStream,
    folder: TempDir,
}

impl Process {
    pub fn spawn(binary: &Path, input: Stdio, output: Stdio) -> io::Result<Self> {
        let folder = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir())?;
        let mut child = Command::new(binary)
            .args(["--no-seccomp", "--level", "Off", "--api-sock", API_SOCKET])
            .current_dir(&folder)
            .stdin(input)
            .stdout(output)
            .kill_on_drop(true)
            .spawn()?;
        let api = retry(|| match child.try_wait()? {
            Some(status) => Ok(Err(io::Error::other(format!("Firecracker ended: {status}")))),
            None => UnixStream::connect(folder.path().join(API_SOCKET)).map(Ok),
        })??;
        api.set_read_timeout(Some(PATIENCE))?;
        Ok(Self { child, api, folder })
    }

    pub fn call(&self, calls: &[(&str, Value)]) -> io::Result<()> {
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

fn retry<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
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
        Ok(Box::new(launch(self.binary.clone(), vec![loading(&self.state, &self.ram)]).await?))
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

    /// An idle guest is halted already.
    fn freeze(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn is_alive(&mut self) -> bool {
        self.channel.is_open()
    }

    fn pid(&self) -> u32 {
        self.process.child.id().unwrap_or_default()
    }
}
