//! From a function's code to its template.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quickmatch_image::{
    Container, FunctionSpec, Runtime, RuntimeError, RuntimeImage, RuntimeStore, TASK_ROOT,
};
use quickmatch_snapshotd as snapshotd;
use tokio::sync::Semaphore;
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::error::Elapsed;
use tokio::time::{Instant, timeout};

use crate::account::REGION;
use crate::backend::{Backend, Cloning, Instance, Log, Network, PrepareError, Spec, Template};
use crate::cluster::Courier;
use crate::code::{Code, CodeStore};
use crate::error::ApiError;
use crate::failure::Failure;
use crate::function::Function;
use crate::journal::Journal;
use crate::roles::{self, Roles};
use crate::shm::{Hub, Member};
use crate::templates::SavedFunction;
use crate::tenants::Tenants;
use crate::versioned::Versioned;

/// Lambda gives initialisation this long, and then the function's timeout as well.
const INIT_ALLOWANCE: Duration = Duration::from_secs(10);

/// How many stored templates may be loaded at once. Each takes a thread.
const RECALLS_AT_ONCE: usize = 8;

/// What a container is given as its runtime, and never mounts.
const UNUSED_RUNTIME: Runtime = Runtime::ProvidedAl2023;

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
    /// The end of what it printed.
    pub log: Vec<u8>,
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
    /// Present in a cluster.
    pub courier: Option<Arc<Courier>>,
    backend: Arc<dyn Backend>,
    runtimes: Arc<RuntimeStore>,
    /// The runtimes that the host had when it was last searched, the preferred one first.
    installed: Mutex<Vec<Runtime>>,
    tenants: Arc<Tenants>,
    roles: Roles,
    hub: Arc<Hub>,
    recalls: Semaphore,
}

impl Preparer {
    pub fn new(
        backend: Arc<dyn Backend>,
        code: CodeStore,
        templates: Arc<snapshotd::Store>,
        runtimes: RuntimeStore,
        tenants: Arc<Tenants>,
        roles: Roles,
        hub: Arc<Hub>,
    ) -> Self {
        let (installed, recalls) = (Mutex::default(), Semaphore::new(RECALLS_AT_ONCE));
        Self {
            code,
            templates,
            courier: None,
            backend,
            runtimes: Arc::new(runtimes),
            installed,
            tenants,
            roles,
            hub,
            recalls,
        }
    }

    pub fn with_courier(self, courier: Option<Arc<Courier>>) -> Self {
        Self { courier, ..self }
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
            .map_err(|_| ApiError::invalid("The server's host has no Python"))
    }

    /// Refuses a runtime that the host lacks, without waiting to build one that it has. It blocks.
    pub fn check_runtime(&self, runtime: Runtime) -> Result<(), ApiError> {
        self.find_runtime(|&it| it == runtime)
            .map(drop)
            .map_err(|available| ApiError::invalid(RuntimeError::Missing { runtime, available }))
    }

