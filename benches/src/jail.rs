//! The `jail` benchmark: repurposing a jail against making one, and what a VMM holds.

mod overhead;

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use quickmatch_api_server::microvm::Size;
use quickmatch_jailer::{Jail, Pool, Program};
use quickmatch_protocol::Socket;

use crate::bench::Bench;
use crate::figures::{Bound, Figures, percentile};
use crate::options::Options;

const WORKLOAD: &str = "jail";

/// How many jails are wanted at once, and the names of the two ways to get them.
const CROWDS: [(usize, &str, &str); 2] = [(1, "made", "reused"), (15, "made-15", "reused-15")];

/// A jail's first user and its second. They differ in every limit.
const SIZES: [Size; 2] = [Size { ram_mib: 1024, vcpus: 2 }, Size { ram_mib: 128, vcpus: 1 }];

/// The kernel takes a network namespace apart in the background, which would slow making the next.
const REST: Duration = Duration::from_millis(30);

pub fn run(options: &Options) -> Result<Figures> {
    let (bench, mut figures) = (Bench::new(options)?, Figures::default());
    time(&bench.vmm, options.rounds(200, 1000), &mut figures)?;
    overhead::measure(&bench, &mut figures)?;
    Ok(figures)
}

fn time(vmm: &Path, samples: usize, figures: &mut Figures) -> Result<()> {
    let pool = Pool::open(None, 0)?;
    pool.gaps().iter().for_each(|gap| eprintln!("These jails lack {gap}"));
    // Without the one that it opened with, the pool has only what is put back.
    drop(pool.take(SIZES[0].limits())?);

    for (crowd, made, reused) in CROWDS {
        let mut times = [(made, vec![], vec![]), (reused, vec![], vec![])];
        for _ in 0..samples.div_ceil(crowd.min(4)) {
            let mut used = Vec::from_iter((0..crowd).map(|_| None));
            for ((_, taking, starting), size) in times.iter_mut().zip(SIZES) {
                thread::sleep(REST);
                let take = |used: Option<Jail>| {
                    used.into_iter().for_each(|jail| pool.put_back(jail));
                    pool.take(size.limits())
                };
                let jails = at_once(used, take, taking)?;
                let (null, (_control, theirs)) = (File::open("/dev/null")?, Socket::pair()?);
                let theirs = OwnedFd::from(theirs);
                let stdio = [theirs.as_fd(), null.as_fd(), null.as_fd()];
                let program = Program { path: vmm, arguments: &["--control-fd", "0"], stdio };
                let inmates = at_once(jails, |jail| pool.run(jail, &program), starting)?;
                used =
                    inmates.into_iter().map(|it| it.end().map(Some)).collect::<io::Result<_>>()?;
            }
        }
        for (system, taking, starting) in times {
            figures.add(WORKLOAD, system, "p50_us", percentile(taking.iter().copied(), 50));
            figures.add(WORKLOAD, system, "p99_us", percentile(taking, 99));
            figures.add(WORKLOAD, system, "exec_us", percentile(starting, 50));
        }
    }
    Ok(())
}

/// Does `work` on each input, on threads that are released together. Each is timed from when the
/// first began, so waiting for a CPU counts.
fn at_once<I: Send, O: Send>(
    inputs: Vec<I>,
    work: impl Fn(I) -> io::Result<O> + Sync,
    microseconds: &mut Vec<f64>,
) -> io::Result<Vec<O>> {
    let gate = Barrier::new(inputs.len());
    let timed = |input| {
        gate.wait();
        let timed = (Instant::now(), work(input), Instant::now());
        // A thread's exit would delay those that have yet to run.
        gate.wait();
        timed
    };
    let done = thread::scope(|scope| {
        let threads = Vec::from_iter(inputs.into_iter().map(|it| scope.spawn(|| timed(it))));
        Vec::from_iter(threads.into_iter().map(|it| it.join().expect("a worker panicked")))
    });
    let first = done.iter().map(|(began, ..)| *began).min().unwrap_or_else(Instant::now);
    microseconds.extend(done.iter().map(|(.., ended)| (*ended - first).as_secs_f64() * 1e6));
    done.into_iter().map(|(_, output, _)| output).collect()
}

pub fn table(figures: &Figures) -> String {
    let ratios = CROWDS.map(|(_, made, reused)| {
        let ratio = figures.over_best(WORKLOAD, made, &[reused], "p50_us");
        Bound::AtLeast(10.0).judge(&format!("{made} / {reused}"), ratio)
    });
    let overhead = figures.get(WORKLOAD, "vmm", "private_kib").map(|kib| kib / 1024.0);
    let tables = [["p50_us", "p99_us", "exec_us"], overhead::METRICS];
    tables.map(|metrics| figures.table(&metrics)).concat()
        + &ratios.concat()
        + &Bound::AtMost(3.0).judge("VMM overhead in MiB", overhead)
}
