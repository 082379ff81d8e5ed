//! The `redis` benchmark: the host's own Redis and `redis-benchmark`, unmodified, in two VMs and as
//! two processes on loopback.

use std::process::Command;

use anyhow::{Context, Result};

use crate::bench::Bench;
use crate::figures::{Bound, Figures};
use crate::host::{Native, find, output};
use crate::options::Options;
use crate::pair::Pair;

const PORT: u16 = 6379;
const SYSTEMS: [&str; 2] = ["quickmatch", "tcp"];
const SETTINGS: [&str; 4] = ["--save", "", "--protected-mode", "no"];

/// Fifty is `redis-benchmark`'s own default.
const CLIENTS: [&str; 2] = ["1", "50"];
const COMMANDS: [&str; 2] = ["SET", "GET"];

pub fn run(options: &Options) -> Result<Figures> {
    let (server, client) = (find("redis-server")?, find("redis-benchmark")?);
    let pair = Pair::start(&Bench::new(options)?)?;
    pair.deploy("redis", &server, Some((PORT, &SETTINGS)))?;
    pair.deploy("client", &client, None)?;
    let native = Native::start(|port| {
        let mut command = Command::new(&server);
        command.args(SETTINGS).args(["--bind", "127.0.0.1", "--port", &port.to_string()]);
        command
    })?;

    let mut figures = Figures::default();
    for clients in CLIENTS {
        eprintln!("Measuring with {clients} connections.");
        let load =
            ["--csv", "-t", "set,get", "-c", clients, "-n", options.scale("10000", "100000")];
        let mut reports = [Vec::new(), Vec::new()];
        for _ in 0..options.rounds(1, 7) {
            reports[0].push(
                pair.run("client", &[&load[..], &["-h", "redis.quickmatch.internal"]].concat())?,
            );
            reports[1].push(output(
                Command::new(&client).args(load).args(["-p", &native.address.port().to_string()]),
            )?);
        }
        for command in COMMANDS {
            for (system, reports) in SYSTEMS.into_iter().zip(&reports) {
                let rates =
                    reports.iter().map(|it| rate(it, command)).collect::<Result<Vec<_>>>()?;
                figures.add_median(&workload(command, clients), system, "rps", &rates);
            }
        }
    }
    Ok(figures)
}

fn workload(command: &str, clients: &str) -> String {
    format!("{}-{clients}", command.to_lowercase())
}

/// The client fails if the server answers any request with an error.
fn rate(report: &str, command: &str) -> Result<f64> {
    let row = report.lines().find_map(|line| line.strip_prefix(&format!("\"{command}\",\"")));
    Ok(row
        .and_then(|row| row.split('"').next())
        .with_context(|| format!("no {command} in {report:?}"))?
        .parse()?)
}

pub fn table(figures: &Figures) -> String {
    let verdict = |workload: &&str| {
        let ratio = figures.over_best(workload, SYSTEMS[0], &SYSTEMS[1..], "rps");
        Bound::AtLeast(1.0).judge(&format!("{workload}: two VMs / two processes"), ratio)
    };
    figures.table(&["rps"]) + &String::from_iter(figures.workloads().iter().map(verdict))
}
