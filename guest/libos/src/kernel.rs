//! The kernel's state, and the loop that runs threads between the host's frames.

use alloc::collections::BTreeSet;
use alloc::rc::Rc;
use alloc::vec::Vec;
use core::cell::{Cell, RefCell};

use linux_raw_sys::general::{O_RDONLY, O_WRONLY, SI_KERNEL};
use quickmatch_abi::frame::{Boot, ExitCause, Stream, ToGuest, ToHost};

use crate::clock::Clock;
use crate::entropy::Entropy;
use crate::file::{Console, Descriptors, DeviceFile, OpenFile};
use crate::fs::{Device, Follow, Tree};
use crate::host::Host;
use crate::lambda::RuntimeApi;
use crate::machine::{Machine, Resources, Trap};
use crate::memory::{AddressSpace, Physical};
use crate::net::Loopback;
use crate::task::signal::{Info, Signal};
use crate::task::{self, Alarm, Process, Scheduler, Thread};
use crate::{Result, syscall};

/// The files and directories that may be made, for each MiB of the function's memory.
const NAMES_PER_MIB: usize = 64;

/// Runs the program that the host names, and returns once it has told the host how that ended.
pub fn run(machine: &'static dyn Machine, resources: Resources) {
    let host = Host(machine);
    let received = host.receive();
    let ToGuest::Boot(boot) = received.message() else { panic!("the first frame is not Boot") };
    let started = Kernel::new(machine, resources, &boot).and_then(|kernel| {
        let process = kernel.start(&boot)?;
        let api = RuntimeApi::new(host, kernel.physical.clone(), &kernel.loopback)?;
        Ok((kernel, process, api))
    });
    drop(received);
    let (cause, peak_mib) = match &mut { started } {
        Ok((kernel, process, api)) => (kernel.serve(process, api), kernel.physical.peak_mib()),
        Err(errno) => (ExitCause::NotStarted(errno.into_raw() as u16), 0),
    };
    host.send(&ToHost::Exit { cause, peak_mib });
    machine.wait(Some(0));
}

pub struct Kernel {
    pub machine: &'static dyn Machine,
    pub host: Host,
    pub clock: Rc<Clock>,
    pub entropy: Rc<Entropy>,
    pub physical: Rc<Physical>,
    pub tree: Tree,
    pub loopback: Rc<Loopback>,
    pub scheduler: Scheduler,
    pub trace: bool,
    /// The unsupported system calls that have been logged.
    pub unsupported: RefCell<BTreeSet<usize>>,
    ticking: Cell<bool>,
}

impl Kernel {
    pub fn new(machine: &'static dyn Machine, resources: Resources, boot: &Boot) -> Result<Self> {
        let clock = Rc::new(Clock::new(machine, &boot.refresh));
        let mounts: Vec<_> = boot.mounts.iter().copied().zip(resources.images.clone()).collect();
        let program = boot.argv.first().copied().unwrap_or_default();
        let names = NAMES_PER_MIB * boot.memory_mib as usize;
        Ok(Self {
            machine,
            host: Host(machine),
            entropy: Rc::new(Entropy::new(boot.refresh.entropy)),
            physical: Rc::new(Physical::new(machine, resources, boot.memory_mib)),
            tree: Tree::new(&mounts, program, clock.clone(), names)?,
            loopback: Rc::default(),
            scheduler: Scheduler::new(machine, clock.clone()),
            clock,
            trace: boot.trace,
            unsupported: RefCell::default(),
            ticking: Cell::new(false),
        })
    }

    /// Starts the first process.
    pub fn start(&self, boot: &Boot) -> Result<Rc<Process>> {
        let find = |path: &str| self.tree.find(&self.tree.root, path.as_bytes(), Follow::Yes);
        let (files, metadata) = (Descriptors::new(), find("/dev/null")?.node.metadata());
        let input = DeviceFile { device: Device::Null, metadata, entropy: self.entropy.clone() };
        files.add(OpenFile::new(input, O_RDONLY), false)?;
        for stream in [Stream::Stdout, Stream::Stderr] {
            files.add(OpenFile::new(Console::new(self.host, stream), O_WRONLY), false)?;
        }
        let (space, cwd) = (AddressSpace::new(self.physical.clone())?, find(boot.cwd)?);
        let context = task::load(&space, (&self.tree, &cwd), &self.entropy, &boot.argv, &boot.env)?;
        let process = Process::new(Scheduler::FIRST_TID, space, files, cwd);
        self.scheduler.spawn(process.clone(), context)?;
        Ok(process)
    }

