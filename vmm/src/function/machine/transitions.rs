//! What a server does to a machine between its runs: it is held, put to sleep, saved or restored.

use std::fs::File;
use std::mem::take;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use quickmatch_mmtemplate::PageSet;
use quickmatch_protocol as protocol;

use super::{Gate, Machine, Next};
use crate::Failure;
use crate::devices::virtio::{Device, Vsock};
use crate::devices::{Fault, Watch};
use crate::function::bus::Carrier;
use crate::function::clone_memory::CloneMemory;
use crate::function::rings::Park;
use crate::function::state::State;
use crate::host::{Attempt, HostError};
use crate::sandbox::Sandbox;
use crate::state::StateError;

/// How long a guest that has asked for work gets to park, so that its clones start parked.
const PARK_GRACE: Duration = Duration::from_millis(50);

impl Machine {
    /// Holds the guest until the channel has more than its first `written` bytes.
    pub fn freeze(&mut self, written: u64) -> Result<(), HostError> {
        let overtaken = match &mut self.bus.carrier {
            Carrier::Rings(rings) => rings.skip_to(written),
            Carrier::Vsock(_) => false,
        };
        if overtaken { Ok(()) } else { self.hold() }
    }

    fn hold(&mut self) -> Result<(), HostError> {
        if self.gate == Gate::Open {
            self.gate = Gate::Held;
            self.vcpu.stop_timer()?;
        }
        Ok(())
    }

    /// Holds the guest, and has nothing touch its memory until [`Self::rouse`]. It refuses unless the
    /// guest has been given just the channel's first `written` bytes, and there are no more.
    pub fn lull(&mut self, written: u64) -> Result<bool, Fault> {
        let is_idle = matches!(&self.bus.carrier, Carrier::Rings(it) if it.has_delivered(written));
        if is_idle && matches!(self.gate, Gate::Open | Gate::Held) && !self.has_input() {
            self.hold()?;
            self.settle()?;
            self.memory.set_shown(&self.vm, false)?;
            self.is_asleep = true;
        }
        Ok(self.is_asleep)
    }

    pub fn rouse(&mut self) -> Result<(), HostError> {
        if take(&mut self.is_asleep) { self.memory.set_shown(&self.vm, true) } else { Ok(()) }
    }

    /// With vsock, that cannot be told without touching memory.
    pub fn has_input(&mut self) -> bool {
        match &mut self.bus.carrier {
            Carrier::Rings(rings) => rings.receive(),
            Carrier::Vsock(_) => true,
        }
    }

    /// The pages of RAM whose contents the guest does not need.
    pub fn spare_pages(&self) -> PageSet {
        match &self.bus.carrier {
            Carrier::Rings(rings) => rings.stale_pages().unwrap_or_default(),
            Carrier::Vsock(_) => PageSet::default(),
        }
    }

    /// Drops the guest, and all that KVM has learnt of it. The next is restored over its vCPU,
    /// just as a rewind is.
    pub fn into_sandbox(mut self, pages: CloneMemory, console: File) -> Result<Sandbox, Failure> {
        self.rouse()?;
        self.settle()?;
        let Self { kicks, mut vcpu, mut vm, bus, memory, shared, .. } = self;
        drop(bus);
        shared.into_iter().try_for_each(|shared| shared.remove(&mut vm))?;
        vcpu.stop_timer()?;
        vm.drop_translations()?;
        let huge_pages = memory.regions()[0].reclaim(&pages.copied);
        let (huge_pages, reservation) = (huge_pages.to("keep huge pages")?, memory.release()?);
        Ok(Sandbox { kicks, vcpu, vm, reservation, pagemap: pages.pagemap, huge_pages, console })
    }

    /// Stops the guest, and starts to send what it has written.
    pub fn drain(&mut self) -> Result<(), HostError> {
        self.gate = Gate::Draining;
        self.vcpu.stop_timer()
    }

    /// Stops the guest for good, and saves everything but its memory.
    pub fn save(&mut self) -> Result<State, Fault> {
        let deadline = Instant::now() + PARK_GRACE;
        while matches!(self.bus.carrier, Carrier::Rings(_)) && Instant::now() < deadline {
            self.take_kicks();
            match self.next()? {
                Next::Run => self.enter()?,
                Next::Wait(Park::Until(time)) => {
                    self.wait(None, Park::Until(time.min(deadline)))?
                }
                Next::Wait(Park::Forever) | Next::Wake => break,
            }
        }
        self.gate = Gate::Shut;
        self.settle()?;
        self.vcpu.stop_timer()?;
        Ok(State {
            regions: self.memory.sizes(),
            vcpu: self.vcpu.save()?,
            chips: self.vm.save()?,
            devices: self.bus.save(),
        })
    }

    /// Puts a new or settled machine in `state`, where it waits for input.
    pub fn restore(&mut self, state: &State) -> Result<(), Failure> {
        self.vcpu.restore(&state.vcpu)?;
        self.vm.restore(&state.chips, state.vcpu.uses_kvm_clock())?;
        self.bus.restore(&state.devices)?;
        self.shared.iter_mut().try_for_each(|it| it.device.leave()).to("leave peers")?;
        self.gate = Gate::Held;
        Ok(())
    }

    /// Replaces the host's end of the channel.
    pub fn reconnect(&mut self, carrier: protocol::Carrier<OwnedFd>) -> Result<(), Failure> {
        match (&mut self.bus.carrier, carrier) {
            (Carrier::Rings(rings), protocol::Carrier::Rings(channel)) => {
                rings.connect(Some(channel));
            }
            (Carrier::Vsock(vsock), protocol::Carrier::Vsock(listener)) => {
                let mut device = Vsock::pooled(listener)?;
                device.watch(Watch::Signal).to("listen for a device")?;
                vsock.device = Box::new(device);
            }
            _ => return Err(StateError::Mismatch("kind of carrier").into()),
        }
        Ok(())
    }
}
