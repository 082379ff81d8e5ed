//! A VM that has a guest, and the loop that runs it.
//!
//! One thread does everything: it runs the vCPU, serves its exits, and sleeps on the sockets while
//! the guest is parked. So input reaches a parked guest by one wake-up.

mod transitions;

use std::mem::take;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use kvm_ioctls::VcpuExit;
use quickmatch_abi::rings::DRAIN_INTERVAL_MS;
use quickmatch_protocol::Grant;
use rustix::event::{PollFd, PollFlags};

use super::bus::{Bus, Carrier};
use super::rings::Park;
use super::shared::Shared;
use crate::devices::Fault;
use crate::devices::virtio::Vsock;
use crate::host::{self, HostError};
use crate::kvm::{Kicks, MAX_SETTLING_EXITS, Vcpu, Vm};
use crate::memory::Memory;

/// Whether the host lets the guest run.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gate {
    Open,
    /// Not until the channel has input.
    Held,
    /// No, and what is in its ring is on the way out.
    Draining,
    Shut,
}

/// Why [`Machine::run`] returned.
pub enum Pause {
    /// The control socket may have something.
    Requests,
    /// The guest is asleep, and has input.
    Input,
    /// The guest has asked to end, and all its output has been sent.
    Exited,
}

/// What the thread does next.
enum Next {
    Run,
    Wake,
    /// Sleeps on the carrier's sockets.
    Wait(Park),
}

/// A VM.
pub struct Machine {
    kicks: Kicks,
    pub vcpu: Vcpu,
    pub vm: Vm,
    bus: Bus,
    /// These two are last, since the above point into them.
    pub memory: Memory,
    shared: Option<Shared>,
    gate: Gate,
    /// Its memory is not all there, so nothing may touch it.
    is_asleep: bool,
    /// Work that signals have announced.
    check_control: bool,
    check_carrier: bool,
    pub exits: u64,
    /// The time for which the vCPU has run.
    pub running: Duration,
}

impl Machine {
    pub fn new(vm: Vm, vcpu: Vcpu, kicks: Kicks, bus: Bus, memory: Memory) -> Self {
        let gate = Gate::Open;
        Self {
            kicks,
            vcpu,
            vm,
            bus,
            memory,
            shared: None,
            gate,
            is_asleep: false,
            check_control: true,
            check_carrier: false,
            exits: 0,
            running: Duration::ZERO,
        }
    }

    /// Runs the guest whenever it may run, until something else needs doing.
    pub fn run(&mut self, control: BorrowedFd<'_>) -> Result<Pause, Fault> {
        loop {
            self.take_kicks();
            if take(&mut self.check_control) {
                return Ok(Pause::Requests);
            }
            match self.next()? {
                Next::Run => self.enter()?,
                Next::Wake => return Ok(Pause::Input),
                Next::Wait(_) if self.bus.reset && self.gate == Gate::Shut => {
                    return Ok(Pause::Exited);
                }
                Next::Wait(park) => self.wait(Some(control), park)?,
            }
        }
    }

    fn take_kicks(&mut self) {
        let kicked = self.kicks.take();
        self.check_control |= kicked.io;
        self.check_carrier |= match self.bus.carrier {
            Carrier::Rings(_) => kicked.alarm,
            Carrier::Vsock(_) => kicked.io,
        };
    }

    /// Moves the channel along, and decides whether the guest runs.
    fn next(&mut self) -> Result<Next, Fault> {
        let news = take(&mut self.check_carrier);
        match (&mut self.bus.carrier, self.gate) {
            (Carrier::Rings(rings), Gate::Open) => {
                if news {
                    rings.send()?;
                    rings.receive();
                    rings.deliver()?;
                    self.shared.iter_mut().try_for_each(Shared::listen)?;
                }
                // A guest that is about to park leaves its rings for this.
                self.shared.iter().for_each(|it| it.device.ring());
                match rings.park()? {
                    _ if !rings.is_open() => self.gate = Gate::Shut,
                    Some(_) if self.shared.as_mut().is_some_and(|it| it.device.take_news()) => {
                        rings.unpark();
                        return Ok(Next::Run);
                    }
                    Some(park) => return Ok(Next::Wait(park)),
                    None => return Ok(Next::Run),
                }
            }
            (Carrier::Rings(rings), Gate::Held) => {
                if rings.receive() {
                    if self.is_asleep {
                        return Ok(Next::Wake);
                    }
                    rings.deliver()?;
                    self.shared.iter_mut().try_for_each(Shared::listen)?;
                    self.gate = Gate::Open;
                    return self.next();
                }
            }
            (Carrier::Rings(rings), Gate::Draining) => {
                rings.send()?;
                if !rings.is_congested() {
                    // A guest that has ended keeps its channel until the server has been told why.
                    if !self.bus.reset {
                        rings.connect(None);
                    }
                    self.gate = Gate::Shut;
                }
            }
            (Carrier::Vsock(vsock), Gate::Open) => {
                if news {
                    vsock.process(None)?;
                }
                return Ok(Next::Run);
            }
            (Carrier::Vsock(vsock), Gate::Draining) => {
                vsock.device.reset();
                self.gate = Gate::Shut;
            }
            (Carrier::Vsock(_), Gate::Held) | (_, Gate::Shut) => {}
        }
        Ok(Next::Wait(Park::Forever))
    }

