//! The kernel's state, and the start of its first process.

use alloc::collections::BTreeSet;
use alloc::format;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{O_RDONLY, O_WRONLY};
use quickmatch_abi::frame::{Boot, Stream};

use crate::clock::Clock;
use crate::entropy::Entropy;
use crate::file::{Console, Descriptors, DeviceFile, Locks, OpenFile};
use crate::fs::{Device, Follow, Tree};
use crate::host::Host;
use crate::machine::{Machine, Resources};
use crate::memory::{AddressSpace, Physical};
use crate::net::{Flows, Network};
use crate::shm::Exchange;
use crate::task::{Command, Futexes, Heritage, INIT, Process, Processes, Scheduler, Timers};
use crate::{Errno, Result, proc};

/// The files and directories that may be made, for each MiB of the function's memory.
const NAMES_PER_MIB: usize = 64;

pub struct Kernel {
    pub machine: &'static dyn Machine,
    pub host: Host,
    pub clock: Rc<Clock>,
    pub entropy: Rc<Entropy>,
    pub physical: Rc<Physical>,
    pub tree: Tree,
    pub locks: Locks,
    pub network: Rc<Network>,
    pub scheduler: Scheduler,
    pub processes: Processes,
    pub futexes: Futexes,
    pub timers: Timers,
    /// Where a rewritten call site jumps to.
    pub gate: usize,
    /// The system calls made since the template was taken.
    pub calls: Cell<u32>,
    pub trace: bool,
    /// The unsupported system calls that have been logged.
    pub unsupported: RefCell<BTreeSet<usize>>,
}

impl Kernel {
    pub fn new(
        machine: &'static dyn Machine,
        resources: Resources,
        boot: &Boot,
    ) -> Result<Rc<Self>> {
        let clock = Rc::new(Clock::new(machine, &boot.refresh));
        let names = NAMES_PER_MIB * boot.memory_mib as usize;
        let tree = Tree::new(&resources.images, &boot.mounts, clock.clone(), names)?;
        let (gate, aperture) = (resources.gate, resources.aperture);
        let physical = Rc::new(Physical::new(machine, resources, boot.memory_mib, boot.gates));
        let exchange = Exchange::new(physical.clone(), clock.clone(), aperture);
        let kernel = Rc::new(Self {
            machine,
            gate,
            calls: Cell::new(0),
            host: Host(machine),
            entropy: Rc::new(Entropy::new(boot.refresh.entropy)),
            physical,
            tree,
            locks: Locks::default(),
            network: Network::new(Flows::new(Host(machine)), exchange),
            scheduler: Scheduler::new(machine, clock.clone()),
            processes: Processes::default(),
            futexes: Futexes::default(),
            timers: Timers::default(),
            clock,
            trace: boot.trace,
            unsupported: RefCell::default(),
        });
        kernel.tree.mount("/proc", proc::root(Rc::downgrade(&kernel)))?;
        kernel.tree.mount("/sys", proc::sys())?;
        Ok(kernel)
    }

    /// The address space of each living process.
    pub fn spaces(&self) -> impl Iterator<Item = Rc<AddressSpace>> {
        self.processes.matching(|_| true).into_iter().filter_map(|it| it.try_space())
    }

    /// Starts the first process.
    pub fn start(&self, boot: &Boot) -> Result<Rc<Process>> {
        let cwd = self.tree.find(&self.tree.root, boot.cwd.as_bytes(), Follow::Yes)?;
        let find = |path: &[u8]| self.tree.find(&cwd, path, Follow::Yes);
        let input = if boot.is_function {
            let (metadata, entropy) = (find(b"/dev/null")?.node.metadata(), self.entropy.clone());
            OpenFile::new(DeviceFile { device: Device::Null, metadata, entropy }, O_RDONLY)
        } else {
            OpenFile::new(self.network.flows.standard_input(), O_RDONLY)
        };
        let files = Descriptors::new();
        files.add(input, false)?;
        for stream in [Stream::Stdout, Stream::Stderr] {
            files.add(OpenFile::new(Console::new(self.host, stream), O_WRONLY), false)?;
        }

        let [argv, env] = [&boot.argv, &boot.env]
            .map(|list| Vec::from_iter(list.iter().map(|&it| Vec::from(it))));
        let name = boot.argv.first().copied().unwrap_or_default();
        let search = boot.env.iter().find_map(|variable| variable.strip_prefix("PATH="));
        let path = match search.filter(|_| !name.contains('/')) {
            None => Vec::from(name),
            Some(folders) => {
                let mut paths = folders.split(':').map(|it| format!("{it}/{name}").into_bytes());
                paths.find(|path| find(path).is_ok()).ok_or(Errno::ENOENT)?
            }
        };
        let loaded = self.load(&cwd, Command { file: find(&path)?, path, argv, env })?;
        let heritage = Heritage::first(files, cwd, loaded.program);
        let process = Process::new(self.scheduler.new_tid()?, INIT, loaded.space, heritage);
        self.processes.add(&process);
        self.scheduler.spawn(process.pid, process.clone(), loaded.context).name.set(loaded.name);
        Ok(process)
    }
}
