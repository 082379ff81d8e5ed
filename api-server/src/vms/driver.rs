//! The one owner of a VM's sandbox. It serves the guest, and between times takes orders.

use std::future::pending;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_protocol::{Report, Request, Saving};
use quickmatch_snapshotd::{Material, Part};
use tokio::io::{AsyncWrite, DuplexStream};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::block_in_place;
use tokio::time::{Instant, sleep_until, timeout};

use super::console::{Keyboard, Screen};
use super::guest::Guest;
use super::launch::Loaded;
use super::saved::{self, Draft};
use super::scratch::Scratch;
use super::vm::{Shape, State, Status, VmStats};
use super::vsock::Vsock;
use crate::backend::Ended;
use crate::error::ApiError;
use crate::microvm::Sandbox;

/// When a clone that is learning reports the pages it has used, in milliseconds from its start.
/// Nothing marks the end of a VM's work, so it reports often at first, in case it is short-lived,
/// and stops before its pages are those of a long job and not of a start.
const LESSONS: [u64; 5] = [20, 80, 320, 1280, 5120];

/// How long an ended VMM's serial port has to close.
const LAST_OUTPUT: Duration = Duration::from_secs(2);

pub type Answer<T> = oneshot::Sender<Result<T, ApiError>>;

pub enum Order {
    Pause(Answer<()>),
    Resume(Answer<()>),
    Save(Answer<Draft>),
    Stats(Answer<VmStats>),
    /// A connection for this port.
    Admit(TcpStream, u16),
    LendCard(Answer<[OwnedFd; 2]>),
}

/// A VM that has started, and is not yet served.
pub struct Driver {
    pub machine: Machine,
    pub serial: UnixStream,
    /// A unikernel's standard input. Linux reads the serial port.
    pub input: Option<DuplexStream>,
}

pub struct Machine {
    pub sandbox: Sandbox,
    pub guest: Guest,
    pub shape: Shape,
    pub vsock: Arc<Vsock>,
    /// The disk and the images, which every snapshot of it has too.
    pub unchanged: Vec<(Part, Material)>,
    pub scratch: Arc<Scratch>,
    pub template: Option<Arc<Loaded>>,
    /// When its VMM is to be asked for the pages used, last first.
    pub lessons: Vec<Instant>,
    /// Each draft holds a receiver until it is stored or given up.
    pub drafts: watch::Sender<()>,
    /// Its jail has room for drafts.
    pub is_enlarged: bool,
}

/// The lessons of a clone that starts now.
pub fn lessons() -> Vec<Instant> {
    LESSONS.iter().rev().map(|&ms| Instant::now() + Duration::from_millis(ms)).collect()
}

impl Driver {
    /// Runs the VM to its end, keeping `status` true until then.
    pub async fn run(
        self,
        orders: mpsc::Receiver<Order>,
        status: &Mutex<Status>,
        screen: &Screen,
        keyboard: Keyboard,
    ) -> Status {
        let Self { machine, mut serial, mut input } = self;
        let (from_serial, mut to_serial) = serial.split();
        let sink: &mut (dyn AsyncWrite + Send + Unpin) = match &mut input {
            Some(input) => input,
            None => &mut to_serial,
        };
        let (mut showing, mut is_shown) = (pin!(screen.show(from_serial)), false);
        let show = async {
            (&mut showing).await;
            is_shown = true;
            pending().await
        };
        let end = tokio::select! {
            end = machine.run(orders, status, screen) => end,
            never = keyboard.type_into(sink) => match never {},
            end = show => end,
        };
        if !is_shown {
            _ = timeout(LAST_OUTPUT, showing).await;
        }
        end
    }
}

impl Machine {
    async fn run(
        mut self,
        mut orders: mpsc::Receiver<Order>,
        status: &Mutex<Status>,
        screen: &Screen,
    ) -> Status {
        loop {
            let is_paused = status.lock().state == State::Paused;
            // A unikernel says how it ended on its channel, which must be read to the end.
            let has_channel = !is_paused && matches!(self.guest, Guest::Unikernel(_));
            let lesson = self.lessons.last().copied();
            let outcome = tokio::select! {
                ended = self.guest.serve(screen), if !is_paused => Err(ended),
                error = self.sandbox.end(), if !has_channel => Err(Ended::Lost(error)),
                () = sleep_until(lesson.unwrap_or_else(Instant::now)), if lesson.is_some() => {
                    self.teach().await.map_err(Ended::Lost)
                }
                () = self.drafts.closed(), if self.is_enlarged => {
                    self.shrink();
                    Ok(())
                }
                Some(order) = orders.recv() => self.obey(order, status, screen).await,
            };
            match outcome.map_err(|ended| self.sandbox.explain(ended)) {
                Ok(()) => {}
                Err(Ended::Exit { cause, .. }) => return cause.into(),
                Err(Ended::Lost(error)) if Sandbox::is_exit(&error) => {
                    if !has_channel {
                        return State::Exited.into();
                    }
                }
                Err(Ended::Lost(error) | Ended::Undelivered(error)) => return error.into(),
                Err(ended @ Ended::Overflow) => return io::Error::other(ended).into(),
            }
        }
    }

