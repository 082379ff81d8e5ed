//! A pooled VMM's life as the server sees it, from being equipped to its last words.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{BorrowedFd, OwnedFd};

use quickmatch_protocol::{Report, Request, Socket, Stats};
use rustix::event::{PollFd, PollFlags};

use crate::host::{self, Attempt};
use crate::kvm::{Counters, Kicks};
use crate::sandbox::Sandbox;
use crate::seccomp::{Confinement, Thread};
use crate::{Failure, function, microvm};

/// Serves one guest on this thread, until it ends or the server hangs up.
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
    let mut sandbox = Sandbox::new(kvm, pagemap, console)?;
    Kicks::watch(&control.0).to("watch the control socket")?;
    confinement.apply(Thread::Sandbox)?;
    loop {
        control.send(Report::Ready)?;
        match control.await_request()? {
            Request::Prepare { huge_pages } => sandbox.prepare(huge_pages)?,
            Request::Start(vm) => return microvm::serve(control, sandbox, vm, confinement),
            request => return function::serve(control, sandbox, request, confinement, remains),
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
                None => host::wait(&mut [PollFd::new(&self.0, PollFlags::IN)], None)?,
            }
        }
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
