//! A general VM in a pooled sandbox, which a server drives with descriptors.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::time::Instant;

use quickmatch_mmtemplate::Pagemap;
use quickmatch_protocol::{
    self as protocol, GUEST_MAC, Origin, Report, Request, Saving, Stats, WorkingSet,
};
use rustix::event::{PollFd, PollFlags};

use super::{Console, MicroVm, Parts, Snapshot, Turn};
use crate::Failure;
use crate::boot::{Kernel, Lent};
use crate::control::{self, Control};
use crate::devices::virtio::{
    Block, BlockOptions, Device, Disk, Link, Named, Net, NetOptions, Pmem, Vsock,
};
use crate::host::{Attempt, HostError};
use crate::kvm::Package;
use crate::map::MIB;
use crate::memory::{Learner, Memory, prepopulate, read_working_set};
use crate::sandbox::Sandbox;
use crate::seccomp::{Confinement, Thread};

const DISK: &str = "root";

struct Pooled {
    vm: MicroVm,
    pagemap: Pagemap,
    learner: Option<Learner>,
    /// How long its start took.
    times: Stats,
}

/// Starts a VM, and serves it until it ends.
pub fn serve(
    control: &Control,
    sandbox: Sandbox,
    wanted: protocol::MicroVm<OwnedFd>,
    confinement: Confinement,
) -> Result<(), Failure> {
    let mut pooled = Pooled::start(sandbox, wanted, confinement)?;
    confinement.apply(Thread::PooledDevices)?;
    pooled.vm.resume();
    control.send(Report::Running)?;
    loop {
        match pooled.vm.turn(&[PollFd::new(&control.0, PollFlags::IN)], None)? {
            Turn::Nothing => {}
            Turn::Ended => return Ok(()),
            Turn::News => {
                while let Some(request) = control.receive()? {
                    pooled.answer(control, request)?;
                }
            }
        }
    }
}

impl Pooled {
    fn start(
        sandbox: Sandbox,
        wanted: protocol::MicroVm<OwnedFd>,
        confinement: Confinement,
    ) -> Result<Self, Failure> {
        let began = Instant::now();
        let Sandbox { kicks, vcpu, mut vm, reservation, pagemap, huge_pages, .. } = sandbox;
        // This thread's signals are not to disturb a vCPU that is about to have its own.
        drop((kicks, huge_pages));
        let protocol::MicroVm { origin, disk, frames, vsock, console } = wanted;
        let root = disk.is_some().then(|| "root=/dev/vda rw".to_owned());
        let assemble = |vm, memory: Memory, cpus| {
            let input = console.try_clone().to("share the console")?;
            MicroVm::new(Parts {
                vm,
                first: Some(vcpu),
                cpus,
                package: Package::SINGLE,
                devices: devices(&memory, disk, frames, vsock)?,
                console: Console::new(Some(input), console, None),
                boot_timer: None,
                confinement,
                memory,
                files: Vec::new(),
                shared: None,
            })
        };
        match origin {
            Origin::Kernel { kernel, initrd, cmdline, vcpus, ram_mib, images } => {
                let read = |file| Lent::new(file).to("read the kernel");
                let kernel =
                    Kernel { image: read(kernel)?, initrd: initrd.map(read).transpose()?, cmdline };
                let memory = reservation.boot(&mut vm, u64::from(ram_mib) * MIB, images)?;
                let mut vm = assemble(vm, memory, vcpus)?;
                vm.boot(kernel, root)?;
                Ok(Self { vm, pagemap, learner: None, times: Stats::default() })
            }
            Origin::Template { mut memory, state, working_set } => {
                let (saved, hot) = (Snapshot::read(state)?, read_working_set(&working_set)?);
                let tether = memory.tether.take();
                let (memory, _) = reservation.attach(&mut vm, memory, None)?;
                memory.tie(tether, matches!(working_set, WorkingSet::Learn), confinement)?;
                let learner = Learner::start(&working_set, &memory);
                let mut vm = assemble(vm, memory, saved.vcpus.len().try_into().unwrap_or(0))?;
                vm.restore(saved, true)?;
                let attach_us = began.elapsed().as_micros() as u64;
                // The vCPUs share their second-level tables.
                prepopulate(&vm.memory, &mut vm.cpus.lock()[0], &hot)?;
                let prepopulate_us = began.elapsed().as_micros() as u64 - attach_us;
                Ok(Self {
                    vm,
                    pagemap,
                    learner,
                    times: Stats { attach_us, prepopulate_us, ..Stats::default() },
                })
            }
        }
    }

