//! The host's own programs: tools, and the baselines' servers.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

/// A process that is killed when it is dropped.
pub struct Leashed(pub Child);

impl Drop for Leashed {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// A server process.
pub struct Native {
    pub address: SocketAddr,
    process: Leashed,
}

impl Native {
    /// `command` is given a free port on loopback.
    pub fn start(command: impl FnOnce(u16) -> Command) -> Result<Self> {
        Self::start_at(Ipv4Addr::LOCALHOST.into(), |address| Ok(command(address.port())))
    }

    /// Likewise at another address.
    pub fn start_at(
        ip: IpAddr,
        command: impl FnOnce(SocketAddr) -> Result<Command>,
    ) -> Result<Self> {
        let address = free(ip)?;
        let mut command = command(address)?;
        let process = Leashed(command.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?);
        let (mut native, deadline) =
            (Self { address, process }, Instant::now() + Duration::from_secs(60));
        while TcpStream::connect(address).is_err() {
            let may_yet = native.process.0.try_wait()?.is_none() && Instant::now() < deadline;
            ensure!(may_yet, "{command:?} did not start");
            thread::sleep(Duration::from_millis(10));
        }
        Ok(native)
    }

    pub fn pid(&self) -> u32 {
        self.process.0.id()
    }
}

pub fn free(ip: IpAddr) -> Result<SocketAddr> {
    Ok(TcpListener::bind((ip, 0))?.local_addr()?)
}

pub fn output(command: &mut Command) -> Result<String> {
    let output = command.stdin(Stdio::null()).stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("cannot run {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed");
    Ok(String::from_utf8(output.stdout)?)
}

/// A program on the `PATH`, or among the system's own.
pub fn find(name: &str) -> Result<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let found = std::env::split_paths(&path)
        .chain(["/usr/sbin".into()])
        .map(|folder| folder.join(name))
        .find(|it| it.is_file());
    found.with_context(|| format!("{name} is not installed"))
}
