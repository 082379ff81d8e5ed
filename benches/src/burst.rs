//! The `burst` benchmark: latency under open-loop load.
//!
//! A load comes in stretches. Every system gets each stretch in turn, and starts it with no
//! instance, as it would after a lull longer than its keep-alive.

mod azure;
mod load;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fastrand::Rng;

use self::load::{Arrival, Load};
use crate::bench::Bench;
use crate::client::Client;
use crate::cpu;
use crate::figures::{Bound, Figures, geometric_mean, micros, percentile};
use crate::options::Options;
use crate::rig::{Function, Rig};
use crate::start::PAPERS;
use crate::systems::System;
use crate::workload::{TEN, Workload};

/// The most calls in flight. A further one waits, and its wait counts.
const MAX_CLIENTS: usize = 256;

/// Time for each client's thread to start.
const LEAD: Duration = Duration::from_millis(20);

/// A call, from when it was due.
struct Sample {
    function: usize,
    micros: f64,
    is_cold: bool,
}

pub fn run(options: &Options) -> Result<Figures> {
    let mut random = Rng::with_seed(options.seed);
    let trace = options.trace.as_ref().map(|path| {
        let load = azure::read(path, options.minutes, options.speed, &mut random);
        load.with_context(|| format!("cannot replay {}", path.display()))
    });
    let trace = trace.transpose()?;
    let (bench, mut figures) = (Bench::new(options)?, Figures::default());
    let workloads = bench.workloads(&TEN)?;
    let loads = match trace {
        Some(trace) => vec![trace],
        None => vec![
            load::bursts(workloads.len(), options.scale(20, 60), &mut random),
            load::days(workloads.len(), options.scale(1, 3), options.scale(8.0, 15.0), &mut random),
        ],
    };
    for load in loads {
        eprintln!("Measuring {}.", load.name);
        measure(&bench, &workloads, &load, &mut figures)?;
        if !options.quick && options.trace.is_none() {
            floor(&bench, &workloads, &load, &mut figures)?;
        }
    }
    Ok(figures)
}

fn measure(
    bench: &Bench,
    workloads: &[Arc<Workload>],
    load: &Load,
    figures: &mut Figures,
) -> Result<()> {
    let rig = Rig::start(bench, |config| config.instance_memory = load.memory_cap)?;
    let mut systems = Vec::new();
    for system in bench.with_firecracker(&System::RIVALS) {
        let functions =
            workloads.iter().cycle().take(load.functions).map(|it| rig.deploy(it, system));
        systems.push((functions.collect::<Result<Vec<_>>>()?, Vec::new()));
    }
    for stretch in &load.stretches {
        // So that none always follows the same other.
        systems.rotate_left(1);
        for (functions, samples) in &mut systems {
            cpu::at_rest()?;
            samples.extend(play(&rig, functions, stretch)?);
            functions.iter().try_for_each(|function| rig.client.end_instances(&function.name))?;
        }
    }
    systems.sort_by_key(|(functions, _)| functions[0].system as u8);
    for (functions, samples) in &systems {
        summarise(load.name, functions[0].system.name(), samples, figures);
    }
    Ok(())
}

/// What no system can beat: the same load on instances that have served it before, with no cap.
fn floor(
    bench: &Bench,
    workloads: &[Arc<Workload>],
    load: &Load,
    figures: &mut Figures,
) -> Result<()> {
    let rig = Rig::start(bench, |config| config.sleep_after = config.keep_alive)?;
    let functions =
        workloads.iter().map(|it| rig.deploy(it, System::Warm)).collect::<Result<Vec<_>>>()?;
    let mut samples = Vec::new();
    for (number, stretch) in load.stretches.iter().enumerate() {
        if load.stretches[..number].iter().flatten().all(|it| it.function != stretch[0].function) {
            play(&rig, &functions, stretch)?;
        }
        cpu::at_rest()?;
        samples.extend(play(&rig, &functions, stretch)?);
    }
    summarise(load.name, System::Warm.name(), &samples, figures);
    Ok(())
}

/// Makes each call when it is due, whatever has become of those before it.
fn play(rig: &Rig, functions: &[Function], arrivals: &[Arrival]) -> Result<Vec<Sample>> {
    let clients = (0..arrivals.len().min(MAX_CLIENTS)).map(|_| Client::connect(&rig.server));
    let (clients, next) = (clients.collect::<Result<Vec<_>>>()?, AtomicUsize::new(0));
    let began = Instant::now() + LEAD;
    let call = |client: &Client, &Arrival { at, function, case }: &Arrival| {
        let (due, called) = (began + at, &functions[function]);
        thread::sleep(due.saturating_duration_since(Instant::now()));
        let served = client.invoke(called, called.workload.case(case));
        // The others stop too.
        let served = served.inspect_err(|_| next.store(arrivals.len(), Relaxed))?;
        Ok((
            at,
            Sample {
                function,
                micros: micros(served.replied - due),
                is_cold: served.start == "cold",
            },
        ))
    };
    let work = |client| -> Result<Vec<_>> {
        let mine = std::iter::from_fn(|| arrivals.get(next.fetch_add(1, Relaxed)));
        mine.map(|arrival| call(client, arrival)).collect()
    };
    let samples = thread::scope(|scope| {
        let threads = Vec::from_iter(clients.iter().map(|client| scope.spawn(|| work(client))));
        threads
            .into_iter()
            .map(|it| it.join().expect("a client panicked"))
            .collect::<Result<Vec<_>>>()
    });
    let mut samples = Vec::from_iter(samples?.into_iter().flatten());
    samples.sort_by_key(|&(at, _)| at);
    Ok(samples.into_iter().map(|(_, sample)| sample).collect())
}

fn summarise(load: &str, system: &str, samples: &[Sample], figures: &mut Figures) {
    let column = |of: fn(&Sample) -> f64| Vec::from_iter(samples.iter().map(of));
    figures.add_latencies(load, system, &column(|it| it.micros));
    figures.keep(load, system, "function", &column(|it| it.function as f64));
    let cold = samples.iter().filter(|it| it.is_cold).count();
    figures.add(load, system, "cold_percent", 100.0 * cold as f64 / samples.len() as f64);

    // The p99 of a mix is its slowest function's, so this says how the others fare.
    let mut each = BTreeMap::<_, Vec<_>>::new();
    samples.iter().for_each(|it| each.entry(it.function).or_default().push(it.micros));
    let mean = geometric_mean(each.into_values().map(|own| Some(percentile(own, 90))));
    mean.inspect(|&mean| figures.add(load, system, "mean_p90_us", mean));
}

fn verdicts(figures: &Figures) -> String {
    let judge = |load| {
        let ratio = figures.over_best(load, "quickmatch", &PAPERS, "p99_us").map(f64::recip);
        Bound::AtLeast(3.0).judge(&format!("{load} p99: better paper's / ours"), ratio)
    };
    figures.workloads().into_iter().map(judge).collect()
}

pub fn table(figures: &Figures) -> String {
    figures.table(&["p50_us", "p99_us", "mean_p90_us", "cold_percent"]) + &verdicts(figures)
}
