//! `quickmatch serve`.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use quickmatch_api_server::microvm::MicroVms;
use quickmatch_api_server::{Config, Server};
use quickmatch_gateway::{Egress, Rule};
use quickmatch_jailer::Pool;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing_subscriber::filter::LevelFilter;

use crate::data_dir::DataDir;
use crate::{doctor, terminal};

#[derive(clap::Args)]
pub struct Options {
    /// Where to listen; port 0 takes any that is free
    #[arg(long, value_name = "IP:PORT", default_value_t = Config::LISTEN)]
    listen: SocketAddr,
    /// How long an idle instance is kept
    #[arg(long, value_name = "SECONDS", default_value_t = Config::KEEP_ALIVE.as_secs())]
    keep_alive: u64,
    /// The most instances at once; further calls get status 429
    #[arg(long, value_name = "N", default_value_t = Config::MAX_INSTANCES)]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
    max_instances: usize,
    /// A PEM file of further certificate authorities for functions to trust
    #[arg(long, value_name = "FILE")]
    ca_certificate: Vec<PathBuf>,
    #[command(flatten)]
    network: Network,
}

/// Where guests may connect.
#[derive(clap::Args)]
pub struct Network {
    /// Open addresses that are closed by default: [FUNCTION=]ADDRESS[/BITS][:PORT[-PORT]]
    #[arg(long, value_name = "RULE")]
    allow: Vec<Rule>,
    /// The name server for guests [default: the first in /etc/resolv.conf]
    #[arg(long, value_name = "IP[:PORT]", value_parser = name_server)]
    resolver: Option<SocketAddr>,
}

impl Network {
    pub fn egress(&self) -> Egress {
        Egress { rules: self.allow.clone(), resolver: self.resolver }
    }
}

fn name_server(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 53)));
    address
        .ok()
        .filter(|it| it.port() != 0)
        .ok_or("expected an address, such as 10.0.0.2 or 10.0.0.2:5353")
}

pub fn run(options: Options, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let level = match std::env::var("QUICKMATCH_LOG") {
        Ok(level) => level.parse().context("QUICKMATCH_LOG")?,
        Err(_) => LevelFilter::INFO,
    };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        .with_target(false)
        .init();

    let vmm = vmm_path()?;
    doctor::require_kvm()?;
    allow_many_files()?;
    let mut signals = Signals::new([SIGINT, SIGTERM])?;

    let data_dir = std::path::absolute(data_dir.path()?)?;
    let config = Config {
        listen: options.listen,
        data_dir: data_dir.clone(),
        keep_alive: Duration::from_secs(options.keep_alive),
        max_instances: options.max_instances,
        ca_certificates: options.ca_certificate,
    };
    let server = Server::start(config, || {
        let jails = jails(&data_dir, MicroVms::SPARE_JAILS)?;
        jails.gaps().iter().for_each(|gap| tracing::warn!("Could not apply {gap}"));
        let backend = MicroVms::new(&vmm, jails, quickmatch_guest::KERNEL)?;
        Ok(Arc::new(backend.with_egress(options.network.egress())))
    })?;
    let (endpoint, data_dir) = (&server.access().endpoint, data_dir.to_string_lossy());
    if json {
        terminal::print_json(&json!({"endpoint": endpoint, "data_dir": data_dir}))?;
    } else {
        writeln!(io::stdout(), "Listening on {endpoint} with data in {data_dir}")?;
    }
    signals.forever().next();
    drop(server);
    Ok(ExitCode::SUCCESS)
}

/// Opens a pool of jails, and clears away any that a killed user of `data_dir` left.
pub fn jails(data_dir: &Path, spare: usize) -> io::Result<Pool> {
    Pool::open(Some(&data_dir.join("jails")), spare)
}

/// Every instance and every flow holds descriptors, and the usual soft limit is 1,024.
pub fn allow_many_files() -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

/// The VMM is installed beside this program.
pub fn vmm_path() -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name("quickmatch-vmm");
    ensure!(path.is_file(), "{} is missing; install it beside quickmatch", path.display());
    Ok(path)
}
