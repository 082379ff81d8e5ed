//! The `rate` benchmark: cold starts of `hello`, as fast as the host can start and end them.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::bench::Bench;
use crate::client::Client;
use crate::cpu;
use crate::figures::{Bound, Figures, micros};
use crate::options::Options;
use crate::rig::{Function, Rig};
use crate::systems::System;
use crate::workload::{HELLO, Workload};

/// Enough that no core waits for a client.
const CLIENTS_PER_CORE: usize = 3;

const METRIC: &str = "starts_per_core_s";

pub fn run(options: &Options) -> Result<Figures> {
    let (bench, mut figures) = (Bench::new(options)?, Figures::default());
    let hello = Workload::usual(&bench, HELLO)?;
    // With no keep-alive, each instance ends with its first reply.
    let rig = Rig::start(&bench, |config| config.keep_alive = Duration::ZERO)?;
    let (cores, length) =
        (thread::available_parallelism()?.get(), Duration::from_secs(options.scale(4, 60)));
    for system in [System::Quickmatch, System::Lazy] {
        eprintln!("Measuring {} for {length:?}.", system.name());
        let client = |_| Ok((Client::connect(&rig.server)?, rig.deploy(&hello, system)?));
        let clients = (0..CLIENTS_PER_CORE * cores).map(client).collect::<Result<Vec<_>>>()?;

        let (cpu_before, began) = (cpu::at_rest()?, Instant::now());
        let latencies = thread::scope(|scope| {
            let press =
                |(client, function)| scope.spawn(move || press(client, function, began + length));
            let threads = Vec::from_iter(clients.iter().map(|it| press((&it.0, &it.1))));
            threads
                .into_iter()
                .map(|it| it.join().expect("a client panicked"))
                .collect::<Result<Vec<_>>>()
        });
        // The clock runs until the last instance has been cleaned up.
        let (latencies, cpu) = (latencies?.concat(), cpu::at_rest()? - cpu_before);
        let (starts, seconds) = (latencies.len() as f64, began.elapsed().as_secs_f64());
        figures.add(HELLO, system.name(), METRIC, starts / seconds / cores as f64);
        figures.add(HELLO, system.name(), "cpu_us", micros(cpu) / starts);
        figures.add_latencies(HELLO, system.name(), &latencies);
    }
    Ok(figures)
}

fn press(client: &Client, function: &Function, until: Instant) -> Result<Vec<f64>> {
    let call = |number| {
        Ok(client.invoke(function, function.workload.case(number))?.of_kind("cold")?.micros())
    };
    (0..).take_while(|_| Instant::now() < until).map(call).collect()
}

fn verdicts(figures: &Figures) -> String {
    Bound::AtLeast(100.0)
        .judge("cold starts a second for each core", figures.get(HELLO, "quickmatch", METRIC))
        + &Bound::AtLeast(3.0).judge(
            "cold starts: ours / lazy's",
            figures.over_best(HELLO, "quickmatch", &["lazy"], METRIC),
        )
}

pub fn table(figures: &Figures) -> String {
    figures.table(&[METRIC, "cpu_us", "p50_us", "p99_us"]) + &verdicts(figures)
}