    fn serve(&self, process: &Process, api: &mut RuntimeApi) -> ExitCause {
        let mut has_served = false;
        loop {
            if self.physical.is_exhausted() {
                return ExitCause::OutOfMemory;
            }
            if let Some(cause) = process.ended() {
                return cause;
            }
            if api.is_idle() {
                if !core::mem::replace(&mut has_served, true) {
                    process.space.settle();
                    self.physical.scrub();
                }
                self.await_invocation(api);
            }
            self.expire(process);
            match self.scheduler.next() {
                Some(thread) => self.take_turn(&thread, api),
                None => self.sleep(process),
            }
        }
    }

    /// Stops every thread until the host has work. A template is a guest that stands here, and
    /// whatever its clones must not share is replaced before a thread runs again.
    fn await_invocation(&self, api: &mut RuntimeApi) {
        self.set_ticking(false);
        self.scheduler.suspend(|| {
            if api.is_ready() {
                self.host.send(&ToHost::Ready);
            }
            let stopped = self.clock.now();
            let received = self.host.receive();
            let ToGuest::Invoke(invoke) = received.message() else { panic!("Boot came twice") };
            self.clock.resume(stopped, &invoke.refresh);
            self.entropy.rekey(invoke.refresh.entropy);
            api.begin(&invoke);
        });
        api.serve();
    }

    /// Runs one thread until it blocks, exits or is preempted.
    fn take_turn(&self, thread: &Thread, api: &mut RuntimeApi) {
        let process = &thread.process;
        let must_stop = || self.physical.is_exhausted() || process.ended().is_some();
        loop {
            // A thread that was woken in a system call goes straight back into it.
            let trap = if thread.blocked.get().is_some() {
                Trap::Syscall
            } else {
                thread.deliver_signals(self.machine);
                if must_stop() {
                    return;
                }
                if self.needs_ticks(process) {
                    self.set_ticking(true);
                }
                process.space.enter();
                self.machine.run(&mut thread.context.borrow_mut())
            };
            let yields = match trap {
                Trap::Syscall => syscall::make(self, thread),
                Trap::Exception { vector, error, address } => {
                    thread.take_exception(vector, error, address);
                    false
                }
                Trap::Interrupt => {
                    self.set_ticking(self.needs_ticks(process));
                    true
                }
            };
            // Looked at before the Runtime API runs, since that may wake the thread and queue it.
            let asleep = thread.waker.is_asleep();
            api.serve();
            if asleep || must_stop() {
                return;
            }
            if yields || api.is_idle() {
                self.expire(process);
                return self.scheduler.requeue(thread);
            }
        }
    }

    fn sleep(&self, process: &Process) {
        self.set_ticking(false);
        let timeout = self.next_deadline(process).map(|at| at.saturating_sub(self.clock.now()));
        self.scheduler.suspend(|| self.machine.wait(timeout));
    }

    fn next_deadline(&self, process: &Process) -> Option<u64> {
        let alarm = process.alarm.get().map(|alarm| alarm.due);
        alarm.into_iter().chain(self.scheduler.next_deadline()).min()
    }

    /// Acts on every timer that is due.
    fn expire(&self, process: &Process) {
        let now = self.clock.now();
        self.scheduler.expire(now);
        if let Some(Alarm { due, interval }) = process.alarm.get().filter(|alarm| alarm.due <= now)
        {
            let next = (now - due).checked_rem(interval).map(|late| (now - late, interval));
            let next =
                next.map(|(last, interval)| Alarm { due: last.saturating_add(interval), interval });
            process.alarm.set(next);
            let info = Info::new(Signal::ALARM, SI_KERNEL as i32, 0);
            process.signal(&self.scheduler.threads_of(process), info);
        }
    }

    /// Programming the timer leaves the guest, so a thread that has no rival runs without it.
    fn needs_ticks(&self, process: &Process) -> bool {
        self.scheduler.has_runnable() || self.next_deadline(process).is_some()
    }

    fn set_ticking(&self, on: bool) {
        if self.ticking.replace(on) != on {
            self.machine.set_ticking(on);
        }
    }
}
