//! One VMM process, and its control socket.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use quickmatch_protocol::{Boot, Carrier, Memory, Report, Request, Socket};
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use crate::backend::{Ended, Log, PrepareError, Spec};
use crate::channel::Channel;

/// How long a VMM has to answer. The slowest answers go through all of a guest's memory.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);

/// More reports than an honest VMM ever leaves unread.
const MAX_UNREAD: usize = 16;

/// A VMM process. Dropping it kills it, and the runtime reaps it later. If the server dies
/// first, the VMM sees its control socket close, and exits.
#[derive(Debug)]
pub struct Sandbox {
    process: Child,
    control: Socket,
}

/// A guest that has asked for work.
#[derive(Debug)]
pub struct Snapshot {
    /// The blob of its CPU and device state.
    pub state: OwnedFd,
    /// Its RAM, with holes where that was never touched.
    pub ram: File,
}

impl Sandbox {
    /// Starts the program `vmm`. Requests may be sent before it is ready.
    pub async fn spawn(vmm: &Path) -> io::Result<Self> {
        let (control, theirs) = Socket::pair()?;
        control.set_nonblocking(true)?;
        // The guest's console is raw text from a stranger, so it is shown only when debugging.
        let debugging = tracing::enabled!(tracing::Level::DEBUG);
        let mut command = Command::new(vmm);
        command.args(["--control-fd", "0"]).env_clear().kill_on_drop(true);
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        command.stderr(if debugging { Stdio::inherit() } else { Stdio::null() });
        let cannot =
            |what: String| move |error| io::Error::other(format!("cannot {what}: {error}"));
        let spawned = tokio::task::spawn_blocking(move || command.spawn()).await?;
        let process = spawned.map_err(cannot(format!("run {}", vmm.display())))?;
        let sandbox = Self { process, control };
        let open = |path: &str| File::open(path).map_err(cannot(format!("open {path}")));
        let (kvm, pagemap) =
            (open("/dev/kvm")?, open(&format!("/proc/{}/pagemap", sandbox.pid()))?);
        sandbox.send(Request::Equip { kvm: kvm.as_fd(), pagemap: pagemap.as_fd() })?;
        Ok(sandbox)
    }

    /// Runs `spec`'s initialisation on `kernel`, with no network. The caller limits how long
    /// that may take.
    pub async fn boot(
        self,
        kernel: BorrowedFd<'_>,
        images: Memory<BorrowedFd<'_>>,
        spec: &Spec,
        log: &mut Log,
    ) -> Result<Snapshot, PrepareError> {
        let mut channel = self.power_on(kernel, images, spec).await?;
        self.initialise(&mut channel, spec, log).await?;
        Ok(self.snapshot().await?)
    }

    /// Starts `kernel`, which waits on the channel to be told what to run.
    pub(super) async fn power_on(
        &self,
        kernel: BorrowedFd<'_>,
        images: Memory<BorrowedFd<'_>>,
        spec: &Spec,
    ) -> io::Result<Channel> {
        // A VMM that cannot make a VM is the host's fault, not the function's.
        self.ready().await?;
        let (channel, theirs) = Channel::pair()?;
        let ram_mib = quickmatch_abi::ram_mib(spec.memory_mib);
        let carrier = Carrier::Rings(theirs.as_fd());
        self.send(Request::Boot(Boot { kernel, ram_mib, images, carrier }))?;
        Ok(channel)
    }

    pub(super) async fn initialise(
        &self,
        channel: &mut Channel,
        spec: &Spec,
        log: &mut Log,
    ) -> Result<(), PrepareError> {
        channel.boot(spec, log).await.map_err(|error| match error {
            PrepareError::Ended(ended) => self.explain(ended).into(),
            PrepareError::Host(error) => self.last_words().unwrap_or(error).into(),
            PrepareError::Init(_) => error,
        })
    }

    pub(super) async fn snapshot(self) -> io::Result<Snapshot> {
        let snapshot = self.ask(Request::Snapshot, |report| match report {
            Report::Snapshot { state, ram } => Some(Snapshot { state, ram: ram.into() }),
            _ => None,
        });
        snapshot.await
    }

    /// Sends a request, without waiting.
    pub fn send(&self, request: Request<BorrowedFd<'_>>) -> io::Result<()> {
        self.control.send_request(request).map_err(|error| self.last_words().unwrap_or(error))
    }

    /// Sends a request, and waits for the report that `pick` accepts.
    pub async fn ask<T>(
        &self,
        request: Request<BorrowedFd<'_>>,
        pick: impl Fn(Report<OwnedFd>) -> Option<T>,
    ) -> io::Result<T> {
        self.send(request)?;
        self.wait_for(pick).await
    }

    /// The id of the process.
    pub fn pid(&self) -> u32 {
        self.process.id().unwrap_or_default()
    }

    /// Gives the VMM's own reason, if it left one, for a channel that closed.
    pub fn explain(&self, ended: Ended) -> Ended {
        match ended {
            Ended::Lost(error) => Ended::Lost(self.last_words().unwrap_or(error)),
            Ended::Undelivered(error) => Ended::Undelivered(self.last_words().unwrap_or(error)),
            Ended::Exit { .. } => ended,
        }
    }

    /// Waits until the VMM has done all that does not depend on a function.
    pub(super) async fn ready(&self) -> io::Result<()> {
        self.wait_for(|report| matches!(report, Report::Ready).then_some(())).await
    }

    /// Begins to stop the guest until there is more in its `channel`.
    pub(super) fn freeze(&self, channel: &Channel) -> io::Result<()> {
        // This also discards the answer to the freeze before, for which nobody waited.
        if let Some(failure) = self.last_words() {
            return Err(failure);
        }
        self.send(Request::Freeze { written: channel.written() })
    }

    /// Empties the control socket, and returns the failure that it held.
    fn last_words(&self) -> Option<io::Error> {
        let mut unread = (0..MAX_UNREAD).map_while(|_| self.control.recv_report().ok());
        unread.find_map(|report| unless_failed(report).err())
    }

    async fn wait_for<T>(&self, pick: impl Fn(Report<OwnedFd>) -> Option<T>) -> io::Result<T> {
        // The reactor watches the socket only now, so that reports nobody awaits wake no thread.
        // The stream is never read: it is Tokio's safe way to learn that a socket is readable.
        let socket = UnixStream::from_std(self.control.as_fd().try_clone_to_owned()?.into())?;
        let answer = async {
            for _ in 0..MAX_UNREAD {
                let report = socket.async_io(Interest::READABLE, || self.control.recv_report());
                if let Some(answer) = pick(unless_failed(report.await?)?) {
                    return Ok(answer);
                }
            }
            Err(io::Error::new(ErrorKind::InvalidData, "the VMM sent reports unasked"))
        };
        let late = |_| io::Error::new(ErrorKind::TimedOut, "the VMM did not answer");
        tokio::time::timeout(ANSWER_LIMIT, answer).await.map_err(late)?
    }
}

fn unless_failed(report: Report<OwnedFd>) -> io::Result<Report<OwnedFd>> {
    match report {
        Report::Failed(why) => {
            Err(io::Error::other(format!("the VMM failed: {}", why.replace(char::is_control, " "))))
        }
        Report::Exited => Err(io::Error::other("the guest's kernel stopped")),
        report => Ok(report),
    }
}
