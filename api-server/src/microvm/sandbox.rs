//! One VMM process, and its control socket.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use quickmatch_jailer::{Inmate, Limits, Pool, Program};
use quickmatch_protocol::{Boot, Carrier, Memory, Report, Request, Saving, Socket};
use quickmatch_snapshotd::Tether;
use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};

use super::Size;
use crate::backend::{Ended, Log, PrepareError, Spec};
use crate::channel::Channel;

const ARGUMENTS: [&str; 2] = ["--control-fd", "0"];

/// How long a VMM has to answer. The slowest answers go through all of a guest's memory.
const ANSWER_LIMIT: Duration = Duration::from_secs(30);

/// How long it has to write out a VM, which may have many GiB of memory and of disk.
const SAVE_LIMIT: Duration = Duration::from_secs(15 * 60);

/// More reports than an honest VMM ever leaves unread.
const MAX_UNREAD: usize = 16;

/// A VMM process. Dropping it kills it, and its jail is cleaned later. If the server dies
/// first, the VMM sees its control socket close, and exits.
#[derive(Debug)]
pub struct Sandbox {
    process: Process,
    pub(super) control: Arc<Socket>,
    size: Size,
    tether: Option<Arc<Tether>>,
}

#[derive(Debug)]
enum Process {
    Jailed(Inmate),
    Unjailed(Child),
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
    /// Starts the program `vmm` in one of `jails`, for a guest of `size`. Requests may be sent
    /// before it is ready.
    pub async fn spawn(vmm: &Path, jails: &Arc<Pool>, size: Size) -> io::Result<Self> {
        let (path, jails) = (vmm.to_owned(), jails.clone());
        Self::launch(size, move |stdio| {
            let stdio = stdio.each_ref().map(AsFd::as_fd);
            let program = Program { path: &path, arguments: &ARGUMENTS, stdio };
            Ok(Process::Jailed(jails.run(jails.take(size.limits())?, &program)?))
        })
        .await
    }

    /// The same with no jail or filter, for a benchmark's baseline. No tenant's guest may run in it.
    pub async fn spawn_unjailed(vmm: &Path, size: Size) -> io::Result<Self> {
        let mut command = Command::new(vmm);
        Self::launch(size, move |[input, output, error]| {
            command.args(ARGUMENTS).arg("--no-seccomp").env_clear().kill_on_drop(true);
            command.stdin(input).stdout(output).stderr(error).spawn().map(Process::Unjailed)
        })
        .await
    }

    /// `start` is given the VMM's standard streams, and may block.
    async fn launch(
        size: Size,
        start: impl FnOnce([OwnedFd; 3]) -> io::Result<Process> + Send + 'static,
    ) -> io::Result<Self> {
        // The guest's console is raw text from a stranger, so it is shown only when debugging.
        let debugging = tracing::enabled!(tracing::Level::DEBUG);
        let launch = move || {
            let (control, theirs) = Socket::pair()?;
            control.set_nonblocking(true)?;
            let null = OwnedFd::from(File::options().write(true).open("/dev/null")?);
            let stderr = io::stderr();
            let console = if debugging { stderr.as_fd() } else { null.as_fd() };
            let console = console.try_clone_to_owned()?;
            let sandbox = Self {
                process: start([theirs.into(), null, console])?,
                control: control.into(),
                size,
                tether: None,
            };
            let kvm = File::open("/dev/kvm")
                .map_err(|error| io::Error::other(format!("cannot open /dev/kvm: {error}")))?;
            let pagemap = quickmatch_jailer::pagemap(sandbox.pid())?;
            sandbox.send(Request::Equip { kvm: kvm.as_fd(), pagemap: pagemap.as_fd() })?;
            Ok(sandbox)
        };
        tokio::task::spawn_blocking(launch).await?
    }

    /// Keeps the `tether` of the memory that it has been sent.
    pub(crate) fn tied(self, tether: Option<Arc<Tether>>) -> io::Result<Self> {
        tether.iter().try_for_each(|tether| tether.bind(self.pid()))?;
        Ok(Self { tether, ..self })
    }

    /// Why that has ended the VMM, if it has.
    pub(super) fn lost_memory(&self) -> Option<io::Error> {
        self.tether.as_ref()?.failure()
    }

    /// Changes its jail's limits, in place, for a guest of `size`.
    pub(super) fn resize(&mut self, size: Size) -> io::Result<()> {
        self.size = size;
        self.limit(size.limits())
    }

