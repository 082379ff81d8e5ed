//! The `cluster` benchmark: what etcd spends on nodes that are idle, and on a change that they all
//! hear of. The nodes run no guests, so it needs no KVM.

use std::net::{IpAddr, Ipv4Addr};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use quickmatch_api_server::{ClusterSettings, Config, Server};
use serde_json::json;
use tempfile::TempDir;

use crate::client::Client;
use crate::etcd::Etcd;
use crate::figures::{Figures, micros, percentile};
use crate::options::{self, Options};
use crate::usage::kib;

const METRICS: [&str; 5] =
    ["idle_cpu_us_per_s", "resident_kib", "change_cpu_us", "change_p50_us", "join_us"];

pub fn run(options: &Options) -> Result<Figures> {
    let (cache, ip) = (options::cache()?, IpAddr::from(Ipv4Addr::LOCALHOST));
    let (etcd, mut nodes, mut figures) = (Etcd::start(ip, &cache)?, Vec::new(), Figures::default());
    let clock: ClockId = clock_getcpuclockid(Pid::from_raw(etcd.process.pid().cast_signed()))?;
    let spent = || anyhow::Ok(micros(clock.now()?.into()));
    for count in options.scale([2, 4], [10, 100]) {
        eprintln!("Measuring {count} nodes.");
        let mut joining = Duration::ZERO;
        while nodes.len() < count {
            let (folder, began) = (TempDir::new_in(&cache)?, Instant::now());
            let settings =
                etcd.invitation.settings(&format!("n{}", nodes.len()), ip, folder.path())?;
            let cluster = Some(ClusterSettings { timeout: ClusterSettings::TIMEOUT, ..settings });
            let config = Config { listen: (ip, 0).into(), cluster, ..Config::new(folder.path()) };
            nodes.push((Server::start_snapshotd(config)?, folder));
            joining = began.elapsed();
        }
        let (before, rest) = (spent()?, Duration::from_secs(options.scale(2, 15)));
        thread::sleep(rest);
        let idle = (spent()? - before) / rest.as_secs_f64();

        let (client, route) =
            (Client::connect(&nodes[0].0)?, format!("PATCH /v1/accounts/a{count}"));
        client.ask("POST /v1/accounts", json!({"name": format!("a{count}")}))?;
        let (before, began, mut latencies) = (spent()?, Instant::now(), Vec::new());
        for quota in 0..options.scale(10, 200) {
            let sent = Instant::now();
            client.ask(&route, json!({"quotas": {"vms": quota}}))?;
            latencies.push(micros(sent.elapsed()));
        }
        let change =
            (spent()? - before - idle * began.elapsed().as_secs_f64()) / latencies.len() as f64;

        let status = fs::read_to_string(format!("/proc/{}/status", etcd.process.pid()))?;
        let resident = kib(&status, "VmRSS:").context("etcd has no memory")? as f64;
        for (metric, value) in METRICS.into_iter().zip([
            idle,
            resident,
            change,
            percentile(latencies, 50),
            micros(joining),
        ]) {
            figures.add(&format!("{count}-nodes"), "etcd", metric, value);
        }
    }
    Ok(figures)
}

pub fn table(figures: &Figures) -> String {
    figures.table(&METRICS)
}
