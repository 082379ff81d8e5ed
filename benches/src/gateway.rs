//! The `gateway` benchmark: what two workers carry between them, what that costs them, and how soon
//! one is back. Host threads stand in for guests, so it needs no KVM.

mod stand_in;

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use nix::time::clock_getcpuclockid;
use quickmatch_abi::shm::connection::{BUFFER_SIZE, Side};
use quickmatch_gateway::worker::PLAIN;
use quickmatch_gateway::{Job, Keys, Process, Supervisor};
use quickmatch_ivshmem_device::Monitor;
use rustix::process::{Pid, Signal, kill_process};
use tokio::runtime::{Builder, Runtime};

use self::stand_in::StandIn;
use crate::figures::{Bound, Figures, micros, percentile};
use crate::host::Leashed;
use crate::iperf;
use crate::options::Options;

const RATE: &str = "mb_per_s";
const METRICS: [&str; 5] =
    [RATE, "sender_cpu_us_per_mib", "receiver_cpu_us_per_mib", "round_trip_us", "cpu_us_per_trip"];
const RETURN: &str = "return_us";

const SYSTEMS: [&str; 3] = ["io_uring", "plain", "encrypted"];
const SMALL: u32 = 64;

/// Two workers, as on two nodes.
struct Nodes<'a> {
    runtime: &'a Runtime,
    monitor: Arc<Monitor>,
    workers: [Supervisor; 2],
    keys: Option<Keys>,
}

pub fn run(options: &Options) -> Result<Figures> {
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let all = SYSTEMS.iter().map(|system| Nodes::start(&runtime, system));
    let (all, server) =
        (all.collect::<Result<Vec<_>>>()?, iperf::serve(Ipv4Addr::LOCALHOST.into())?);
    let (bytes, trips) = (options.scale(64 << 20, 1 << 30), options.scale(200, 20_000));
    let (mut samples, mut theirs) = (SYSTEMS.map(|_| Vec::new()), Vec::new());
    for _ in 0..options.rounds(1, 11) {
        for (nodes, samples) in all.iter().zip(&mut samples) {
            samples.push([&nodes.stream(bytes)?[..], &nodes.trips(trips)?].concat());
        }
        theirs.push(iperf::rate(server.address, bytes)?);
    }
    let by_io_uring = all[0].workers[0].status().counts.by_io_uring;
    anyhow::ensure!(by_io_uring > 0, "this host's workers cannot use io_uring");
    let mut figures = Figures::default();
    for (system, samples) in SYSTEMS.iter().zip(samples) {
        for (at, metric) in METRICS.iter().enumerate() {
            figures.add("tunnel", system, metric, percentile(samples.iter().map(|it| it[at]), 50));
        }
    }
    figures.add("tunnel", "iperf3", RATE, percentile(theirs, 50));
    let returns = (0..options.scale(2, 20)).map(|_| all[0].kill_and_reconnect());
    figures.add("death", "slowest", RETURN, percentile(returns.collect::<Result<Vec<_>>>()?, 100));
    Ok(figures)
}

pub fn table(figures: &Figures) -> String {
    let ratio = figures.over_best("tunnel", "io_uring", &["iperf3"], RATE);
    let seconds = figures.get("death", "slowest", RETURN).map(|it| it / 1e6);
    figures.table(&METRICS)
        + &Bound::AtLeast(0.8).judge("io_uring / iperf3", ratio)
        + &Bound::AtMost(1.0).judge("seconds until a dead worker is back", seconds)
}

impl<'a> Nodes<'a> {
    fn start(runtime: &'a Runtime, system: &str) -> Result<Self> {
        let (monitor, _inside) = (Arc::new(Monitor::new(0)?), runtime.enter());
        let program = std::env::current_exe()?.with_file_name("quickmatch-gateway");
        let flag = (system == "plain").then_some(PLAIN);
        let workers = [program.clone(), program].map(|program| {
            Supervisor::start(monitor.clone(), move |control| {
                Ok(Box::new(Leashed(Command::new(&program).args(flag).stdin(control).spawn()?)))
            })
        });
        // The same both ways, which is safe only for bytes that are no secret.
        let keys = (system == "encrypted").then_some(Keys { sending: [1; 32], receiving: [1; 32] });
        let nodes = Self { runtime, monitor, workers, keys };
        nodes.converse(|_| Ok(()), |_| Ok(()))?;
        Ok(nodes)
    }

