//! One invocation, from its admission to giving its instance back.

mod admission;
mod streaming;

use std::fmt::Write;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout, timeout_at};
use uuid::Uuid;

pub use self::admission::Admission;
pub use self::streaming::Streaming;
use crate::activity::Turn;
use crate::backend::{Ended, Invocation, Log, Outcome, Reply, Sink};
use crate::cluster::{Cluster, Need, calls};
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::failure::Failure;
use crate::function::{Function, Target, Traits};
use crate::http::in_proportion_to;
use crate::instances::{Lease, Start};
use crate::node::Node;
use crate::preparer::{InitFailure, Unprepared, initialise};
use crate::scheduler::SETTLING;

/// How many instances a request is offered to, when each dies before taking it.
const DELIVERIES: u32 = 4;

/// What a caller asks of a function.
#[derive(Clone, Serialize, Deserialize)]
pub struct Call {
    pub request_id: String,
    pub function_arn: String,
    pub trace_id: String,
    pub client_context: String,
    /// Between nodes it travels apart.
    #[serde(skip)]
    pub payload: Bytes,
    /// Whether the caller is a function on this node.
    #[serde(skip)]
    pub is_chained: bool,
}

/// An invocation that reached the function, for better or worse.
pub struct Completion {
    pub result: Result<Bytes, Failure>,
    pub start: Start,
    /// What the function printed, between Lambda's `START`, and its `END` and `REPORT`.
    pub log: Log,
}

/// The same, before it is reported.
struct Run {
    result: Result<Bytes, Failure>,
    start: Start,
    /// From the request's arrival until it was sent to an instance.
    wait: Duration,
    duration: Duration,
    /// Unknown if the guest never said.
    peak_mib: Option<u32>,
}

impl Call {
    /// With no `trace_id` it gets one, which takes its randomness from `id`.
    pub fn new(id: Uuid, target: &Target, trace_id: Option<&str>, payload: Bytes) -> Self {
        let new_trace = || {
            let (now, random) = (jiff::Timestamp::now().as_second(), id.as_u128() >> 32);
            format!("Root=1-{now:08x}-{random:024x};Sampled=0")
        };
        Self {
            request_id: id.to_string(),
            function_arn: target.arn(),
            trace_id: trace_id.map_or_else(new_trace, Into::into),
            client_context: String::new(),
            payload,
            is_chained: false,
        }
    }

    pub fn with(self, payload: Bytes) -> Self {
        Self { payload, ..self }
    }

    /// A caller's `body` as an event, which must be JSON. Nothing is built and nothing recurses, so
    /// any depth is safe.
    pub fn event(body: Bytes) -> Result<Bytes, ApiError> {
        let event = if body.is_empty() { Bytes::from_static(b"{}") } else { body };
        let check = || -> Result<IgnoredAny, Box<dyn std::error::Error>> {
            Ok(serde_json::from_str(str::from_utf8(&event)?)?)
        };
        let malformed = |error| {
            Kind::InvalidRequestContent
                .because(format!("Could not parse request body into json: {error}"))
        };
        in_proportion_to(&event, check).map_err(malformed).and(Ok(event))
    }
}

/// Runs `call` on an instance. The handler runs at most once. With a `sink`, its result goes there
/// as it is written.
pub async fn invoke(
    node: &Node,
    admission: Admission,
    call: &Call,
    sink: Option<&Sink>,
) -> Result<Completion, ApiError> {
    match &node.cluster {
        None => invoke_here(node, &admission, call, sink).await,
        // Boxed, so that the future of a lone server's invocation need not have room for it.
        Some(cluster) => Box::pin(invoke_somewhere(cluster, node, admission, call, sink)).await,
    }
}

async fn invoke_somewhere(
    cluster: &Cluster,
    node: &Node,
    admission: Admission,
    call: &Call,
    sink: Option<&Sink>,
) -> Result<Completion, ApiError> {
    let _counted = Turn::take(&cluster.calls, u64::MAX);
    let need = if call.is_chained { Need::ChainedCall } else { Need::Call };
    let completion = match cluster.place(node, &admission.entry, &admission.deployment, need).await
    {
        Ok(Some(line)) => calls::forward(line, &admission, call, sink).await,
        Ok(None) => invoke_here(node, &admission, call, sink).await,
        Err(error) => Err(error),
    };
    admission.release().await;
    completion
}

