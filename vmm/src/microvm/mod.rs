//! A general VM: any kernel, on a thread for each vCPU, with its devices served by one more.
//!
//! It is put together from [`Parts`] that are already open, so that Firecracker's API, which names
//! paths, and a server, which sends descriptors, run the same machine.

mod bus;
mod console;
mod cpus;
mod pooled;
mod shared;
mod snapshot;

use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, kvm_pit_config};
use rustix::event::{PollFd, PollFlags};
use vm_memory::ReadVolatile;

use self::bus::Bus;
pub use self::console::Console;
use self::cpus::Cpus;
pub use self::pooled::serve;
pub use self::shared::Shared;
pub use self::snapshot::Snapshot;
use crate::Failure;
use crate::boot::{self, Kernel};
use crate::devices::virtio::{Device, Named};
use crate::devices::{Counts, Fault};
use crate::host::{self, Attempt, HostError};
use crate::kvm::{Package, Vcpu, Vm};
use crate::map::{self, VIRTIO_IRQS};
use crate::memory::{MappedFile, Memory};
use crate::seccomp::Confinement;

/// The most vCPUs.
pub const MAX_CPUS: u8 = 32;

/// The most virtio devices.
pub const MAX_DEVICES: usize = (VIRTIO_IRQS.end - VIRTIO_IRQS.start) as usize;

/// What a VM is made of.
pub struct Parts {
    pub vm: Vm,
    /// The first vCPU, if it was made ahead.
    pub first: Option<Vcpu>,
    pub cpus: u8,
    pub package: Package,
    /// In their order on the bus.
    pub devices: Vec<Named>,
    pub console: Console,
    /// When the boot began, if the guest is to be able to say that it has ended.
    pub boot_timer: Option<Instant>,
    pub confinement: Confinement,
    pub memory: Memory,
    pub files: Vec<MappedFile>,
    pub shared: Option<Shared>,
}

/// What [`MicroVm::turn`] found.
#[derive(PartialEq, Eq)]
pub enum Turn {
    Nothing,
    /// One of the caller's descriptors is ready.
    News,
    /// The guest has reset or turned off the machine.
    Ended,
}

/// A VM, which is paused until it is first resumed.
pub struct MicroVm {
    /// First, since their threads use all the rest.
    cpus: Cpus,
    bus: Arc<Bus>,
    console: Console,
    package: Package,
    /// When each device wants a turn.
    due: Vec<Option<Instant>>,
    pub vm: Vm,
    pub memory: Memory,
    _files: Vec<MappedFile>,
    shared: Option<Shared>,
}

impl MicroVm {
    pub fn new(parts: Parts) -> Result<Self, Failure> {
        let Parts { vm, first, cpus, package, devices, console, memory, files, .. } = parts;
        if !(1..=MAX_CPUS).contains(&cpus) || devices.len() > MAX_DEVICES {
            return Err(Failure::TooLarge);
        }
        let mut vcpus = Vec::from_iter(first);
        for id in vcpus.len() as u8..cpus {
            vcpus.push(vm.add_vcpu(id, package)?);
        }
        let timer = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
        vm.fd().create_pit2(timer).to("create the interval timer")?;
        let due = vec![None; devices.len()];
        let mut windows = memory.windows()?;
        windows.extend(files.iter().map(|file| file.window.clone()));
        let bus =
            Arc::new(Bus::new(&vm, memory.ram(), &windows, devices, &console, parts.boot_timer)?);
        let shared = parts.shared.map(|it| it.wire(&vm, &bus)).transpose()?;
        let cpus = Cpus::spawn(vcpus, &bus, parts.confinement)?;
        Ok(Self { cpus, bus, console, package, due, vm, memory, _files: files, shared })
    }

