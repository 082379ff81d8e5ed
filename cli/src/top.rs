//! `quickmatch top`.

use std::collections::HashMap;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::Method;

use crate::client::Client;
use crate::data_dir::DataDir;
use crate::{table, terminal};

const COLUMNS: [&str; 11] = [
    "function",
    "calls/s",
    "cold/s",
    "errors/s",
    "throttles/s",
    "mean_ms",
    "p99_ms",
    "busy",
    "idle",
    "queued",
    "calls",
];

/// Homes the cursor, and clears the screen.
const CLEAR: &str = "\x1b[H\x1b[J";

#[derive(clap::Args)]
pub struct Options {
    /// The time between two updates
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    interval: Duration,
    /// Stop after this many [default: never on a terminal, and otherwise 1]
    #[arg(short = 'n', long, value_name = "N")]
    count: Option<u64>,
}

#[derive(Deserialize)]
struct Sample {
    functions: Vec<Figures>,
    bounds_us: Vec<u64>,
}

#[derive(Default, Deserialize)]
struct Figures {
    name: String,
    busy: u64,
    idle: u64,
    queued: u64,
    cold: u64,
    errors: u64,
    throttles: u64,
    latency_us: u64,
    latencies: Vec<u64>,
}

pub fn run(
    Options { interval, count }: Options,
    data_dir: &DataDir,
    json: bool,
) -> Result<ExitCode> {
    let (client, is_live) = (Client::find(data_dir)?, io::stdout().is_terminal());
    let sample = || {
        let sample: Sample =
            serde_json::from_value(client.call(Method::GET, "/v1/functions", "", None)?)?;
        anyhow::Ok((sample, Instant::now()))
    };
    let (mut before, mut then) = sample()?;
    for _ in 0..count.unwrap_or(if is_live { u64::MAX } else { 1 }) {
        std::thread::sleep(interval);
        let (after, now) = sample()?;
        let mut rows = after.since(&before, now - then);
        if is_live && !json {
            let height = rustix::termios::tcgetwinsize(io::stdout()).ok().map(|size| size.ws_row);
            rows.truncate(height.filter(|&it| it > 2).map_or(usize::MAX, |it| usize::from(it) - 2));
            write!(io::stdout(), "{CLEAR}")?;
        }
        terminal::print_reply(&json!({"functions": rows}), json, |it| {
            table::rows(&it["functions"], &COLUMNS)
        })?;
        (before, then) = (after, now);
    }
    Ok(ExitCode::SUCCESS)
}

impl Sample {
    /// A row for each function, the busiest first. `p99_ms` is the top of its bucket.
    fn since(&self, before: &Self, elapsed: Duration) -> Vec<Value> {
        let (before, new) = (
            HashMap::<_, _>::from_iter(before.functions.iter().map(|it| (&it.name, it))),
            Figures::default(),
        );
        let tenths = |value: f64| (value * 10.0).round() / 10.0;
        let row = |now: &Figures| {
            let was = before.get(&now.name).copied().unwrap_or(&new);
            let earlier = was.latencies.iter().chain(std::iter::repeat(&0));
            let buckets = Vec::from_iter(
                now.latencies.iter().zip(earlier).map(|(now, was)| now.saturating_sub(*was)),
            );
            let (calls, mut within) = (buckets.iter().sum::<u64>(), 0);
            let p99 = buckets.iter().zip(&self.bounds_us).find(|(count, _)| {
                within += **count;
                calls > 0 && within as f64 >= calls as f64 * 0.99
            });
            let rate =
                |now: u64, was| tenths(now.saturating_sub(was) as f64 / elapsed.as_secs_f64());
            let spent_ms = now.latency_us.saturating_sub(was.latency_us) as f64 / 1e3;
            let row = json!({
                "function": now.name,
                "calls/s": rate(calls, 0),
                "cold/s": rate(now.cold, was.cold),
                "errors/s": rate(now.errors, was.errors),
                "throttles/s": rate(now.throttles, was.throttles),
                "mean_ms": (calls > 0).then(|| tenths(spent_ms / calls as f64)),
                "p99_ms": p99.map(|(_, bound)| *bound as f64 / 1e3),
                "busy": now.busy,
                "idle": now.idle,
                "queued": now.queued,
                "calls": now.latencies.iter().sum::<u64>(),
            });
            (std::cmp::Reverse((calls, now.busy)), row)
        };
        let mut rows = Vec::from_iter(self.functions.iter().map(row));
        rows.sort_by_key(|(rank, _)| *rank);
        rows.into_iter().map(|(_, row)| row).collect()
    }
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|it| (0.1..=3600.0).contains(it));
    seconds.map(Duration::from_secs_f64).ok_or("expected 0.1 to 3600")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_row_is_of_what_happened_between_two_samples() {
        let sample = |latencies: [u64; 2], latency_us| {
            let busy = Figures {
                name: "b".into(),
                latencies: latencies.into(),
                latency_us,
                ..Figures::default()
            };
            Sample {
                functions: vec![Figures { name: "a".into(), ..Figures::default() }, busy],
                bounds_us: vec![500, 9000],
            }
        };
        let rows =
            sample([98, 52], 600_000).since(&sample([0, 50], 500_000), Duration::from_secs(2));
        let figures =
            ["function", "calls/s", "mean_ms", "p99_ms", "calls"].map(|key| rows[0][key].clone());
        assert_eq!(json!(figures), json!(["b", 50.0, 1.0, 9.0, 150]));
        assert_eq!(rows[1]["p99_ms"], Value::Null);
    }
}
