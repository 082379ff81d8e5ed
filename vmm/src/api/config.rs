//! The objects of Firecracker's API that describe a VM. Together they are its configuration file,
//! and a snapshot keeps them as JSON.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::logger::LoggerConfig;
use super::metrics::MetricsConfig;
use crate::devices::virtio::BalloonOptions;
use crate::devices::{Bucket, Limits};
use crate::memory::HugePageUse;
use crate::mmds;

/// As in Firecracker, other keys are ignored.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Config {
    pub boot_source: BootSource,
    pub machine_config: Option<Machine>,
    pub drives: Vec<Drive>,
    pub pmem: Vec<Pmem>,
    pub network_interfaces: Vec<Interface>,
    pub mmds_config: Option<Mmds>,
    pub vsock: Option<Vsock>,
    pub balloon: Option<BalloonOptions>,
    pub entropy: Option<Entropy>,
    /// Not Firecracker's, so it is shown only where it was set.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ivshmem: Option<Ivshmem>,
    pub logger: Option<LoggerConfig>,
    pub metrics: Option<MetricsConfig>,
    /// These two are refused.
    pub cpu_config: Option<Value>,
    pub memory_hotplug: Option<Value>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BootSource {
    pub kernel_image_path: PathBuf,
    pub initrd_path: Option<PathBuf>,
    pub boot_args: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    pub vcpu_count: u8,
    pub mem_size_mib: u32,
    #[serde(default)]
    pub smt: bool,
    #[serde(default, skip_serializing)]
    pub cpu_template: Option<String>,
    #[serde(default)]
    pub track_dirty_pages: bool,
    #[serde(default)]
    pub huge_pages: HugePageUse,
}

impl Default for Machine {
    fn default() -> Self {
        let (smt, cpu_template, track_dirty_pages, huge_pages) = Default::default();
        Self { vcpu_count: 1, mem_size_mib: 128, smt, cpu_template, track_dirty_pages, huge_pages }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Drive {
    pub drive_id: String,
    pub partuuid: Option<String>,
    pub is_root_device: bool,
    #[serde(default)]
    pub cache_type: Cache,
    pub is_read_only: Option<bool>,
    pub path_on_host: Option<PathBuf>,
    pub rate_limiter: Option<Limits>,
    pub io_engine: Option<Engine>,
    pub socket: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cache {
    #[default]
    Unsafe,
    Writeback,
}

/// Both are served alike.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Engine {
    Sync,
    Async,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pmem {
    pub id: String,
    pub path_on_host: PathBuf,
    #[serde(default)]
    pub root_device: bool,
    #[serde(default)]
    pub read_only: bool,
    pub rate_limiter: Option<Limits>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Interface {
    pub iface_id: String,
    pub host_dev_name: String,
    pub guest_mac: Option<Mac>,
    pub mtu: Option<u16>,
    pub rx_rate_limiter: Option<Limits>,
    pub tx_rate_limiter: Option<Limits>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Mac(pub [u8; 6]);

impl TryFrom<String> for Mac {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_pair = |part: &&str| part.len() == 2 && !part.starts_with('+');
        let bytes =
            text.split(':').map(|part| u8::from_str_radix(Some(part).filter(is_pair)?, 16).ok());
        let bytes = bytes.collect::<Option<Vec<_>>>().and_then(|bytes| bytes.try_into().ok());
        bytes.map(Self).ok_or(format!("{text:?} is not a MAC address, such as 06:00:ac:10:00:02"))
    }
}

impl From<Mac> for String {
    fn from(mac: Mac) -> Self {
        mac.0.map(|byte| format!("{byte:02x}")).join(":")
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mmds {
    #[serde(default)]
    pub version: mmds::Version,
    pub network_interfaces: Vec<String>,
    pub ipv4_address: Option<Ipv4Addr>,
    #[serde(default)]
    pub imds_compat: bool,
}

impl Mmds {
    pub fn address(&self) -> Ipv4Addr {
        self.ipv4_address.unwrap_or(Ipv4Addr::new(169, 254, 169, 254))
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Vsock {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub vsock_id: Option<String>,
    pub guest_cid: u32,
    pub uds_path: PathBuf,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entropy {
    pub rate_limiter: Option<Limits>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ivshmem {
    /// Where its monitor listens.
    pub uds_path: PathBuf,
}

/// It is in neither the file nor a snapshot.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Serial {
    pub serial_out_path: Option<PathBuf>,
    pub rate_limiter: Option<Bucket>,
}