    /// Loads `kernel`. Its command line gains `root`, and the words that announce the devices.
    pub fn boot(
        &mut self,
        mut kernel: Kernel<impl Read + ReadVolatile + Seek>,
        root: Option<String>,
    ) -> Result<(), Failure> {
        let (devices, aperture) =
            (self.bus.devices.len(), self.shared.as_ref().map(|it| it.address));
        let ours =
            ["pci=off".to_owned()].into_iter().chain(root).chain(map::virtio_arguments(devices));
        let ours = ours.chain(aperture.map(|address| format!("quickmatch.ivshmem={address:#x}")));
        kernel.cmdline = boot::extend_cmdline(&kernel.cmdline, &Vec::from_iter(ours).join(" "));

        let vcpus = self.cpus.lock();
        boot::describe(self.memory.ram(), vcpus.len() as u8, devices, aperture)?;
        snapshot::renew_generation(self.memory.ram())?;
        vcpus[1..].iter().try_for_each(|vcpu| boot::set_up_as_firmware_would(vcpu))?;
        Ok(boot::load(self.memory.ram(), &vcpus[0], kernel)?)
    }

    pub fn is_running(&self) -> bool {
        self.cpus.are_running()
    }

    /// Whether the next turn will be the last.
    pub fn has_ended(&self) -> bool {
        self.bus.has_ended()
    }

    /// Once this returns, neither a vCPU nor a device touches memory.
    pub fn pause(&mut self) {
        self.cpus.pause();
        // No bell is heard from now on.
        self.console.flush(true);
    }

    pub fn resume(&mut self) {
        // A restored device may have work of which nobody will tell it.
        self.due.fill(Some(Instant::now()));
        self.cpus.resume();
    }

    /// Sleeps until the devices have work, one of `others` is ready or `deadline` has passed, and
    /// does that work.
    pub fn turn(
        &mut self,
        others: &[PollFd<'_>],
        deadline: Option<Instant>,
    ) -> Result<Turn, Fault> {
        let (mut fds, running) = (others.to_vec(), self.is_running());
        // A guest may have ended just as it was paused.
        let ended = self.has_ended().then(Instant::now);
        let mut deadlines = vec![deadline, ended, self.console.flush_due()];
        if running {
            deadlines.extend(&self.due);
            fds.push(PollFd::from_borrowed_fd(self.bus.events.as_fd(), PollFlags::IN));
            fds.extend(self.console.input().filter(|_| self.bus.uart.lock().room() > 0));
        }
        host::wait(&mut fds, deadlines.into_iter().flatten().min())?;
        let ready = |fd: &PollFd<'_>| !fd.revents().is_empty();
        let news = fds[..others.len()].iter().any(ready);
        if fds.get(others.len() + 1).is_some_and(ready) {
            self.console.type_into(&self.bus.uart)?;
        }
        if running && let Err(fault) = self.serve_devices() {
            self.bus.end(Err(fault));
        }
        let end = self.bus.take_end();
        self.console.flush(end.is_some());
        end.map_or(Ok(if news { Turn::News } else { Turn::Nothing }), |end| {
            end.and(Ok(Turn::Ended))
        })
    }

    fn serve_devices(&mut self) -> Result<(), Fault> {
        let now = Instant::now();
        let due =
            (self.due.iter().enumerate()).filter(|(_, due)| due.is_some_and(|due| due <= now));
        let due = Vec::from_iter(due.map(|(device, _)| (device, None)));
        for (device, notified) in due.into_iter().chain(self.bus.take_events()?) {
            self.due[device] = self.bus.devices[device].mmio.lock().process(notified)?;
        }
        Ok(self.shared.iter_mut().try_for_each(Shared::serve)?)
    }

    /// Lets `change` have the device called `name`, if there is one and it is a `D`.
    pub fn with_device<D: Device, T>(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut D) -> T,
    ) -> Result<Option<T>, HostError> {
        let Some(index) = self.bus.devices.iter().position(|it| it.name == name) else {
            return Ok(None);
        };
        self.due[index] = Some(Instant::now());
        self.bus.devices[index].mmio.lock().change(change)
    }

    /// False if the guest has left no room for the keys.
    pub fn press_ctrl_alt_del(&self) -> Result<bool, HostError> {
        self.bus.keyboard.lock().press_ctrl_alt_del()
    }

    /// What the vCPUs and each device have done since the last call, by name.
    pub fn take_counts(&self) -> Vec<(String, Counts)> {
        let devices = self.bus.devices.iter();
        let devices = devices.map(|it| (it.name.clone(), it.mmio.lock().device.counts().take()));
        devices.chain([("vcpu".to_owned(), self.bus.take_exits())]).collect()
    }
}
