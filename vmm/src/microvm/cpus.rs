//! The threads that run vCPUs. Each holds its vCPU's lock while it may run, so whoever else holds
//! that has a vCPU at rest, and does the saving and restoring that these threads may not.

use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

use parking_lot::{Mutex, MutexGuard};

use super::bus::Bus;
use crate::devices::Fault;
use crate::host::{Attempt, HostError};
use crate::kvm::{ExitFlag, MAX_SETTLING_EXITS, Vcpu};
use crate::seccomp::{Confinement, Thread};

const PAUSE: u8 = 0;
const RUN: u8 = 1;
const END: u8 = 2;

const STACK_SIZE: usize = 256 << 10;

struct Cpu {
    vcpu: Mutex<Vcpu>,
    flag: ExitFlag,
    order: AtomicU8,
}

pub struct Cpus(Vec<(Arc<Cpu>, JoinHandle<()>)>);

impl Cpus {
    /// They start paused.
    pub fn spawn(
        vcpus: Vec<Vcpu>,
        bus: &Arc<Bus>,
        confinement: Confinement,
    ) -> Result<Self, HostError> {
        let mut cpus = Self(Vec::new());
        for (index, vcpu) in vcpus.into_iter().enumerate() {
            let cpu =
                Arc::new(Cpu { flag: vcpu.exit_flag()?, vcpu: vcpu.into(), order: PAUSE.into() });
            let (theirs, bus) = (cpu.clone(), bus.clone());
            let live = move || {
                let confined = confinement.apply(Thread::Vcpu).map_err(Fault::from);
                bus.end(confined.and_then(|()| theirs.live(&bus)));
            };
            // Tools that pin Firecracker's vCPUs look for this name.
            let thread =
                thread::Builder::new().name(format!("fc_vcpu {index}")).stack_size(STACK_SIZE);
            cpus.0.push((cpu, thread.spawn(live).to("start a vCPU's thread")?));
        }
        Ok(cpus)
    }

    pub fn are_running(&self) -> bool {
        self.0.iter().any(|(cpu, _)| cpu.order.load(SeqCst) == RUN)
    }

    pub fn resume(&self) {
        self.order(RUN);
    }

    pub fn pause(&self) {
        self.order(PAUSE);
        // This tells a guest with KVM's clock that it has not hung, and fails for any other.
        self.lock().iter().for_each(|vcpu| _ = vcpu.fd().kvmclock_ctrl());
    }

    /// Every vCPU. They must have been paused.
    pub fn lock(&self) -> Vec<MutexGuard<'_, Vcpu>> {
        self.0.iter().map(|(cpu, _)| cpu.vcpu.lock()).collect()
    }

    fn order(&self, order: u8) {
        for (cpu, thread) in &self.0 {
            if cpu.order.swap(order, SeqCst) == RUN {
                cpu.flag.raise(thread);
            }
            thread.thread().unpark();
        }
    }
}

impl Drop for Cpus {
    fn drop(&mut self) {
        self.order(END);
        self.0.drain(..).for_each(|(_, thread)| _ = thread.join());
    }
}

impl Cpu {
    /// Returns when the guest has ended the machine, or the machine this thread.
    fn live(&self, bus: &Bus) -> Result<(), Fault> {
        loop {
            match self.order.load(SeqCst) {
                PAUSE => thread::park(),
                RUN => {
                    let mut vcpu = self.vcpu.lock();
                    if !self.run(&mut vcpu, bus).map_err(|fault| fault.on(&vcpu))? {
                        return Ok(());
                    }
                }
                _ => return Ok(()),
            }
        }
    }

    /// Runs until it is told otherwise, and says whether the guest goes on.
    fn run(&self, vcpu: &mut Vcpu, bus: &Bus) -> Result<bool, Fault> {
        // The flag is lowered before the order is read, so that a new order is never missed.
        self.flag.lower();
        while self.order.load(SeqCst) == RUN {
            match vcpu.run()?.map(|exit| bus.serve(exit)).transpose()? {
                Some(true) => {}
                Some(false) => return Ok(false),
                None => self.flag.lower(),
            }
        }
        for _ in 0..MAX_SETTLING_EXITS {
            match vcpu.settle()?.map(|exit| bus.serve(exit)).transpose()? {
                Some(true) => {}
                settled => return Ok(settled.is_none()),
            }
        }
        Err(Fault::Unsettled)
    }
}
