//! The `memory` benchmark: the whole host's, once five instances of each function have served.
//!
//! Each system has the host to itself, on a server of its own.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};

use crate::bench::Bench;
use crate::cpu;
use crate::figures::{Bound, Figures, percentile, remark};
use crate::options::Options;
use crate::rig::{Function, Rig};
use crate::systems::System;
use crate::usage;
use crate::workload::{TEN, Workload};

pub const WORKLOAD: &str = "mixed";

const INSTANCES: usize = 5;

const BASELINES: [&str; 4] = ["lazy", "reap", "faasnap", "firecracker"];

pub fn run(options: &Options) -> Result<Figures> {
    let (bench, mut figures) = (Bench::new(options)?, Figures::default());
    let workloads = bench.workloads(&TEN)?;
    // The server that unpacks the code is not measured, so that no system pays for that alone.
    let first = Rig::start(&bench, |_| {})?;
    workloads.iter().try_for_each(|it| first.deploy_again(it, System::Native).map(drop))?;
    drop(first);
    for system in bench.with_firecracker(&System::RIVALS) {
        eprintln!("Measuring {}.", system.name());
        measure(&bench, &workloads, system, &mut figures)?;
    }
    Ok(figures)
}

fn measure(
    bench: &Bench,
    workloads: &[Arc<Workload>],
    system: System,
    figures: &mut Figures,
) -> Result<()> {
    let floor = usage::used_at_rest()?;
    let (rig, mut functions) = (Rig::start(bench, |_| {})?, Vec::new());
    for workload in workloads {
        functions.push(rig.deploy(workload, system)?);
        for _ in 1..INSTANCES {
            functions.push(rig.deploy_again(workload, system)?);
        }
    }
    let mut add = |metric, value| figures.add(WORKLOAD, system.name(), metric, value);
    // Each system is charged for what it reads of the code that it has left on disk.
    cpu::at_rest()?;
    bench.codes.uncache()?;
    add("idle_bytes", (usage::used_at_rest()? - floor) as f64);

    let [times, bytes] = usage::watch(floor, || {
        for (index, function) in functions.iter().enumerate() {
            call(&rig, function, index, "cold")?;
        }
        // No baseline changes while it is idle.
        thread::sleep(if system == System::Quickmatch {
            usage::SETTLING
        } else {
            usage::SETTLING / 10
        });
        Ok(())
    })?;
    let held = bytes.last().copied().unwrap_or_default();
    add("host_bytes", held);
    add("peak_bytes", bytes.iter().copied().fold(held, f64::max));

    // The same event twice: the first call finds the instance as it was measured.
    let (mut warm, mut waking) = (Vec::new(), Vec::new());
    for (index, function) in (1..).zip(&functions) {
        let first = call(&rig, function, index, "warm")?;
        warm.push(first);
        // An instance that is still finishing would be passed over.
        cpu::at_rest()?;
        waking.push(first - call(&rig, function, index, "warm")?);
    }
    add("warm_p50_us", percentile(warm.iter().copied(), 50));
    add("waking_p50_us", percentile(waking.iter().copied(), 50));
    let samples =
        [("time_ms", times), ("host_bytes", bytes), ("warm_us", warm), ("waking_us", waking)];
    samples.iter().for_each(|(metric, all)| figures.keep(WORKLOAD, system.name(), metric, all));
    Ok(())
}

fn call(rig: &Rig, function: &Function, case: usize, start: &str) -> Result<f64> {
    let served = rig.client.invoke(function, function.workload.case(case))?;
    Ok(served.of_kind(start).with_context(|| function.to_string())?.micros())
}

fn verdicts(figures: &Figures) -> String {
    let share = |of: &[&str]| figures.over_best(WORKLOAD, "quickmatch", of, "host_bytes");
    Bound::AtMost(0.5).judge("memory: ours / reap's", share(&["reap"]))
        + &Bound::AtMost(0.7).judge("memory: ours / best baseline's", share(&BASELINES))
}

pub fn table(figures: &Figures) -> String {
    let peak = figures.over_best(WORKLOAD, "quickmatch", &BASELINES, "peak_bytes");
    figures.table(&["host_bytes", "peak_bytes", "idle_bytes", "warm_p50_us", "waking_p50_us"])
        + &verdicts(figures)
        + &remark("peak: ours / best baseline's", peak)
}
