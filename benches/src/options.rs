//! The command line.

use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use quickmatch_snapshotd::TierAddress;
use serde::{Deserialize, Serialize};

/// Measures Quickmatch against its baselines, on this machine.
#[derive(Debug, Parser)]
#[command(name = "quickmatch-bench", version)]
pub struct Options {
    /// The benchmark to run
    pub name: Benchmark,
    /// Take fewer samples, to end within about a minute
    #[arg(long)]
    pub quick: bool,
    /// Print a JSON list of {workload, system, metric, value}
    #[arg(long)]
    pub json: bool,
    /// The folder for raw samples, and for the report [default: in the user's cache]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The seed of the load, and of the order in which systems take turns
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub seed: u64,
    /// Also measure this stock Firecracker binary
    #[arg(long, value_name = "PATH", value_parser = existing)]
    pub firecracker: Option<PathBuf>,
    /// Measure only this one of the usual functions, or of byway's servers or systems; may be repeated
    #[arg(long, value_name = "NAME")]
    pub only: Vec<String>,
    /// Measure the function in this folder, in place of the usual ones; may be repeated
    #[arg(long, value_name = "DIR", value_parser = existing)]
    pub function: Vec<PathBuf>,
    /// How many turns each system takes, where they take turns
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    pub rounds: Option<u16>,
    /// start: keep every system's snapshots on disk, and out of the cache before each start
    #[arg(long)]
    pub cold_cache: bool,
    /// start: push our templates to this tier, and run them from there
    #[arg(long, value_name = "NAME=URL")]
    pub tier: Option<TierAddress>,
    /// burst: replay this file, in an Azure Functions trace format
    #[arg(long, value_name = "FILE", value_parser = existing)]
    pub trace: Option<PathBuf>,
    /// burst: how many minutes of the trace to replay
    #[arg(long, value_name = "N", default_value_t = 2, requires = "trace")]
    #[arg(value_parser = value_parser!(u32).range(1..=1440))]
    pub minutes: u32,
    /// burst: how many times faster to replay it
    #[arg(long, value_name = "N", default_value_t = 1, requires = "trace")]
    #[arg(value_parser = value_parser!(u32).range(1..=1000))]
    pub speed: u32,
    /// clone: a Linux kernel
    #[arg(long, value_name = "FILE", value_parser = existing, required_if_eq("name", "clone"))]
    pub kernel: Option<PathBuf>,
    /// clone: an initrd that runs a shell on the console
    #[arg(long, value_name = "FILE", value_parser = existing, required_if_eq("name", "clone"))]
    pub initrd: Option<PathBuf>,
    /// clone: the kernel's command line
    #[arg(long, value_name = "TEXT", default_value = "console=ttyS0 quiet reboot=k panic=1")]
    #[arg(requires = "kernel")]
    pub cmdline: String,
    /// clone: the size of the crowd
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = value_parser!(u8).range(2..=100))]
    #[arg(requires = "kernel")]
    pub clones: u8,
    /// chain, stream: put the second node on this machine, which ssh reaches and which has
    /// quickmatch-bench on its PATH
    #[arg(long, value_name = "[USER@]HOST")]
    pub peer: Option<String>,
    /// What `peer` is to do
    #[arg(last = true, hide = true)]
    pub role: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Benchmark {
    /// The time from a request to its reply, for each way to start a function
    Start,
    /// What pooling, deduplication, prepopulation and rewinding each contribute
    Parts,
    /// Latency under open-loop load
    Burst,
    /// The host's memory, with five instances of each function
    Memory,
    /// A thousand live instances
    Density,
    /// Sustained cold starts
    Rate,
    /// Deploys, restarts and starts, with a hundred functions and with a thousand
    Scale,
    /// A message and its echo, between two VMs and between two processes
    Ipc,
    /// Unmodified Redis and its client, in two VMs and as two processes
    Redis,
    /// A shop of ten services, on one node and on two, against host processes
    Chain,
    /// A stream between functions on two nodes, against iperf3
    Stream,
    /// What nodes and changes cost etcd
    Cluster,
    /// What the gateway's workers carry, and what that costs them
    Gateway,
    /// memcached and nginx behind a byway, against no byway and against NFQUEUE
    Byway,
    /// Cloning a Linux VM, once and many times
    Clone,
    /// Computing, system calls and imports in the guest, against the host
    Guest,
    /// Repurposing a jail against making one, and the memory that a VMM holds
    Jail,
    /// Importing a snapshot against hashing it with b3sum, and the memory that takes
    Import,
    /// Make report.html from the samples that the others have left
    Report,
    /// The program that `guest` runs
    #[value(hide = true)]
    Probe,
    /// The programs that `ipc`, `chain`, `stream` and `byway` run
    #[value(hide = true)]
    Peer,
}

impl Benchmark {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

impl Options {
    /// Refuses a flag that would change nothing, or a figure could be taken for what it is not.
    pub fn check(&self) -> Result<()> {
        use Benchmark::*;

        let flags = [
            ("--firecracker", self.firecracker.is_some(), &[Start, Burst, Memory, Clone][..]),
            ("--only", !self.only.is_empty(), &[Start, Parts, Burst, Memory, Byway]),
            ("--function", !self.function.is_empty(), &[Start, Parts, Burst, Memory]),
            (
                "--rounds",
                self.rounds.is_some(),
                &[
                    Start, Parts, Scale, Ipc, Redis, Chain, Stream, Gateway, Byway, Clone, Guest,
                    Jail, Import,
                ],
            ),
            ("--cold-cache", self.cold_cache, &[Start]),
            ("--tier", self.tier.is_some(), &[Start]),
            ("--trace", self.trace.is_some(), &[Burst]),
            ("--peer", self.peer.is_some(), &[Chain, Stream]),
            ("--kernel", self.kernel.is_some(), &[Clone]),
            ("--initrd", self.initrd.is_some(), &[Clone]),
        ];
        for (flag, is_given, takers) in flags {
            let names = Vec::from_iter(takers.iter().map(|it| it.name())).join(", ");
            ensure!(!is_given || takers.contains(&self.name), "{flag} is only for {names}");
        }
        ensure!(
            self.cold_cache || self.tier.as_ref().is_none_or(TierAddress::is_memory),
            "only the first start would read that tier; add --cold-cache, so that each does"
        );
        Ok(())
    }

    /// `quick` or `full`, as the user has asked.
    pub fn scale<T>(&self, quick: T, full: T) -> T {
        if self.quick { quick } else { full }
    }

    /// How many turns each system takes.
    pub fn rounds(&self, quick: usize, full: usize) -> usize {
        self.rounds.map_or(self.scale(quick, full), usize::from)
    }

    /// Where samples go.
    pub fn folder(&self) -> Result<PathBuf> {
        made(self.out.clone().map_or_else(|| cache().map(|it| it.join("samples")), Ok)?)
    }
}

/// Where built workloads and runtimes are kept between runs.
pub fn cache() -> Result<PathBuf> {
    let set = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let root = set("XDG_CACHE_HOME").or_else(|| Some(set("HOME")?.join(".cache")));
    made(root.context("neither XDG_CACHE_HOME nor HOME is set")?.join("quickmatch-bench"))
}

pub fn made(folder: PathBuf) -> Result<PathBuf> {
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder)
}

fn existing(path: &str) -> std::io::Result<PathBuf> {
    fs::canonicalize(path)
}
