//! The benchmarks, and the baselines that they compare with.
//!
//! Every system is a backend behind the product's own HTTP front end, and is measured from a
//! client. This crate owns the workloads, the baselines and the reports. It trusts the programs
//! that it is told to run, and nothing in the product may depend on it.
//!
//! A benchmark sets up a `bench`, deploys `workload`s on the `systems` of a `rig`, and gives
//! `figures`. Those are kept as a `record`, of which a `report` is made.

mod bench;
mod burst;
mod byway;
mod chain;
mod client;
mod clone;
mod cluster;
mod cpu;
mod density;
mod etcd;
mod figures;
mod gateway;
mod guest;
mod host;
mod http;
mod import;
mod ipc;
mod iperf;
mod jail;
mod memory;
mod options;
mod pair;
mod parts;
mod rate;
mod record;
mod redis;
mod report;
mod rig;
mod scale;
mod site;
mod start;
mod stream;
mod systems;
mod usage;
mod workload;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::figures::Figures;
use crate::options::{Benchmark, Options};
use crate::record::Record;

type Run = fn(&Options) -> anyhow::Result<Figures>;
type Table = fn(&Figures) -> String;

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
    options.check()?;
    let Some((run, table)) = options.name.steps() else {
        return match options.name {
            Benchmark::Probe => guest::probe(),
            Benchmark::Peer => match Vec::from_iter(options.role.iter().map(String::as_str))[..] {
                ["nfqueue"] => byway::nfqueue::main(),
                ["site"] => site::main(options),
                ["shop", service] => Ok(quickmatch_shop::run(service)?),
                ["stream", ref role @ ..] => stream::main(role),
                _ => ipc::peer::main(&options.role),
            },
            _ => report::write(&options.folder()?),
        };
    };
    if cfg!(debug_assertions) {
        eprintln!("This is a debug build. Build with --release for figures that mean something.");
    }
    // Every instance holds descriptors, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?;

    let folder = options.folder()?;
    let record = Record::new(options, run(options)?)?;
    eprintln!("The samples are in {}.", record.save(&folder)?.display());
    let text = if options.json { record.figures.json()? } else { table(&record.figures) };
    Ok(writeln!(io::stdout(), "{}", text.trim_end())?)
}

impl Benchmark {
    /// How it is run and shown, if it measures anything.
    fn steps(self) -> Option<(Run, Table)> {
        Some(match self {
            Self::Start => (start::run, start::table),
            Self::Parts => (parts::run, parts::table),
            Self::Burst => (burst::run, burst::table),
            Self::Memory => (memory::run, memory::table),
            Self::Density => (density::run, density::table),
            Self::Rate => (rate::run, rate::table),
            Self::Scale => (scale::run, scale::table),
            Self::Ipc => (ipc::run, ipc::table),
            Self::Redis => (redis::run, redis::table),
            Self::Chain => (chain::run, chain::table),
            Self::Stream => (stream::run, stream::table),
            Self::Cluster => (cluster::run, cluster::table),
            Self::Gateway => (gateway::run, gateway::table),
            Self::Byway => (byway::run, byway::table),
            Self::Clone => (clone::run, clone::table),
            Self::Guest => (guest::run, guest::table),
            Self::Jail => (jail::run, jail::table),
            Self::Import => (import::run, import::table),
            Self::Report | Self::Probe | Self::Peer => return None,
        })
    }
}