/// [`invoke`], on one of this node's instances.
pub async fn invoke_here(
    node: &Node,
    admission: &Admission,
    call: &Call,
    sink: Option<&Sink>,
) -> Result<Completion, ApiError> {
    let (arrived, id) = (Instant::now(), &call.request_id);
    let _counted = (admission.count(), Turn::take(&node.running, u64::MAX));
    let Deployment { function, activity, .. } = &*admission.deployment;
    let mut log = Log::kept_by(activity.journal.pen(Some(id)));
    log.push_line(&format!("START RequestId: {id} Version: {}", function.version));
    let run = deliver(node, admission, call, sink, &mut log).await;
    let run = run.inspect_err(|error| {
        activity.throttles.add((error.kind == Kind::TooManyRequests).into());
        log.push_line(&format!("quickmatch: {}", error.message));
    })?;
    activity.count(run.start, arrived.elapsed(), run.result.is_err());
    log.push_line(&format!("END RequestId: {id}"));
    log.push_line(&run.report(function, id));
    Ok(Completion { result: run.result, start: run.start, log })
}

async fn deliver(
    node: &Node,
    admission: &Admission,
    call: &Call,
    sink: Option<&Sink>,
    log: &mut Log,
) -> Result<Run, ApiError> {
    let (arrived, mut deliveries) = (Instant::now(), 0);
    if let Function { name, traits: Traits { service_port: Some(port), .. }, .. } =
        &admission.deployment.function
    {
        return Err(ApiError::invalid(format!(
            "{name} is a service. It takes connections on port {port}, and no invocations"
        )));
    }
    loop {
        deliveries += 1;
        let lease = match obtain(node, admission, log).await? {
            Ok(lease) => lease,
            Err(failure) => return Ok(failure.into()),
        };
        match run(lease, admission, call, sink, log, arrived).await {
            Err(_) if deliveries < DELIVERIES => {}
            run => return run.map_err(|it| ApiError::host("hand the request to an instance", it)),
        }
    }
}

/// An instance that is ready for work, unless the function's initialisation fails.
pub async fn obtain(
    node: &Node,
    admission: &Admission,
    log: &mut Log,
) -> Result<Result<Lease, InitFailure>, ApiError> {
    let (mut deployment, mut attempts) = (admission.deployment.clone(), 0);
    loop {
        attempts += 1;
        let may_retry = attempts < DELIVERIES;
        let template = match deployment.template(&node.preparer).await {
            Ok(template) => template,
            // An update has taken its code away.
            Err(Unprepared::Host(_)) if deployment.is_retired() && may_retry => {
                let Function { version, .. } = deployment.function;
                let (target, version) = (deployment.function.target(), version.to_string());
                deployment = node.catalog.version(&target.at(&version))?.serving();
                continue;
            }
            Err(Unprepared::Init(failure)) => {
                log.quote(&failure.log);
                return Ok(Err(failure));
            }
            Err(Unprepared::Host(error)) => return Err(error),
        };
        let mut lease = match node.instances.lease(&deployment, &template).await {
            Err(_) if template.is_lost() && may_retry => continue,
            lease => lease?,
        };
        if lease.start != Start::Cold {
            return Ok(Ok(lease));
        }
        return match initialise(&deployment.function, &mut *lease.instance, log).await {
            Ok(()) => Ok(Ok(lease)),
            Err(Unprepared::Init(failure)) => Ok(Err(failure)),
            Err(Unprepared::Host(error)) => Err(error),
        };
    }
}

