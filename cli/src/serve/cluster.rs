//! The flags that make a server a node of a cluster.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use quickmatch_api_server::{ClusterSettings, EtcdSettings, Tls};

#[derive(clap::Args)]
#[group(id = "cluster")]
#[command(next_help_heading = "Cluster")]
pub struct Options {
    /// Be a node of the cluster whose etcd has a member here; may be repeated
    #[arg(long, value_name = "URL", value_delimiter = ',', requires_all = ["cluster_key", "node_listen"])]
    etcd: Vec<String>,
    /// The PEM file of the authority that vouches for etcd [default: the host's]
    #[arg(long, value_name = "FILE", requires = "etcd")]
    etcd_authority: Option<PathBuf>,
    /// The PEM file of the certificate to show etcd
    #[arg(long, value_name = "FILE", requires_all = ["etcd", "etcd_key"])]
    etcd_certificate: Option<PathBuf>,
    /// The PEM file of its key
    #[arg(long, value_name = "FILE", requires = "etcd_certificate")]
    etcd_key: Option<PathBuf>,
    /// The secret that all nodes have; `openssl rand -hex 32` makes one
    #[arg(long, value_name = "FILE", requires = "etcd")]
    cluster_key: Option<PathBuf>,
    /// Where other nodes reach this one; it uses the next port too
    #[arg(long, value_name = "IP:PORT", requires = "etcd")]
    node_listen: Option<SocketAddr>,
    /// What this node is called [default: the host's name]
    #[arg(long, value_name = "NAME", requires = "etcd")]
    node_name: Option<String>,
    /// How long a node may be silent before it is taken for dead [default: 5]
    #[arg(long, value_name = "SECONDS", requires = "etcd", value_parser = clap::value_parser!(u64).range(2..=300))]
    node_timeout: Option<u64>,
    /// Whether functions' connections between nodes are encrypted [default: on, but for loopback]
    #[arg(long, value_name = "on|off", requires = "etcd", value_parser = super::flags::switch)]
    encryption: Option<bool>,
    /// First move the data that this server had alone into the cluster
    #[arg(long, requires = "etcd")]
    import: bool,
}

impl Options {
    pub fn settings(self) -> Option<ClusterSettings> {
        let identity = self
            .etcd_certificate
            .zip(self.etcd_key)
            .map(|(certificate, key)| Tls { certificate, key });
        let host =
            || rustix::system::uname().nodename().to_string_lossy().split('.').take(1).collect();
        Some(ClusterSettings {
            etcd: EtcdSettings { urls: self.etcd, authority: self.etcd_authority, identity },
            key: self.cluster_key?,
            name: self.node_name.unwrap_or_else(host),
            listen: self.node_listen?,
            timeout: self.node_timeout.map_or(ClusterSettings::TIMEOUT, Duration::from_secs),
            encrypts: self.encryption,
            imports: self.import,
        })
    }
}
