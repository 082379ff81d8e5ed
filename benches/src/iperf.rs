//! iperf3, which shows what a link can carry.

use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};

use crate::host::{Native, find, output};

pub fn serve(ip: IpAddr) -> Result<Native> {
    Native::start_at(ip, |address| {
        let mut command = Command::new(find("iperf3")?);
        command.args(["-s", "-B", &ip.to_string(), "-p", &address.port().to_string()]);
        command.stderr(Stdio::null());
        Ok(command)
    })
}

/// In MB a second.
pub fn rate(server: SocketAddr, bytes: u64) -> Result<f64> {
    let [bytes, ip, port] = [bytes.to_string(), server.ip().to_string(), server.port().to_string()];
    let report =
        output(Command::new(find("iperf3")?).args(["-J", "-n", &bytes, "-c", &ip, "-p", &port]))?;
    let report: serde_json::Value = serde_json::from_str(&report)?;
    Ok(report["end"]["sum_received"]["bits_per_second"].as_f64().context("iperf3 gave no rate")?
        / 8e6)
}
