//! Latency and CPU time, over HTTP. Every system takes a turn in every round.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::cpu;
use crate::figures::{Figures, micros};
use crate::options::Options;
use crate::rig::{Function, Rig};
use crate::workload::HELLO;

/// Rounds that fill the host's caches, and are not kept.
const WARM_UP_ROUNDS: usize = 1;

/// The calls that an instance has served before it counts as warm, so that its JIT has run.
const WARM_UP_CALLS: usize = 10;

/// The most calls of a turn that are not timed.
const LEAD_IN: usize = 3;

/// The most cold starts that a system that keeps its instance may have before the run fails.
const MAX_STRAYS: usize = 10;

#[derive(Default)]
struct Samples {
    latencies: Vec<f64>,
    invocations: usize,
    /// Invocations that were not the kind of start intended.
    strays: usize,
    cpu: Duration,
}

/// `functions` are of one workload. They are left with no instances.
pub fn measure(
    rig: &Rig,
    options: &Options,
    functions: &[Function],
    rounds: usize,
    figures: &mut Figures,
) -> Result<()> {
    let workload = &functions[0].workload;
    eprintln!("Measuring {} in {rounds} rounds.", workload.name);
    for function in functions.iter().filter(|it| it.system.start() == "warm") {
        (0..WARM_UP_CALLS)
            .try_for_each(|_| rig.client.invoke(function, &workload.lesson).map(drop))?;
    }
    interleave(rig, options, functions, WARM_UP_ROUNDS)?;
    for (function, samples) in functions.iter().zip(interleave(rig, options, functions, rounds)?) {
        let (name, system) = (&workload.name, function.system.name());
        figures.add_latencies(name, system, &samples.latencies);
        figures.add(name, system, "stray_starts", samples.strays as f64);
        figures.add(name, system, "cpu_us", micros(samples.cpu) / samples.invocations as f64);
        rig.client.end_instances(&function.name)?;
    }
    for system in functions.iter().map(|it| it.system).filter(|it| it.start() != "warm") {
        let p50 = |system| figures.get(&workload.name, system, "p50_us");
        // With cold caches no instance of ours is kept.
        if let Some((own, warm)) = p50(system.name()).zip(p50("warm").or(p50("native"))) {
            figures.add(&workload.name, system.name(), "overhead_us", own - warm);
        }
    }
    Ok(())
}

fn interleave(
    rig: &Rig,
    options: &Options,
    functions: &[Function],
    rounds: usize,
) -> Result<Vec<Samples>> {
    let mut all = Vec::from_iter(functions.iter().map(|_| Samples::default()));
    let (mut order, mut random) =
        (Vec::from_iter(0..all.len()), fastrand::Rng::with_seed(options.seed));
    let mut cpu_before = cpu::at_rest()?;
    for round in 0..rounds {
        // Or each would always find the caches as the same other had left them.
        random.shuffle(&mut order);
        for &index in &order {
            let (function, samples) = (&functions[index], &mut all[index]);
            if options.cold_cache {
                rig.chill(function)?;
                cpu_before = cpu::at_rest()?;
            }
            take_turn(rig, function, round, samples)?;
            let cpu_after = cpu::at_rest()?;
            samples.cpu += cpu_after.saturating_sub(cpu_before);
            cpu_before = cpu_after;
        }
    }
    Ok(all)
}

fn take_turn(rig: &Rig, function: &Function, round: usize, samples: &mut Samples) -> Result<()> {
    let wanted = function.system.start();
    // A system that keeps its instance is timed back to back, so that each call waits for whatever
    // the one before it left to do. The first of a burst do not, and are not timed.
    let (untimed, timed) = match (wanted, &*function.workload.name) {
        ("cold", _) => (0, 1),
        (_, HELLO) => (LEAD_IN, 10),
        _ => (1, 1),
    };
    for call in 0..untimed + timed {
        samples.invocations += 1;
        // In each round, every system's first timed event is the same.
        let case = function.workload.case(round + (LEAD_IN + call - untimed));
        let mut served = rig.client.invoke(function, case)?;
        // When the host stalls an instance, the server starts another. That is the system's own
        // latency, so the sample stands. No sample may be a faster kind than it claims.
        samples.strays += usize::from(served.start != wanted);
        if served.start != "cold" || samples.strays > MAX_STRAYS {
            served = served.of_kind(wanted).with_context(|| function.to_string())?;
        }
        samples.latencies.extend((call >= untimed).then(|| served.micros()));
    }
    if wanted == "cold" {
        rig.client.end_instances(&function.name)?;
    }
    Ok(())
}
