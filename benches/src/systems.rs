//! The systems that are compared. One backend serves them all, and is told which a function is on.

mod baseline;
mod codes;
pub mod firecracker;
pub mod native;
mod shelf;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_api_server::backend::{
    Backend, Instance, Invocation, Log, Network, PrepareError, Spec, Template, async_trait,
};
use quickmatch_api_server::microvm::{MicroVms, Tuning, VmTemplate};
use quickmatch_guest::KERNEL;
use quickmatch_jailer::Pool;
use quickmatch_snapshotd::{self as snapshotd, Store};

pub use self::baseline::Baseline;
pub use self::codes::Codes;
use self::firecracker::FirecrackerTemplate;
pub use self::shelf::{Shelf, memory_file, path_of, uncache};
use crate::bench::Bench;
use crate::rig::Function;
use crate::workload::Workload;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum System {
    /// Ours, under a load that decides how each call starts.
    Quickmatch,
    Cold,
    Rewind,
    Warm,
    /// `Cold` with no sandbox ready.
    Unpooled,
    /// `Cold` with no working set.
    Unprepopulated,
    Native,
    Lazy,
    Reap,
    FaaSnap,
    Firecracker,
}

impl System {
    /// Ours, and the three that restore in our VMM.
    pub const RIVALS: [Self; 4] = [Self::Quickmatch, Self::Lazy, Self::Reap, Self::FaaSnap];

    /// Its name in reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Quickmatch => "quickmatch",
            Self::Cold => "cold",
            Self::Rewind => "rewind",
            Self::Warm => "warm",
            Self::Unpooled => "no-pool",
            Self::Unprepopulated => "no-prepopulation",
            Self::Native => "native",
            Self::Lazy => "lazy",
            Self::Reap => "reap",
            Self::FaaSnap => "faasnap",
            Self::Firecracker => "firecracker",
        }
    }

    /// What `X-Quickmatch-Start` must say of each invocation that is timed alone.
    pub fn start(self) -> &'static str {
        match self {
            Self::Rewind => "rewind",
            Self::Warm | Self::Native => "warm",
            _ => "cold",
        }
    }

    /// The system whose templates it uses.
    fn maker(self) -> Self {
        if matches!(self, Self::Quickmatch | Self::Warm) { Self::Cold } else { self }
    }
}

/// A template, by the kind that it is.
#[derive(Clone)]
pub enum Made {
    Ours(Arc<VmTemplate>),
    Baseline(Arc<Baseline>),
    Firecracker(Arc<FirecrackerTemplate>),
    Other(Arc<dyn Template>),
}

pub struct Systems {
    vmm: PathBuf,
    firecracker: Option<PathBuf>,
    store: Arc<Store>,
    codes: Arc<Codes>,
    shelf: Shelf,
    /// Each is made when it is first needed, so that no baseline pays for our ready sandboxes.
    backends: Mutex<HashMap<System, Arc<MicroVms>>>,
    /// By the name of each function.
    expected: Mutex<HashMap<String, (Arc<Workload>, System)>>,
    /// By workload, and by the system that made each.
    templates: Mutex<HashMap<(String, System), Made>>,
}

/// A template that the server must not take for a function's own, since another has it too.
struct Borrowed(Arc<dyn Template>);

impl Systems {
    pub fn new(bench: &Bench, store: Arc<Store>, shelf: Shelf) -> Self {
        let (vmm, firecracker) = (bench.vmm.clone(), bench.options.firecracker.clone());
        let (backends, expected, templates) = Default::default();
        let codes = bench.codes.clone();
        Self { vmm, firecracker, store, codes, shelf, backends, expected, templates }
    }

    /// Hears of a function that is about to be deployed, and gives the zip to deploy.
    pub fn expect(&self, function: &Function) -> anyhow::Result<Vec<u8>> {
        let Function { name, workload, system } = function;
        self.expected.lock().insert(name.clone(), (workload.clone(), *system));
        self.codes.zip(workload)
    }

    pub fn template(&self, function: &Function) -> Option<Made> {
        self.templates.lock().get(&key(&function.workload, function.system)).cloned()
    }

    pub fn has_template(&self, workload: &Workload, system: System) -> bool {
        self.templates.lock().contains_key(&key(workload, system))
    }

    pub fn forget(&self, function: &Function) {
        self.templates.lock().remove(&key(&function.workload, function.system));
    }