    fn stream(&self, bytes: u64) -> Result<[f64; 3]> {
        let (mut numbers, mib) = (0..bytes / BUFFER_SIZE as u64, (bytes >> 20) as f64);
        let mut sent = numbers.clone();
        let [took, sender, receiver] = self.converse(
            |it| sent.try_for_each(|number| it.send(number, BUFFER_SIZE as u32)),
            |it| numbers.try_for_each(|number| it.expect(number)),
        )?;
        Ok([bytes as f64 / took, sender / mib, receiver / mib])
    }

    fn trips(&self, count: u64) -> Result<[f64; 2]> {
        let [took, near, far] = self.converse(
            |it| (0..count).try_for_each(|at| it.send(at, SMALL).and_then(|()| it.expect(at))),
            |it| (0..count).try_for_each(|at| it.expect(at).and_then(|()| it.send(at, SMALL))),
        )?;
        Ok([took, near.midpoint(far)].map(|it| it / count as f64))
    }

    fn kill_and_reconnect(&self) -> Result<f64> {
        let (worker, began) = (&self.workers[0], Instant::now());
        let deaths = worker.status().restarts;
        kill_process(Pid::from_raw(pid(worker)?).context("a worker has no id")?, Signal::KILL)?;
        while worker.status().restarts == deaths {
            ensure!(began.elapsed() < Duration::from_mins(1), "a worker's death was not noticed");
            thread::sleep(Duration::from_millis(1));
        }
        self.converse(|_| Ok(()), |_| Ok(())).and(Ok(micros(began.elapsed())))
    }

    /// Has each do its part on a new connection. Gives the microseconds from when that carried its
    /// first message to when both were done: by the clock, and of each worker's CPU.
    fn converse(
        &self,
        caller: impl FnOnce(&mut StandIn) -> Result<()>,
        callee: impl FnOnce(&mut StandIn) -> Result<()> + Send,
    ) -> Result<[f64; 3]> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let sockets = [TcpStream::connect(listener.local_addr()?)?, listener.accept()?.0];
        let ([near, a], [far, b]) = (self.monitor.connect()?, self.monitor.connect()?);
        let ends = [(a, Side::Callee), (b, Side::Caller)];
        for ((worker, (end, side)), socket) in self.workers.iter().zip(ends).zip(sockets) {
            socket.set_nonblocking(true)?;
            let job = Job::Tunnel { end, side, socket, peer: String::new(), keys: self.keys };
            self.runtime.block_on(worker.give(job));
        }
        let epoch = Instant::now();
        let clocks = || -> Result<_> {
            Ok([micros(epoch.elapsed()), cpu(&self.workers[0])?, cpu(&self.workers[1])?])
        };
        thread::scope(|scope| {
            let callee = scope.spawn(|| {
                stand_in::at(far, Side::Callee, |it| {
                    it.send(0, SMALL).and_then(|()| callee(it)).and_then(|()| it.send(0, SMALL))
                })
            });
            let spent = stand_in::at(near, Side::Caller, |it| {
                let before = it.expect(0).and_then(|()| clocks())?;
                let after = caller(it).and_then(|()| it.expect(0)).and_then(|()| clocks())?;
                Ok([0, 1, 2].map(|at| after[at] - before[at]))
            });
            callee.join().map_err(|_| anyhow!("a stand-in panicked"))?.and(spent)
        })
    }
}

fn pid(worker: &Supervisor) -> Result<i32> {
    Ok(worker.status().pid.context("a worker is not running")?.cast_signed())
}

fn cpu(worker: &Supervisor) -> Result<f64> {
    Ok(micros(clock_getcpuclockid(nix::unistd::Pid::from_raw(pid(worker)?))?.now()?.into()))
}

impl Process for Leashed {
    fn pid(&self) -> u32 {
        self.0.id()
    }
}
