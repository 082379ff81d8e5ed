//! From a function's code to its template.

use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_image::{
    FunctionSpec, Runtime, RuntimeError, RuntimeImage, RuntimeStore, TASK_ROOT,
};
use quickmatch_snapshotd as snapshotd;
use tokio::sync::Semaphore;
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::error::Elapsed;
use tokio::time::{Instant, timeout};

use crate::account::REGION;
use crate::backend::{Backend, Cloning, Instance, Log, PrepareError, Spec, Template};
use crate::code::{Code, CodeStore};
use crate::error::{ApiError, Kind};
use crate::failure::Failure;
use crate::function::Function;
use crate::templates::SavedFunction;
use crate::versioned::Versioned;

/// Lambda gives initialisation this long, and then the function's timeout as well.
const INIT_ALLOWANCE: Duration = Duration::from_secs(10);

/// How many functions may initialise at once. Each takes a VM.
const AT_ONCE: usize = 8;

/// Why a function has no template.
#[derive(Clone, Debug)]
pub enum Unprepared {
    /// Its initialisation failed.
    Init(InitFailure),
    /// The host could not try.
    Host(ApiError),
}

/// An initialisation that failed.
#[derive(Clone, Debug)]
pub struct InitFailure {
    pub failure: Failure,
    pub log: Log,
    pub duration: Duration,
}

impl From<ApiError> for Unprepared {
    fn from(error: ApiError) -> Self {
        Self::Host(error)
    }
}

/// Everything that it takes to make templates.
pub struct Preparer {
    pub code: CodeStore,
    pub templates: Arc<snapshotd::Store>,
    backend: Arc<dyn Backend>,
    runtimes: Arc<RuntimeStore>,
    /// The runtimes that the host had when it was last searched, the preferred one first.
    installed: Mutex<Vec<Runtime>>,
    hash_seed: u32,
    turns: Semaphore,
}

impl Preparer {
    pub fn new(
        backend: Arc<dyn Backend>,
        code: CodeStore,
        templates: Arc<snapshotd::Store>,
        runtimes: RuntimeStore,
        hash_seed: u32,
    ) -> Self {
        let (installed, turns) = (Mutex::default(), Semaphore::new(AT_ONCE));
        Self { code, templates, backend, runtimes: Arc::new(runtimes), installed, hash_seed, turns }
    }

    /// The first of the host's runtimes that `wanted` accepts, or else all of them. It blocks.
    fn find_runtime(&self, wanted: impl Fn(&Runtime) -> bool) -> Result<Runtime, Vec<Runtime>> {
        let mut installed = self.installed.lock();
        if !installed.iter().any(&wanted) {
            *installed = self.runtimes.available();
        }
        installed.iter().copied().find(wanted).ok_or_else(|| installed.clone())
    }

    /// The runtime of whoever names none. It blocks.
    pub fn preferred_python(&self) -> Result<Runtime, ApiError> {
        self.find_runtime(|it| matches!(it, Runtime::Python(_)))
            .map_err(|_| Kind::InvalidParameterValue.because("The server's host has no Python"))
    }

    /// Refuses a runtime that the host lacks, without waiting to build one that it has. It blocks.
    pub fn check_runtime(&self, runtime: Runtime) -> Result<(), ApiError> {
        self.find_runtime(|&it| it == runtime).map(drop).map_err(|available| {
            Kind::InvalidParameterValue.because(RuntimeError::Missing { runtime, available })
        })
    }

    /// Uses a function's stored template, if nothing has changed that calls for a new one.
    pub async fn recall(
        &self,
        function: &Function,
        kept: Option<&Arc<snapshotd::Template>>,
    ) -> Option<Arc<dyn Template>> {
        let kept = kept.filter(|kept| !kept.is_lost())?;
        let _turn = self.turns.acquire().await;
        if let Some(then) = SavedFunction::of(&kept.manifest())?.runtime_image {
            let now = self.runtime_image(function.settings.runtime).await.ok()?;
            now.path().ends_with(then).then_some(())?;
        }
        let recalled = self.backend.recall(kept.clone(), &function.name, function.is_fresh()).await;
        recalled
            .inspect_err(|why| {
                tracing::info!(
                    "{}: making its template again, since {}",
                    function.name,
                    why.to_string().escape_debug()
                )
            })
            .ok()
    }

