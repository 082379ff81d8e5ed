//! The loop that runs threads between the host's frames.

#[cfg(test)]
mod tests;

use alloc::rc::Rc;

use quickmatch_abi::flow::Flow;
use quickmatch_abi::frame::{Boot, ExitCause, Refresh, ToGuest, ToHost};
use quickmatch_abi::shm::{Ask, News};

use crate::clock::NS_PER_SECOND;
use crate::go::Generators;
use crate::host::{Host, Inbox};
use crate::kernel::Kernel;
use crate::lambda::RuntimeApi;
use crate::machine::{Machine, Resources, Trap};
use crate::task::{Process, Thread};
use crate::ticks::{Need, Ticks};
use crate::{Errno, Result, syscall};

/// How long a guest that has ended waits for a peer that takes none of its last bytes.
const LINGER_NS: u64 = 5 * NS_PER_SECOND;

/// Runs the program that the host names, and returns once it has told the host how that ended.
pub fn run(machine: &'static dyn Machine, resources: Resources) {
    let mut inbox = Inbox::default();
    let mut started = loop {
        match inbox.poll(machine) {
            Some(ToGuest::Boot(boot)) => break Executive::new(machine, resources, &boot),
            Some(_) => panic!("the first frame is not Boot"),
            None => machine.wait(None),
        }
    };
    let (cause, peak_mib) = match &mut started {
        Ok(executive) => (executive.run(&mut inbox), executive.kernel.physical.peak_mib()),
        Err(cause) => (*cause, 0),
    };
    Host(machine).send(&ToHost::Exit { cause, peak_mib });
    machine.wait(Some(0));
    // The VM is about to end, and freeing it all would only make that later.
    core::mem::forget(started);
}

struct Executive {
    kernel: Rc<Kernel>,
    /// The guest ends when this process does.
    first: Rc<Process>,
    /// Present for a function.
    api: Option<RuntimeApi>,
    /// Where it listens, if it never asks for work.
    service_port: Option<u16>,
    has_served: bool,
    /// Whether it was an offer that last woke it, and not an invocation.
    was_offered: bool,
    /// The host has said `Hold`, and not yet `Release`.
    is_held: bool,
    ticks: Ticks,
}

impl Executive {
    fn new(
        machine: &'static dyn Machine,
        resources: Resources,
        boot: &Boot,
    ) -> Result<Self, ExitCause> {
        let not_started = |errno: Errno| ExitCause::NotStarted(errno.into_raw() as u16);
        let kernel = Kernel::new(machine, resources, boot).map_err(not_started)?;
        if kernel.physical.is_strict && !kernel.physical.has_keys {
            return Err(ExitCause::NoKeys);
        }
        let first = kernel.start(boot).map_err(not_started)?;
        let api =
            boot.is_function.then(|| RuntimeApi::new(&kernel)).transpose().map_err(not_started)?;
        let (has_served, was_offered, is_held, ticks) = Default::default();
        Ok(Self {
            kernel,
            first,
            api,
            service_port: boot.service_port,
            has_served,
            was_offered,
            is_held,
            ticks,
        })
    }

    fn run(&mut self, inbox: &mut Inbox) -> ExitCause {
        let kernel = self.kernel.clone();
        loop {
            self.serve();
            if kernel.physical.is_exhausted() {
                return ExitCause::OutOfMemory;
            }
            if let Some(cause) = self.first.ended() {
                // A function's end is a failure, which its caller must hear of at once.
                if self.api.is_none() {
                    self.linger(inbox);
                }
                return cause;
            }
            if self.is_idle() {
                self.await_invocation(inbox);
            } else if kernel.network.flows.are_open() || kernel.network.exchange.is_active() {
                self.listen(inbox, 0);
            }
            if self.is_held {
                self.await_release(inbox);
            }
            self.serve();
            self.admit(false);
            kernel.network.exchange.poll();
            self.expire();
            if let Some(thread) = kernel.scheduler.next().or_else(|| self.await_thread(inbox)) {
                self.take_turn(&thread);
                thread.process.ended().inspect(|&cause| kernel.bury(&thread.process, cause));
            }
        }
    }

    /// Passes the time while no thread can run. One that a poll wakes is given the CPU at once.
    fn await_thread(&mut self, inbox: &mut Inbox) -> Option<Rc<Thread>> {
        if self.settle() {
            return None;
        }
        self.ticks.note_rest();
        let Kernel { network, scheduler, .. } = &*self.kernel;
        if network.exchange.has_lines() && network.exchange.spin(self.timeout()) {
            return scheduler.next();
        }
        self.sleep(inbox);
        None
    }

