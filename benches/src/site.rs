//! Two nodes, `near` and `far`. The far one is another process, on this machine or on `--peer`, and
//! also runs the baselines' servers.

use std::io::{self, BufRead, BufReader, Write};
use std::net::{IpAddr, Ipv4Addr, ToSocketAddrs, UdpSocket};
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::bench::Bench;
use crate::chain::{Baseline, FAR};
use crate::etcd::{Etcd, Invitation};
use crate::iperf;
use crate::options::Options;
use crate::pair::Pair;

/// What the far site is told. Each gets one line of JSON back.
#[derive(Serialize, Deserialize)]
pub enum Order {
    Join(Invitation, IpAddr),
    /// Gives the addresses of its part of the shop.
    Shop {
        has_sidecars: bool,
    },
    /// Gives the server's address.
    Iperf,
}

/// It ends when its input does.
pub struct Site(Child);

pub struct Sites {
    pub near: Pair,
    pub far: Site,
    _etcd: Etcd,
}

impl Sites {
    pub fn start(bench: &Bench) -> Result<Self> {
        let (mut command, far_ip) = match &bench.options.peer {
            None => (Command::new(std::env::current_exe()?), Ipv4Addr::LOCALHOST.into()),
            Some(peer) => {
                let (mut ssh, host) =
                    (Command::new("ssh"), peer.rsplit('@').next().unwrap_or_default());
                ensure!(!peer.starts_with('-'), "--peer is [USER@]HOST");
                ssh.args([peer, "quickmatch-bench"]);
                let found = (host, 0).to_socket_addrs().ok().and_then(|mut it| it.next());
                (ssh, found.with_context(|| format!("cannot find the address of {host}"))?.ip())
            }
        };
        command.args(["peer", "--", "site"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let (mut far, own_ip) =
            (Site(command.spawn().context("cannot start the second node")?), facing(far_ip)?);
        let etcd = Etcd::start(own_ip, &bench.cache)?;
        let near =
            Pair::join(bench, Some(etcd.invitation.settings("near", own_ip, etcd.folder.path())?))?;
        far.ask::<()>(&Order::Join(etcd.invitation.clone(), far_ip))?;
        Ok(Self { near, far, _etcd: etcd })
    }
}

/// This machine's address on the way to `ip`. Nothing is sent.
fn facing(ip: IpAddr) -> Result<IpAddr> {
    let socket = UdpSocket::bind(if ip.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
    socket.connect((ip, 1))?;
    Ok(socket.local_addr()?.ip())
}

impl Site {
    pub fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        let (Some(input), Some(output), mut line) =
            (&mut self.0.stdin, &mut self.0.stdout, String::new())
        else {
            anyhow::bail!("the second node has no pipes");
        };
        writeln!(input, "{}", serde_json::to_string(order)?)?;
        BufReader::new(output).read_line(&mut line)?;
        serde_json::from_str(&line).context("the second node has failed")
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        _ = self.0.wait();
    }
}

/// The far site.
pub fn main(options: &Options) -> Result<()> {
    let bench = Bench::new(options)?;
    let (folder, mut ip) = (TempDir::new_in(&bench.cache)?, IpAddr::from(Ipv4Addr::LOCALHOST));
    let mut kept = Vec::<Box<dyn std::any::Any>>::new();
    for line in io::stdin().lines() {
        let answer = match serde_json::from_str(&line?)? {
            Order::Join(invitation, own) => {
                ip = own;
                kept.push(Box::new(Pair::join(
                    &bench,
                    Some(invitation.settings("far", ip, folder.path())?),
                )?));
                "null".into()
            }
            Order::Shop { has_sidecars } => {
                let baseline = Baseline::start(FAR, ip, has_sidecars, Vec::new())?;
                let addresses = serde_json::to_string(&baseline.addresses)?;
                kept.push(Box::new(baseline));
                addresses
            }
            Order::Iperf => {
                let server = iperf::serve(ip)?;
                let address = serde_json::to_string(&server.address)?;
                kept.push(Box::new(server));
                address
            }
        };
        writeln!(io::stdout(), "{answer}")?;
    }
    Ok(())
}
