//! The `density` benchmark: a thousand live instances of `hello`, each of which has served.

use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::bench::Bench;
use crate::figures::{Bound, Figures, percentile};
use crate::options::Options;
use crate::rig::Rig;
use crate::systems::System;
use crate::usage;
use crate::workload::{HELLO, Workload};

pub const SYSTEM: &str = "quickmatch";

/// Time for the server to replace a sandbox, so that each start is timed alone.
const PAUSE: Duration = Duration::from_millis(20);

/// One start is too noisy to stand for the first or the last, so the median of this many does.
const ENDS: usize = 25;

pub fn run(options: &Options) -> Result<Figures> {
    let (bench, mut figures) = (Bench::new(options)?, Figures::default());
    let (hello, rig) = (Workload::usual(&bench, HELLO)?, Rig::start(&bench, |_| {})?);
    rig.deploy(&hello, System::Quickmatch)?;
    // A call finds an idle instance of its own function, so each instance needs a function.
    let functions =
        (0..options.scale(200, 1000)).map(|_| rig.deploy_again(&hello, System::Quickmatch));
    let functions = functions.collect::<Result<Vec<_>>>()?;

    let (floor, mut latencies) = (usage::used_at_rest()?, Vec::new());
    let [times, bytes] = usage::watch(floor, || {
        for (number, function) in functions.iter().enumerate() {
            latencies
                .push(rig.client.invoke(function, hello.case(number))?.of_kind("cold")?.micros());
            thread::sleep(PAUSE);
        }
        thread::sleep(usage::SETTLING);
        Ok(())
    })?;
    let held = bytes.last().copied().unwrap_or_default();
    let mut waking = Vec::new();
    for function in &functions {
        ensure!(rig.client.pids(function)?.len() == 1, "an instance has not lasted");
    }
    for (number, function) in (1..).zip(&functions[..4 * ENDS]) {
        waking.push(rig.client.invoke(function, hello.case(number))?.of_kind("warm")?.micros());
        thread::sleep(PAUSE);
    }

    let median = |samples: &[f64]| percentile(samples.iter().copied(), 50);
    let mut add = |metric, value| figures.add(HELLO, SYSTEM, metric, value);
    add("instances", functions.len() as f64);
    add("bytes_each", held / functions.len() as f64);
    add("peak_bytes", bytes.iter().copied().fold(0.0, f64::max));
    add("first_us", median(&latencies[..ENDS]));
    add("last_us", median(&latencies[latencies.len() - ENDS..]));
    add("warm_p50_us", median(&waking));
    for (metric, samples) in [("latency_us", latencies), ("time_ms", times), ("host_bytes", bytes)]
    {
        figures.keep(HELLO, SYSTEM, metric, &samples);
    }
    Ok(figures)
}

fn verdicts(figures: &Figures) -> String {
    let get = |metric| figures.get(HELLO, SYSTEM, metric);
    let each = get("bytes_each").map(|bytes| bytes / f64::from(1 << 20));
    let slowing = get("last_us").zip(get("first_us")).map(|(last, first)| last / first);
    Bound::AtMost(4.0).judge("MiB for each live instance", each)
        + &Bound::AtMost(1.5).judge("last cold start / first", slowing)
}

pub fn table(figures: &Figures) -> String {
    let metrics = ["instances", "bytes_each", "peak_bytes", "first_us", "last_us", "warm_p50_us"];
    figures.table(&metrics) + &verdicts(figures)
}