    /// Sends what was written to flows, as Linux would after the writer's end.
    fn linger(&mut self, inbox: &mut Inbox) {
        let kernel = self.kernel.clone();
        let (flows, clock) = (&kernel.network.flows, &kernel.clock);
        let (mut left, mut deadline) = (usize::MAX, 0);
        while let unsent @ 1.. = flows.unsent() {
            if core::mem::replace(&mut left, unsent) != unsent {
                deadline = clock.now() + LINGER_NS;
            }
            let Some(patience) = deadline.checked_sub(clock.now()) else { return };
            self.ticks.stop(kernel.machine);
            kernel.machine.wait(Some(patience));
            self.listen(inbox, 0);
            flows.serve();
        }
    }

    fn is_idle(&self) -> bool {
        self.awaits_invocation() && !self.kernel.network.exchange.is_serving()
    }

    fn awaits_invocation(&self) -> bool {
        self.api.as_ref().is_some_and(RuntimeApi::is_idle)
    }

    /// Offers wait until a restored runtime has run its hooks.
    fn admit(&self, is_final: bool) {
        if self.awaits_invocation() {
            self.kernel.network.admit(is_final);
        }
    }

    /// Does what waits until no thread can run, and says whether that has changed anything.
    fn settle(&mut self) -> bool {
        let network = &self.kernel.network;
        self.admit(true);
        if self.kernel.scheduler.has_runnable() {
            return true;
        }
        let is_listening = self.service_port.take_if(|port| network.listens_on(*port)).is_some();
        self.api.as_mut().is_some_and(|api| {
            is_listening && api.assume_ready() || api.is_idle() && network.exchange.finish_serving()
        })
    }

    /// Gives the kernel's own users of sockets their turn.
    fn serve(&mut self) {
        // First, so that what a handler sent is not left behind by a rewind after its reply.
        self.kernel.network.flows.serve();
        self.kernel.network.exchange.ring_if_due();
        if let Some(api) = self.api.as_mut().filter(|api| api.is_due()) {
            self.kernel.network.exchange.sidecar.report();
            api.serve();
        }
    }

    /// Acts on the frames that have come. The clock read `stopped` when the guest became idle.
    fn listen(&mut self, inbox: &mut Inbox, stopped: u64) {
        let (kernel, exchange) = (&self.kernel, &self.kernel.network.exchange);
        let refresh = |refresh: &Refresh| {
            kernel.clock.resume(stopped, refresh);
            kernel.entropy.rekey(refresh.entropy);
        };
        while let Some(message) = inbox.poll(kernel.machine) {
            match (message, &mut self.api) {
                (ToGuest::Flow(id, Flow::Connect(_, to)), _) => {
                    kernel.network.welcome(id, to.port())
                }
                (ToGuest::Flow(id, flow), _) => kernel.network.flows.receive(id, flow),
                (ToGuest::Invoke(invoke), Some(api)) if api.is_idle() => {
                    refresh(&invoke.refresh);
                    api.begin(&invoke);
                }
                (ToGuest::Shm(news), api) => {
                    if let (News::Offer { refresh: new, .. }, Some(api)) = (&news, api)
                        && !exchange.is_serving()
                    {
                        refresh(new);
                        api.restore();
                        self.was_offered = true;
                    }
                    exchange.receive(news);
                }
                (ToGuest::Hold, None) => self.is_held = true,
                (ToGuest::Release(new), None) if self.is_held => {
                    refresh(&new);
                    self.is_held = false;
                }
                _ => panic!("the host sent a frame out of turn"),
            }
        }
    }

    /// Stops every thread until the host has work. A template is a guest that stands here, and
    /// whatever its clones must not share is replaced before a thread runs again.
    fn await_invocation(&mut self, inbox: &mut Inbox) {
        let kernel = self.kernel.clone();
        let mut generators = Generators::default();
        if !core::mem::replace(&mut self.has_served, true) {
            generators = Generators::find(&kernel);
            kernel.calls.set(0);
            let serving = kernel.scheduler.running().and_then(|thread| thread.process.try_space());
            let is_serving = |space: &_| serving.as_ref().is_some_and(|it| Rc::ptr_eq(it, space));
            kernel.spaces().for_each(|space| space.settle(is_serving(&space)));
            kernel.scheduler.running().inspect(|thread| thread.process.space().enter());
            kernel.physical.scrub();
            if kernel.network.exchange.is_active() || !kernel.network.exchange.regions.is_empty() {
                kernel.host.send(&ToHost::Shm(Ask::Holding));
            }
        }
        self.stand_still(inbox, generators);
    }

    /// The same for a program that is not a function, which the host may save at any moment.
    fn await_release(&mut self, inbox: &mut Inbox) {
        self.kernel.physical.scrub();
        self.stand_still(inbox, Generators::find(&self.kernel));
    }

