//! A VM, as callers see it.

use std::future::pending;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::FutureExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use quickmatch_abi::frame::ExitCause;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::sleep;
use utoipa::ToSchema;
use uuid::Uuid;

use super::console::Console;
use super::driver::{Answer, Driver, Order};
use super::request::{MEMORY_MIB, VCPUS};
use super::rfc3339;
use super::saved::Draft;
use super::vsock::Vsock;
use crate::error::{ApiError, Kind};
use crate::function::Ports;

/// What runs in a VM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = VmKind)]
pub enum Flavour {
    Linux,
    Unikernel,
}

/// What a VM hands down to its clones.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Shape {
    pub kind: Flavour,
    pub memory_mib: u32,
    pub vcpus: u8,
}

impl Shape {
    /// Whether a caller could have asked for it.
    pub fn is_possible(self) -> bool {
        MEMORY_MIB.contains(&self.memory_mib) && VCPUS.contains(&self.vcpus)
    }

    pub fn ram_mib(self) -> u32 {
        match self.kind {
            Flavour::Linux => self.memory_mib,
            Flavour::Unikernel => quickmatch_abi::ram_mib(self.memory_mib),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
#[schema(as = VmState)]
pub enum State {
    Running,
    Paused,
    /// Its kernel or its program ended.
    Exited,
    /// Its VMM died, or its kernel broke the rules.
    Failed,
}

/// A VM's state, with how it ended if it has.
#[derive(Clone)]
pub struct Status {
    pub state: State,
    exit_status: Option<u8>,
    reason: Option<String>,
}

impl From<State> for Status {
    fn from(state: State) -> Self {
        Self { state, exit_status: None, reason: None }
    }
}

impl From<io::Error> for Status {
    fn from(error: io::Error) -> Self {
        Self { reason: Some(error.to_string()), ..State::Failed.into() }
    }
}

impl From<ExitCause> for Status {
    fn from(cause: ExitCause) -> Self {
        let reason = match cause {
            ExitCause::Status(status) => {
                return Self { exit_status: Some(status), ..State::Exited.into() };
            }
            ExitCause::Signal(signal) => format!("the program was killed by signal {signal}"),
            ExitCause::OutOfMemory => "the program ran out of memory".into(),
            ExitCause::NoKeys => "the host does not enforce protection keys".into(),
            ExitCause::NotStarted(errno) => {
                format!("cannot run the program: {}", io::Error::from_raw_os_error(errno.into()))
            }
        };
        Self { reason: Some(reason), ..State::Exited.into() }
    }
}

/// A microVM.
#[derive(Serialize, ToSchema)]
#[schema(as = Vm)]
pub struct VmInfo {
    id: String,
    kind: Flavour,
    state: State,
    memory_mib: u32,
    vcpus: u8,
    /// The template of which it is a clone.
    template: Option<String>,
    #[schema(format = DateTime)]
    created_at: String,
    /// When it will be deleted.
    #[schema(format = DateTime)]
    expires_at: Option<String>,
    /// Its VMM's process on the server's host, until it ends.
    pid: Option<u32>,
    /// A Linux guest's Unix socket on the server's host, with Firecracker's `CONNECT` handshake.
    vsock: Option<String>,
    /// The status with which a unikernel's program exited.
    exit_status: Option<u8>,
    /// Why it ended, if not by its own choice.
    reason: Option<String>,
}

/// KVM's counts for a VM. They are zero where the host does not keep them.
#[derive(Serialize, ToSchema)]
pub struct VmStats {
    /// Exits from the guest to KVM.
    pub exits: u64,
    /// Page faults that KVM took on its shadow or second-level tables.
    pub host_faults: u64,
}

pub struct Vm {
    pub console: Console,
    pub ports: Mutex<Ports>,
    pub(super) id: String,
    pub(super) created: Timestamp,
    expires: Option<Timestamp>,
    shape: Shape,
    template: Option<String>,
    pid: u32,
    /// A unikernel's carries its channel, and is not for callers.
    vsock: Weak<Vsock>,
    status: Arc<Mutex<Status>>,
    orders: mpsc::Sender<Order>,
    deleted: watch::Sender<()>,
}

impl Vm {
    /// A VM, and its life, which lasts until it is deleted or `ttl` has passed. A caller who deletes
    /// it waits until the life's result has been dropped.
    pub(super) fn new(
        driver: Driver,
        ttl: Option<Duration>,
    ) -> (Arc<Self>, impl Future<Output = impl Send> + Send) {
        let (console, screen, keyboard) = Console::new();
        let ((orders, inbox), (deleted, mut deletion)) = (mpsc::channel(1), watch::channel(()));
        let (created, status) = (Timestamp::now(), Arc::new(Mutex::new(State::Running.into())));
        let machine = &driver.machine;
        let is_linux = machine.shape.kind == Flavour::Linux;
        let vm = Arc::new(Self {
            console,
            ports: Mutex::default(),
            id: format!("vm-{}", &Uuid::new_v4().simple().to_string()[..12]),
            created,
            expires: ttl.map(|ttl| created + ttl),
            shape: machine.shape,
            template: machine.template.as_ref().map(|template| template.name.to_string()),
            pid: machine.sandbox.pid(),
            vsock: if is_linux { Arc::downgrade(&machine.vsock) } else { Weak::new() },
            status: status.clone(),
            orders,
            deleted,
        });
        let life = async move {
            let run = async {
                let run = driver.run(inbox, &status, &screen, keyboard);
                let end = std::panic::AssertUnwindSafe(run).catch_unwind().await;
                *status.lock() = end.unwrap_or_else(|_| io::Error::other("a bug ended it").into());
                // Only now, so that whoever followed the console finds out how the VM ended.
                drop(screen);
                pending().await
            };
            tokio::select! {
                () = run => {}
                _ = deletion.changed() => {}
                () = sleep(ttl.unwrap_or_default()), if ttl.is_some() => {}
            }
            deletion
        };
        (vm, life)
    }

    pub fn info(&self) -> VmInfo {
        let Status { state, exit_status, reason } = self.status.lock().clone();
        let vsock = self.vsock.upgrade().map(|vsock| vsock.path());
        VmInfo {
            id: self.id.clone(),
            kind: self.shape.kind,
            state,
            memory_mib: self.shape.memory_mib,
            vcpus: self.shape.vcpus,
            template: self.template.clone(),
            created_at: rfc3339(self.created),
            expires_at: self.expires.map(rfc3339),
            pid: matches!(state, State::Running | State::Paused).then_some(self.pid),
            vsock: vsock.map(|path| path.to_string_lossy().into()),
            exit_status,
            reason,
        }
    }

    pub async fn pause(&self) -> Result<(), ApiError> {
        self.order(Order::Pause).await
    }

    pub async fn resume(&self) -> Result<(), ApiError> {
        self.order(Order::Resume).await
    }

    pub async fn stats(&self) -> Result<VmStats, ApiError> {
        self.order(Order::Stats).await
    }

    pub(super) async fn save(&self) -> Result<Draft, ApiError> {
        self.order(Order::Save).await
    }

    /// Carries `stream` to a TCP port in the guest, or else closes it.
    pub async fn admit(&self, stream: TcpStream, port: u16) {
        _ = self.orders.send(Order::Admit(stream, port)).await;
    }

    pub fn has_card(&self) -> bool {
        self.shape.kind == Flavour::Linux
    }

    /// For the packet path.
    pub async fn lend_card(&self) -> Result<[OwnedFd; 2], ApiError> {
        self.order(Order::LendCard).await
    }

    /// Connects to a vsock port in the guest.
    pub async fn dial(&self, port: u32) -> Result<UnixStream, ApiError> {
        if self.shape.kind == Flavour::Unikernel {
            return Err(ApiError::invalid("A unikernel's program has no vsock; use its console"));
        }
        let refused = |why| Kind::ResourceConflict.because(format!("Port {port} is closed: {why}"));
        if self.status.lock().state == State::Paused {
            return Err(refused("the VM is paused".into()));
        }
        let dialled = self.vsock.upgrade().ok_or_else(has_ended)?.dial(port).await;
        let stream = dialled.map_err(|error| refused(error.to_string()))?;
        stream.ok_or_else(|| refused("nothing in the guest listens on it".into()))
    }

    /// Ends it, if it has not ended, and has it forgotten.
    pub async fn delete(&self) {
        self.deleted.send_replace(());
        self.deleted.closed().await;
    }

    async fn order<T>(&self, order: fn(Answer<T>) -> Order) -> Result<T, ApiError> {
        let (answer, answered) = oneshot::channel();
        self.orders.send(order(answer)).await.map_err(|_| has_ended())?;
        answered.await.map_err(|_| has_ended())?
    }
}

pub fn has_ended() -> ApiError {
    Kind::ResourceConflict.because("The VM has ended")
}
