//! The `scale` benchmark: what each function costs a server that has a hundred, and one that has a
//! thousand. Every function has a template of its own.

use std::fs;
use std::io::{Cursor, Write};
use std::process::Command;
use std::time::Instant;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;
use tempfile::TempDir;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use crate::bench::Bench;
use crate::cpu;
use crate::figures::{Bound, Figures, micros};
use crate::host::output;
use crate::options::Options;
use crate::pair::Pair;
use crate::workload::Case;

const WORKLOAD: &str = "echo";
const SYSTEMS: [&str; 2] = ["few", "many"];
const TIMES: [&str; 4] = ["deploy_us", "restart_us_each", "first_call_us", "cold_us"];

/// The last this many deploys are timed, and this many starts in each turn.
const SAMPLE: usize = 10;

/// Above this, a ratio of two medians is more than noise.
const SAME: f64 = 1.1;

/// A server, and its samples of each of `TIMES`.
struct Fleet {
    server: Pair,
    functions: usize,
    samples: [Vec<f64>; 4],
}

pub fn run(options: &Options) -> Result<Figures> {
    let (bench, zip) = (Bench::new(options)?, BASE64_STANDARD.encode(build()?));
    let mut fleets = Vec::new();
    let few = options.scale(SAMPLE, 100);
    for functions in [few, 10 * few] {
        eprintln!("Deploying {functions} functions.");
        let mut fleet =
            Fleet { server: Pair::start(&bench)?, functions: 0, samples: Default::default() };
        (SAMPLE..functions).try_for_each(|_| fleet.grow(&zip).map(drop))?;
        fleets.push(fleet);
    }
    // In turns, so that both find the disk in the same state.
    for _ in 0..SAMPLE {
        for fleet in &mut fleets {
            let took = fleet.grow(&zip)?;
            fleet.samples[0].push(took);
        }
    }
    let mut draw = fastrand::Rng::with_seed(options.seed);
    for _ in 0..options.rounds(3, 21) {
        // Each is called as often in both, or the host would have cached more of the few's files.
        let chosen = draw.choose_multiple(0..few, SAMPLE);
        let turn = |fleet: Fleet| {
            let names = Vec::from_iter(chosen.iter().map(|it| name(it * fleet.functions / few)));
            fleet.turn(&bench, names)
        };
        fleets = fleets.into_iter().map(turn).collect::<Result<_>>()?;
    }
    let mut figures = Figures::default();
    for (system, fleet) in SYSTEMS.into_iter().zip(fleets) {
        figures.add(WORKLOAD, system, "functions", fleet.functions as f64);
        for (metric, samples) in TIMES.into_iter().zip(fleet.samples) {
            figures.add_median(WORKLOAD, system, metric, &samples);
        }
    }
    Ok(figures)
}

impl Fleet {
    /// Deploys one more function, and says how many microseconds that took.
    fn grow(&mut self, zip: &str) -> Result<f64> {
        let function =
            json!({"Runtime": "provided.al2023", "Handler": "echo", "Code": {"ZipFile": zip}});
        let (route, began) =
            (format!("PUT /v1/functions/{}", name(self.functions)), Instant::now());
        self.server.client.ask(&route, function)?;
        self.functions += 1;
        Ok(micros(began.elapsed()))
    }

    /// Restarts the server, and then starts some functions twice: from the disk, and from memory.
    fn turn(self, bench: &Bench, names: Vec<String>) -> Result<Self> {
        let Self { server, functions, mut samples } = self;
        let [_, restarts, first_calls, colds] = &mut samples;
        let (began, server) = (Instant::now(), server.restart(bench)?);
        // What it goes on to do with no request is part of the restart.
        cpu::at_rest()?;
        restarts.push(micros(began.elapsed()) / functions as f64);
        for name in names {
            let case = Case { event: b"{}".into(), reply: name.clone().into() };
            for samples in [&mut *first_calls, &mut *colds] {
                samples.push(server.client.invoke_named(&name, &case)?.of_kind("cold")?.micros());
                server.client.end_instances(&name)?;
                cpu::at_rest()?;
            }
        }
        Ok(Self { server, functions, samples })
    }
}

fn name(number: usize) -> String {
    format!("echo-{number}")
}

/// The function's zip.
fn build() -> Result<Vec<u8>> {
    let folder = TempDir::new()?;
    fs::write(folder.path().join("echo.c"), include_str!("scale/echo.c"))?;
    output(Command::new("cc").args(["-O2", "-o", "bootstrap", "echo.c"]).current_dir(&folder))?;
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file("bootstrap", SimpleFileOptions::default().unix_permissions(0o755))?;
    zip.write_all(&fs::read(folder.path().join("bootstrap"))?)?;
    Ok(zip.finish()?.into_inner())
}

pub fn table(figures: &Figures) -> String {
    let [few, many] = SYSTEMS;
    let verdict = |metric| {
        let ratio = figures.over_best(WORKLOAD, many, &[few], metric);
        Bound::AtMost(SAME).judge(&format!("{metric}: {many} / {few}"), ratio)
    };
    figures.table(&[&["functions"], &TIMES[..]].concat()) + &TIMES.map(verdict).concat()
}