    fn answer(&mut self, control: &Control, request: Request<OwnedFd>) -> Result<(), Failure> {
        match request {
            Request::Pause => {
                self.vm.pause();
                control.send(Report::Frozen)
            }
            Request::Resume => {
                self.vm.resume();
                control.send(Report::Running)
            }
            Request::Save(files) => control.send(match self.save(files) {
                Ok(()) => Report::Saved,
                Err(why) => Report::Refused(why.to_string()),
            }),
            Request::Learnt => {
                let learner = self.learner.as_ref().ok_or(Failure::OutOfTurn("is not learning"))?;
                control
                    .send(Report::Learnt(learner.touched(&self.vm.memory, &self.pagemap)?.as_fd()))
            }
            Request::Stats => control.send(Report::Stats(self.stats()?)),
            _ => Err(Failure::OutOfTurn("is a general one")),
        }
    }

    fn save(&mut self, Saving { state, ram, disk }: Saving<OwnedFd>) -> Result<(), Failure> {
        if self.vm.is_running() {
            return Err(Failure::OutOfTurn("is not paused"));
        }
        let saved = self.vm.save(String::new())?.to_file()?;
        File::from(state).write_all_at(&saved, 0).to("write the state")?;
        self.vm.memory.export(&self.pagemap, &Default::default(), &ram.into()).to("write RAM")?;
        let save_disk = |block: &mut Block| disk.map(|file| block.disk.save(file.into()));
        match self.vm.with_device(DISK, save_disk)? {
            Some(None) => Err(Failure::OutOfTurn("has a disk to save")),
            saved => Ok(saved.flatten().unwrap_or(Ok(())).to("write the disk")?),
        }
    }

    /// KVM gives no counts for a vCPU that is running.
    fn stats(&mut self) -> Result<Stats, HostError> {
        let was_running = self.vm.is_running();
        self.vm.pause();
        let counters =
            self.vm.cpus.lock().iter().map(|vcpu| vcpu.counters()).collect::<Result<Vec<_>, _>>();
        if was_running {
            self.vm.resume();
        }
        let Stats { attach_us, prepopulate_us, .. } = self.times;
        Ok(Stats { attach_us, prepopulate_us, ..control::stats(&counters?, self.vm.bus.exits()) })
    }
}

fn devices(
    memory: &Memory,
    disk: Option<protocol::Disk<OwnedFd>>,
    frames: Option<OwnedFd>,
    vsock: OwnedFd,
) -> Result<Vec<Named>, HostError> {
    let mut devices = Vec::new();
    let mut add = |name: &str, device: Box<dyn Device>| devices.push((name.to_owned(), device));
    if let Some(protocol::Disk { base, inherited, own }) = disk {
        let disk =
            Disk::layered(base.into(), inherited.map(File::from), own.into()).to("use the disk")?;
        // The layer ends with the VM, so there is no use in syncing it.
        add(
            DISK,
            Box::new(Block::new(disk, BlockOptions { id: DISK.into(), ..Default::default() })),
        );
    }
    if let Some(frames) = frames {
        let options = NetOptions { mac: Some(GUEST_MAC), ..Default::default() };
        add("net", Box::new(Net::new(Link::frames(frames), options)));
    }
    memory.images().into_iter().for_each(|image| add("pmem", Box::new(Pmem::new(image, None))));
    add("vsock", Box::new(Vsock::pooled(vsock)?));
    Ok(devices)
}
