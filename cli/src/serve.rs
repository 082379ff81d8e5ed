//! `quickmatch serve`, and `quickmatch snapshotd`.

mod cluster;

use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use quickmatch_api_server::microvm::MicroVms;
use quickmatch_api_server::{Config, PacketSettings, Server, Tls};
use quickmatch_gateway::{Egress, Rule};
use quickmatch_jailer::Pool;
use quickmatch_snapshotd::{Grant, Settings, TierAddress};
use rustix::fs::FsWord;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tracing_subscriber::filter::LevelFilter;
use ureq::http::Uri;

use crate::config::Tables;
use crate::data_dir::DataDir;
use crate::{doctor, terminal};

/// `TMPFS_MAGIC`.
const TMPFS: FsWord = 0x0102_1994;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    storage: Storage,
    /// How long an idle instance is kept
    #[arg(long, value_name = "SECONDS", default_value_t = Config::KEEP_ALIVE.as_secs())]
    keep_alive: u64,
    /// How long it is idle before it gives its pages back, which slows its next call
    #[arg(long, value_name = "SECONDS", default_value_t = Config::SLEEP_AFTER.as_secs() as u32)]
    sleep_after: u32,
    /// The memory of all instances beyond which idle ones end, and new ones are small and slower
    #[arg(long, value_name = "MIB")]
    instance_memory: Option<u32>,
    /// How long calls have to finish after SIGTERM or SIGINT; a second signal ends the wait
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    drain: u32,
    /// The most instances at once; further calls get status 429
    #[arg(long, value_name = "N", default_value_t = Config::MAX_INSTANCES)]
    #[arg(value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(1..))]
    max_instances: usize,
    /// The memory that each account's functions may hold in regions
    #[arg(long, value_name = "MIB", default_value_t = (Config::REGION_MEMORY >> 20) as u32)]
    region_memory: u32,
    /// A PEM file of further certificate authorities for functions to trust
    #[arg(long, value_name = "FILE")]
    ca_certificate: Vec<PathBuf>,
    /// The most that each function's log takes on disk
    #[arg(long, value_name = "MIB", default_value_t = Config::LOG_BYTES >> 20)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=1 << 20))]
    log_size: u64,
    /// How long a failed event waits for its first retry; its second waits twice as long
    #[arg(long, value_name = "SECONDS", default_value_t = Config::RETRY_DELAY.as_secs())]
    #[arg(value_parser = clap::value_parser!(u64).range(..=3600))]
    retry_delay: u64,
    /// Give each function URL a host name under this domain, and not a path
    #[arg(long, value_name = "DOMAIN", value_parser = domain)]
    url_domain: Option<String>,
    /// Where functions' and VMs' ports are published [default: the address of --listen]
    #[arg(long, value_name = "IP")]
    publish_address: Option<IpAddr>,
    /// Which ports they may have there [default: 30000-32767]
    #[arg(long, value_name = "FIRST-LAST", value_parser = ports)]
    publish_ports: Option<RangeInclusive<u16>>,
    /// Whether the gateway uses io_uring, where the kernel has it [default: on]
    #[arg(long, value_name = "on|off", value_parser = switch)]
    io_uring: Option<bool>,
    /// Run a packet path on this interface, by AF_XDP
    #[arg(long, value_name = "NAME", requires = "packet_address")]
    packet_interface: Option<String>,
    /// A spare address on its link, for the path to answer to; repeat it for more
    #[arg(long, value_name = "IP", requires = "packet_interface")]
    packet_address: Vec<IpAddr>,
    #[command(flatten)]
    network: Network,
    #[command(flatten)]
    cluster: cluster::Options,
}

// What both servers take.
#[derive(clap::Args)]
pub struct Storage {
    /// A TOML file with these flags as its keys, and with roles and registries
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where to listen; port 0 takes any that is free
    #[arg(long, value_name = "IP:PORT", default_value_t = Config::LISTEN)]
    listen: SocketAddr,
    /// The URL at which clients find the server [default: made from its address]
    #[arg(long, value_name = "URL", value_parser = endpoint)]
    endpoint: Option<String>,
    /// Speak TLS, with the certificate and any chain in this PEM file
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_certificate: Option<PathBuf>,
    /// The PEM file of its key
    #[arg(long, value_name = "FILE", requires = "tls_certificate")]
    tls_key: Option<PathBuf>,
    /// Another place for templates: cxl:///PATH, rdma:// or tcp://HOST:PORT?key=FILE, or
    /// s3://BUCKET[/PREFIX][?endpoint=URL&region=NAME]
    #[arg(long, value_name = "NAME=URL")]
    tier: Vec<TierAddress>,
    /// Serve templates to peers here
    #[arg(long, value_name = "IP:PORT", requires = "grant")]
    share: Option<SocketAddr>,
    /// A key that peers may hold: KEY_FILE[,domain=NAME]...[,read-only]
    #[arg(long, value_name = "GRANT", requires = "share")]
    grant: Vec<Grant>,
    /// The memory beyond which idle templates are evicted [default: half the host's]
    #[arg(long, value_name = "MIB")]
    template_memory: Option<u32>,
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
        Egress { rules: self.allow.clone(), resolver: self.resolver, is_sealed: false }
    }
}

