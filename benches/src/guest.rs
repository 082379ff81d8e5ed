//! The `guest` benchmark: the same work inside a microVM and as a host process.
//!
//! Each program times itself, so starting the VM is left out.

use std::hint::black_box;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::figures::{Bound, Figures, percentile};
use crate::host::output;
use crate::options::Options;

const WORKLOAD: &str = "guest";

const NUMPY: &str = "numpy==2.2.6";
const IMPORT: &str = "import sys, time; sys.path.insert(0, sys.argv[1]); t = time.perf_counter_ns()
import numpy
t = time.perf_counter_ns() - t; assert numpy.arange(4).sum() == 6; print(t / 1000)";

/// What is measured, in the order in which it is printed, and the most that the guest may take
/// over the host.
const METRICS: [(&str, f64); 3] =
    [("compute_us", 1.05), ("syscall_ns", 2.0), ("import_numpy_us", 3.0)];

/// Does the compute and the system-call work, and prints how long each took.
pub fn probe() -> Result<()> {
    const CALLS: u32 = 200_000;
    let best_seconds = |work: &dyn Fn()| {
        let timed = (0..5).map(|_| {
            let began = Instant::now();
            work();
            began.elapsed().as_secs_f64()
        });
        timed.fold(f64::INFINITY, f64::min)
    };
    // Sorting 8 MiB is bound by the CPU, its caches and its TLB.
    let numbers = std::cell::RefCell::new(vec![0u64; 1 << 20]);
    let compute = best_seconds(&|| {
        let mut numbers = numbers.borrow_mut();
        (0..)
            .zip(&mut *numbers)
            .for_each(|(n, slot)| *slot = u64::wrapping_mul(n, 0x9e37_79b9_7f4a_7c15));
        black_box(&mut numbers).sort_unstable();
    });
    ensure!(numbers.borrow().is_sorted(), "the sort went wrong");
    let calls = best_seconds(&|| (0..CALLS).for_each(|_| _ = black_box(nix::unistd::getppid())));
    println!("{} {}", compute * 1e6, calls * 1e9 / f64::from(CALLS));
    Ok(())
}

pub fn run(options: &Options) -> Result<Figures> {
    let (folder, own) = (tempfile::tempdir()?, std::env::current_exe()?);
    let (packages, python) = (folder.path().join("packages"), "/usr/bin/python3");
    eprintln!("Installing {NUMPY}, and building the runtime's image.");
    numbers(
        Command::new(python)
            .args(["-m", "pip", "install", "-qqq", NUMPY, "--target"])
            .arg(&packages),
    )?;
    let version = "import sys; print(sys.version_info.minor)";
    let runtime = format!("python3.{}", numbers(Command::new(python).args(["-c", version]))?[0]);

    let in_guest = |added: &Path, place: &str| {
        let mut command = Command::new(own.with_file_name("quickmatch"));
        command.args(["run", "--runtime", &runtime, "--data-dir"]).arg(folder.path().join("data"));
        command.arg("--add").arg(format!("{}:{place}", added.display())).arg("--");
        command
    };
    let mut systems = [
        ("native", [Command::new(&own), Command::new(python)], packages.as_path()),
        (
            "guest",
            [in_guest(&own, "/opt/probe"), in_guest(&packages, "/opt/packages")],
            "/opt/packages".as_ref(),
        ),
    ];
    systems[1].1[0].arg("/opt/probe");
    systems[1].1[1].arg("python3");
    for (_, [probe, import], packages) in &mut systems {
        probe.arg("probe");
        // The guest has one CPU, so the host's NumPy is not made to start threads either.
        import.env("OPENBLAS_NUM_THREADS", "1").args(["-c", IMPORT]).arg(packages);
    }

    let mut samples = [Vec::new(), Vec::new()];
    for _ in 0..options.rounds(7, 31) {
        for ((_, [probe, import], _), samples) in systems.iter_mut().zip(&mut samples) {
            samples.push([numbers(probe)?, numbers(import)?].concat());
        }
    }
    let mut figures = Figures::default();
    for ((system, ..), samples) in systems.iter().zip(&samples) {
        ensure!(samples.iter().all(|it| it.len() == METRICS.len()), "a program printed too little");
        for (index, (metric, _)) in METRICS.into_iter().enumerate() {
            figures.add(
                WORKLOAD,
                system,
                metric,
                percentile(samples.iter().map(|it| it[index]), 50),
            );
        }
    }
    Ok(figures)
}

/// Runs a program, and returns the numbers that it printed.
fn numbers(command: &mut Command) -> Result<Vec<f64>> {
    Ok(output(command)?.split_whitespace().map(str::parse).collect::<Result<_, _>>()?)
}

pub fn table(figures: &Figures) -> String {
    let verdicts = METRICS.map(|(metric, bound)| {
        Bound::AtMost(bound)
            .judge(metric, figures.over_best(WORKLOAD, "guest", &["native"], metric))
    });
    figures.table(&METRICS.map(|(metric, _)| metric)) + &verdicts.concat()
}