    fn stand_still(&mut self, inbox: &mut Inbox, generators: Generators) {
        let kernel = self.kernel.clone();
        self.ticks.stop(kernel.machine);
        kernel.scheduler.suspend(|| {
            // Read first: a guest that has said it is ready may wake on another host's counter.
            let stopped = kernel.clock.now();
            kernel.network.exchange.sidecar.report();
            if core::mem::take(&mut self.was_offered) {
                kernel.host.send(&ToHost::Shm(kernel.network.exchange.served()));
            } else if self.api.as_ref().is_none_or(RuntimeApi::is_ready) {
                kernel.host.send(&ToHost::Ready);
            }
            while self.is_idle() || self.is_held {
                kernel.machine.wait(None);
                self.listen(inbox, stopped);
            }
        });
        generators.reseed(&kernel.entropy);
    }

    /// Runs one thread until it blocks, exits or is preempted.
    fn take_turn(&mut self, thread: &Thread) {
        let (kernel, process) = (self.kernel.clone(), &thread.process);
        self.ticks.note_turn(thread.tid);
        let must_stop = || kernel.physical.is_exhausted() || process.ended().is_some();
        loop {
            if process.is_stopped.get() {
                return thread.waker.sleep();
            }
            // A thread that was woken in a system call goes straight back into it.
            let trap = if thread.blocked.get().is_some() {
                Trap::Syscall
            } else {
                thread.deliver_signals(kernel.machine);
                if must_stop() {
                    return;
                }
                self.ticks.demand(kernel.machine, self.need_of_ticks(process));
                process.space().enter();
                kernel.machine.run(&mut thread.context.borrow_mut())
            };
            let yields = match trap {
                Trap::Syscall => syscall::make(&kernel, thread),
                Trap::Exception { vector, error, address } => {
                    thread.take_exception(vector, error, address);
                    false
                }
                Trap::Interrupt => {
                    if kernel.network.is_awaited() {
                        self.ticks.note_waiter();
                    }
                    self.ticks.tick(kernel.machine, self.need_of_ticks(process));
                    true
                }
            };
            if kernel.physical.recalls_holes() {
                kernel.spaces().for_each(|space| space.close_holes());
            }
            if thread.waker.is_asleep() || must_stop() {
                return;
            }
            self.serve();
            if yields || self.is_idle() {
                self.expire();
                return kernel.scheduler.requeue(thread);
            }
        }
    }

    fn sleep(&mut self, inbox: &mut Inbox) {
        let (kernel, timeout) = (self.kernel.clone(), self.timeout());
        let exchange = &kernel.network.exchange;
        // A peer usually answers in less time than it takes to stop the timer and start it again.
        let nap = self.ticks.period_ns().filter(|_| exchange.has_lines()).map(u64::from);
        let nap_ends = nap.map(|ns| kernel.clock.now() + ns);
        if nap.is_none() {
            self.ticks.stop(kernel.machine);
        }
        let timeout = timeout.into_iter().chain(nap).min();
        exchange.doze(|| kernel.scheduler.suspend(|| kernel.machine.wait(timeout)));
        self.listen(inbox, 0);
        if nap_ends.is_some_and(|at| kernel.clock.now() >= at) {
            self.ticks.stop(kernel.machine);
        }
    }

    fn timeout(&self) -> Option<u64> {
        self.next_deadline().map(|at| at.saturating_sub(self.kernel.clock.now()))
    }

    fn next_deadline(&self) -> Option<u64> {
        let Kernel { timers, scheduler, network, .. } = &*self.kernel;
        let deadlines = [
            timers.earliest(),
            scheduler.next_deadline(),
            network.exchange.sidecar.next_deadline(),
        ];
        deadlines.into_iter().flatten().min()
    }

    /// Acts on every timer that is due.
    fn expire(&self) {
        let (kernel, now) = (&self.kernel, self.kernel.clock.now());
        kernel.scheduler.expire(now);
        kernel.network.exchange.sidecar.expire(now);
        let profiled =
            kernel.scheduler.running().filter(|it| it.process.cpu_timers.earliest().is_some());
        let of_cpu = profiled.map(|thread| {
            kernel.scheduler.charge();
            thread.process.cpu_timers.expire(thread.process.cpu_ns.get())
        });
        for (pid, tid, info) in
            kernel.timers.expire(now).into_iter().chain(of_cpu.into_iter().flatten())
        {
            let thread = tid.and_then(|tid| kernel.scheduler.thread(tid));
            kernel
                .processes
                .get(pid)
                .inspect(|process| kernel.signal(process, thread.as_deref(), info));
        }
    }

    /// A thread that has no rival runs without ticks.
    fn need_of_ticks(&self, running: &Process) -> Need {
        let Kernel { scheduler, network, .. } = &*self.kernel;
        if scheduler.has_runnable()
            || self.next_deadline().or(running.cpu_timers.earliest()).is_some()
            || network.flows.are_open() && scheduler.has_others()
        {
            Need::Always
        } else if network.exchange.is_active() {
            Need::ForPeers
        } else {
            Need::Never
        }
    }
}