fn name_server(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.parse().or_else(|_| text.parse().map(|ip| SocketAddr::new(ip, 53)));
    address
        .ok()
        .filter(|it| it.port() != 0)
        .ok_or("expected an address, such as 10.0.0.2 or 10.0.0.2:5353")
}

fn ports(text: &str) -> Result<RangeInclusive<u16>, &'static str> {
    let range = text
        .split_once('-')
        .and_then(|(first, last)| Some(first.parse().ok()?..=last.parse().ok()?));
    range
        .filter(|it| !it.is_empty() && !it.contains(&0))
        .ok_or("expected ports such as 30000-32767")
}

fn switch(text: &str) -> Result<bool, &'static str> {
    ["off", "on"].iter().position(|it| *it == text).map(|at| at == 1).ok_or("expected on or off")
}

fn endpoint(text: &str) -> Result<String, &'static str> {
    let is_bare = |uri: Uri| {
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.path_and_query().is_some_and(|it| it == "/")
    };
    let bare = text.parse().is_ok_and(is_bare).then(|| text.trim_end_matches('/').into());
    bare.ok_or("expected a URL with no path, such as https://lambda.example.com:9000")
}

fn domain(text: &str) -> Result<String, &'static str> {
    let is_label = |it: &str| {
        !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
    };
    text.split('.')
        .all(is_label)
        .then(|| text.into())
        .ok_or("expected a name such as fn.example.com")
}

pub fn run(options: Options, tables: Tables, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    let vmm = vmm_path()?;
    doctor::require_kvm()?;
    serve(options.storage, data_dir, json, Duration::from_secs(options.drain.into()), |config| {
        let data_dir = config.data_dir.clone();
        let config = Config {
            keep_alive: Duration::from_secs(options.keep_alive),
            region_memory: u64::from(options.region_memory) << 20,
            has_keys: quickmatch_vmm::has_keys(),
            sleep_after: Duration::from_secs(options.sleep_after.into()),
            instance_memory: options.instance_memory.map(|mib| u64::from(mib) << 20),
            max_instances: options.max_instances,
            ca_certificates: options.ca_certificate,
            url_domain: options.url_domain,
            egress: options.network.egress(),
            roles: tables.role,
            registries: tables.registry,
            log_bytes: options.log_size << 20,
            retry_delay: Duration::from_secs(options.retry_delay),
            publish_address: options.publish_address,
            publish_ports: options.publish_ports.unwrap_or(Config::PUBLISH_PORTS),
            uses_io_uring: options.io_uring.unwrap_or(true),
            packets: (options.packet_interface)
                .map(|interface| PacketSettings { interface, addresses: options.packet_address }),
            cluster: options.cluster.settings(),
            ..config
        };
        Server::start(config, |store| {
            if rustix::fs::statfs(&data_dir).is_ok_and(|it| it.f_type == TMPFS) {
                tracing::warn!(
                    "The data folder is in memory, so what a VM writes to its disk counts against its limit"
                );
            }
            let jails = jails(&data_dir, MicroVms::SPARE_JAILS)?;
            jails.gaps().iter().for_each(|gap| tracing::warn!("Could not apply {gap}"));
            Ok(Arc::new(MicroVms::new(store, &vmm, jails, quickmatch_guest::KERNEL)?))
        })
    })
}

pub fn snapshotd(storage: Storage, data_dir: &DataDir, json: bool) -> Result<ExitCode> {
    serve(storage, data_dir, json, Duration::ZERO, Server::start_snapshotd)
}

/// Runs a server until a signal comes.
fn serve(
    storage: Storage,
    data_dir: &DataDir,
    json: bool,
    drain: Duration,
    start: impl FnOnce(Config) -> io::Result<Server>,
) -> Result<ExitCode> {
    let level = match std::env::var("QUICKMATCH_LOG") {
        Ok(level) => level.parse().context("QUICKMATCH_LOG")?,
        Err(_) => LevelFilter::INFO,
    };
    tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_max_level(level)
        .with_target(false)
        // It would panic if it could not write, as when the log's disk is full.
        .log_internal_errors(false)
        .init();
    allow_many_files()?;
    let mut signals = Signals::new([SIGINT, SIGTERM])?;

    let data_dir = std::path::absolute(data_dir.path()?)?;
    let Storage { listen, endpoint, tier, share, grant, template_memory, .. } = storage;
    let tls = storage
        .tls_certificate
        .zip(storage.tls_key)
        .map(|(certificate, key)| Tls { certificate, key });
    let memory_bytes = template_memory.map(|mib| u64::from(mib) << 20);
    let templates = Settings { tiers: tier, share: share.map(|at| (at, grant)), memory_bytes };
    let server = start(Config { listen, templates, tls, endpoint, ..Config::new(&data_dir) })?;
    let (endpoint, data_dir) = (&server.access().endpoint, data_dir.to_string_lossy());
    if json {
        let shared_at = server.shared_at().map(|address| address.to_string());
        terminal::print_json(
            &json!({"endpoint": endpoint, "data_dir": data_dir, "shared_at": shared_at}),
        )?;
    } else {
        let peers =
            server.shared_at().map(|at| format!(", and for peers on {at},")).unwrap_or_default();
        writeln!(io::stdout(), "Listening on {endpoint}{peers} with data in {data_dir}")?;
    }
    signals.forever().next();
    let signalled = Instant::now();
    server.drain(|| signalled.elapsed() < drain && signals.pending().next().is_none());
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