    /// Uses a function's stored template, if nothing has changed that calls for a new one.
    pub async fn recall(
        &self,
        function: &Function,
        kept: Option<&Arc<snapshotd::Template>>,
    ) -> Option<Arc<dyn Template>> {
        let kept = kept.filter(|kept| !kept.is_lost())?;
        let _turn = self.recalls.acquire().await;
        if let Some(then) = SavedFunction::of(&kept.manifest())?.runtime_image {
            let now = self
                .runtime_image(function.settings.runtime.unwrap_or(UNUSED_RUNTIME))
                .await
                .ok()?;
            now.path().ends_with(then).then_some(())?;
        }
        let (network, is_fresh) = (self.network(function).ok()?, function.traits.is_fresh);
        let recalled = self.backend.recall(kept.clone(), network, is_fresh).await;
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

    /// Whoever unpacks and initialises `function` must hold one of these.
    pub fn turns(&self, function: &Function) -> Result<Arc<Semaphore>, ApiError> {
        Ok(self.tenants.living(&function.domain)?.shares.inits.clone())
    }

    /// Unpacks a function's stored code.
    pub async fn restore_code(&self, function: &Function) -> Result<Code, ApiError> {
        // One that has just been replaced has none, and that is no fault of the host's.
        let _holds = self.code.hold_all(function)?;
        self.gather(function).await?;
        block_in_place(|| self.code.unpack(function))
    }

    /// Fetches whatever of that only other nodes have.
    pub async fn gather(&self, function: &Function) -> Result<(), ApiError> {
        let Some(courier) = &self.courier else { return Ok(()) };
        for blob in Vec::from_iter(function.blobs()) {
            courier.gather(&function.domain, blob).await?;
        }
        Ok(())
    }

    /// Runs a function's initialisation, within its time limit.
    pub async fn prepare(
        &self,
        function: &Function,
        code: &Code,
        journal: &Arc<Journal>,
    ) -> Result<Arc<dyn Template>, Unprepared> {
        let spec = self.spec(function, code).await?;
        let (mut log, began) = (Log::kept_by(journal.pen(None)), Instant::now());
        let outcome = timeout(init_limit(function), self.backend.prepare(&spec, &mut log)).await;
        let template = judge_init(function, outcome, &mut log, began)?;
        tracing::info!("{}: template ready in {:.0?}", function.name, began.elapsed());
        for warning in template.warning().into_iter().chain(function.settings.noted.warnings()) {
            journal.note(None, &warning);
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

    fn network(&self, function: &Function) -> Result<Network, ApiError> {
        let tenant = self.tenants.living(&function.domain)?;
        let issuer = self.roles.find(&tenant.account, &function.settings.role);
        let (domain, function) = (function.domain.clone(), function.name.clone());
        let member = Some(Member { hub: self.hub.clone(), domain, function: function.clone() });
        Ok(Network { egress: tenant.egress.clone(), function, issuer, member })
    }

    /// The function's variables, and ours where it has none of that name.
    fn variables(
        &self,
        function: &Function,
        network: &Network,
    ) -> Result<BTreeMap<String, String>, ApiError> {
        let Function { domain, settings, .. } = function;
        let hash_seed = self.tenants.living(domain)?.account.hash_seed.to_string();
        let mut ours = Vec::new();
        if let Some(Runtime::Python(_)) = settings.runtime {
            ours.push(("PYTHONHASHSEED", hash_seed.as_str()));
        }
        if let Some(level) = settings.noted.log_level() {
            ours.extend([("AWS_LAMBDA_LOG_FORMAT", "JSON"), ("AWS_LAMBDA_LOG_LEVEL", level)]);
        }
        ours.extend(network.issuer.iter().flat_map(|_| roles::VARIABLES));
        let ours = ours.into_iter().map(|(name, value)| (name.into(), value.into()));
        Ok(ours.chain(settings.variables.clone()).collect())
    }

    async fn spec(&self, function: &Function, code: &Code) -> Result<Spec, ApiError> {
        let Function { domain, name, settings, .. } = function;
        let runtime = self.runtime_image(settings.runtime.unwrap_or(UNUSED_RUNTIME)).await?;
        let (version, network) = (function.version.to_string(), self.network(function)?);
        let described = FunctionSpec {
            name,
            version: &version,
            handler: settings.handler.as_deref().unwrap_or_default(),
            region: REGION,
            memory_mib: settings.memory_mib,
            variables: &self.variables(function, &network)?,
        };
        let (launch, cwd) = match container_of(function).transpose()? {
            Some(container) => (container.launch(&described), container.working_directory),
            None => (runtime.launch_with(&described, &code.contents), TASK_ROOT.into()),
        };
        let mut spec = Spec {
            domain: domain.clone(),
            name: name.clone(),
            version,
            runtime_image: runtime.path().into(),
            code_image: code.image.to_path_buf(),
            layout: code.layout,
            code_zip: code.sources.to_path_buf(),
            record: function
                .to_value()
                .map_err(|error| ApiError::host("encode a function", error))?,
            argv: launch.argv,
            env: launch.env,
            cwd,
            memory_mib: settings.memory_mib,
            fresh: function.traits.is_fresh,
            gates: function.traits.gates,
            service_port: function.traits.service_port,
            cloning: function.cloning(),
            network,
        };
        if spec.cloning == Cloning::Never {
            spec.set_on_demand();
        }
        Ok(spec)
    }
}

/// If `function` is a container, how that is run once its `ImageConfig` is applied.
pub fn container_of(function: &Function) -> Option<Result<Container, ApiError>> {
    let mut container = function.package.image.as_ref()?.container.clone();
    let config = function.settings.image_config.clone();
    if !config.entry_point.is_empty() {
        container.entrypoint = config.entry_point;
    }
    if !config.command.is_empty() {
        container.command = config.command;
    }
    if !config.working_directory.is_empty() {
        container.working_directory = config.working_directory;
    }
    Some(match container.entrypoint.is_empty() && container.command.is_empty() {
        true => {
            Err(ApiError::invalid("The image has no ENTRYPOINT or CMD. Give one in ImageConfig"))
        }
        false => Ok(container),
    })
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
    Err(Unprepared::Init(InitFailure {
        failure,
        log: log.tail().into(),
        duration: began.elapsed(),
    }))
}
