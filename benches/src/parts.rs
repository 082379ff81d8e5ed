//! The `parts` benchmark: ours with one technique left out at a time.

use std::collections::HashMap;

use anyhow::{Context, Result};
use quickmatch_mmtemplate::PAGE_SIZE;

use crate::bench::Bench;
use crate::cpu;
use crate::figures::{FOR_A_P99, Figures};
use crate::options::Options;
use crate::rig::Rig;
use crate::start::{self, timing};
use crate::systems::System;
use crate::workload::TEN;

/// The workload that stands for all templates together.
pub const TEMPLATES: &str = "templates";

/// From the most left out to the least.
pub const SYSTEMS: [System; 4] =
    [System::Unprepopulated, System::Unpooled, System::Cold, System::Rewind];

pub fn run(options: &Options) -> Result<Figures> {
    let (bench, mut figures) = (Bench::new(options)?, Figures::default());
    let (workloads, rig) = (bench.workloads(&TEN)?, Rig::start(&bench, |_| {})?);
    let (mut apart, mut runtimes) = (0, HashMap::new());
    for workload in &workloads {
        let made = rig.systems.template(&rig.deploy(workload, System::Cold)?);
        cpu::at_rest()?;
        let own = HashMap::<_, _>::from_iter(made.into_iter().flat_map(|it| it.erase().figures()));
        let pages = |metric| own.get(metric).copied().unwrap_or(0);
        let nonzero = own.get("nonzero_pages").context("a template was evicted")?;
        apart += (nonzero + pages("code_pages") - pages("cold_code_pages")) * PAGE_SIZE as u64;
        runtimes.insert(workload.runtime, pages("runtime_pages") * PAGE_SIZE as u64);
    }
    // Any platform would keep each runtime once.
    let pooled = rig.systems.pooled_bytes() - runtimes.values().sum::<u64>();
    figures.add(TEMPLATES, "no-deduplication", "host_bytes", apart as f64);
    figures.add(TEMPLATES, "quickmatch", "host_bytes", pooled as f64);

    for workload in &workloads {
        let systems = SYSTEMS.into_iter().chain([System::Warm]);
        let functions = systems.map(|it| rig.deploy(workload, it)).collect::<Result<Vec<_>>>()?;
        timing::measure(&rig, options, &functions, options.rounds(3, FOR_A_P99 / 4), &mut figures)?;
    }
    Ok(figures)
}

/// The arithmetic mean, since noise can take a rewind's overhead below zero.
pub fn mean_overhead(figures: &Figures, system: &str) -> Option<f64> {
    let functions = start::functions(figures);
    let each = functions.iter().map(|it| figures.get(it, system, "overhead_us"));
    each.sum::<Option<f64>>()
        .filter(|_| !functions.is_empty())
        .map(|sum| sum / functions.len() as f64)
}

pub fn table(figures: &Figures) -> String {
    let means = SYSTEMS.map(|system| {
        let mean =
            mean_overhead(figures, system.name()).map_or("-".into(), |it| format!("{it:.0}"));
        format!("{:<44}{mean:>8}\n", format!("mean overhead_us: {}", system.name()))
    });
    figures.table(&["p50_us", "overhead_us", "cpu_us"])
        + &figures.table(&["host_bytes"])
        + &means.concat()
}
