//! The `byway` benchmark: the host's own memcached and nginx as functions, reached across a veth pair
//! through the kernel, through NFQUEUE, by the packet path, and through byways that work or do not.

mod functions;
mod links;
mod load;
pub mod nfqueue;
mod servers;

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quickmatch_api_server::{Config, PacketSettings};
use rustix::process::geteuid;

use self::functions::{Byway, Fault, Rights};
use self::links::{KERNEL_ADDRESS, Links, PACKET_ADDRESS, PACKET_INTERFACE};
use self::load::{Load, Window};
use self::nfqueue::Queue;
use self::servers::Server;
use crate::bench::Bench;
use crate::figures::{Bound, Figures, remark};
use crate::options::Options;
use crate::pair::Pair;

const METRICS: [&str; 2] = ["rps", "p99_us"];

/// An idle instance has given its pages back.
const WARM_UP: Duration = Duration::from_millis(100);

/// Three periods of a CPU quota. Turns are short and many, so that a host whose speed drifts slows
/// every system alike.
const WINDOW: Duration = Duration::from_millis(300);

#[derive(Clone, Copy)]
enum System {
    Kernel,
    Nfqueue,
    None,
    Byway,
    /// As `Byway`, while a byway on the other server's port is at fault.
    Beside(Fault),
    /// The server's own byway is at fault, and may only watch.
    Under(Fault),
}

const SYSTEMS: [(&str, System); 8] = [
    ("kernel", System::Kernel),
    ("nfqueue", System::Nfqueue),
    ("none", System::None),
    ("byway", System::Byway),
    ("beside-spinning", System::Beside(Fault::Spin)),
    ("beside-crashing", System::Beside(Fault::Crash)),
    ("under-spinning", System::Under(Fault::Spin)),
    ("under-crashing", System::Under(Fault::Crash)),
];

/// A system, the one whose throughput it is held to, and the least ratio.
const TARGETS: [(&str, &str, f64); 6] = [
    ("byway", "none", 0.8),
    ("byway", "nfqueue", 2.0),
    ("beside-spinning", "byway", 0.8),
    ("beside-crashing", "byway", 0.8),
    ("under-spinning", "none", 0.8),
    ("under-crashing", "none", 0.8),
];

struct Case {
    server: Server,
    name: &'static str,
    system: System,
    /// Each round's figure for each of [`METRICS`].
    samples: [Vec<f64>; 2],
}

pub fn run(options: &Options) -> Result<Figures> {
    let mut cases = cases(&options.only)?;
    ensure!(geteuid().is_root(), "byway needs root, for network namespaces, XDP and NFQUEUE");
    let bench = Bench::new(options)?;
    // Building the runtime needs pip's index, to which the namespaces have no route.
    bench.runtimes.image(bench.runtime("python")?)?;
    let links = Links::make()?;
    let node = Pair::configured(&bench, |usual| Config {
        publish_address: Some(KERNEL_ADDRESS),
        packets: Some(PacketSettings {
            interface: PACKET_INTERFACE.into(),
            addresses: vec![PACKET_ADDRESS],
        }),
        ..usual
    })?;
    Server::ALL.into_iter().try_for_each(|server| server.deploy(&node))?;
    functions::upload_faulty(&node.client, &bench.cache)?;

    let (mut draw, rounds) = (fastrand::Rng::with_seed(options.seed), options.rounds(3, 45));
    for round in 1..=rounds {
        eprintln!("Measuring round {round} of {rounds}.");
        let mut turns = Vec::from_iter(&mut cases);
        draw.shuffle(&mut turns);
        for case in turns {
            let window = measure(&node, &links, case.server, case.system)
                .with_context(|| format!("{} on {}", case.server.name(), case.name))?;
            case.samples[0].push(window.rps);
            case.samples[1].push(window.p99_us);
        }
    }

    let mut figures = Figures::default();
    for Case { server, name, samples, .. } in cases {
        for (metric, samples) in METRICS.into_iter().zip(samples) {
            figures.add_median(server.name(), name, metric, &samples);
        }
    }
    Ok(figures)
}

/// `only` narrows the servers if it names any, and the systems likewise.
fn cases(only: &[String]) -> Result<Vec<Case>> {
    let (servers, systems) = (Server::ALL.map(Server::name), SYSTEMS.map(|(name, _)| name));
    let known = [&servers[..], &systems].concat();
    for name in only {
        ensure!(known.contains(&name.as_str()), "{name} is none of {}", known.join(", "));
    }
    let is_named = |name: &str| only.iter().any(|it| it == name);
    let is_wanted = |name, kin: &[&str]| is_named(name) || !kin.iter().any(|it| is_named(it));

    let mut cases = Vec::new();
    for server in Server::ALL.into_iter().filter(|it| is_wanted(it.name(), &servers)) {
        for (name, system) in SYSTEMS.into_iter().filter(|(name, _)| is_wanted(name, &systems)) {
            let has_fault = matches!(system, System::Beside(_) | System::Under(_));
            if server == Server::Memcached || !has_fault {
                cases.push(Case { server, name, system, samples: Default::default() });
            }
        }
    }
    ensure!(!cases.is_empty(), "faults are measured on memcached only");
    Ok(cases)
}

/// One turn. Rules and byways last no longer, so that they cost the other systems nothing.
fn measure(node: &Pair, links: &Links, server: Server, system: System) -> Result<Window> {
    let client = &node.client;
    let address = match system {
        System::Kernel | System::Nfqueue => server.kernel_port(),
        _ => server.packet_port(),
    };
    let queue =
        matches!(system, System::Nfqueue).then(|| Queue::add(address.port())).transpose()?;
    let passing = matches!(system, System::Byway | System::Beside(_));
    let passing = passing.then(|| Byway::passing(client, address)).transpose()?;

    let mut load = links.outside(|| Load::connect(address, server))?;
    load.apply(WARM_UP)?;
    let window = match system {
        System::Beside(fault) => {
            let neighbour = Server::Nginx.packet_port();
            let faulty = Byway::faulty(client, neighbour, fault, Rights::Filter)?;
            let window = thread::scope(|scope| {
                let trickle = scope.spawn(|| links.outside(|| load::trickle(neighbour, WINDOW)));
                let window = load.apply(WINDOW);
                trickle.join().expect("the trickle does not panic").and(window)
            })?;
            faulty.remove_having(fault)?;
            window
        }
        System::Under(fault) => {
            let faulty = Byway::faulty(client, address, fault, Rights::Watch)?;
            let window = load.apply(WINDOW)?;
            faulty.remove_having(fault)?;
            window
        }
        _ => load.apply(WINDOW)?,
    };
    server.ensure_one_instance(client)?;

    // Each request is at least a packet, and so is its reply.
    let packets = 2 * load.close();
    queue.map(|it| it.remove_having_passed(packets)).transpose()?;
    passing.map(|it| it.remove_having_passed(packets)).transpose()?;
    Ok(window)
}

pub fn table(figures: &Figures) -> String {
    let mut text = figures.table(&METRICS);
    for workload in figures.workloads() {
        let ratio = |system, other| figures.over_best(workload, system, &[other], "rps");
        for (system, other, least) in TARGETS {
            if figures.get(workload, system, "rps").is_some() {
                let name = format!("{workload}: {system} / {other}");
                text += &Bound::AtLeast(least).judge(&name, ratio(system, other));
            }
        }
        text += &remark(&format!("{workload}: none / kernel"), ratio("none", "kernel"));
    }
    text
}
