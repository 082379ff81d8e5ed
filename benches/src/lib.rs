//! The benchmarks, and the baselines that they compare with.
//!
//! Every system is a backend behind the product's own HTTP front end, and is measured from a
//! client. This crate owns the workloads, the baselines and the reports. It trusts the programs
//! that it is told to run, and nothing in the product may depend on it.

#![forbid(unsafe_code)]

mod client;
mod cpu;
mod guest;
mod http;
mod import;
mod jail;
mod report;
mod start;
mod systems;
mod workload;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};

/// Measures Quickmatch against its baselines, on this machine.
#[derive(Debug, Parser)]
#[command(name = "quickmatch-bench", version)]
struct Options {
    /// The benchmark to run
    name: Benchmark,
    /// Take fewer samples, to end within about a minute
    #[arg(long)]
    quick: bool,
    /// Print a JSON list of {workload, system, metric, value}
    #[arg(long)]
    json: bool,
    /// Also measure this stock Firecracker binary
    #[arg(long, value_name = "PATH")]
    firecracker: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Benchmark {
    /// The time from a request to its reply, for each way to start a function
    Start,
    /// Computing, system calls and imports in the guest, against the host
    Guest,
    /// Repurposing a jail against making one, and the memory that a VMM holds
    Jail,
    /// Importing a snapshot against hashing it with b3sum, and the memory that takes
    Import,
    /// The program that `guest` runs
    #[value(hide = true)]
    Probe,
}

/// Runs `quickmatch-bench`. `quickmatch-vmm` must lie beside the running program.
pub fn main() -> ExitCode {
    match run(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("quickmatch-bench: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(options: &Options) -> anyhow::Result<()> {
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build. Build with --release for figures that mean something.");
    }
    let (figures, table): (_, fn(&_) -> _) = match options.name {
        Benchmark::Start => (start::run(options)?, start::table),
        Benchmark::Guest => (guest::run(options)?, guest::table),
        Benchmark::Jail => (jail::run(options)?, jail::table),
        Benchmark::Import => (import::run(options)?, import::table),
        Benchmark::Probe => return guest::probe(),
    };
    let text = if options.json { figures.json()? } else { table(&figures) };
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}
