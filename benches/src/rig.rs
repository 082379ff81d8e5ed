//! A server of the benchmark's own, and the functions on it.

use std::cell::Cell;
use std::fmt;
use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::sync::Arc;

use anyhow::{Context, Result};
use base64::prelude::{BASE64_STANDARD, Engine};
use quickmatch_api_server::backend::Backend;
use quickmatch_api_server::{Config, Server};
use quickmatch_snapshotd::TierAddress;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::Handle;
use walkdir::WalkDir;

use crate::bench::Bench;
use crate::client::{Client, FUNCTIONS};
use crate::cpu;
use crate::systems::{Made, Shelf, System, Systems, uncache};
use crate::workload::Workload;

/// Seconds. A call may wait long for the CPU in a burst.
const TIMEOUT: u32 = 60;

pub struct Rig {
    pub client: Client,
    pub systems: Arc<Systems>,
    pub runtime: Handle,
    pub server: Server,
    deployed: Cell<usize>,
    data_dir: TempDir,
}

/// A workload, deployed on one system. It has instances of its own, but shares its template with
/// any other of the same two.
pub struct Function {
    pub name: String,
    pub workload: Arc<Workload>,
    pub system: System,
}

impl Rig {
    /// One with default settings, but for what `configure` changes.
    pub fn start(bench: &Bench, configure: impl FnOnce(&mut Config)) -> Result<Self> {
        let data_dir = TempDir::new_in(&bench.cache)?;
        symlink(bench.cache.join("runtimes"), data_dir.path().join("runtimes"))?;
        let mut config =
            Config { listen: ([127, 0, 0, 1], 0).into(), ..Config::new(data_dir.path()) };
        config.templates.tiers.extend(bench.options.tier.clone());
        configure(&mut config);

        let shelf = Shelf::new(&bench.cache, bench.options.cold_cache);
        let mut made = None;
        let server = Server::start(config, |store| {
            let systems = Arc::new(Systems::new(bench, store, shelf));
            made = Some((systems.clone(), Handle::current()));
            Ok(systems as Arc<dyn Backend>)
        })?;
        let (systems, runtime) = made.context("the server made no backend")?;
        let (client, deployed) = (Client::connect(&server)?, Cell::new(0));
        Ok(Self { client, systems, runtime, server, deployed, data_dir })
    }

    /// Deploys a function, and has its system learn its working set. It is left with no instance.
    pub fn deploy(&self, workload: &Arc<Workload>, system: System) -> Result<Function> {
        let is_new = !self.systems.has_template(workload, system);
        let function = self.deploy_again(workload, system)?;
        // Ours samples its first starts, which must not be those that are measured.
        let is_ours = matches!(self.systems.template(&function), Some(Made::Ours(_)));
        let practice = workload.practice.iter().filter(|_| is_new && is_ours);
        for case in [&workload.lesson].into_iter().chain(practice) {
            self.client.invoke(&function, case)?;
            cpu::at_rest()?;
            self.client.end_instances(&function.name)?;
        }
        Ok(function)
    }

    /// The same for one whose system has learnt already.
    pub fn deploy_again(&self, workload: &Arc<Workload>, system: System) -> Result<Function> {
        let name = format!("bench-{}", self.deployed.replace(self.deployed.get() + 1));
        let function = Function { name, workload: workload.clone(), system };
        let fresh = json!({ "quickmatch:isolation": "fresh" });
        let body = json!({
            "FunctionName": function.name,
            "Runtime": workload.runtime,
            "Handler": workload.handler,
            "MemorySize": workload.memory_mib,
            "Timeout": TIMEOUT,
            "Role": "arn:aws:iam::000000000000:role/bench",
            "Code": { "ZipFile": BASE64_STANDARD.encode(self.systems.expect(&function)?) },
            "Tags": if system == System::Rewind { fresh } else { json!({}) },
        });
        self.client
            .ask(&format!("POST {FUNCTIONS}"), body)
            .with_context(|| function.to_string())?;
        self.await_template(&function).and(Ok(function))
    }

    fn await_template(&self, function: &Function) -> Result<()> {
        let route = format!("GET {FUNCTIONS}/{}/configuration", function.name);
        // The server limits how long that can take. If it fails, the first invocation says why.
        while self.client.ask(&route, Value::Null)?["State"] == "Pending" {
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        Ok(())
    }

    /// Leaves a function's pages in `tier` alone. It must be the first of its workload.
    pub fn move_to(&self, tier: &TierAddress, function: &Function) -> Result<()> {
        let template = format!("POST /v1/templates/function:{}", function.name);
        self.client.ask(&format!("{template}/push"), json!({ "tier": tier.name() }))?;
        self.client.call(&format!("DELETE {FUNCTIONS}/{}", function.name), b"")?;
        self.systems.forget(function);
        self.client.ask("POST /v1/templates/-/gc", json!({}))?;
        let lazily = json!({ "tier": tier.name(), "lazy": true });
        self.client.ask(&format!("{template}/pull"), lazily).map(drop)
    }

    /// Has the next start of a function find nothing of it in memory.
    pub fn chill(&self, function: &Function) -> Result<()> {
        self.systems.chill(function)?;
        let stored = WalkDir::new(self.data_dir.path().join("templates")).into_iter().flatten();
        let files = stored.filter(|it| it.file_type().is_file());
        Ok(files.filter_map(|it| File::open(it.path()).ok()).try_for_each(|it| uncache(&it))?)
    }

    /// What the kernel says of a function's first instance, in one of its files in `/proc`.
    pub fn inspect(&self, function: &Function, file: &str) -> Result<String> {
        let pids = self.client.pids(function)?;
        let pid = pids.first().context("there is no instance")?;
        Ok(fs::read_to_string(format!("/proc/{pid}/{file}"))?)
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.workload.name, self.system.name())
    }
}