    /// Unpacks a function's stored code.
    pub async fn restore_code(&self, function: &Function) -> Result<Code, ApiError> {
        let _turn = self.turns.acquire().await;
        block_in_place(|| {
            let doing = format!("read the code of {}", function.name);
            let zip = self.code.load(function).map_err(|error| ApiError::host(&doing, error))?;
            self.code.unpack(&function.domain, &zip)
        })
    }

    /// Runs a function's initialisation, within its time limit.
    pub async fn prepare(
        &self,
        function: &Function,
        code: &Code,
    ) -> Result<Arc<dyn Template>, Unprepared> {
        let _turn = self.turns.acquire().await;
        let spec = self.spec(function, code).await?;
        let (mut log, began) = (Log::default(), Instant::now());
        let outcome = timeout(init_limit(function), self.backend.prepare(&spec, &mut log)).await;
        let template = judge_init(function, outcome, &mut log, began)?;
        tracing::info!("{}: template ready in {:.0?}", function.name, began.elapsed());
        if let Some(warning) = template.warning() {
            tracing::warn!("{}: {warning}", function.name);
        }
        Ok(template)
    }

    /// A runtime's image, which is built on first use.
    pub async fn runtime_image(&self, wanted: Runtime) -> Result<Arc<RuntimeImage>, ApiError> {
        let (runtimes, doing) = (self.runtimes.clone(), format!("prepare the runtime {wanted}"));
        spawn_blocking(move || runtimes.image(wanted))
            .await
            .map_err(|error| ApiError::host(&doing, error))?
            .map_err(|error| ApiError::host(&doing, error))
    }

    async fn spec(&self, function: &Function, code: &Code) -> Result<Spec, ApiError> {
        let Function { domain, name, version, settings, .. } = function;
        let runtime = self.runtime_image(settings.runtime).await?;
        let mut variables = settings.variables.clone();
        if let Runtime::Python(_) = settings.runtime {
            variables.entry("PYTHONHASHSEED".into()).or_insert_with(|| self.hash_seed.to_string());
        }
        let launch = runtime.launch(&FunctionSpec {
            name,
            version,
            handler: &settings.handler,
            region: REGION,
            memory_mib: settings.memory_mib,
            variables: &variables,
        });
        let mut spec = Spec {
            domain: domain.clone(),
            name: name.clone(),
            version: version.clone(),
            runtime_image: runtime.path().into(),
            code_image: code.image.to_path_buf(),
            code_zip: code.zip.to_path_buf(),
            record: function
                .to_value()
                .map_err(|error| ApiError::host("encode a function", error))?,
            argv: launch.argv,
            env: launch.env,
            cwd: TASK_ROOT.into(),
            memory_mib: settings.memory_mib,
            fresh: function.is_fresh(),
            cloning: function.cloning(),
        };
        if spec.cloning == Cloning::Never {
            spec.set_on_demand();
        }
        Ok(spec)
    }
}

/// Has a new instance run whatever initialisation its template has not, within the time limit.
pub async fn initialise(
    function: &Function,
    instance: &mut dyn Instance,
    log: &mut Log,
) -> Result<(), Unprepared> {
    let began = Instant::now();
    let outcome = timeout(init_limit(function), instance.initialise(log)).await;
    judge_init(function, outcome, log, began)
}

fn init_limit(function: &Function) -> Duration {
    INIT_ALLOWANCE + function.timeout()
}

fn judge_init<T>(
    function: &Function,
    outcome: Result<Result<T, PrepareError>, Elapsed>,
    log: &mut Log,
    began: Instant,
) -> Result<T, Unprepared> {
    let failure = match outcome {
        Ok(Ok(initialised)) => return Ok(initialised),
        Ok(Err(PrepareError::Host(error))) => {
            let doing = format!("make a template of {}", function.name);
            return Err(ApiError::host(&doing, error).into());
        }
        Ok(Err(PrepareError::Init(body))) => Failure::Raised(body),
        Ok(Err(PrepareError::Ended(ended))) => Failure::of(&ended, &function.name, log),
        Err(_) => Failure::Timeout(init_limit(function)),
    };
    tracing::warn!("{}: initialisation failed", function.name);
    Err(Unprepared::Init(InitFailure { failure, log: take(log), duration: began.elapsed() }))
}
