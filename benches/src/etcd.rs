//! An etcd of the benchmark's own, and what it takes to join its cluster.

use std::fs;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use quickmatch_api_server::{ClusterSettings, EtcdSettings};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::host::{Native, find, free};

pub struct Etcd {
    pub process: Native,
    pub invitation: Invitation,
    pub folder: TempDir,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Invitation {
    url: String,
    key: [u8; 32],
}

impl Etcd {
    /// Anyone who can reach `ip` can use it.
    pub fn start(ip: IpAddr, cache: &Path) -> Result<Self> {
        let (folder, mut key) = (TempDir::new_in(cache)?, [0; 32]);
        getrandom::fill(&mut key)?;
        let process = Native::start_at(ip, |address| {
            let (mut command, url) = (Command::new(find("etcd")?), format!("http://{address}"));
            command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
            command.args([
                "--listen-peer-urls",
                &format!("http://{}", free(Ipv4Addr::LOCALHOST.into())?),
            ]);
            command.current_dir(&folder).stderr(Stdio::null());
            Ok(command)
        })?;
        Ok(Self {
            invitation: Invitation { url: format!("http://{}", process.address), key },
            process,
            folder,
        })
    }
}

impl Invitation {
    /// The key is put in `folder`. Nothing is encrypted that the baselines would not encrypt.
    pub fn settings(&self, name: &str, ip: IpAddr, folder: &Path) -> Result<ClusterSettings> {
        fs::write(folder.join("key"), self.key)?;
        Ok(ClusterSettings {
            etcd: EtcdSettings { urls: vec![self.url.clone()], ..Default::default() },
            key: folder.join("key"),
            name: name.into(),
            listen: (ip, 0).into(),
            // The machine is about to be as busy as it can be.
            timeout: 12 * ClusterSettings::TIMEOUT,
            encrypts: Some(false),
            imports: false,
        })
    }
}
