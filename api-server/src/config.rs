//! An operator's choices.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use quickmatch_gateway::Egress;
use quickmatch_snapshotd::Settings;

use crate::cluster::ClusterSettings;
use crate::packets::PacketSettings;
use crate::registries::Registry;
use crate::roles::Role;
use crate::tls::Tls;

/// All that a server is told.
#[derive(Clone)]
pub struct Config {
    /// Where to listen. Port 0 takes any that is free.
    pub listen: SocketAddr,
    /// Where functions and credentials are kept.
    pub data_dir: PathBuf,
    /// How long an idle instance is kept.
    pub keep_alive: Duration,
    /// How long it is idle before it gives its pages back.
    pub sleep_after: Duration,
    /// The bytes beyond which idle instances end.
    pub instance_memory: Option<u64>,
    /// The most instances at once, of all functions together.
    pub max_instances: usize,
    /// The bytes of regions that each account may have.
    pub region_memory: u64,
    /// Whether KVM gives guests protection keys.
    pub has_keys: bool,
    /// PEM files of the authorities that functions trust, beside the usual ones.
    pub ca_certificates: Vec<PathBuf>,
    /// Where templates are kept beside the data folder, and who else may have them.
    pub templates: Settings,
    /// With none, it speaks plain HTTP.
    pub tls: Option<Tls>,
    /// The URL at which clients find it, if that is not its address.
    pub endpoint: Option<String>,
    /// The domain under which each function URL has a host name. With none, each has a path.
    pub url_domain: Option<String>,
    /// The name server for all guests, and the rules for the operator's.
    pub egress: Egress,
    /// The credentials that functions may have.
    pub roles: Vec<Role>,
    /// The registries that may be reached whatever their address.
    pub registries: Vec<Registry>,
    /// The most that each function's log takes on disk.
    pub log_bytes: u64,
    /// How long an event waits for its first retry. It waits twice as long for its second.
    pub retry_delay: Duration,
    /// Where ports are published, if not at the address of `listen`.
    pub publish_address: Option<IpAddr>,
    /// Which may be.
    pub publish_ports: RangeInclusive<u16>,
    /// Whether gateway workers use io_uring, where the kernel has it.
    pub uses_io_uring: bool,
    /// With none, it has no packet path.
    pub packets: Option<PacketSettings>,
    /// With none, it runs alone.
    pub cluster: Option<ClusterSettings>,
}

impl Config {
    /// The default of [`Self::listen`].
    pub const LISTEN: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 9000);
    /// The default of [`Self::keep_alive`].
    pub const KEEP_ALIVE: Duration = Duration::from_secs(300);
    /// The default of [`Self::sleep_after`].
    pub const SLEEP_AFTER: Duration = Duration::from_secs(5);
    /// The default of [`Self::max_instances`]. It is Lambda's.
    pub const MAX_INSTANCES: usize = 1000;
    /// The default of [`Self::region_memory`].
    pub const REGION_MEMORY: u64 = 1 << 30;
    /// The default of [`Self::log_bytes`].
    pub const LOG_BYTES: u64 = 16 << 20;
    /// The default of [`Self::retry_delay`]. It is Lambda's.
    pub const RETRY_DELAY: Duration = Duration::from_secs(60);
    /// The default of [`Self::publish_ports`]. They lie below those that Linux hands out.
    pub const PUBLISH_PORTS: RangeInclusive<u16> = 30_000..=32_767;

    /// The defaults.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self {
            listen: Self::LISTEN,
            data_dir: data_dir.into(),
            keep_alive: Self::KEEP_ALIVE,
            sleep_after: Self::SLEEP_AFTER,
            instance_memory: None,
            max_instances: Self::MAX_INSTANCES,
            region_memory: Self::REGION_MEMORY,
            has_keys: false,
            ca_certificates: Vec::new(),
            templates: Settings::default(),
            tls: None,
            endpoint: None,
            url_domain: None,
            egress: Egress::default(),
            roles: Vec::new(),
            registries: Vec::new(),
            log_bytes: Self::LOG_BYTES,
            retry_delay: Self::RETRY_DELAY,
            publish_address: None,
            publish_ports: Self::PUBLISH_PORTS,
            uses_io_uring: true,
            packets: None,
            cluster: None,
        }
    }
}
