//! The VMM's life as the server sees it: each request, and what answers it.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use quickmatch_mmtemplate::Pagemap;
use quickmatch_protocol::{Attach, Boot, Carrier, Report, Request, Socket, Stats, blob};
use rustix::event::{PollFd, PollFlags};

use crate::Failure;
use crate::host::{Attempt, HostError};
use crate::instance::{self, Instance};
use crate::kvm::Kicks;
use crate::machine::{Machine, Pause};
use crate::sandbox::Sandbox;

/// Where a guest came from.
enum Origin {
    Booted(Pagemap),
    Cloned(Box<Instance>),
}

/// What holds the channel open, so that a server which sees it close can already read why.
#[derive(Default)]
struct Remains {
    carrier: Option<OwnedFd>,
    guest: Option<(Machine, Origin)>,
}

/// Serves one guest on this thread, until it ends or the server hangs up.
pub fn serve(control: &Socket, console: File) -> Result<(), Failure> {
    let mut remains = Remains::default();
    let outcome = match live(control, console, &mut remains) {
        Err(Failure::HungUp) => return Ok(()),
        outcome => outcome,
    };
    let last_words = match &outcome {
        Ok(()) => Report::Exited,
        Err(failure) => Report::Failed(failure.to_string()),
    };
    // A server that cannot be told has the exit status.
    let _ = control.send_report(last_words);
    outcome
}

fn live(control: &Socket, console: File, remains: &mut Remains) -> Result<(), Failure> {
    let Some(Request::Equip { kvm, pagemap }) = receive(control)? else {
        return Err(Failure::OutOfTurn("is not equipped"));
    };
    let mut sandbox = Sandbox::new(kvm, pagemap, console)?;
    Kicks::watch(control).to("watch the control socket")?;
    send(control, Report::Ready)?;
    let request = loop {
        match receive(control)? {
            Some(Request::Prepare { huge_pages }) => {
                sandbox.prepare(huge_pages)?;
                send(control, Report::Ready)?;
            }
            Some(request) => break request,
            None => wait(control, PollFlags::IN)?,
        }
    };
    if let Request::Boot(Boot { carrier, .. }) | Request::Attach(Attach { carrier, .. }) = &request
    {
        let (Carrier::Rings(socket) | Carrier::Vsock(socket)) = carrier;
        remains.carrier = socket.try_clone().ok();
    }
    let (machine, origin) = remains.guest.insert(match request {
        Request::Boot(boot) => sandbox.boot(boot).map(|(vm, map)| (vm, Origin::Booted(map)))?,
        Request::Attach(attach) => {
            sandbox.attach(attach).map(|(vm, instance)| (vm, Origin::Cloned(instance.into())))?
        }
        _ => return Err(Failure::OutOfTurn("has no guest")),
    });
    remains.carrier = None;

    while let Pause::Requests = machine.run(control.as_fd())? {
        while let Some(request) = receive(control)? {
            answer(control, request, machine, origin)?;
        }
    }
    Ok(())
}

fn answer(
    control: &Socket,
    request: Request<OwnedFd>,
    machine: &mut Machine,
    origin: &mut Origin,
) -> Result<(), Failure> {
    match (request, origin) {
        (Request::Rewind(carrier), Origin::Cloned(instance)) => instance.rewind(machine, carrier),
        (Request::Freeze { written }, _) => {
            machine.freeze(written)?;
            send(control, Report::Frozen)
        }
        (Request::Drain, _) => Ok(machine.drain()?),
        (Request::Snapshot, Origin::Booted(pagemap)) => {
            let state = machine.save()?.encode()?;
            let state = blob::seal("quickmatch-state", &state).to("store the state")?;
            let ram = machine.memory.export(pagemap).to("store RAM")?;
            send(control, Report::Snapshot { state: state.as_fd(), ram: ram.as_fd() })
        }
        (Request::Learnt, Origin::Cloned(instance)) => {
            let pages = instance.learnt(&machine.memory)?;
            let pages = blob::seal("quickmatch-working-set", &pages).to("store the working set")?;
            send(control, Report::Learnt(pages.as_fd()))
        }
        (Request::Verify, Origin::Cloned(_)) => {
            send(control, Report::Verified(instance::verify(&machine.memory)?))
        }
        (Request::Stats, origin) => send(control, Report::Stats(stats(machine, origin)?)),
        (Request::Pause | Request::Resume | Request::Save(_), _) => {
            Err(Failure::OutOfTurn("is a function's"))
        }
        (
            Request::Equip { .. }
            | Request::Prepare { .. }
            | Request::Boot(_)
            | Request::Attach(_)
            | Request::Start(_),
            _,
        ) => Err(Failure::OutOfTurn("has a guest")),
        (Request::Snapshot, Origin::Cloned(_)) => Err(Failure::OutOfTurn("is a clone")),
        (Request::Rewind(_) | Request::Learnt | Request::Verify, Origin::Booted(_)) => {
            Err(Failure::OutOfTurn("has no template"))
        }
    }
}

fn stats(machine: &Machine, origin: &Origin) -> Result<Stats, HostError> {
    let counters = machine.vcpu.counters()?;
    let stats = Stats {
        exits: counters.exits,
        vmm_exits: machine.exits,
        host_faults: counters.faults.saturating_sub(counters.guest_faults),
        guest_faults: counters.guest_faults,
        ..Stats::default()
    };
    Ok(match origin {
        Origin::Booted(_) => stats,
        Origin::Cloned(instance) => instance.count(stats),
    })
}

fn receive(control: &Socket) -> Result<Option<Request<OwnedFd>>, Failure> {
    unless_blocked(control.recv_request(), "receive a request")
}

fn send(control: &Socket, report: Report<BorrowedFd<'_>>) -> Result<(), Failure> {
    while unless_blocked(control.send_report(report.clone()), "send a report")?.is_none() {
        wait(control, PollFlags::OUT)?;
    }
    Ok(())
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

fn wait(control: &Socket, flags: PollFlags) -> Result<(), HostError> {
    let poll = || rustix::event::poll(&mut [PollFd::new(control, flags)], None);
    rustix::io::retry_on_intr(poll).map(drop).to("wait for the server")
}