    fn limit(&self, limits: Limits) -> io::Result<()> {
        match &self.process {
            Process::Jailed(inmate) => inmate.jail().limit(limits),
            Process::Unjailed(_) => Ok(()),
        }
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

    /// Stops its guest for good. A clone's snapshot holds its requests, so none may be a template.
    pub async fn snapshot(self) -> io::Result<Snapshot> {
        self.limit(self.size.limits_with_snapshot())?;
        let snapshot = self.ask(Request::Snapshot, |report| match report {
            Report::Snapshot { state, ram } => Some(Snapshot { state, ram: ram.into() }),
            _ => None,
        });
        snapshot.await
    }

    /// Has a paused VM written to `files`. After the inner error it can go on.
    pub(crate) async fn save(&self, files: Saving<BorrowedFd<'_>>) -> io::Result<io::Result<()>> {
        self.limit(self.size.limits_with_snapshot())?;
        self.send(Request::Save(files))?;
        let saved = self.wait_within(SAVE_LIMIT, |report| match report {
            Report::Saved => Some(Ok(())),
            Report::Refused(why) => Some(Err(io::Error::other(why))),
            _ => None,
        });
        saved.await
    }

    /// Takes back the room that [`Self::save`] gave. Call it once the files are closed: until
    /// then they are memory that the jail is charged for.
    pub(crate) fn saved(&self) -> io::Result<()> {
        self.limit(self.size.limits())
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
        match &self.process {
            Process::Jailed(inmate) => inmate.pid(),
            Process::Unjailed(child) => child.id().unwrap_or_default(),
        }
    }

    /// Gives the VMM's own reason, if it left one, for a channel that closed.
    pub fn explain(&self, ended: Ended) -> Ended {
        match ended {
            Ended::Lost(error) => Ended::Lost(self.last_words().unwrap_or(error)),
            Ended::Undelivered(error) => Ended::Undelivered(self.last_words().unwrap_or(error)),
            Ended::Exit { .. } | Ended::Overflow => ended,
        }
    }

    /// Waits until the VMM has done all that does not depend on a function.
    pub(super) async fn ready(&self) -> io::Result<()> {
        self.wait_for(|report| matches!(report, Report::Ready).then_some(())).await
    }

    /// Whether its memory is all on this host.
    pub(super) fn is_untethered(&self) -> bool {
        self.tether.is_none()
    }

    /// Asks for a sample of the pages that its guest has used. Nothing need wait for the answer.
    pub(super) fn sample(&self) -> io::Result<impl Future<Output = io::Result<OwnedFd>> + use<>> {
        let (ours, theirs) = Socket::pair()?;
        ours.set_nonblocking(true)?;
        self.send(Request::Sample(theirs.as_fd()))?;
        Ok(async move {
            let socket = watch(&ours)?;
            let report = socket.async_io(Interest::READABLE, || ours.recv_report());
            match tokio::time::timeout(ANSWER_LIMIT, report).await?? {
                Report::Learnt(pages) => Ok(pages),
                _ => Err(ErrorKind::InvalidData.into()),
            }
        })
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
        self.lost_memory().or_else(|| unread.find_map(|report| unless_failed(report).err()))
    }

    /// The pages that its guest has used, if it was told to learn them.
    pub async fn learnt(&self) -> io::Result<OwnedFd> {
        let pages = self.ask(Request::Learnt, |report| match report {
            Report::Learnt(pages) => Some(pages),
            _ => None,
        });
        pages.await
    }

    /// Waits, for as long as it takes, until the VMM ends. Dropping the future loses nothing.
    pub(crate) async fn end(&self) -> io::Error {
        let Err(error) = self.wait_within(Duration::MAX, |_| None::<Infallible>).await;
        error
    }

    /// Whether `error` says only that the guest chose to end.
    pub(crate) fn is_exit(error: &io::Error) -> bool {
        error.get_ref().is_some_and(|cause| cause.is::<Exited>())
    }

    pub(crate) async fn wait_for<T>(
        &self,
        pick: impl Fn(Report<OwnedFd>) -> Option<T>,
    ) -> io::Result<T> {
        self.wait_within(ANSWER_LIMIT, pick).await
    }

    async fn wait_within<T>(
        &self,
        limit: Duration,
        pick: impl Fn(Report<OwnedFd>) -> Option<T>,
    ) -> io::Result<T> {
        // The reactor watches the socket only now, so that reports nobody awaits wake no thread.
        let socket = watch(&self.control)?;
        let answer = async {
            for _ in 0..MAX_UNREAD {
                let report = socket.async_io(Interest::READABLE, || self.control.recv_report());
                let report = report.await.map_err(|error| match error.kind() {
                    ErrorKind::UnexpectedEof => self.lost_memory().unwrap_or_else(killed),
                    _ => error,
                });
                if let Some(answer) = pick(unless_failed(report?)?) {
                    return Ok(answer);
                }
            }
            Err(io::Error::new(ErrorKind::InvalidData, "the VMM sent reports unasked"))
        };
        let late = |_| io::Error::new(ErrorKind::TimedOut, "the VMM did not answer");
        tokio::time::timeout(limit, answer).await.map_err(late)?
    }
}

/// The stream is never read: it is Tokio's safe way to learn that a socket is readable.
fn watch(socket: &Socket) -> io::Result<UnixStream> {
    UnixStream::from_std(socket.as_fd().try_clone_to_owned()?.into())
}

#[derive(Debug, thiserror::Error)]
#[error("the guest's kernel stopped")]
struct Exited;

/// A VMM that ends by itself says why.
fn killed() -> io::Error {
    io::Error::other("the VMM was killed, by someone or for taking more memory than its jail has")
}

fn unless_failed(report: Report<OwnedFd>) -> io::Result<Report<OwnedFd>> {
    match report {
        Report::Failed(why) => {
            Err(io::Error::other(format!("the VMM failed: {}", why.replace(char::is_control, " "))))
        }
        Report::Exited => Err(io::Error::other(Exited)),
        report => Ok(report),
    }
}
