//! Results, as a list that prints as JSON or as tables.

use std::fmt::Write;

use serde::Serialize;

#[derive(Debug, Serialize)]
struct Figure {
    workload: &'static str,
    system: &'static str,
    metric: &'static str,
    value: f64,
}

/// What was measured of one workload.
#[derive(Debug)]
pub struct Figures {
    workload: &'static str,
    list: Vec<Figure>,
}

impl Figures {
    pub fn new(workload: &'static str) -> Self {
        Self { workload, list: Vec::new() }
    }

    /// Records a figure, to one decimal place.
    pub fn add(&mut self, system: &'static str, metric: &'static str, value: f64) {
        let value = (value * 10.0).round() / 10.0;
        self.list.push(Figure { workload: self.workload, system, metric, value });
    }

    pub fn get(&self, system: &str, metric: &str) -> Option<f64> {
        let found = self.list.iter().find(|it| it.system == system && it.metric == metric);
        found.map(|figure| figure.value)
    }

    pub fn json(&self) -> serde_json::Result<String> {
        serde_json::to_string_pretty(&self.list)
    }

    /// A column for each of `metrics`, and a row for each system that has any of them.
    pub fn table(&self, metrics: &[&str]) -> String {
        let mut systems = Vec::new();
        for figure in self.list.iter().filter(|figure| metrics.contains(&figure.metric)) {
            if !systems.contains(&figure.system) {
                systems.push(figure.system);
            }
        }
        let mut text = String::new();
        let mut row = |label: &str, cell: &dyn Fn(&str) -> String| {
            let padded = |metric: &&str| format!("{:>1$}", cell(metric), metric.len().max(8) + 2);
            let _ = writeln!(text, "{label:<12}{}", String::from_iter(metrics.iter().map(padded)));
        };
        row(self.workload, &str::to_owned);
        for system in systems {
            row(system, &|metric| {
                self.get(system, metric).map_or("-".into(), |v| format!("{v:.0}"))
            });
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
    pub fn judge(self, value: f64) -> String {
        let (met, target) = match self {
            Self::AtLeast(bound) => (value >= bound, format!("at least {bound}")),
            Self::AtMost(bound) => (value <= bound, format!("at most {bound}")),
        };
        format!("{}: {target}", if met { "met" } else { "MISSED" })
    }
}

/// The least of `samples` that `percent` of them do not exceed. There must be some.
pub fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut samples = Vec::from_iter(samples);
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() * percent).div_ceil(100) - 1]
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
    fn a_table_marks_what_was_not_measured() {
        let mut figures = Figures::new("hello");
        figures.add("native", "p50_us", 99.64);
        let rows = ["hello           p50_us     exits", "native             100         -"];
        assert!(figures.table(&["p50_us", "exits"]).lines().eq(rows));
    }
}
