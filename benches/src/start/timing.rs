//! Latency and CPU time, over HTTP. Every system takes a turn in every round.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::client::Client;
use crate::cpu;
use crate::report::{Figures, percentile};
use crate::systems::System;
use crate::workload::Greeting;

/// Rounds that fill the host's caches, and are not kept.
const WARM_UP_ROUNDS: usize = 3;

/// A system that keeps its instance is timed back to back, so each call waits for whatever the
/// one before it left to do. The first few of a burst do not, and are not timed.
const LEAD_IN: usize = 3;
const BURST: usize = 10;

/// The most cold starts that such a system may have before the run fails.
const MAX_STRAYS: usize = 10;

#[derive(Default)]
struct Samples {
    latencies: Vec<Duration>,
    invocations: usize,
    /// Invocations that were not the kind of start intended.
    strays: usize,
    cpu: Duration,
}

pub fn measure(
    client: &Client,
    systems: &[System],
    rounds: usize,
    figures: &mut Figures,
) -> Result<()> {
    interleave(client, systems, WARM_UP_ROUNDS)?;
    for (system, samples) in systems.iter().zip(interleave(client, systems, rounds)?) {
        let micros = |time: &Duration| time.as_secs_f64() * 1e6;
        let latencies = || samples.latencies.iter().map(micros);
        figures.add(system.name(), "p50_us", percentile(latencies(), 50));
        figures.add(system.name(), "p99_us", percentile(latencies(), 99));
        figures.add(system.name(), "stray_starts", samples.strays as f64);
        figures.add(system.name(), "cpu_us", micros(&samples.cpu) / samples.invocations as f64);
    }
    Ok(())
}

fn interleave(client: &Client, systems: &[System], rounds: usize) -> Result<Vec<Samples>> {
    let mut all = Vec::from_iter(systems.iter().map(|_| Samples::default()));
    let mut cpu_before = cpu::at_rest()?;
    for _ in 0..rounds {
        for (&system, samples) in systems.iter().zip(&mut all) {
            take_turn(client, system, samples).context(system.name())?;
            let cpu_after = cpu::at_rest()?;
            samples.cpu += cpu_after.saturating_sub(cpu_before);
            cpu_before = cpu_after;
        }
    }
    Ok(all)
}

fn take_turn(client: &Client, system: System, samples: &mut Samples) -> Result<()> {
    let is_cold = system.start() == "cold";
    let (untimed, timed) = if is_cold { (0, 1) } else { (LEAD_IN, BURST) };
    for call in 0..untimed + timed {
        samples.invocations += 1;
        let greeting = Greeting::numbered(samples.invocations);
        let (latency, start) = client.invoke(system, &greeting)?;
        // When the host stalls an instance, the server starts another. That is the system's own
        // latency, so the sample stands. No sample may be a faster kind than it claims.
        let allowed = start == "cold" && samples.strays < MAX_STRAYS;
        let wanted = system.start();
        ensure!(start == wanted || allowed, "wanted a {wanted} start, got a {start} one");
        samples.strays += usize::from(start != wanted);
        samples.latencies.extend((call >= untimed).then_some(latency));
    }
    if is_cold {
        client.end_instances(system)?;
    }
    Ok(())
}
