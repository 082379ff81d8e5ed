//! What our VMM counts and times in each invocation, as medians.
//!
//! Asking disturbs a VM, so this is a pass of its own, which calls the backends directly.
//! `backend_us` is thus the latency without the front end.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use quickmatch_api_server::backend::{Instance, Invocation, Log};
use quickmatch_api_server::microvm::Sandbox;
use quickmatch_protocol::{Report, Request, Stats};
use tokio::time::timeout;

use crate::cpu;
use crate::figures::{Figures, micros, percentile};
use crate::rig::{Function, Rig};
use crate::systems::{Made, System, invocation};
use crate::workload::Case;

const PATIENCE: Duration = Duration::from_secs(60);

/// The name and value of each measure of one invocation.
type Sample = Vec<(&'static str, f64)>;

pub fn measure(
    rig: &Rig,
    functions: &[Function],
    count: usize,
    figures: &mut Figures,
) -> Result<()> {
    for function in functions {
        let (workload, system) = (&function.workload.name, function.system.name());
        let made = rig.systems.template(function).context("a function has no template")?;
        let samples = rig.runtime.block_on(samples(function, made.clone(), count));
        let samples = samples.with_context(|| function.to_string())?;
        for (index, &(metric, _)) in samples.first().into_iter().flatten().enumerate() {
            let median = percentile(samples.iter().map(|sample| sample[index].1), 50);
            figures.add(workload, system, metric, median);
        }
        if function.system.start() == "cold" {
            for (metric, value) in made.erase().figures() {
                figures.add(workload, system, metric, value as f64);
            }
        }
    }
    Ok(())
}

/// There are none of a system that does not run in our VMM.
async fn samples(function: &Function, made: Made, count: usize) -> Result<Vec<Sample>> {
    let (cases, mut samples) = ((0..count).map(|it| function.workload.case(it)), Vec::new());
    match made {
        Made::Ours(template) if function.system.start() != "cold" => {
            let (mut vm, last) = (template.clone_vm().await?, function.system == System::Rewind);
            invoke(&mut vm, &function.workload.lesson, last).await?;
            let mut counted = stats(vm.sandbox()).await?;
            for case in cases {
                if !last {
                    vm.ready(&mut Log::default()).await?;
                }
                let began = Instant::now();
                if last {
                    vm.rewind()?;
                }
                let took = invoke(&mut vm, case, last).await? - began;
                let before = std::mem::replace(&mut counted, stats(vm.sandbox()).await?);
                samples.push(sample(before, counted, took));
            }
        }
        Made::Ours(template) => {
            for case in cases {
                let began = cpu::at_rest().map(|_| Instant::now())?;
                let mut vm = template.clone().clone_vm().await?;
                let took = invoke(&mut vm, case, false).await? - began;
                samples.push(sample(Stats::default(), stats(vm.sandbox()).await?, took));
            }
        }
        Made::Baseline(baseline) => {
            for case in cases {
                let began = cpu::at_rest().map(|_| Instant::now())?;
                let mut vm = baseline.restore().await?;
                let took = invoke(&mut vm, case, false).await? - began;
                samples.push(sample(Stats::default(), stats(&vm.sandbox).await?, took));
            }
        }
        Made::Firecracker(_) | Made::Other(_) => {}
    }
    Ok(samples)
}

/// Returns when the reply came.
async fn invoke(vm: &mut impl Instance, case: &Case, last: bool) -> Result<Instant> {
    let invocation = Invocation { last, ..invocation(&case.event) };
    let reply = timeout(PATIENCE, vm.invoke(&invocation, &mut Log::default())).await??;
    let replied = Instant::now();
    case.check(&reply.body).and(Ok(replied))
}

async fn stats(sandbox: &Sandbox) -> Result<Stats> {
    let stats = sandbox.ask(Request::Stats, |report| match report {
        Report::Stats(stats) => Some(stats),
        _ => None,
    });
    Ok(stats.await?)
}

fn sample(before: Stats, after: Stats, took: Duration) -> Sample {
    let change = |count: fn(&Stats) -> u64| count(&after).saturating_sub(count(&before)) as f64;
    vec![
        ("host_faults", change(|stats| stats.host_faults)),
        ("guest_faults", change(|stats| stats.guest_faults)),
        ("exits", change(|stats| stats.exits)),
        ("vmm_exits", change(|stats| stats.vmm_exits)),
        ("backend_us", micros(took)),
        ("attach_us", change(|stats| stats.attach_us)),
        ("prepopulate_us", change(|stats| stats.prepopulate_us)),
        ("guest_us", change(|stats| stats.guest_us)),
        ("rewind_us", change(|stats| stats.rewind_us)),
        ("rewound_pages", change(|stats| stats.rewound_pages)),
        ("translation_drops", change(|stats| stats.translation_drops)),
    ]
}
