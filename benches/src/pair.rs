//! A server on which host programs run as functions, so that two can talk across VMs.

use std::ffi::OsStr;
use std::io::{Cursor, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use quickmatch_api_server::microvm::MicroVms;
use quickmatch_api_server::{ClusterSettings, Config, Server};
use quickmatch_jailer::Pool;
use serde_json::{Value, json};
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::bench::Bench;
use crate::client::{Client, FUNCTIONS};

/// A service becomes its program. Any other function runs that with the arguments in its event.
const RUNNER: &str = r#"import json, os, subprocess
if "SERVE" in os.environ:
    os.execv(os.environ["PROGRAM"], [os.environ["PROGRAM"], *json.loads(os.environ["SERVE"])])
def handler(event, context):
    return subprocess.check_output([os.environ["PROGRAM"], *event], text=True)
"#;

/// Every runtime has these, and they must match its loader.
const OWN_LIBRARIES: [&str; 2] = ["libc.so.6", "libm.so.6"];

pub struct Pair {
    pub client: Client,
    runtime: String,
    _server: Server,
    _data_dir: TempDir,
}

impl Pair {
    pub fn start(bench: &Bench) -> Result<Self> {
        Self::join(bench, None)
    }

    /// The same, as a node of any `cluster`.
    pub fn join(bench: &Bench, cluster: Option<ClusterSettings>) -> Result<Self> {
        Self::configured(bench, |usual| Config { cluster, ..usual })
    }

    /// The same, with a `change` to its settings.
    pub fn configured(bench: &Bench, change: impl FnOnce(Config) -> Config) -> Result<Self> {
        let data_dir = TempDir::new_in(&bench.cache)?;
        symlink(bench.cache.join("runtimes"), data_dir.path().join("runtimes"))?;
        let config =
            Config { listen: (Ipv4Addr::LOCALHOST, 0).into(), ..Config::new(data_dir.path()) };
        let server = Server::start(change(config), |store| {
            let jails = Pool::open(None, MicroVms::SPARE_JAILS)?;
            Ok(Arc::new(MicroVms::new(store, &bench.vmm, jails, quickmatch_guest::KERNEL)?) as _)
        })?;
        let (client, runtime) = (Client::connect(&server)?, bench.runtime("python")?.to_string());
        Ok(Self { client, runtime, _server: server, _data_dir: data_dir })
    }

    /// With a `service`, the program runs from the start with those arguments, and listens there.
    pub fn deploy(
        &self,
        name: &str,
        program: &Path,
        service: Option<(u16, &[&str])>,
    ) -> Result<()> {
        self.deploy_with(name, program, service, &[])
    }

    /// The same, with `files` beside the program.
    pub fn deploy_with(
        &self,
        name: &str,
        program: &Path,
        service: Option<(u16, &[&str])>,
        files: &[(&str, &[u8])],
    ) -> Result<()> {
        let file =
            program.file_name().and_then(OsStr::to_str).context("the program has no name")?;
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        let options = SimpleFileOptions::default()
            .unix_permissions(0o755)
            .compression_method(CompressionMethod::Stored);
        let mut add = |name: &str, bytes: &[u8]| {
            anyhow::Ok(zip.start_file(name, options).map(|()| zip.write_all(bytes))??)
        };
        add("runner.py", RUNNER.as_bytes())?;
        add(file, &fs::read(program)?)?;
        files.iter().try_for_each(|(name, bytes)| add(name, bytes))?;
        for line in output(Command::new("ldd").arg(program))?.lines() {
            if let [name, "=>", path, _] = Vec::from_iter(line.split_whitespace())[..]
                && !OWN_LIBRARIES.contains(&name)
            {
                add(&format!("lib/{name}"), &fs::read(path)?)?;
            }
        }
        let (mut variables, mut tags) =
            (json!({ "PROGRAM": format!("/var/task/{file}") }), json!({}));
        if let Some((port, arguments)) = service {
            variables["SERVE"] = json!(arguments).to_string().into();
            tags["quickmatch:service"] = port.to_string().into();
        }
        let function = json!({
            "Runtime": self.runtime,
            "Handler": "runner.handler",
            "MemorySize": 512,
            "Timeout": 240,
            "Environment": { "Variables": variables },
            "Tags": tags,
            "Code": { "ZipFile": BASE64_STANDARD.encode(zip.finish()?.into_inner()) },
        });
        self.client.ask(&format!("PUT /v1/functions/{name}"), function).map(drop)
    }

    /// Keeps a function to one node.
    pub fn pin(&self, name: &str, node: &str) -> Result<()> {
        let route =
            format!("POST /2017-03-31/tags/arn:aws:lambda:us-east-1:000000000000:function:{name}");
        self.client.ask(&route, json!({"Tags": {"quickmatch:nodes": node}})).map(drop)
    }

    /// What a function's program prints.
    pub fn run(&self, name: &str, arguments: &[&str]) -> Result<String> {
        match self.client.ask(&format!("POST {FUNCTIONS}/{name}/invocations"), json!(arguments))? {
            Value::String(printed) => Ok(printed),
            failure => anyhow::bail!("{name} failed: {failure}"),
        }
    }
}

/// A server process. Dropping it kills it.
pub struct Native {
    pub address: SocketAddr,
    process: Child,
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
        let process = command(address)?.stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
        let (native, deadline) =
            (Self { address, process }, Instant::now() + Duration::from_secs(60));
        while TcpStream::connect(address).is_err() {
            ensure!(Instant::now() < deadline, "a server did not start");
            thread::sleep(Duration::from_millis(10));
        }
        Ok(native)
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }
}

pub fn free(ip: IpAddr) -> Result<SocketAddr> {
    Ok(TcpListener::bind((ip, 0))?.local_addr()?)
}

impl Drop for Native {
    fn drop(&mut self) {
        _ = self.process.kill().and_then(|()| self.process.wait());
    }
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