/// Fails only if the instance never had the request.
async fn run(
    mut lease: Lease,
    admission: &Admission,
    call: &Call,
    sink: Option<&Sink>,
    log: &mut Log,
    arrived: Instant,
) -> std::io::Result<Run> {
    let (limit, last) = (lease.function().timeout(), lease.function().traits.is_fresh);
    let (began, start) = (Instant::now(), lease.start);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let invocation = Invocation {
        request_id: &call.request_id,
        deadline_ms: (now + limit).as_millis() as u64,
        function_arn: &call.function_arn,
        trace_id: &call.trace_id,
        client_context: &call.client_context,
        last,
        payload: &call.payload,
        sink,
    };
    let answer = timeout_at(began + limit, lease.instance.invoke(&invocation, log)).await;
    let duration = began.elapsed();
    let (result, peak_mib) = match answer {
        Ok(Ok(Reply { outcome, body, peak_mib })) => {
            match outcome {
                Outcome::InitError => drop(lease),
                _ if invocation.last => rewind(lease),
                _ => settle(lease, admission, log, began + limit),
            }
            let result = match outcome {
                Outcome::Result => Ok(body),
                Outcome::Error | Outcome::InitError => Err(Failure::Raised(body)),
                Outcome::TooLarge => Err(Failure::TooLarge),
            };
            (result, Some(peak_mib))
        }
        Ok(Err(Ended::Undelivered(error))) => return Err(error),
        Ok(Err(Ended::Exit { cause, peak_mib })) => (Err(Failure::Exit(cause)), Some(peak_mib)),
        Ok(Err(ended)) => (Err(Failure::of(&ended, &lease.function().name, log)), None),
        Err(_) => (Err(Failure::Timeout(limit)), None),
    };
    Ok(Run { result, start, wait: began - arrived, duration, peak_mib })
}

/// Makes an instance idle again, as its template was.
pub fn rewind(mut lease: Lease) {
    if lease.instance.rewind().is_ok() {
        lease.release();
    }
}

/// Makes an instance idle once its runtime asks for more work. Usually it already has, and then
/// the instance is idle before the caller hears, so that the caller's next request finds it.
fn settle(mut lease: Lease, admission: &Admission, log: &mut Log, deadline: Instant) {
    let ready = pin!(lease.instance.ready(log)).poll(&mut Context::from_waker(Waker::noop()));
    match ready {
        Poll::Ready(Ok(())) => lease.release(),
        Poll::Ready(Err(_)) => {}
        Poll::Pending => {
            lease.settling();
            let (mut late, encore) = (log.sequel(), admission.encore());
            tokio::spawn(async move {
                let mut ready = timeout(SETTLING, lease.instance.ready(&mut late)).await;
                // One that works on after its reply counts against the limits again.
                let turns = ready.is_err().then(encore);
                if turns.is_some() {
                    ready = timeout_at(deadline, lease.instance.ready(&mut late)).await;
                }
                drop(turns);
                if let Ok(Ok(())) = ready {
                    lease.release();
                }
            });
        }
    }
}

impl From<InitFailure> for Run {
    fn from(InitFailure { failure, duration: wait, .. }: InitFailure) -> Self {
        let (result, start) = (Err(failure), Start::Cold);
        Self { result, start, wait, duration: Duration::ZERO, peak_mib: None }
    }
}

impl Run {
    /// Lambda's `REPORT` line.
    fn report(&self, function: &Function, request_id: &str) -> String {
        let millis = |duration: Duration| duration.as_secs_f64() * 1e3;
        let mut report = format!(
            "REPORT RequestId: {request_id}\tDuration: {:.2} ms\tBilled Duration: {} ms\t\
             Memory Size: {} MB\t",
            millis(self.duration),
            millis(self.duration).ceil(),
            function.settings.memory_mib,
        );
        if let Some(peak_mib) = self.peak_mib {
            _ = write!(report, "Max Memory Used: {peak_mib} MB\t");
        }
        if self.start == Start::Cold {
            _ = write!(report, "Init Duration: {:.2} ms\t", millis(self.wait));
        }
        match self.result.as_ref().map_err(|failure| (failure, failure.error_type())) {
            Err((Failure::Timeout(_), _)) => report += "Status: timeout",
            Err((_, Some(name))) => _ = write!(report, "Status: error\tError Type: {name}"),
            Ok(_) | Err((_, None)) => {}
        }
        report
    }
}
