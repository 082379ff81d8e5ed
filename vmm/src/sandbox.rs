//! A VM with no guest yet: everything that can be done before the function is known.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::time::Instant;

use quickmatch_mmtemplate::{self as mm, HugePages, MAX_WIRE_BYTES, Pagemap, Wire};
use quickmatch_protocol::{Attach, Boot, Carrier, WorkingSet, blob};

use crate::Failure;
use crate::boot::{self, MAX_KERNEL};
use crate::devices::Bus;
use crate::host::{Attempt, HostError};
use crate::instance::Instance;
use crate::kvm::{Vcpu, Vm};
use crate::machine::Machine;
use crate::map::{self, MIB, PAGE};
use crate::memory::{self, Memory, Reservation};
use crate::state::{MAX_STATE, State, StateError};

/// A VM that is ready to boot or to become a clone.
pub struct Sandbox {
    vcpu: Vcpu,
    vm: Vm,
    reservation: Reservation,
    pagemap: Pagemap,
    huge_pages: Option<HugePages>,
    console: File,
}

impl Sandbox {
    /// The calling thread becomes the vCPU's.
    pub fn new(kvm: OwnedFd, pagemap: OwnedFd, console: File) -> Result<Self, HostError> {
        let mut vm = Vm::new(kvm)?;
        let reservation = Reservation::new(&mut vm)?;
        let vcpu = vm.add_vcpu()?;
        let pagemap = Pagemap::new(pagemap.into());
        Ok(Self { vcpu, vm, reservation, pagemap, huge_pages: None, console })
    }

    /// Faults in huge pages for a clone's hottest RAM, unless this host has a cheaper way.
    pub fn prepare(&mut self, huge_pages: u8) -> Result<(), HostError> {
        if huge_pages > 0 && !self.vcpu.can_pre_fault() {
            self.huge_pages = Some(HugePages::new(huge_pages).to("fault in huge pages")?);
        }
        Ok(())
    }

    /// Gives a machine at its kernel's entry, and the means to find what it has written.
    pub fn boot(self, boot: Boot<OwnedFd>) -> Result<(Machine, Pagemap), Failure> {
        let Self { vcpu, mut vm, reservation, pagemap, console, .. } = self;
        let kernel = blob::read(&boot.kernel, MAX_KERNEL).to("read the kernel")?;
        let memory = reservation.boot(&mut vm, u64::from(boot.ram_mib) * MIB, boot.images)?;
        let bus = bus(&vm, &memory, boot.carrier, console)?;
        boot::load(&memory.ram()?, &vcpu, &kernel, &bus.cmdline())?;
        Ok((Machine::new(vm, vcpu, bus, memory), pagemap))
    }

    /// Gives a machine in its template's state, and what ties it to that template.
    pub fn attach(self, attach: Attach<OwnedFd>) -> Result<(Machine, Instance), Failure> {
        let start = Instant::now();
        let Self { vcpu, mut vm, reservation, pagemap, huge_pages, console } = self;
        let mut hot = match &attach.working_set {
            WorkingSet::Prepopulate(pages) => {
                let bytes = blob::read(pages, MAX_WIRE_BYTES);
                let sets = bytes.and_then(|bytes| Vec::<mm::WorkingSet>::decode(&bytes));
                sets.to("read the working set")?
            }
            WorkingSet::Learn | WorkingSet::Ignore => Vec::new(),
        };
        // Every rewind would have to compare all of each huge page.
        let huge_pages = huge_pages.filter(|_| !attach.rewindable);
        let (memory, copied) =
            reservation.attach(&mut vm, attach.memory, hot.first().zip(huge_pages))?;

        let state = State::decode(&blob::read(&attach.state, MAX_STATE).to("read the state")?)?;
        if state.regions != memory.sizes() {
            return Err(StateError::Mismatch("size of memory").into());
        }
        let bus = bus(&vm, &memory, attach.carrier, console)?;
        let mut machine = Machine::new(vm, vcpu, bus, memory);
        machine.restore(&state)?;
        let attached = start.elapsed();

        if let Some(ram) = hot.first_mut() {
            *ram = ram.without(&copied);
        }
        prepopulate(&mut machine, &hot)?;
        let mut instance = Instance::new(state, pagemap, attached, start.elapsed() - attached);
        if attach.rewindable {
            instance.allow_rewinds(hot.into_iter().next().map(|ram| ram.written));
        }
        if let WorkingSet::Learn = attach.working_set {
            instance.learn(&machine.memory);
        }
        Ok((machine, instance))
    }
}

fn bus(vm: &Vm, memory: &Memory, carrier: Carrier<OwnedFd>, console: File) -> Result<Bus, Failure> {
    Ok(Bus::new(vm, &memory.ram()?, &memory.images(), carrier, console)?)
}

fn prepopulate(machine: &mut Machine, hot: &[mm::WorkingSet]) -> Result<(), HostError> {
    for (region, hot) in machine.memory.regions().iter().zip(hot) {
        region.prepopulate(hot).to("prepopulate")?;
    }
    // This comes second: KVM can map a page writable only once it is this process's own.
    if machine.vcpu.can_pre_fault() { pre_fault(machine, hot) } else { Ok(()) }
}

fn pre_fault(machine: &mut Machine, hot: &[mm::WorkingSet]) -> Result<(), HostError> {
    for (region, hot) in hot.iter().enumerate().take(machine.memory.regions().len()) {
        for run in hot.read.union(&hot.written).runs() {
            // Only RAM has a hole, but to split an image's run there does no harm.
            for piece in map::ram_pieces(u64::from(run.start) * PAGE..u64::from(run.end) * PAGE) {
                let start = memory::address(region, piece.start);
                machine.vcpu.pre_fault(start..start + (piece.end - piece.start))?;
            }
        }
    }
    Ok(())
}
