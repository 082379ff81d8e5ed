//! The flags of both servers, and the configuration that they make.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use quickmatch_api_server::{Config, PacketSettings, Tls};
use quickmatch_gateway::{Egress, Rule};
use quickmatch_snapshotd::{Grant, Settings, TierAddress};
use ureq::http::Uri;

use crate::config::Tables;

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
    pub(super) drain: u32,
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
    cluster: super::cluster::Options,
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

impl Options {
    pub(super) fn config(self, tables: Tables, data_dir: &Path) -> Config {
        Config {
            keep_alive: Duration::from_secs(self.keep_alive),
            region_memory: u64::from(self.region_memory) << 20,
            has_keys: quickmatch_vmm::has_keys(),
            sleep_after: Duration::from_secs(self.sleep_after.into()),
            instance_memory: self.instance_memory.map(|mib| u64::from(mib) << 20),
            max_instances: self.max_instances,
            ca_certificates: self.ca_certificate,
            url_domain: self.url_domain,
            egress: self.network.egress(),
            roles: tables.role,
            registries: tables.registry,
            log_bytes: self.log_size << 20,
            retry_delay: Duration::from_secs(self.retry_delay),
            publish_address: self.publish_address,
            publish_ports: self.publish_ports.unwrap_or(Config::PUBLISH_PORTS),
            uses_io_uring: self.io_uring.unwrap_or(true),
            packets: (self.packet_interface)
                .map(|interface| PacketSettings { interface, addresses: self.packet_address }),
            cluster: self.cluster.settings(),
            ..self.storage.config(data_dir)
        }
    }
}

impl Storage {
    pub(super) fn config(self, data_dir: &Path) -> Config {
        let Self { listen, endpoint, tier, share, grant, template_memory, .. } = self;
        let tls = self
            .tls_certificate
            .zip(self.tls_key)
            .map(|(certificate, key)| Tls { certificate, key });
        let memory_bytes = template_memory.map(|mib| u64::from(mib) << 20);
        let templates = Settings { tiers: tier, share: share.map(|at| (at, grant)), memory_bytes };
        Config { listen, templates, tls, endpoint, ..Config::new(data_dir) }
    }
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

pub(super) fn switch(text: &str) -> Result<bool, &'static str> {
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
