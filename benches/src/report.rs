//! One HTML page, which needs no other file, from the records in a folder.

mod charts;

use std::fmt::Write;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::charts::{Bar, Line};
use crate::figures::Figures;
use crate::options::Benchmark;
use crate::record::{Host, Record};
use crate::{density, memory, parts};

const HEAD: &str = "<!doctype html><meta charset=utf-8><title>Quickmatch benchmarks</title><style>\
    body { font: 16px/1.5 sans-serif; max-width: 64em; margin: 2em auto; padding: 0 1em; color: #222 }\
    pre { font-size: 13px; overflow-x: auto } small { color: #666 } svg { max-width: 100%; height: auto }\
    </style><h1>Quickmatch benchmarks</h1>";

const MIB: f64 = (1 << 20) as f64;

/// Writes `report.html`, and `start.svg` with its first chart.
pub fn write(folder: &Path) -> Result<()> {
    let mut page = String::from(HEAD);
    for &benchmark in Benchmark::value_variants() {
        let Some((_, table)) = benchmark.steps() else { continue };
        let Some(record) = Record::load(folder, benchmark)? else { continue };
        let about =
            benchmark.to_possible_value().and_then(|it| it.get_help().map(ToString::to_string));
        write!(
            page,
            "<h2>{}</h2><p><small>{}</small></p>",
            about.unwrap_or_default(),
            escape(&origin(&record))
        )?;
        let table = table(&record.figures);
        let (verdicts, rest): (Vec<_>, Vec<_>) = table.lines().partition(|line| {
            line.contains(": at ") || line.ends_with("no target") || line.ends_with("not measured")
        });
        write!(page, "<pre>{}</pre>", escape(&verdicts.join("\n")))?;
        page += &pictures(benchmark, &record.figures)?;
        write!(
            page,
            "<details><summary>Figures</summary><pre>{}</pre></details>",
            escape(&rest.join("\n"))
        )?;
        if benchmark == Benchmark::Start {
            fs::write(folder.join("start.svg"), overheads(&record.figures)?)?;
        }
    }
    ensure!(page != HEAD, "{} has no samples; run a benchmark first", folder.display());
    let path = folder.join("report.html");
    fs::write(&path, page)?;
    println!("{}", path.display());
    Ok(())
}

fn origin(record: &Record) -> String {
    let Record { arguments, seed, date, host, .. } = record;
    let Host { quickmatch, cpu, cores, memory_bytes, kernel, kvm, is_virtual, .. } = host;
    format!(
        "quickmatch-bench {}, version {quickmatch}, seed {seed}, {date}. {cpu}, {cores} cores, {} GiB, \
         Linux {kernel} with {}{}.",
        arguments.join(" "),
        memory_bytes >> 30,
        kvm.join(", "),
        if *is_virtual { ", in a VM or under emulation" } else { "" },
    )
}

fn pictures(benchmark: Benchmark, figures: &Figures) -> Result<String> {
    let distributions = || {
        figures
            .workloads()
            .into_iter()
            .map(|it| distribution(figures, it))
            .collect::<Result<String>>()
    };
    Ok(match benchmark {
        Benchmark::Start => [overheads(figures)?, breakdown(figures)?, distributions()?].concat(),
        Benchmark::Parts => contributions(figures)?,
        Benchmark::Burst | Benchmark::Rate => distributions()?,
        Benchmark::Memory => over_time(figures, memory::WORKLOAD)?,
        Benchmark::Density => over_time(figures, crate::workload::HELLO)? + &each_start(figures)?,
        _ => String::new(),
    })
}

/// A bar for each of `systems` in each workload, of the parts that `split` gives.
fn bars<'a>(
    figures: &'a Figures,
    systems: &[&'a str],
    split: impl Fn(&dyn Fn(&str) -> Option<f64>, &'a str) -> Option<Vec<(&'a str, f64)>>,
) -> Vec<Bar<'a>> {
    let bar = |group, &label| {
        let parts = split(&|metric| Some(figures.get(group, label, metric)? / 1e3), label)?;
        Some(Bar { group, label, parts })
    };
    let of = |workload| Vec::from_iter(systems.iter().filter_map(|system| bar(workload, system)));
    figures.workloads().into_iter().flat_map(of).collect()
}

