//! The `start` benchmark: from the client's send to the last byte of a checked reply.

mod counts;
mod timing;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use quickmatch_api_server::backend::{Backend, Template};
use quickmatch_api_server::microvm::VmTemplate;
use quickmatch_api_server::{Config, Server};
use quickmatch_image::{Runtime, RuntimeStore};
use quickmatch_mmtemplate::Stored;
use tokio::runtime::Handle;

use crate::Options;
use crate::client::Client;
use crate::report::{Bound, Figures};
use crate::systems::{Programs, System, Systems, Templates};
use crate::workload::{Greeting, HELLO, NEIGHBOUR};

/// Samples of each system that starts a VM. A p99 needs 200.
const QUICK_ROUNDS: usize = 200;
const ROUNDS: usize = 1000;

/// The columns of each table.
const TABLES: [&[&str]; 3] = [
    &[
        "p50_us",
        "p99_us",
        "cpu_us",
        "host_faults",
        "guest_faults",
        "exits",
        "vmm_exits",
        "stray_starts",
    ],
    &[
        "backend_us",
        "attach_us",
        "prepopulate_us",
        "rewind_us",
        "rewound_pages",
        "translation_drops",
    ],
    &[
        "mappings",
        "nonzero_pages",
        "unique_pages",
        "cache_pages",
        "hot_read_pages",
        "hot_written_pages",
    ],
];

pub fn run(options: &Options) -> Result<Figures> {
    let data_dir = tempfile::tempdir()?;
    let runtime = Runtime::available().into_iter().find(|it| matches!(it, Runtime::Python(_)));
    let runtime = runtime.context("this host has no Python from which to build a runtime")?;
    let vmm = std::env::current_exe()?.with_file_name("quickmatch-vmm");
    let firecracker = options.firecracker.as_ref().map(|path| {
        path.canonicalize()
            .with_context(|| format!("cannot find Firecracker at {}", path.display()))
    });
    let firecracker = firecracker.transpose()?;
    let mut systems = System::ALL.to_vec();
    systems.retain(|&system| system != System::Firecracker || firecracker.is_some());

    eprintln!("Building the {runtime} image, and deploying.");
    let python = RuntimeStore::new(data_dir.path().join("runtimes")).image(runtime)?;
    let programs = Programs { vmm, firecracker, python };
    let templates = Arc::new(Mutex::new(Templates::default()));
    let (server, handle) = serve(data_dir.path(), programs, &templates)?;
    let client = Client::connect(server.address(), &server.access().token)?;
    deploy(&client, runtime, &systems)?;

    let rounds = if options.quick { QUICK_ROUNDS } else { ROUNDS };
    eprintln!("Measuring {rounds} rounds.");
    let mut figures = Figures::new("hello");
    timing::measure(&client, &systems, rounds, &mut figures)?;
    let templates = std::mem::take(&mut *templates.lock());
    handle.block_on(counts::measure(&templates, &mut figures))?;
    let (first, second) = (templates.of("neighbour")?, templates.of(System::Cold.name())?);
    sharing(&first, &second, &mut figures)?;
    Ok(figures)
}

fn serve(
    data_dir: &Path,
    programs: Programs,
    templates: &Arc<Mutex<Templates>>,
) -> Result<(Server, Handle)> {
    let config = Config { listen: ([127, 0, 0, 1], 0).into(), ..Config::new(data_dir) };
    let mut handle = None;
    let server = Server::start(config, |store| {
        handle = Some(Handle::current());
        Ok(Arc::new(Systems::new(store, programs, templates.clone())?) as Arc<dyn Backend>)
    })?;
    Ok((server, handle.context("the server made no backend")?))
}

/// Each function is invoked before the next is deployed, so templates enter the pool in order.
fn deploy(client: &Client, runtime: Runtime, systems: &[System]) -> Result<()> {
    // It comes first, so that `hello` pays for all the mappings that sharing takes.
    client.create("neighbour", runtime, NEIGHBOUR, false)?;
    let mean = client.call("neighbour", br#"{"values": [1, 2]}"#)?;
    ensure!(mean == br#"{"mean": 1.5}"#, "neighbour said {:?}", String::from_utf8_lossy(&mean));
    for &system in systems {
        client.create(system.name(), runtime, HELLO, system == System::Rewind)?;
        client.invoke(system, &Greeting::for_learning()).context(system.name())?;
        if system.start() == "cold" {
            client.end_instances(system)?;
        }
    }
    Ok(())
}

/// How much of the second function's memory is the very memory of the first.
fn sharing(first: &VmTemplate, second: &VmTemplate, figures: &mut Figures) -> anyhow::Result<()> {
    let percent = |ours: &Stored, theirs: &Stored| {
        100.0 * ours.bytes_in_common(theirs) as f64 / ours.nonzero_bytes() as f64
    };
    let ([ram, runtime, _], [first_ram, first_runtime, _]) =
        &second.regions().zip(first.regions()).context("a template has been evicted")?;
    let system = System::Cold.name();
    figures.add(system, "runtime_shared_percent", percent(runtime, first_runtime));
    figures.add(system, "ram_shared_percent", percent(ram, first_ram));
    for (metric, count) in second.figures() {
        figures.add(system, metric, count as f64);
    }
    Ok(())
}

/// The figures for a reader, then each target and whether it holds.
pub fn table(figures: &Figures) -> String {
    use Bound::{AtLeast, AtMost};

    let ratio = |a, b| Some(figures.get(a, "p50_us")? / figures.get(b, "p50_us")?);
    let shared = |metric| figures.get(System::Cold.name(), metric);
    let targets = [
        ("lazy / cold", ratio("lazy", "cold"), AtLeast(3.0)),
        ("firecracker / cold", ratio("firecracker", "cold"), AtLeast(5.0)),
        ("lazy / rewind", ratio("lazy", "rewind"), AtLeast(15.0)),
        ("warm / native", ratio("warm", "native"), AtMost(2.0)),
        ("% of runtime image shared", shared("runtime_shared_percent"), AtLeast(100.0)),
        ("% of non-zero RAM shared", shared("ram_shared_percent"), AtLeast(33.4)),
    ];
    let verdicts = targets.map(|(name, value, bound)| match value {
        Some(value) => format!("{name:<28}{value:>7.2}   {}\n", bound.judge(value)),
        None => format!("{name:<28}{:>7}   not measured\n", "-"),
    });
    TABLES.map(|metrics| figures.table(metrics) + "\n").concat() + &verdicts.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_target_is_met_missed_or_not_measured() {
        let mut figures = Figures::new("hello");
        for (system, p50) in [("cold", 10.0), ("lazy", 30.0), ("warm", 2.1), ("native", 1.0)] {
            figures.add(system, "p50_us", p50);
        }
        let table = table(&figures);
        let line = |name| table.lines().find(|line| line.starts_with(name)).unwrap();
        assert!(line("lazy / cold").ends_with("3.00   met: at least 3"));
        assert!(line("warm / native").ends_with("2.10   MISSED: at most 2"));
        assert!(line("firecracker / cold").ends_with("not measured"));
    }
}
