//! A pooled VMM's life as the server sees it, from being equipped to its last words.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use quickmatch_protocol::{Report, Request, Socket, Stats};
use rustix::event::{PollFd, PollFlags};

use crate::host::{self, Attempt};
use crate::kvm::{Counters, Kicks};
use crate::sandbox::Sandbox;
use crate::seccomp::{Confinement, Thread};
use crate::{Failure, function, microvm};

/// How long a sandbox keeps the huge pages of its last guest.
const KEEP_USED_PAGES: Duration = Duration::from_millis(200);

/// How long it keeps those that it was primed with, but for the lasting ones.
const KEEP_PRIMED_PAGES: Duration = Duration::from_secs(5);

/// Serves a guest at a time on this thread, until one ends or the server hangs up.
pub fn serve(socket: Socket, console: File, confinement: Confinement) -> Result<(), Failure> {
    let (control, mut remains) = (Control(socket), function::Remains::default());
    let outcome = match live(&control, console, confinement, &mut remains) {
        Err(Failure::HungUp) => return Ok(()),
        outcome => outcome,
    };
    let last_words = match &outcome {
        Ok(()) => Report::Exited,
        Err(failure) => Report::Failed(failure.to_string()),
    };
    // A server that cannot be told has the exit status.
    let _ = control.0.send_report(last_words);
    outcome
}

fn live(
    control: &Control,
    console: File,
    confinement: Confinement,
    remains: &mut function::Remains,
) -> Result<(), Failure> {
    let Request::Equip { kvm, pagemap } = control.await_request()? else {
        return Err(Failure::OutOfTurn("is not equipped"));
    };
    // A start that could not wait for a ready sandbox has sent its template by now.
    control.0.set_nonblocking(true).to("look for a request")?;
    let mut early = control.receive()?;
    let known =
        if let Some(Request::Attach(attach)) = &early { Some(&attach.memory) } else { None };
    let mut sandbox = Sandbox::new(kvm, pagemap, console, known)?;
    Kicks::watch(&control.0).to("watch the control socket")?;
    confinement.apply(Thread::Sandbox)?;
    control.send(Report::Ready)?;
    // Most huge pages are worth keeping only while starts follow each other closely.
    let mut thrift = None;
    loop {
        if let Some((patience, lasting)) = thrift.take() {
            early = control.receive_by(Instant::now() + patience)?;
            if early.is_none() {
                sandbox.huge_pages.keep(lasting);
            }
        }
        match early.take().map_or_else(|| control.await_request(), Ok)? {
            Request::Prepare { huge_pages, lasting } => {
                sandbox.prepare(huge_pages)?;
                thrift = (huge_pages > lasting).then_some((KEEP_PRIMED_PAGES, lasting));
                control.send(Report::Ready)?;
            }
            Request::Start(vm) => return microvm::serve(control, sandbox, vm, confinement),
            request => match function::serve(control, sandbox, request, confinement, remains)? {
                Some(detached) => {
                    (sandbox, thrift) = (detached, Some((KEEP_USED_PAGES, 0)));
                    control.send(Report::Detached)?;
                }
                None => return Ok(()),
            },
        }
    }
}

/// The socket to the server.
pub struct Control(pub Socket);

impl Control {
    /// The next request, if one has come.
    pub fn receive(&self) -> Result<Option<Request<OwnedFd>>, Failure> {
        unless_blocked(self.0.recv_request(), "receive a request")
    }

    fn await_request(&self) -> Result<Request<OwnedFd>, Failure> {
        loop {
            match self.receive()? {
                Some(request) => return Ok(request),
                None => self.wait(None)?,
            }
        }
    }

    fn receive_by(&self, deadline: Instant) -> Result<Option<Request<OwnedFd>>, Failure> {
        loop {
            match self.receive()? {
                None if Instant::now() < deadline => self.wait(Some(deadline))?,
                request => return Ok(request),
            }
        }
    }

    fn wait(&self, deadline: Option<Instant>) -> Result<(), Failure> {
        Ok(host::wait(&mut [PollFd::new(&self.0, PollFlags::IN)], deadline)?)
    }

    pub fn send(&self, report: Report<BorrowedFd<'_>>) -> Result<(), Failure> {
        while unless_blocked(self.0.send_report(report.clone()), "send a report")?.is_none() {
            host::wait(&mut [PollFd::new(&self.0, PollFlags::OUT)], None)?;
        }
        Ok(())
    }
}

/// What to report of vCPUs with these `counters`, which came to the VMM `vmm_exits` times.
pub fn stats(counters: &[Counters], vmm_exits: u64) -> Stats {
    let sum = |count: fn(&Counters) -> u64| counters.iter().map(count).sum();
    Stats {
        exits: sum(|it| it.exits),
        vmm_exits,
        host_faults: sum(|it| it.faults.saturating_sub(it.guest_faults)),
        guest_faults: sum(|it| it.guest_faults),
        ..Stats::default()
    }
}

fn unless_blocked<T>(result: io::Result<T>, action: &'static str) -> Result<Option<T>, Failure> {
    match result.as_ref().map_err(io::Error::kind) {
        Err(ErrorKind::WouldBlock) => Ok(None),
        Err(ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
            Err(Failure::HungUp)
        }
        _ => Ok(Some(result.to(action)?)),
    }
}
