//! What the front end needs from whatever runs functions.
//!
//! A [`Backend`] prepares a [`Template`], a template starts [`Instance`]s, and an instance serves
//! one invocation at a time. The front end owns every timeout: it enforces one by dropping the
//! future, and then the instance. All methods are called inside a Tokio runtime, and none may
//! block its thread.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

pub use async_trait::async_trait;
pub use bytes::Bytes;
use quickmatch_abi::frame::Mount;
pub use quickmatch_abi::frame::{ExitCause, Gates, Outcome};
use quickmatch_image::{LAYERED_FOLDERS, TASK_ROOT};
use quickmatch_snapshotd as snapshotd;

pub use crate::log::Log;
use crate::microvm::MicroVms;
pub use crate::network::Network;
pub use crate::shm::Offer;

/// Everything that decides what a template holds.
#[derive(Clone, Debug)]
pub struct Spec {
    /// The tenant. Pages may be shared only within it, and with the operator's runtimes.
    pub domain: String,
    /// The function's name.
    pub name: String,
    /// The function's version. `$LATEST` is prepared again whenever it changes, while the
    /// template before it may still be serving.
    pub version: String,
    /// The runtime's EROFS image. It is the operator's, and never changes.
    pub runtime_image: PathBuf,
    /// The function's EROFS image. It never changes, but may be unlinked once
    /// [`Backend::prepare`] has returned.
    pub code_image: PathBuf,
    /// How the two are mounted.
    pub layout: Layout,
    /// The zips that it was made from, to be kept with the template. The same holds of it.
    pub code_zip: PathBuf,
    /// The function's record, likewise. With the two, another server can deploy the function.
    pub record: serde_json::Value,
    /// The program's absolute path in the guest, then its arguments.
    pub argv: Vec<String>,
    /// `NAME=value` pairs: the whole environment.
    pub env: Vec<String>,
    /// The working directory.
    pub cwd: String,
    /// The function's memory size.
    pub memory_mib: u32,
    /// Whether instances are rewound after every invocation.
    pub fresh: bool,
    /// What guards its kernel.
    pub gates: Gates,
    /// Where it listens, if it never asks for work.
    pub service_port: Option<u16>,
    /// Whether instances may be clones.
    pub cloning: Cloning,
    /// What it can reach.
    pub network: Network,
}

/// What a function's image holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Its code.
    Zip,
    /// A folder of its code, and one of its layers.
    Layered,
    /// A whole root file system. The runtime's image goes unused.
    Container,
}

impl Layout {
    /// For a guest that has the runtime's image, and then the function's.
    pub(crate) fn mounts(self) -> Vec<Mount<'static>> {
        let own = |(folder, at)| Mount { image: 1, folder, at };
        match self {
            Self::Zip => vec![Mount::ROOT, own(("", TASK_ROOT))],
            Self::Layered => [Mount::ROOT].into_iter().chain(LAYERED_FOLDERS.map(own)).collect(),
            Self::Container => vec![own(("", "/"))],
        }
    }
}

impl Spec {
    /// Tells the runtime that no snapshot will be taken, so that it runs no hooks for one.
    pub(crate) fn set_on_demand(&mut self) {
        const NAME: &str = "AWS_LAMBDA_INITIALIZATION_TYPE=";
        self.env.retain(|pair| !pair.starts_with(NAME));
        self.env.push([NAME, "on-demand"].concat());
    }
}

/// When a function's instances are clones of one initialisation, and do not each run their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cloning {
    /// Unless initialisation leaves a TCP connection open.
    UnlessConnected,
    /// Even then. Each clone finds the connection reset.
    Always,
    /// Not at all.
    Never,
}

/// One request to an instance.
#[derive(Clone, Copy, Debug)]
pub struct Invocation<'a> {
    /// The request's id.
    pub request_id: &'a str,
    /// When the front end will give up, in milliseconds since the Unix epoch.
    pub deadline_ms: u64,
    /// The ARN by which the function was called.
    pub function_arn: &'a str,
    /// The X-Ray trace header.
    pub trace_id: &'a str,
    /// The caller's context as JSON, or nothing.
    pub client_context: &'a str,
    /// [`Instance::rewind`] will follow the reply, in place of [`Instance::ready`].
    pub last: bool,
    /// The event.
    pub payload: &'a [u8],
    /// Where the result goes as it is written. The reply's body is then only for an error.
    pub sink: Option<&'a Sink>,
}

#[cfg(any(test, feature = "fuzz"))]
impl Invocation<'_> {
    pub(crate) const SAMPLE: Self = Self {
        request_id: "id",
        deadline_ms: 0,
        function_arn: "arn",
        trace_id: "",
        client_context: "",
        last: false,
        payload: b"{}",
        sink: None,
    };
}

/// A way to a caller who takes a result as a stream. One who has gone is no error.
pub type Sink = tokio::sync::mpsc::Sender<Piece>;

/// Part of a streamed result.
#[derive(Debug)]
pub enum Piece {
    /// Its content type. This comes first, and once.
    Begin(String),
    /// Some of its bytes.
    Chunk(Bytes),
}

