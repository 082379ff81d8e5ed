//! The `chain` benchmark: the example shop as functions, as host processes, and as those with nginx in
//! front of each. One program is every service of every system.

mod load;

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use quickmatch_shop::{PORT, SERVICES};
use serde_json::json;
use tempfile::TempDir;

use crate::bench::Bench;
use crate::figures::{Bound, Figures};
use crate::host::{Native, find};
use crate::options::Options;
use crate::site::{Order, Sites};

const SYSTEMS: [&str; 3] = ["quickmatch", "tcp", "tcp-sidecar"];

/// With two nodes, the services that call others are on one, and these are on the other.
pub const FAR: &[&str] = SERVICES.split_at(3).1;
const NEAR: &[&str] = SERVICES.split_at(3).0;

/// To each callee. nginx takes one request at a time from a connection, and the services many.
const CONNECTIONS: (&str, &str) = ("1", "64");

/// Services as host processes.
pub struct Baseline {
    /// Where each is called.
    pub addresses: Vec<(String, SocketAddr)>,
    _processes: Vec<Native>,
    _folder: TempDir,
}

impl Baseline {
    /// `addresses` are those of any that run elsewhere.
    pub fn start(
        services: &[&str],
        ip: IpAddr,
        has_sidecars: bool,
        mut addresses: Vec<(String, SocketAddr)>,
    ) -> Result<Self> {
        let (folder, mut processes) = (TempDir::new()?, Vec::new());
        for service in services.iter().rev() {
            let peers =
                Vec::from_iter(addresses.iter().map(|(name, address)| format!("{name}={address}")));
            let own = Native::start_at(
                if has_sidecars { Ipv4Addr::LOCALHOST.into() } else { ip },
                |address| {
                    let mut command = Command::new(std::env::current_exe()?);
                    command
                        .args(["peer", "--", "shop", service])
                        .env("SHOP_LISTEN", address.to_string());
                    command.env("SHOP_PEERS", peers.join(","));
                    command.env(
                        "SHOP_CONNECTIONS",
                        if has_sidecars { CONNECTIONS.1 } else { CONNECTIONS.0 },
                    );
                    Ok(command)
                },
            )?;
            let sidecar = has_sidecars.then(|| {
                Native::start_at(ip, |address| {
                    let (mut command, file) =
                        (Command::new(find("nginx")?), folder.path().join(service));
                    fs::write(&file, sidecar(service, address, own.address))?;
                    command.args(["-e", "stderr", "-p"]).arg(folder.path()).arg("-c").arg(file);
                    Ok(command)
                })
            });
            let sidecar = sidecar.transpose()?;
            addresses.push((service.to_string(), sidecar.as_ref().unwrap_or(&own).address));
            processes.extend([own].into_iter().chain(sidecar));
        }
        Ok(Self { addresses, _processes: processes, _folder: folder })
    }

    fn front(&self) -> SocketAddr {
        self.addresses[self.addresses.len() - 1].1
    }
}

/// One process, which logs nothing and keeps its connections.
fn sidecar(name: &str, listen: SocketAddr, service: SocketAddr) -> String {
    let folders = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|it| format!("{it}_temp_path .;"))
        .concat();
    format!(
        "daemon off; master_process off; pid {name}.pid; events {{ worker_connections 1000; }}
         http {{ access_log off; keepalive_requests 1000000000; keepalive_timeout 1h; {folders}
           upstream own {{ server {service}; keepalive 256; keepalive_requests 1000000000; }}
           server {{ listen {listen}; location / {{
             proxy_pass http://own; proxy_http_version 1.1; proxy_set_header Connection \"\"; }} }} }}"
    )
}

pub fn run(options: &Options) -> Result<Figures> {
    let (mut sites, own) = (Sites::start(&Bench::new(options)?)?, std::env::current_exe()?);
    for service in SERVICES {
        sites.near.deploy(
            &format!("shop-{service}"),
            &own,
            Some((PORT, &["peer", "--", "shop", service])),
        )?;
    }
    let published = sites
        .near
        .client
        .ask("PUT /v1/functions/shop-frontend/ports", json!({"ports": [{"port": PORT}]}))?;
    let port = published["ports"][0]["node_port"].as_u64().context("no port was published")?;
    let (mut figures, local) = (Figures::default(), IpAddr::from(Ipv4Addr::LOCALHOST));

    for (workload, is_split) in [("one-node", false), ("two-nodes", true)] {
        eprintln!("Measuring {workload}.");
        for service in SERVICES {
            let name = format!("shop-{service}");
            sites
                .near
                .pin(&name, if is_split && FAR.contains(&service) { "far" } else { "near" })?;
            // So that new instances make new connections.
            sites.near.client.call(&format!("DELETE /v1/functions/{name}/instances"), b"")?;
        }
        let mut baseline = |has_sidecars| match is_split {
            true => Baseline::start(
                NEAR,
                local,
                has_sidecars,
                sites.far.ask(&Order::Shop { has_sidecars })?,
            ),
            false => Baseline::start(&SERVICES, local, has_sidecars, Vec::new()),
        };
        let (plain, proxied) = (baseline(false)?, baseline(true)?);
        let fronts = [(local, port as u16).into(), plain.front(), proxied.front()];
        let mut turns = Vec::from_iter(
            SYSTEMS.into_iter().zip(fronts).map(|(system, front)| (system, front, Vec::new())),
        );
        let (mut order, length) =
            (fastrand::Rng::with_seed(options.seed), Duration::from_secs(options.scale(1, 3)));
        for _ in 0..options.rounds(2, 7) {
            order.shuffle(&mut turns);
            for (system, front, rounds) in &mut turns {
                rounds.push(
                    load::apply(*front, length, options.seed)
                        .with_context(|| system.to_string())?,
                );
            }
        }
        turns.sort_by_key(|it| it.0);
        for (system, _, rounds) in turns {
            for (index, metric) in ["rps", "p95_us"].into_iter().enumerate() {
                let samples = Vec::from_iter(rounds.iter().map(|it| it[index]));
                figures.add_median(workload, system, metric, &samples);
            }
        }
    }
    Ok(figures)
}

pub fn table(figures: &Figures) -> String {
    let verdict = |(workload, bound): (&str, f64)| {
        let ratio = figures.over_best(workload, SYSTEMS[0], &SYSTEMS[2..], "rps");
        Bound::AtLeast(bound).judge(&format!("{workload}: quickmatch / tcp-sidecar"), ratio)
    };
    figures.table(&["rps", "p95_us"])
        + &[("one-node", 5.0), ("two-nodes", 3.0)].map(verdict).concat()
}
