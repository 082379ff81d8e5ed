//! A function's VM: one vCPU and a channel, on one thread, with nothing that would slow a start or
//! a rewind.
//!
//! `start` turns a sandbox into a `machine`, which runs the vCPU against its `bus`. A clone also has
//! an `instance`, which rewinds it, and `clone_memory`.

mod bus;
mod clone_memory;
mod console;
mod instance;
mod machine;
pub mod rings;
mod shared;
mod start;
pub mod state;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use quickmatch_mmtemplate::Pagemap;
use quickmatch_protocol::{Attach, Boot, Carrier, Report, Request, Socket, Stats, blob};
use rustix::fs::{MemfdFlags, memfd_create};

use self::instance::Instance;
use self::machine::{Machine, Pause};
use crate::Failure;
use crate::control::{self, Control};
use crate::host::{Attempt, HostError};
use crate::sandbox::Sandbox;
use crate::seccomp::Confinement;
use crate::state::Format;

/// Where a guest came from.
enum Origin {
    Booted(Pagemap),
    Cloned(Box<Instance>),
}

/// What holds the channel open, so that a server which sees it close can already read why.
#[derive(Default)]
pub struct Remains {
    carrier: Option<OwnedFd>,
    guest: Option<(Machine, Origin)>,
}

/// Starts the guest that `request` names, and serves it until it ends. If it is detached, this gives
/// the sandbox back.
pub fn serve(
    control: &Control,
    sandbox: Sandbox,
    request: Request<OwnedFd>,
    confinement: Confinement,
    remains: &mut Remains,
) -> Result<Option<Sandbox>, Failure> {
    let console = sandbox.console.try_clone().to("keep the console")?;
    if let Request::Boot(Boot { carrier, .. }) | Request::Attach(Attach { carrier, .. }) = &request
    {
        let (Carrier::Rings(socket) | Carrier::Vsock(socket)) = carrier;
        remains.carrier = socket.try_clone().ok();
    }
    let (machine, origin) = remains.guest.insert(match request {
        Request::Boot(boot) => {
            start::boot(sandbox, boot).map(|(vm, map)| (vm, Origin::Booted(map)))?
        }
        Request::Attach(attach) => start::attach(sandbox, attach, confinement)
            .map(|(vm, instance)| (vm, Origin::Cloned(instance.into())))?,
        _ => return Err(Failure::OutOfTurn("has no guest")),
    });
    remains.carrier = None;

    'guest: loop {
        match machine.run(control.0.as_fd())? {
            Pause::Exited => return Ok(None),
            Pause::Input => origin.wake(machine)?,
            Pause::Requests => {
                while let Some(request) = control.receive()? {
                    if let Request::Detach = request {
                        break 'guest;
                    }
                    answer(control, request, machine, origin)?;
                }
            }
        }
    }
    match remains.guest.take() {
        Some((machine, Origin::Cloned(instance))) if !instance.is_tethered => {
            machine.into_sandbox(instance.pages, console).map(Some)
        }
        _ => Err(Failure::OutOfTurn("cannot be detached")),
    }
}

impl Origin {
    fn wake(&mut self, machine: &mut Machine) -> Result<(), HostError> {
        if let Self::Cloned(instance) = self { instance.pages.wake(machine) } else { Ok(()) }
    }

    fn pagemap(&self) -> &Pagemap {
        match self {
            Self::Booted(pagemap) => pagemap,
            Self::Cloned(instance) => &instance.pages.pagemap,
        }
    }
}

fn answer(
    control: &Control,
    request: Request<OwnedFd>,
    machine: &mut Machine,
    origin: &mut Origin,
) -> Result<(), Failure> {
    if !matches!(request, Request::Freeze { .. } | Request::Sleep { .. } | Request::Stats) {
        origin.wake(machine)?;
    }
    match (request, origin) {
        (Request::Rewind(carrier), Origin::Cloned(instance)) => instance.rewind(machine, carrier),
        (Request::Freeze { written }, _) => {
            machine.freeze(written)?;
            control.send(Report::Frozen)
        }
        (Request::Sleep { written }, Origin::Cloned(instance)) => {
            instance.pages.sleep(machine, written)
        }
        (Request::Grant(grant), _) => Ok(machine.accept(grant)?),
        (Request::Nudge, _) => {
            machine.nudge();
            Ok(())
        }
        (Request::Drain, _) => Ok(machine.drain()?),
        (Request::Snapshot, origin) => {
            let state = machine.save()?.encode()?;
            let state = blob::seal("quickmatch-state", &state).to("store the state")?;
            let ram = export(machine, origin.pagemap()).to("store RAM")?;
            control.send(Report::Snapshot { state: state.as_fd(), ram: ram.as_fd() })
        }
        (Request::Learnt, Origin::Cloned(instance)) => {
            control.send(Report::Learnt(instance.pages.learnt(&machine.memory)?.as_fd()))
        }
        (Request::Sample(socket), Origin::Cloned(instance)) => {
            let sample = instance.pages.sample(&machine.memory)?;
            // The server may have stopped waiting.
            let _ = Socket::from(socket).send_report(Report::Learnt(sample.as_fd()));
            Ok(())
        }
        (Request::Verify, Origin::Cloned(_)) => {
            control.send(Report::Verified(instance::verify(&machine.memory)?))
        }
        (Request::Stats, origin) => {
            let stats = control::stats(&[machine.vcpu.counters()?], machine.exits);
            let stats = Stats { guest_us: machine.running.as_micros() as u64, ..stats };
            control.send(Report::Stats(match origin {
                Origin::Booted(_) => stats,
                Origin::Cloned(instance) => instance.count(stats),
            }))
        }
        (
            Request::Rewind(_)
            | Request::Sleep { .. }
            | Request::Learnt
            | Request::Sample(_)
            | Request::Verify,
            Origin::Booted(_),
        ) => Err(Failure::OutOfTurn("has no template")),
        _ => Err(Failure::OutOfTurn("has a function")),
    }
}

/// RAM, with holes for its zeros and for what the guest does not need.
fn export(machine: &Machine, pagemap: &Pagemap) -> io::Result<File> {
    let file = File::from(memfd_create("quickmatch-ram", MemfdFlags::CLOEXEC)?);
    machine.memory.export(pagemap, &machine.spare_pages(), &file).and(Ok(file))
}
