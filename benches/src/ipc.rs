//! The `ipc` benchmark: a message and its echo, between two VMs and between two host processes.
//!
//! One program is both ends of every system. The sender times each round trip itself.

pub mod peer;

use std::process::Command;

use anyhow::Result;
use serde_json::json;

use crate::bench::Bench;
use crate::figures::{Bound, Figures};
use crate::host::{Native, output};
use crate::options::Options;
use crate::pair::Pair;

const METRIC: &str = "rtt_us";
const KEYS: &str = "keys_enforced";
const PORT: u16 = 7000;

const SMALL: &[&str] = &["shm", "shm-sidecar", "shm-blocking", "socket", "tcp", "pipe"];
const MIDDLE: &[&str] = &["shm", "shm-blocking", "socket", "tcp", "pipe"];
const LARGE: &[&str] = &["region", "socket", "tcp", "pipe"];
const SIZES: [(usize, &[&str]); 6] = [
    (64, SMALL),
    (1 << 10, MIDDLE),
    (8 << 10, MIDDLE),
    (64 << 10, MIDDLE),
    (1 << 20, LARGE),
    (4 << 20, LARGE),
];

pub fn run(options: &Options) -> Result<Figures> {
    let (bench, own) = (Bench::new(options)?, std::env::current_exe()?);
    let (pair, port) = (Pair::start(&bench)?, PORT.to_string());
    for suffix in ["", "-watched"] {
        pair.deploy(
            &format!("echo{suffix}"),
            &own,
            Some((PORT, &["peer", "--", "echo", "0.0.0.0", &port])),
        )?;
        pair.deploy(&format!("ping{suffix}"), &own, None)?;
    }
    let sidecar = json!({"handlers": [
        {"kind": "metrics"},
        {"kind": "log", "every": 10_000},
        {"kind": "allow", "callers": ["ping-watched"], "callees": ["echo-watched"]},
        {"kind": "rate_limit", "on": "send", "per_second": 100_000_000, "burst": 1000},
    ]});
    for name in ["echo-watched", "ping-watched"] {
        pair.client.ask(&format!("PUT /v1/functions/{name}/sidecar"), sidecar.clone())?;
    }
    let peer = |arguments: &[&str]| {
        let mut command = Command::new(&own);
        command.args(["peer", "--"]).args(arguments);
        command
    };
    let native = Native::start(|port| peer(&["echo", "127.0.0.1", &port.to_string()]))?;

    let measure = |size: usize, system: &str| {
        let (size, milliseconds) = (size.to_string(), options.scale("30", "200"));
        let in_guest = |suffix: &str, way| {
            let arguments =
                ["peer", "--", way, &size, milliseconds, &format!("echo{suffix}"), &port];
            pair.run(&format!("ping{suffix}"), &arguments)
        };
        let printed = match system {
            "tcp" | "pipe" => output(&mut peer(&[
                system,
                &size,
                milliseconds,
                "127.0.0.1",
                &native.address.port().to_string(),
            ])),
            "shm-sidecar" => in_guest("-watched", "shm"),
            _ => in_guest("", system),
        };
        anyhow::Ok(printed?.trim().parse::<f64>()?)
    };
    let (mut figures, mut order) = (Figures::default(), fastrand::Rng::with_seed(options.seed));
    for (size, systems) in SIZES {
        eprintln!("Measuring {size} bytes.");
        let (mut samples, mut turns) =
            (vec![Vec::new(); systems.len()], Vec::from_iter(0..systems.len()));
        for _ in 0..options.rounds(3, 15) {
            order.shuffle(&mut turns);
            for &index in &turns {
                samples[index].push(measure(size, systems[index])?);
            }
        }
        for (system, samples) in systems.iter().zip(samples) {
            figures.add_median(&size.to_string(), system, METRIC, &samples);
        }
    }
    figures.add("64", "shm", KEYS, f64::from(quickmatch_vmm::has_keys()));
    Ok(figures)
}

pub fn table(figures: &Figures) -> String {
    let get = |size: usize, system| figures.get(&size.to_string(), system, METRIC);
    let over = |a: Option<f64>, b: Option<f64>| Some(a? / b?);
    let added = get(64, "shm-sidecar").zip(get(64, "shm")).map(|(with, without)| with - without);
    let allowance = get(64, "shm").map_or(0.25, |it| (it / 10.0).max(0.25));
    let verdicts = [
        Bound::AtLeast(10.0).judge("64 B: tcp / shm", over(get(64, "tcp"), get(64, "shm"))),
        Bound::AtMost(3.0)
            .judge("64 B: shm-blocking / tcp", over(get(64, "shm-blocking"), get(64, "tcp"))),
        Bound::AtMost(1.25).judge("shm: 8 KiB / 64 B", over(get(8 << 10, "shm"), get(64, "shm"))),
        Bound::AtLeast(6.0)
            .judge("4 MiB: tcp / region", over(get(4 << 20, "tcp"), get(4 << 20, "region"))),
        Bound::AtMost(allowance).judge("64 B: microseconds that two sidecars add", added),
    ];
    let keys = if figures.get("64", "shm", KEYS) == Some(1.0) { "were" } else { "were not" };
    format!("{}{}Protection keys {keys} enforced.\n", figures.table(&[METRIC]), verdicts.concat())
}
