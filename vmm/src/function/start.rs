//! The two ways in which a sandbox becomes a function's machine.

use std::os::fd::OwnedFd;
use std::time::Instant;

use quickmatch_mmtemplate::Pagemap;
use quickmatch_protocol::{Attach, Boot, WorkingSet, blob};

use super::bus::Bus;
use super::clone_memory::CloneMemory;
use super::instance::Instance;
use super::machine::Machine;
use super::state::State;
use crate::Failure;
use crate::boot::{self, Kernel, Lent};
use crate::host::Attempt;
use crate::map::MIB;
use crate::memory::{Learner, read_working_set};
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
    let hot = read_working_set(&attach.working_set)?;
    let tether = attach.memory.tether.take();
    // Every rewind would have to compare all of each huge page. Tethered memory either has holes,
    // or lies in a tier so that no host need copy it.
    let is_tethered = tether.is_some();
    let copies = !(attach.lean || attach.rewindable || is_tethered || vcpu.can_pre_fault());
    let (memory, copied) = reservation.attach(
        &mut vm,
        attach.memory,
        hot.first().zip(copies.then_some(huge_pages)),
    )?;
    if copies && !hot.is_empty() {
        // So that what the working set lacks costs a fault for each 2 MiB.
        memory.regions()[0].prefer_huge_pages();
    }
    memory.tie(tether, matches!(attach.working_set, WorkingSet::Learn), confinement)?;

    let state = State::decode(&blob::read(&attach.state, State::MAX_LEN).to("read the state")?)?;
    if state.regions != memory.sizes() {
        return Err(StateError::Mismatch("size of memory").into());
    }
    let bus = Bus::new(&vm, &memory, attach.carrier, console)?;
    let mut machine = Machine::new(vm, vcpu, kicks, bus, memory);
    machine.restore(&state)?;
    let attached = start.elapsed();

    let usual = attach.rewindable.then(|| hot.first().map(|ram| ram.written.clone()));
    let (learner, observer, deltas) = Default::default();
    let mut pages = CloneMemory { pagemap, hot, copied, learner, observer, deltas };
    pages.prepopulate(&mut machine, &pages.copied)?;
    pages.learner = Learner::start(&attach.working_set, &machine.memory);
    if let WorkingSet::Refine(_) = attach.working_set {
        // A host that refuses gives coarser pages.
        pages.observer = machine.memory.regions()[0].observe_small_pages().ok();
    }
    let mut instance = Instance::new(state, pages, attached, start.elapsed() - attached);
    usual.into_iter().for_each(|usual| instance.allow_rewinds(usual));
    instance.is_tethered = is_tethered;
    Ok((machine, instance))
}
