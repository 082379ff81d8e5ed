//! The two formats of the Azure Functions traces.
//!
//! That of 2019 has a row for each function, with its calls in each minute of a day. They are spread
//! over their minute at random. That of 2021 has a row for each call, with its end and its duration.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};
use fastrand::Rng;

use super::load::{Load, stretch};

/// Calls of any further ones are left out.
const MAX_FUNCTIONS: usize = 100;

const MAX_CALLS: usize = 1_000_000;

/// The first `minutes` of a trace, at `speed` times its own.
pub fn read(path: &Path, minutes: u32, speed: u32, random: &mut Rng) -> Result<Load> {
    parse(File::open(path)?, minutes, speed, random)
}

fn parse(text: impl Read, minutes: u32, speed: u32, random: &mut Rng) -> Result<Load> {
    let mut reader = ReaderBuilder::new().trim(Trim::All).from_reader(text);
    let header = reader.headers()?.clone();
    let column = |name: &str| header.iter().position(|it| it == name);
    let is_by_minute = column("1").is_some();
    let [Some(app), Some(function)] =
        if is_by_minute { ["HashApp", "HashFunction"] } else { ["app", "func"] }.map(column)
    else {
        bail!(
            "its first line, split at commas, has neither HashApp, HashFunction and 1, nor app and func"
        );
    };
    let [end, duration] = ["end_timestamp", "duration"].map(column);
    let counts = Vec::from_iter((1..=minutes).map_while(|minute| column(&minute.to_string())));

    let (mut numbers, mut calls, mut left_out) = (HashMap::new(), Vec::new(), 0);
    for row in reader.records() {
        let (row, mut times) = (row?, Vec::new());
        if is_by_minute {
            for (minute, &column) in (0..).zip(&counts) {
                let count = field::<usize>(&row, column)?.min(MAX_CALLS + 1 - times.len());
                times.extend((0..count).map(|_| 60.0 * (f64::from(minute) + random.f64())));
            }
        } else {
            let (end, duration) =
                end.zip(duration).context("it lacks end_timestamp or duration")?;
            let start = field::<f64>(&row, end)? - field::<f64>(&row, duration)?;
            ensure!(start.is_finite(), "line {} has no finite time", line(&row));
            times.extend(Some(start.max(0.0)).filter(|&start| start < 60.0 * f64::from(minutes)));
        }
        let (name, known) = ((row[app].to_owned(), row[function].to_owned()), numbers.len());
        ensure!(!name.1.is_empty(), "line {} names no function", line(&row));
        if !times.is_empty() && (known < MAX_FUNCTIONS || numbers.contains_key(&name)) {
            let number = *numbers.entry(name).or_insert(known);
            calls.extend(times.into_iter().map(|time| (time / f64::from(speed), number)));
            ensure!(
                calls.len() <= MAX_CALLS,
                "it has over {MAX_CALLS} calls; give fewer --minutes"
            );
        } else {
            left_out += times.len();
        }
    }
    if left_out > 0 {
        eprintln!(
            "{left_out} calls are left out: only the first {MAX_FUNCTIONS} functions are run."
        );
    }
    ensure!(!calls.is_empty(), "it has no call in its first {minutes} minutes");
    let stretches = vec![stretch(calls, random)];
    Ok(Load { name: "trace", functions: numbers.len(), memory_cap: None, stretches })
}

fn field<T: FromStr>(row: &StringRecord, column: usize) -> Result<T> {
    let wrong = || format!("line {} has {:?} where a number belongs", line(row), &row[column]);
    row[column].parse().ok().with_context(wrong)
}

fn line(row: &StringRecord) -> u64 {
    row.position().map_or(0, csv::Position::line)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second and the function of each call.
    fn calls(text: &str, minutes: u32, speed: u32) -> Result<Vec<(u64, usize)>> {
        let load = parse(text.as_bytes(), minutes, speed, &mut Rng::with_seed(1))?;
        Ok(load.stretches[0].iter().map(|it| (it.at.as_secs(), it.function)).collect())
    }

    #[test]
    fn counts_are_spread_over_their_minutes() {
        let text = "\u{feff}HashOwner,HashApp,HashFunction,Trigger,1,2,3\r\n\
                    o,a,idle,http,0,0,9\r\no,a,f,http,2,0,9\r\no,b,f,timer,0,1,9\r\n";
        assert_eq!(calls(text, 2, 60).unwrap(), [(0, 0), (0, 0), (1, 1)]);
    }

    #[test]
    fn a_call_begins_its_duration_before_its_end() {
        let text = "app,func,end_timestamp,duration\na,f,10.5,3\nb,f,4,5\na,f,99,1\na,f,70,20\n";
        assert_eq!(calls(text, 1, 1).unwrap(), [(0, 1), (7, 0), (50, 0)]);
    }

    #[test]
    fn what_is_not_a_trace_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "first line"),
            ("app,func\na,f\n", "lacks end_timestamp"),
            ("app,func,end_timestamp,duration\n", "no call"),
            ("app,func,end_timestamp,duration\na,f,NaN,1\n", "line 2 has no finite time"),
            ("HashApp,HashFunction,1\na,f,-1\n", "line 2 has \"-1\""),
            ("HashApp,HashFunction,1\na,f\n", "2 fields"),
            ("HashApp,HashFunction,1\na,f,1\nTotal,,1\n", "line 3 names no function"),
            ("HashApp,HashFunction,1,2\na,f,99999999999,7\n", "over 1000000 calls"),
        ] {
            let error = calls(text, 2, 1).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
