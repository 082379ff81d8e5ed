//! The two ways in which a sandbox becomes a function's machine.

use std::os::fd::OwnedFd;
use std::time::Instant;

use quickmatch_mmtemplate::Pagemap;
use quickmatch_protocol::{Attach, Boot, WorkingSet, blob};

use super::bus::Bus;
use super::instance::Instance;
use super::machine::Machine;
use super::state::State;
use crate::Failure;
use crate::boot::{self, Kernel, Lent};
use crate::host::Attempt;
use crate::map::MIB;
use crate::memory::{Learner, prepopulate, read_working_set};
use crate::sandbox::Sandbox;
use crate::seccomp::Confinement;
use crate::state::{Format, StateError};

/// Gives a machine at its kernel's entry, and the means to find what it has written.
pub fn boot(sandbox: Sandbox, boot: Boot<OwnedFd>) -> Result<(Machine, Pagemap), Failure> {
    let Sandbox { kicks, vcpu, mut vm, reservation, pagemap, console, .. } = sandbox;
    let image = Lent::new(boot.kernel).to("read the kernel")?;
    let memory = reservation.boot(&mut vm, u64::from(boot.ram_mib) * MIB, boot.images)?;
    let bus = Bus::new(&vm, &memory, boot.carrier, console)?;
    boot::load(memory.ram(), &vcpu, Kernel { image, initrd: None, cmdline: bus.cmdline() })?;
    Ok((Machine::new(vm, vcpu, kicks, bus, memory), pagemap))
}

/// Gives a machine in its template's state, and what ties it to that template.
pub fn attach(
    sandbox: Sandbox,
    mut attach: Attach<OwnedFd>,
    confinement: Confinement,
) -> Result<(Machine, Instance), Failure> {
    let start = Instant::now();
    let Sandbox { kicks, vcpu, mut vm, reservation, pagemap, huge_pages, console } = sandbox;
    let mut hot = read_working_set(&attach.working_set)?;
    let tether = attach.memory.tether.take();
    // Every rewind would have to compare all of each huge page. Tethered memory either has holes,
    // or lies in a tier so that no host need copy it.
    let huge_pages = huge_pages.filter(|_| !attach.rewindable && tether.is_none());
    let (memory, copied) =
        reservation.attach(&mut vm, attach.memory, hot.first().zip(huge_pages))?;
    memory.tie(tether, matches!(attach.working_set, WorkingSet::Learn), confinement)?;

    let state = State::decode(&blob::read(&attach.state, State::MAX_LEN).to("read the state")?)?;
    if state.regions != memory.sizes() {
        return Err(StateError::Mismatch("size of memory").into());
    }
    let bus = Bus::new(&vm, &memory, attach.carrier, console)?;
    let mut machine = Machine::new(vm, vcpu, kicks, bus, memory);
    machine.restore(&state)?;
    let attached = start.elapsed();

    if let Some(ram) = hot.first_mut() {
        *ram = ram.without(&copied);
    }
    prepopulate(&machine.memory, &mut machine.vcpu, &hot)?;
    let mut instance = Instance::new(state, pagemap, attached, start.elapsed() - attached);
    if attach.rewindable {
        instance.allow_rewinds(hot.into_iter().next().map(|ram| ram.written));
    }
    instance.learner = Learner::start(&attach.working_set, &machine.memory);
    Ok((machine, instance))
}