    /// Takes a function's template out of memory.
    pub fn chill(&self, function: &Function) -> io::Result<()> {
        match self.template(function) {
            Some(Made::Baseline(baseline)) => baseline.files().try_for_each(uncache),
            Some(Made::Firecracker(template)) => template.files().try_for_each(uncache),
            made => {
                made.map(Made::erase).inspect(|it| it.kept().iter().for_each(|kept| kept.evict()));
                Ok(())
            }
        }
    }

    /// What our templates take.
    pub fn pooled_bytes(&self) -> u64 {
        self.store.pools().held_bytes()
    }

    fn backend(&self, system: System) -> io::Result<Arc<MicroVms>> {
        let (system, tuning) = match system {
            System::Unpooled => (system, Tuning { sandboxes: 0, ..Tuning::default() }),
            System::Unprepopulated => (system, Tuning { prepopulates: false, ..Tuning::default() }),
            _ => (System::Cold, Tuning::default()),
        };
        let mut backends = self.backends.lock();
        if let Some(known) = backends.get(&system) {
            return Ok(known.clone());
        }
        let jails = Pool::open(None, MicroVms::SPARE_JAILS)?;
        let backend = MicroVms::tuned(self.store.clone(), &self.vmm, jails, KERNEL, tuning)?;
        Ok(backends.entry(system).or_insert(backend.into()).clone())
    }

    async fn make(
        &self,
        workload: &Arc<Workload>,
        system: System,
        spec: &Spec,
        log: &mut Log,
    ) -> Result<Made, PrepareError> {
        Ok(match (system, &self.firecracker) {
            (System::Native, _) => Made::Other(Arc::new(native::Native(workload.clone()))),
            (System::Firecracker, Some(binary)) => Made::Firecracker(
                firecracker::prepare(binary, &self.shelf, spec, log).await?.into(),
            ),
            (System::Lazy | System::Reap | System::FaaSnap, _) => {
                let (shelf, lesson) = (&self.shelf, &workload.lesson);
                let known = self.templates.lock().get(&key(workload, System::Lazy)).cloned();
                let lazy = match known {
                    Some(Made::Baseline(lazy)) => lazy,
                    _ => Baseline::boot(&self.vmm, shelf, spec, lesson, log).await?.into(),
                };
                Made::Baseline(lazy.record(system, shelf, lesson).await?)
            }
            _ => Made::Ours(self.backend(system)?.build(spec, log).await?.into()),
        })
    }

    fn role(&self, function: &str) -> io::Result<(Arc<Workload>, System)> {
        let role = self.expected.lock().get(function).cloned();
        role.ok_or_else(|| io::Error::other("the function was not expected"))
    }
}

fn key(workload: &Workload, system: System) -> (String, System) {
    (workload.name.clone(), system.maker())
}

impl Made {
    pub fn erase(self) -> Arc<dyn Template> {
        match self {
            Self::Ours(template) => template,
            Self::Baseline(template) => template,
            Self::Firecracker(template) => template,
            Self::Other(template) => template,
        }
    }
}

#[async_trait]
impl Backend for Systems {
    async fn prepare(&self, spec: &Spec, log: &mut Log) -> Result<Arc<dyn Template>, PrepareError> {
        let (workload, system) = self.role(&spec.name)?;
        if let Some(known) = self.templates.lock().get(&key(&workload, system)) {
            return Ok(Arc::new(Borrowed(known.clone().erase())));
        }
        let made =
            self.make(&workload, system, &self.codes.complete(&workload, spec)?, log).await?;
        self.templates.lock().insert(key(&workload, system), made.clone());
        Ok(made.erase())
    }

    async fn recall(
        &self,
        kept: Arc<snapshotd::Template>,
        network: Network,
        fresh: bool,
    ) -> io::Result<Arc<dyn Template>> {
        let (workload, system) = self.role(network.function())?;
        let template = self.backend(system)?.recall(kept, network, fresh).await?;
        self.templates.lock().insert(key(&workload, system), Made::Other(template.clone()));
        Ok(template)
    }
}

#[async_trait]
impl Template for Borrowed {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        self.0.clone().start().await
    }

    async fn start_lean(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        self.0.clone().start_lean().await
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        self.0.figures()
    }
}

/// A request that is made with no front end.
pub fn invocation(payload: &[u8]) -> Invocation<'_> {
    Invocation {
        request_id: "00000000-0000-4000-8000-000000000000",
        deadline_ms: jiff::Timestamp::now().as_millisecond() as u64 + 60_000,
        function_arn: "arn:aws:lambda:us-east-1:000000000000:function:bench",
        trace_id: "Root=1-00000000-000000000000000000000000;Sampled=0",
        client_context: "",
        last: false,
        payload,
        sink: None,
    }
}