    fn wait(&mut self, control: Option<BorrowedFd<'_>>, park: Park) -> Result<(), HostError> {
        let mut fds = Vec::with_capacity(3);
        match (&self.bus.carrier, self.gate) {
            (Carrier::Rings(rings), gate @ (Gate::Open | Gate::Held | Gate::Draining)) => {
                fds.extend(rings.interest(gate != Gate::Draining, gate != Gate::Held));
            }
            (Carrier::Vsock(vsock), Gate::Held) => {
                fds.extend(vsock.get().into_iter().flat_map(Vsock::input));
            }
            _ => {}
        }
        let carrier_fds = fds.len();
        let shared = self.shared.as_ref().filter(|_| self.gate == Gate::Open);
        fds.extend(shared.map(|it| PollFd::new(&it.device, PollFlags::IN)));
        let device_fds = fds.len();
        fds.extend(control.map(|control| PollFd::from_borrowed_fd(control, PollFlags::IN)));
        let deadline = match park {
            Park::Until(time) => Some(time),
            Park::Forever => None,
        };
        host::wait(&mut fds, deadline)?;
        let [carrier, peers, control] =
            [0..carrier_fds, carrier_fds..device_fds, device_fds..fds.len()]
                .map(|part| fds[part].iter().any(|fd| !fd.revents().is_empty()));
        self.check_control |= control;
        self.shared.iter_mut().filter(|_| peers).try_for_each(Shared::listen)?;
        // A request comes first, as it may replace or freeze the channel.
        if carrier && !control {
            match &mut self.bus.carrier {
                Carrier::Rings(rings) if self.gate == Gate::Open => _ = rings.receive(),
                Carrier::Rings(_) => {}
                Carrier::Vsock(_) => (self.gate, self.check_carrier) = (Gate::Open, true),
            }
        }
        Ok(())
    }

    /// Runs the vCPU until its next exit, and serves that.
    fn enter(&mut self) -> Result<(), Fault> {
        if let Carrier::Rings(_) = self.bus.carrier {
            self.kicks.ring_within(Duration::from_millis(DRAIN_INTERVAL_MS))?;
        }
        let (entered, exit) = (Instant::now(), self.vcpu.run()?);
        self.running += entered.elapsed();
        let Some(exit) = exit else { return Ok(()) };
        self.exits += 1;
        let served = serve(&mut self.bus, exit);
        if self.bus.reset {
            self.gate = Gate::Draining;
        }
        if let Some(shared) = self.shared.as_mut().filter(|_| take(&mut self.bus.has_rung)) {
            shared.attend(&mut self.vm)?;
        }
        served.map_err(|fault| self.post_mortem(fault))
    }

    pub fn accept(&mut self, grant: Grant<OwnedFd>) -> Result<(), HostError> {
        let shared = self.shared.take().map_or_else(|| Shared::new(&mut self.vm), Ok)?;
        self.shared.insert(shared).accept(&mut self.vm, grant)
    }

    /// Has the channel looked at before the guest runs on.
    pub fn nudge(&mut self) {
        self.check_carrier = true;
    }

    /// Sends what a failed guest had written, and notes where it was.
    fn post_mortem(&mut self, fault: Fault) -> Fault {
        if let Carrier::Rings(rings) = &mut self.bus.carrier {
            // The first fault is the one to report.
            let _ = rings.send();
        }
        fault.on(&self.vcpu)
    }

    /// Finishes the instruction in progress, which may write to memory.
    pub fn settle(&mut self) -> Result<(), Fault> {
        for _ in 0..MAX_SETTLING_EXITS {
            match self.vcpu.settle()? {
                Some(exit) => serve(&mut self.bus, exit)?,
                None => return Ok(()),
            }
        }
        Err(Fault::Unsettled)
    }
}

fn serve(bus: &mut Bus, exit: VcpuExit<'_>) -> Result<(), Fault> {
    match exit {
        VcpuExit::IoOut(port, data) => bus.port_write(port, data)?,
        VcpuExit::IoIn(port, data) => bus.port_read(port, data),
        VcpuExit::MmioWrite(address, data) => bus.mmio_write(address, data)?,
        VcpuExit::MmioRead(address, data) => bus.mmio_read(address, data),
        exit => return Err(Fault::of(&exit)),
    }
    Ok(())
}
