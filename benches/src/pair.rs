//! A server on which host programs run as functions, so that two can talk across VMs.

use std::ffi::OsStr;
use std::fs;
use std::io::{Cursor, Write};
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use quickmatch_api_server::{ClusterSettings, Config, Server};
use serde_json::{Value, json};
use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::bench::Bench;
use crate::client::{Client, FUNCTIONS};
use crate::host::output;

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
    server: Server,
    data_dir: TempDir,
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
        Self::open(bench, data_dir, change)
    }

    /// Stops it, and starts it again with the usual settings.
    pub fn restart(self, bench: &Bench) -> Result<Self> {
        drop((self.client, self.server));
        Self::open(bench, self.data_dir, |usual| usual)
    }

    fn open(
        bench: &Bench,
        data_dir: TempDir,
        change: impl FnOnce(Config) -> Config,
    ) -> Result<Self> {
        let config =
            Config { listen: (Ipv4Addr::LOCALHOST, 0).into(), ..Config::new(data_dir.path()) };
        let server = bench.serve(change(config))?;
        let (client, runtime) = (Client::connect(&server)?, bench.runtime("python")?.to_string());
        Ok(Self { client, runtime, server, data_dir })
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
