//! The `start` benchmark: from the client's send to the last byte of a checked reply.

mod counts;
pub mod timing;

use std::sync::Arc;

use anyhow::{Context, Result};
use quickmatch_mmtemplate::Stored;

use crate::bench::Bench;
use crate::figures::{Bound, FOR_A_P99, Figures, geometric_mean};
use crate::options::Options;
use crate::rig::{Function, Rig};
use crate::systems::{Made, System};
use crate::workload::{HELLO, TEN, Workload};

/// Those whose overhead is compared with ours.
pub const PAPERS: [&str; 2] = ["reap", "faasnap"];

/// The columns of each table.
#[rustfmt::skip]
const TABLES: [&[&str]; 3] = [
    &["p50_us", "p99_us", "cpu_us", "overhead_us", "host_faults", "guest_faults", "exits", "stray_starts"],
    &["backend_us", "attach_us", "prepopulate_us", "guest_us", "rewind_us", "rewound_pages", "translation_drops"],
    &["mappings", "nonzero_pages", "unique_pages", "hot_read_pages", "hot_written_pages", "prefetched_pages", "late_faults"],
];

pub fn run(options: &Options) -> Result<Figures> {
    use System::{Cold, FaaSnap, Lazy, Native, Reap, Rewind, Warm};

    let (bench, mut figures) = (Bench::new(options)?, Figures::default());
    let workloads = bench.workloads(&[&[HELLO][..], &TEN].concat())?;
    let mut systems = bench.with_firecracker(&[Cold, Rewind, Warm, Native, Lazy, Reap, FaaSnap]);
    // An instance that is kept would hold its template's pages in memory, and so would a template.
    systems.retain(|&system| match system {
        Rewind => !options.cold_cache && options.tier.is_none(),
        Warm => !options.cold_cache,
        _ => true,
    });
    let is_plain = systems.contains(&Rewind);

    let rig = Rig::start(&bench, |_| {})?;
    // It comes first, so that `hello` pays for all the mappings that sharing takes.
    let neighbour = (is_plain && workloads[0].name == HELLO)
        .then(|| rig.deploy(&Workload::usual(&bench, "neighbour")?, Cold));
    let mut neighbour = neighbour.transpose()?;
    for workload in &workloads {
        let functions = deploy(&rig, options, workload, &systems)?;
        let rounds = match &*workload.name {
            HELLO => options.rounds(FOR_A_P99, 1000),
            _ => options.rounds(3, FOR_A_P99),
        };
        timing::measure(&rig, options, &functions, rounds, &mut figures)?;
        if is_plain {
            counts::measure(&rig, &functions, rounds.min(21), &mut figures)?;
        }
        if let Some(first) = neighbour.take() {
            sharing(&rig, [&first, &functions[0]], &mut figures)
                .context("a template was evicted")?;
        }
    }
    Ok(figures)
}

fn deploy(
    rig: &Rig,
    options: &Options,
    workload: &Arc<Workload>,
    systems: &[System],
) -> Result<Vec<Function>> {
    let deploy = |&system| {
        let function = rig.deploy(workload, system)?;
        if let Some(tier) = options.tier.as_ref().filter(|_| system == System::Cold) {
            rig.move_to(tier, &function)?;
        }
        Ok(function)
    };
    systems.iter().map(deploy).collect()
}

/// How much of the second function's memory is the very memory of the first.
fn sharing(rig: &Rig, functions: [&Function; 2], figures: &mut Figures) -> Option<()> {
    let [first, second] = functions.map(|function| match rig.systems.template(function)? {
        Made::Ours(template) => template.regions(),
        _ => None,
    });
    let percent = |ours: &Stored, theirs: &Stored| {
        100.0 * ours.bytes_in_common(theirs) as f64 / ours.nonzero_bytes() as f64
    };
    let ([ram, runtime, _], [first_ram, first_runtime, _]) = &second.zip(first)?;
    figures.add(HELLO, "cold", "runtime_shared_percent", percent(runtime, first_runtime));
    figures.add(HELLO, "cold", "ram_shared_percent", percent(ram, first_ram));
    Some(())
}

/// The workloads that the targets on overhead are about.
pub fn functions(figures: &Figures) -> Vec<&str> {
    let is_timed = |name: &&str| figures.get(name, "cold", "p50_us").is_some();
    figures.workloads().into_iter().filter(|&name| name != HELLO).filter(is_timed).collect()
}

/// The geometric mean of a system's overheads.
fn mean_overhead(figures: &Figures, system: &str) -> Option<f64> {
    geometric_mean(functions(figures).iter().map(|it| figures.get(it, system, "overhead_us")))
}

/// Each target, and whether it holds.
fn verdicts(figures: &Figures) -> String {
    use Bound::{AtLeast, AtMost};

    let ratio = |a, b| figures.over_best(HELLO, a, &[b], "p50_us");
    let shared = |metric| figures.get(HELLO, "cold", metric);
    let [reap, faasnap] = PAPERS.map(|it| mean_overhead(figures, it));
    let best = reap.zip(faasnap).map(|(reap, faasnap)| reap.min(faasnap));
    let each = functions(figures).into_iter();
    let worst =
        each.filter_map(|it| figures.over_best(it, "cold", &PAPERS, "p50_us")).reduce(f64::max);
    [
        AtLeast(3.0).judge("hello: lazy / cold", ratio("lazy", "cold")),
        AtLeast(5.0).judge("hello: firecracker / cold", ratio("firecracker", "cold")),
        AtLeast(15.0).judge("hello: lazy / rewind", ratio("lazy", "rewind")),
        AtMost(2.0).judge("hello: warm / native", ratio("warm", "native")),
        AtLeast(100.0).judge("hello: % of runtime image shared", shared("runtime_shared_percent")),
        AtLeast(33.4).judge("hello: % of non-zero RAM shared", shared("ram_shared_percent")),
        AtLeast(3.0).judge(
            "mean overhead: better paper's / ours",
            best.zip(mean_overhead(figures, "cold")).map(|(best, ours)| best / ours),
        ),
        AtMost(1.0).judge("worst function: ours / better paper's", worst),
    ]
    .concat()
}

pub fn table(figures: &Figures) -> String {
    TABLES.map(|metrics| figures.table(metrics)).concat() + &verdicts(figures)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_met_missed_or_not_measured() {
        let mut figures = Figures::default();
        for (system, p50) in [("cold", 10.0), ("lazy", 30.0), ("warm", 2.1), ("native", 1.0)] {
            figures.add(HELLO, system, "p50_us", p50);
        }
        for (workload, overheads) in [("a", [1.0, 4.0, 2.0]), ("b", [4.0, 16.0, 50.0])] {
            for (system, overhead) in ["cold", "reap", "faasnap"].into_iter().zip(overheads) {
                figures.add(workload, system, "overhead_us", overhead);
                figures.add(workload, system, "p50_us", overhead + 4.0);
            }
        }
        let table = table(&figures);
        let line = |name| table.lines().find(|line| line.contains(name)).unwrap();
        assert!(line("lazy / cold").ends_with("3.00   met: at least 3"));
        assert!(line("warm / native").ends_with("2.10   MISSED: at most 2"));
        assert!(line("firecracker / cold").ends_with("not measured"));
        assert!(line("mean overhead").ends_with("4.00   met: at least 3"));
        assert!(line("worst function").ends_with("0.83   met: at most 1"));
    }
}
