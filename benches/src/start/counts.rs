//! What our VMM counts and times in each invocation, as medians.
//!
//! Asking disturbs a VM, so this is a pass of its own, which calls the backends directly.
//! `backend_us` is thus the latency without the front end.

use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use quickmatch_api_server::backend::{Instance, Invocation, Log};
use quickmatch_api_server::microvm::Sandbox;
use quickmatch_protocol::{Report, Request, Stats};
use tokio::time::timeout;

use crate::cpu;
use crate::report::{Figures, percentile};
use crate::systems::{System, Templates};
use crate::workload::Greeting;

const SAMPLES: usize = 21;
const PATIENCE: Duration = Duration::from_secs(10);

/// The name and value of each measure of one invocation.
type Sample = Vec<(&'static str, f64)>;

pub async fn measure(templates: &Templates, figures: &mut Figures) -> Result<()> {
    let cold = templates.of(System::Cold.name())?;
    medians(System::Cold, figures, async |greeting| {
        cpu::at_rest()?;
        let began = Instant::now();
        let mut vm = cold.clone().clone_vm().await?;
        let took = invoke(&mut vm, greeting, false).await? - began;
        Ok(sample(Stats::default(), stats(vm.sandbox()).await?, took))
    })
    .await?;

    for (system, last) in [(System::Rewind, true), (System::Warm, false)] {
        let mut vm = templates.of(system.name())?.clone_vm().await?;
        invoke(&mut vm, &Greeting::for_learning(), last).await?;
        let mut counted = stats(vm.sandbox()).await?;
        medians(system, figures, async |greeting| {
            if !last {
                vm.ready(&mut Log::default()).await?;
            }
            let began = Instant::now();
            if last {
                vm.rewind()?;
            }
            let took = invoke(&mut vm, greeting, last).await? - began;
            let before = std::mem::replace(&mut counted, stats(vm.sandbox()).await?);
            Ok(sample(before, counted, took))
        })
        .await?;
    }

    let lazy = templates.lazy.as_ref().context("lazy has no template")?;
    medians(System::Lazy, figures, async |greeting| {
        cpu::at_rest()?;
        let began = Instant::now();
        let mut vm = lazy.restore().await?;
        let took = invoke(&mut vm, greeting, false).await? - began;
        Ok(sample(Stats::default(), stats(&vm.sandbox).await?, took))
    })
    .await
}

async fn medians(
    system: System,
    figures: &mut Figures,
    mut take: impl AsyncFnMut(&Greeting) -> Result<Sample>,
) -> Result<()> {
    let mut samples = Vec::new();
    for number in 0..SAMPLES {
        samples.push(take(&Greeting::numbered(number)).await.context(system.name())?);
    }
    for (index, &(metric, _)) in samples[0].iter().enumerate() {
        let median = percentile(samples.iter().map(|sample| sample[index].1), 50);
        figures.add(system.name(), metric, median);
    }
    Ok(())
}

/// Returns when the reply came.
async fn invoke(vm: &mut impl Instance, greeting: &Greeting, last: bool) -> Result<Instant> {
    let invocation = Invocation {
        request_id: "00000000-0000-4000-8000-000000000000",
        deadline_ms: (UNIX_EPOCH.elapsed()? + PATIENCE).as_millis() as u64,
        function_arn: "arn:aws:lambda:us-east-1:000000000000:function:hello",
        trace_id: "",
        client_context: "",
        last,
        payload: &greeting.event,
        sink: None,
    };
    let reply = timeout(PATIENCE, vm.invoke(&invocation, &mut Log::default())).await??;
    let replied = Instant::now();
    greeting.check(&reply.body)?;
    Ok(replied)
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
        ("backend_us", took.as_secs_f64() * 1e6),
        ("attach_us", change(|stats| stats.attach_us)),
        ("prepopulate_us", change(|stats| stats.prepopulate_us)),
        ("rewind_us", change(|stats| stats.rewind_us)),
        ("rewound_pages", change(|stats| stats.rewound_pages)),
        ("translation_drops", change(|stats| stats.translation_drops)),
    ]
}
