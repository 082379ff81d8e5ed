//! Results, and the samples behind them.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

/// The fewest samples of which a p99 is given.
pub const FOR_A_P99: usize = 200;

#[derive(Debug, Serialize, Deserialize)]
struct Entry<T> {
    workload: String,
    system: String,
    metric: String,
    value: T,
}

/// What a benchmark measured.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    figures: Vec<Entry<f64>>,
    samples: Vec<Entry<Vec<f64>>>,
}

impl<T> Entry<T> {
    fn new(workload: &str, system: &str, metric: &str, value: T) -> Self {
        Self { workload: workload.into(), system: system.into(), metric: metric.into(), value }
    }

    fn find<'a>(all: &'a [Self], key: [&str; 3]) -> Option<&'a T> {
        all.iter().find(|it| [&it.workload, &it.system, &it.metric] == key).map(|it| &it.value)
    }
}

impl Figures {
    /// Records a figure, to one decimal place, or to three if it is below ten.
    pub fn add(&mut self, workload: &str, system: &str, metric: &str, value: f64) {
        self.figures.push(Entry::new(workload, system, metric, rounded(value)));
    }

    /// Keeps samples, in the order in which they were taken.
    pub fn keep(&mut self, workload: &str, system: &str, metric: &str, samples: &[f64]) {
        let samples = samples.iter().copied().map(rounded).collect();
        self.samples.push(Entry::new(workload, system, metric, samples));
    }

    /// Keeps samples, with their median.
    pub fn add_median(&mut self, workload: &str, system: &str, metric: &str, samples: &[f64]) {
        self.add(workload, system, metric, percentile(samples.iter().copied(), 50));
        self.keep(workload, system, metric, samples);
    }

    /// Keeps latencies, with their median and, if there are enough, their p99.
    pub fn add_latencies(&mut self, workload: &str, system: &str, micros: &[f64]) {
        self.add(workload, system, "p50_us", percentile(micros.iter().copied(), 50));
        if micros.len() >= FOR_A_P99 {
            self.add(workload, system, "p99_us", percentile(micros.iter().copied(), 99));
        }
        self.keep(workload, system, "latency_us", micros);
    }

    pub fn get(&self, workload: &str, system: &str, metric: &str) -> Option<f64> {
        Entry::find(&self.figures, [workload, system, metric]).copied()
    }

    pub fn samples(&self, workload: &str, system: &str, metric: &str) -> Option<&[f64]> {
        Entry::find(&self.samples, [workload, system, metric]).map(Vec::as_slice)
    }

    /// One system's figure over the lowest of some others'.
    pub fn over_best(&self, workload: &str, a: &str, b: &[&str], metric: &str) -> Option<f64> {
        let best = b.iter().filter_map(|it| self.get(workload, it, metric)).reduce(f64::min)?;
        Some(self.get(workload, a, metric)? / best)
    }

    pub fn workloads(&self) -> Vec<&str> {
        distinct(self.figures.iter().map(|figure| figure.workload.as_str()))
    }

    /// Those that have any of `metrics` for a workload.
    pub fn systems(&self, workload: &str, metrics: &[&str]) -> Vec<&str> {
        let wanted = |it: &&Entry<_>| it.workload == workload && metrics.contains(&&*it.metric);
        distinct(self.figures.iter().filter(wanted).map(|figure| figure.system.as_str()))
    }

    pub fn json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(&self.figures)
    }

    /// For each workload, a column for each of `metrics` and a row for each system that has any.
    pub fn table(&self, metrics: &[&str]) -> String {
        let mut text = String::new();
        for workload in self.workloads() {
            let systems = self.systems(workload, metrics);
            if systems.is_empty() {
                continue;
            }
            let mut row = |label: &str, cell: &dyn Fn(&str) -> String| {
                let padded = |it: &&str| format!("{:>1$}", cell(it), it.len().max(10) + 2);
                let _ =
                    writeln!(text, "{label:<18}{}", String::from_iter(metrics.iter().map(padded)));
            };
            row(workload, &str::to_owned);
            for system in systems {
                let figure = |metric: &str| self.get(workload, system, metric);
                row(system, &|metric| {
                    figure(metric).map_or("-".into(), |it: f64| {
                        format!("{it:.*}", if it < 10.0 && it.fract() != 0.0 { 2 } else { 0 })
                    })
                });
            }
            text.push('\n');
        }
        text
    }
}

/// A target.
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

impl Bound {
    /// A line that says whether `value` meets it.
    pub fn judge(self, name: &str, value: Option<f64>) -> String {
        let Some(value) = value else { return format!("{name:<44}{:>8}   not measured\n", "-") };
        let (met, target) = match self {
            Self::AtLeast(bound) => (value >= bound, format!("at least {bound}")),
            Self::AtMost(bound) => (value <= bound, format!("at most {bound}")),
        };
        format!("{name:<44}{value:>8.2}   {}: {target}\n", if met { "met" } else { "MISSED" })
    }
}

/// A line like a [`Bound`]'s, for a ratio that has no target.
pub fn remark(name: &str, value: Option<f64>) -> String {
    value.map(|value| format!("{name:<44}{value:>8.2}   no target\n")).unwrap_or_default()
}

/// The least of `samples` that `percent` of them do not exceed. There must be some.
pub fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() * percent).div_ceil(100) - 1]
}

/// `None` if there are no values, or one is missing or not above zero.
pub fn geometric_mean(values: impl IntoIterator<Item = Option<f64>>) -> Option<f64> {
    let logs = values.into_iter().map(|value| Some(value.filter(|&it| it > 0.0)?.ln()));
    let logs = logs.collect::<Option<Vec<_>>>().filter(|logs| !logs.is_empty())?;
    Some((logs.iter().sum::<f64>() / logs.len() as f64).exp())
}

pub fn micros(time: std::time::Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

fn rounded(value: f64) -> f64 {
    let scale = if value.abs() < 10.0 { 1000.0 } else { 10.0 };
    (value * scale).round() / scale
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|&name| seen.insert(name)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_percentile_is_the_sample_of_that_rank() {
        let samples = || (1..=200).rev().map(f64::from);
        assert_eq!([50, 99].map(|percent| percentile(samples(), percent)), [100.0, 198.0]);
    }

    #[test]
    fn a_table_marks_what_was_not_measured_such_as_the_p99_of_few_samples() {
        let mut figures = Figures::default();
        figures.add_latencies("hello", "native", &[99.64; FOR_A_P99 - 1]);
        let table = figures.table(&["p50_us", "p99_us"]);
        assert!(table.split_whitespace().eq(["hello", "p50_us", "p99_us", "native", "100", "-"]));
    }

    #[test]
    fn a_geometric_mean_leaves_nothing_out() {
        assert_eq!(geometric_mean([Some(2.0), Some(8.0)]).map(f64::round), Some(4.0));
        for spoiler in [None, Some(0.0), Some(-1.0)] {
            assert_eq!(geometric_mean([Some(2.0), spoiler]), None);
        }
    }
}