    /// An error ends the VM, and its order then gets no answer.
    async fn obey(
        &mut self,
        order: Order,
        status: &Mutex<Status>,
        screen: &Screen,
    ) -> Result<(), Ended> {
        match order {
            Order::Pause(answer) => _ = answer.send(Ok(self.pause(status, screen).await?)),
            Order::Resume(answer) => _ = answer.send(Ok(self.resume(status).await?)),
            Order::Admit(stream, port) => self.guest.admit(stream, port),
            Order::LendCard(answer) => {
                _ = answer
                    .send(self.guest.lend_card().map_err(|it| ApiError::host("lend a card", it)));
            }
            Order::Save(answer) => {
                let was_running = status.lock().state == State::Running;
                self.pause(status, screen).await?;
                let saved = self.save().await.map_err(Ended::Lost)?;
                if was_running {
                    self.resume(status).await?;
                }
                _ = answer.send(saved.map_err(|error| ApiError::host("save the VM", error)));
            }
            Order::Stats(answer) => {
                let stats = self.sandbox.ask(Request::Stats, |report| match report {
                    Report::Stats(it) => {
                        Some(VmStats { exits: it.exits, host_faults: it.host_faults })
                    }
                    _ => None,
                });
                _ = answer.send(Ok(stats.await.map_err(Ended::Lost)?));
            }
        }
        Ok(())
    }

    async fn pause(&mut self, status: &Mutex<Status>, screen: &Screen) -> Result<(), Ended> {
        if status.lock().state == State::Running {
            self.guest.hold(screen).await?;
            let frozen = |report| matches!(report, Report::Frozen).then_some(());
            self.sandbox.ask(Request::Pause, frozen).await.map_err(Ended::Lost)?;
            *status.lock() = State::Paused.into();
        }
        Ok(())
    }

    async fn resume(&mut self, status: &Mutex<Status>) -> Result<(), Ended> {
        if status.lock().state == State::Paused {
            self.sandbox.ask(Request::Resume, running).await.map_err(Ended::Lost)?;
            self.guest.release(&self.vsock).await.map_err(Ended::Lost)?;
            *status.lock() = State::Running.into();
        }
        Ok(())
    }

    /// Writes out the paused VM. After the inner error it can go on.
    async fn save(&mut self) -> io::Result<io::Result<Draft>> {
        // Saving reads every page, which would then pass for the working set.
        self.lessons.clear();
        let files = match block_in_place(|| saved::files(&self.scratch.path, &self.unchanged)) {
            Ok(files) => files,
            Err(error) => return Ok(Err(error)),
        };
        let (unchanged, loose, _room) =
            (self.unchanged.clone(), self.guest.loose(), self.drafts.subscribe());
        self.is_enlarged = true;
        let Saving { state, ram, disk } = &files;
        let lent =
            Saving { state: state.as_fd(), ram: ram.as_fd(), disk: disk.as_ref().map(AsFd::as_fd) };
        let saved = self.sandbox.save(lent).await?;
        Ok(saved.map(|()| Draft { files, unchanged, shape: self.shape, loose, _room }))
    }

    fn shrink(&mut self) {
        self.is_enlarged = false;
        if let Err(error) = self.sandbox.saved() {
            tracing::warn!("A VM keeps the memory limit of its snapshot: {error}");
        }
    }

    async fn teach(&mut self) -> io::Result<()> {
        self.lessons.pop();
        let pages = self.sandbox.learnt().await?;
        if let Some(Err(error)) = self.template.as_ref().map(|template| template.learn(pages)) {
            tracing::warn!("cannot learn a working set: {error}");
        }
        Ok(())
    }
}

pub fn running<F>(report: Report<F>) -> Option<()> {
    matches!(report, Report::Running).then_some(())
}
