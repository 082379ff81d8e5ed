//! A function's VM: one vCPU and a channel, on one thread, with nothing that would slow a start or
//! a rewind.
//!
//! `start` turns a sandbox into a `machine`, which runs the vCPU against its `bus`. A clone also has
//! an `instance`, which rewinds it.

mod bus;
mod console;
mod instance;
mod machine;
mod rings;
mod start;
pub mod state;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use quickmatch_mmtemplate::Pagemap;
use quickmatch_protocol::{Attach, Boot, Carrier, Report, Request, blob};
use rustix::fs::{MemfdFlags, memfd_create};

use self::instance::Instance;
use self::machine::{Machine, Pause};
use crate::Failure;
use crate::control::{self, Control};
use crate::host::Attempt;
use crate::memory::Memory;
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

/// Starts the guest that `request` names, and serves it until it ends.
pub fn serve(
    control: &Control,
    sandbox: Sandbox,
    request: Request<OwnedFd>,
    confinement: Confinement,
    remains: &mut Remains,
) -> Result<(), Failure> {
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

    while let Pause::Requests = machine.run(control.0.as_fd())? {
        while let Some(request) = control.receive()? {
            answer(control, request, machine, origin)?;
        }
    }
    Ok(())
}

fn answer(
    control: &Control,
    request: Request<OwnedFd>,
    machine: &mut Machine,
    origin: &mut Origin,
) -> Result<(), Failure> {
    match (request, origin) {
        (Request::Rewind(carrier), Origin::Cloned(instance)) => instance.rewind(machine, carrier),
        (Request::Freeze { written }, _) => {
            machine.freeze(written)?;
            control.send(Report::Frozen)
        }
        (Request::Drain, _) => Ok(machine.drain()?),
        (Request::Snapshot, Origin::Booted(pagemap)) => {
            let state = machine.save()?.encode()?;
            let state = blob::seal("quickmatch-state", &state).to("store the state")?;
            let ram = export(&machine.memory, pagemap).to("store RAM")?;
            control.send(Report::Snapshot { state: state.as_fd(), ram: ram.as_fd() })
        }
        (Request::Learnt, Origin::Cloned(instance)) => {
            control.send(Report::Learnt(instance.learnt(&machine.memory)?.as_fd()))
        }
        (Request::Verify, Origin::Cloned(_)) => {
            control.send(Report::Verified(instance::verify(&machine.memory)?))
        }
        (Request::Stats, origin) => {
            let stats = control::stats(&[machine.vcpu.counters()?], machine.exits);
            control.send(Report::Stats(match origin {
                Origin::Booted(_) => stats,
                Origin::Cloned(instance) => instance.count(stats),
            }))
        }
        (Request::Snapshot, Origin::Cloned(_)) => Err(Failure::OutOfTurn("is a clone")),
        (Request::Rewind(_) | Request::Learnt | Request::Verify, Origin::Booted(_)) => {
            Err(Failure::OutOfTurn("has no template"))
        }
        _ => Err(Failure::OutOfTurn("has a function")),
    }
}

fn export(memory: &Memory, pagemap: &Pagemap) -> io::Result<File> {
    let file = File::from(memfd_create("quickmatch-ram", MemfdFlags::CLOEXEC)?);
    memory.export(pagemap, &file).and(Ok(file))
}