fn overheads(figures: &Figures) -> Result<String> {
    let systems = ["cold", "faasnap", "reap", "lazy", "firecracker"];
    let mut bars = bars(figures, &systems, |ms, system| Some(vec![(system, ms("overhead_us")?)]));
    // The chart also stands alone.
    bars.iter_mut().filter(|bar| bar.label == "cold").for_each(|bar| bar.label = "quickmatch");
    charts::columns("What a cold start adds to a warm call (ms)", &bars)
}

fn breakdown(figures: &Figures) -> Result<String> {
    let bars = bars(figures, &["cold", "faasnap", "reap", "lazy", "warm"], |ms, _| {
        let steps = [
            ("attach", ms("attach_us")?),
            ("prepopulate", ms("prepopulate_us")?),
            ("guest, with its faults", ms("guest_us")?),
        ];
        let rest = ms("backend_us")? - steps.iter().map(|(_, time)| time).sum::<f64>();
        Some([("process and hand-over", rest.max(0.0))].into_iter().chain(steps).collect())
    });
    charts::bars("Each start without the front end (ms; each function has its own scale)", &bars)
}

fn contributions(figures: &Figures) -> Result<String> {
    let mean = |label| {
        Some(Bar {
            group: "",
            label,
            parts: vec![(label, parts::mean_overhead(figures, label)? / 1e3)],
        })
    };
    let size = |label| {
        let mib = figures.get(parts::TEMPLATES, label, "host_bytes")? / MIB;
        Some(Bar { group: "", label, parts: vec![(label, mib)] })
    };
    let times = Vec::from_iter(parts::SYSTEMS.iter().filter_map(|system| mean(system.name())));
    let sizes = Vec::from_iter(["no-deduplication", "quickmatch"].into_iter().filter_map(size));
    Ok(charts::bars("Start overhead, as the mean of all functions (ms)", &times)?
        + &charts::bars("RAM and code of all templates (MiB)", &sizes)?)
}

fn distribution(figures: &Figures, workload: &str) -> Result<String> {
    let line = |label| {
        let mut times = figures.samples(workload, label, "latency_us")?.to_vec();
        times.sort_by(f64::total_cmp);
        let rank = |(rank, time): (usize, &f64)| {
            (time / 1e3, 100.0 * (rank + 1) as f64 / times.len() as f64)
        };
        let points =
            times.iter().enumerate().rev().step_by(times.len().div_ceil(300).max(1)).map(rank);
        Some(Line { label, points: points.collect() })
    };
    let lines = Vec::from_iter(figures.systems(workload, &["p50_us"]).into_iter().filter_map(line));
    charts::lines(workload, ["ms", "% of calls within"], &lines, true)
}

fn over_time(figures: &Figures, workload: &str) -> Result<String> {
    let line = |label| {
        let [times, bytes] =
            ["time_ms", "host_bytes"].map(|it| figures.samples(workload, label, it));
        Some(Line {
            label,
            points: times?.iter().zip(bytes?).map(|(ms, it)| (ms / 1e3, it / MIB)).collect(),
        })
    };
    let lines =
        Vec::from_iter(figures.systems(workload, &["peak_bytes"]).into_iter().filter_map(line));
    charts::lines("The host's memory as instances start and rest", ["s", "MiB"], &lines, false)
}

fn each_start(figures: &Figures) -> Result<String> {
    let times =
        figures.samples(crate::workload::HELLO, density::SYSTEM, "latency_us").unwrap_or_default();
    let points = (1..).zip(times).map(|(count, time)| (f64::from(count), time / 1e3)).collect();
    charts::lines(
        "Each cold start",
        ["live instances", "ms"],
        &[Line { label: density::SYSTEM, points }],
        false,
    )
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_functions_name_stays_text_in_every_chart() {
        let (mut figures, name) = (Figures::default(), "<script>&");
        figures.add_latencies(name, "cold", &[900.0, 1100.0]);
        for metric in ["overhead_us", "backend_us", "attach_us", "prepopulate_us", "guest_us"] {
            figures.add(name, "cold", metric, 500.0);
        }
        let page = pictures(Benchmark::Start, &figures).unwrap();
        assert_eq!(
            (page.matches("&lt;script&gt;&amp;").count(), page.matches("<script").count()),
            (3, 0)
        );
    }
}