/// What the runtime posted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reply {
    /// Which route it posted to.
    pub outcome: Outcome,
    /// The body of the post.
    pub body: Bytes,
    /// The most memory that the program has held.
    pub peak_mib: u32,
}

/// Why an instance can serve no more.
#[derive(Debug, thiserror::Error)]
pub enum Ended {
    /// The function's program ended.
    #[error("the program ended: {cause:?}")]
    Exit {
        /// Why.
        cause: ExitCause,
        /// The most memory that it held.
        peak_mib: u32,
    },
    /// Its streamed result passed the limit.
    #[error("the streamed result is too large")]
    Overflow,
    /// The instance was gone before it had the whole request, which is safe to send elsewhere.
    #[error("the instance was gone before it took the request: {0}")]
    Undelivered(io::Error),
    /// The instance died, or broke the protocol.
    #[error("the instance was lost: {0}")]
    Lost(io::Error),
}

/// Why there is no template.
#[derive(Debug, thiserror::Error)]
pub enum PrepareError {
    /// The function's fault: its runtime posted this body to `init/error`.
    #[error("initialisation failed")]
    Init(Bytes),
    /// The function's fault: its guest ended during initialisation.
    #[error(transparent)]
    Ended(#[from] Ended),
    /// The host's fault. The text is shown to the user.
    #[error(transparent)]
    Host(#[from] io::Error),
}

/// A way to run functions.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Runs a function's initialisation, adding what it prints to `log`.
    async fn prepare(&self, spec: &Spec, log: &mut Log) -> Result<Arc<dyn Template>, PrepareError>;

    /// Uses again what [`Template::kept`] gave, on this host or another. An error says why not.
    async fn recall(
        &self,
        _kept: Arc<snapshotd::Template>,
        _network: Network,
        _fresh: bool,
    ) -> io::Result<Arc<dyn Template>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// What runs the VMs of `/v1/vms`. With none, making one is refused.
    fn microvms(self: Arc<Self>) -> Option<Arc<MicroVms>> {
        None
    }
}

/// An initialised function. Dropping it frees what its instances no longer need.
#[async_trait]
pub trait Template: Send + Sync {
    /// Starts an instance, which may be initialised and invoked at once.
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>>;

    /// The same when memory is short, and worth more than time.
    async fn start_lean(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        self.start().await
    }

    /// Its durable form, if it has one.
    fn kept(&self) -> Option<&Arc<snapshotd::Template>> {
        None
    }

    /// Whether it should be made again.
    fn is_lost(&self) -> bool {
        self.kept().is_some_and(|kept| kept.is_lost())
    }

    /// Named counts for `GET /v1/functions/{name}/template`, such as `("shared_pages", 812)`.
    fn figures(&self) -> Vec<(&'static str, u64)>;

    /// What the function's owner should know about how it starts.
    fn warning(&self) -> Option<String> {
        None
    }
}

/// One running copy of a template. Dropping it ends it, without blocking.
#[async_trait]
pub trait Instance: Send {
    /// Runs the function's initialisation in a new instance, adding what it prints to `log`. A
    /// clone has none left to run.
    async fn initialise(&mut self, _log: &mut Log) -> Result<(), PrepareError> {
        Ok(())
    }

    /// Thaws the instance if need be, and runs `invocation`, adding what it prints to `log`.
    async fn invoke(&mut self, invocation: &Invocation<'_>, log: &mut Log) -> Result<Reply, Ended>;

    /// Waits, after a reply, until the runtime asks for more work. If it has already asked, the
    /// first poll says so. The future may be dropped and made again with nothing lost.
    async fn ready(&mut self, log: &mut Log) -> Result<(), Ended>;

    /// Gives a connection to an instance that is ready, or is serving others. [`Self::serve`] must
    /// follow. One that cannot share memory drops it, and so refuses it.
    fn offer(&mut self, _offer: Offer) {}

    /// Waits until the instance has closed all that it was offered, and is ready again. The future
    /// may be dropped and made again with nothing lost.
    async fn serve(&mut self, _log: &mut Log) -> Result<(), Ended> {
        Ok(())
    }

    /// Says how its connections have gone. If they are its first work, its template learns from them.
    async fn learn(&mut self, _so_far: Result<(), &Ended>) {}

    /// Begins to put the instance back to its template. It may be invoked at once. After an
    /// error, [`io::ErrorKind::Unsupported`] included, it is dropped and the next start is cold.
    fn rewind(&mut self) -> io::Result<()>;

    /// Begins to stop an idle instance from using the CPU. After an error it is dropped.
    fn freeze(&mut self) -> io::Result<()>;

    /// Has an idle instance give back what memory it can, until it is next invoked. If that fails,
    /// it is found dead then.
    fn sleep(&mut self) {}

    /// Ends an idle instance that has done nothing wrong, so that its parts may be used again.
    fn retire(self: Box<Self>) {}

    /// Whether the instance is still there, as far as can be told without waiting.
    fn is_alive(&mut self) -> bool;

    /// The host process that runs the instance.
    fn pid(&self) -> u32;
}
