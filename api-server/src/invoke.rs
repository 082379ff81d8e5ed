//! One invocation, from finding an instance to giving it back.

use std::fmt::Write;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tokio::time::{Instant, timeout_at};

use crate::backend::{Ended, Invocation, Log, Outcome, Reply};
use crate::deployment::Deployment;
use crate::error::ApiError;
use crate::failure::Failure;
use crate::function::Function;
use crate::instances::{Instances, Lease, Start};
use crate::preparer::{InitFailure, Preparer, Unprepared, initialise};

/// How many instances a request is offered to, when each dies before taking it.
const DELIVERIES: u32 = 4;

/// What a caller asks of a function.
pub struct Call<'a> {
    pub request_id: &'a str,
    pub function_arn: &'a str,
    pub trace_id: &'a str,
    pub client_context: &'a str,
    pub payload: &'a [u8],
}

/// An invocation that reached the function, for better or worse.
pub struct Completion {
    pub result: Result<Bytes, Failure>,
    pub start: Start,
    output: Log,
    /// From the request's arrival until it was sent to an instance.
    wait: Duration,
    duration: Duration,
    /// Unknown if the guest never said.
    peak_mib: Option<u32>,
}

/// Runs `call` on an instance of `deployment`. The handler runs at most once.
pub async fn invoke(
    preparer: &Preparer,
    instances: &Arc<Instances>,
    deployment: &Arc<Deployment>,
    call: &Call<'_>,
) -> Result<Completion, ApiError> {
    let arrived = Instant::now();
    let mut deliveries = 0;
    loop {
        deliveries += 1;
        let template = match deployment.template(preparer).await {
            Ok(template) => template,
            Err(unprepared) => return report(unprepared),
        };
        let mut lease = match instances.lease(deployment, &template).await {
            Err(_) if template.is_lost() && deliveries < DELIVERIES => continue,
            lease => lease?,
        };
        let mut output = Log::default();
        if lease.start == Start::Cold
            && let Err(unprepared) =
                initialise(&deployment.function, &mut *lease.instance, &mut output).await
        {
            return report(unprepared);
        }
        match run(lease, &deployment.function, call, arrived, output).await {
            Ok(completion) => return Ok(completion),
            Err(error) if deliveries == DELIVERIES => {
                return Err(ApiError::host("hand the request to an instance", error));
            }
            Err(_) => {}
        }
    }
}

fn report(unprepared: Unprepared) -> Result<Completion, ApiError> {
    match unprepared {
        Unprepared::Init(failure) => Ok(failure.into()),
        Unprepared::Host(error) => Err(error),
    }
}

/// Fails only if the instance never had the request.
async fn run(
    mut lease: Lease,
    function: &Function,
    call: &Call<'_>,
    arrived: Instant,
    mut output: Log,
) -> std::io::Result<Completion> {
    let (began, limit, start) = (Instant::now(), function.timeout(), lease.start);
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let invocation = Invocation {
        request_id: call.request_id,
        deadline_ms: (now + limit).as_millis() as u64,
        function_arn: call.function_arn,
        trace_id: call.trace_id,
        client_context: call.client_context,
        last: function.is_fresh(),
        payload: call.payload,
    };
    let answer = timeout_at(began + limit, lease.instance.invoke(&invocation, &mut output)).await;
    let duration = began.elapsed();
    let (result, peak_mib) = match answer {
        Ok(Ok(Reply { outcome, body, peak_mib })) => {
            match outcome {
                Outcome::InitError => drop(lease),
                _ if invocation.last => rewind(lease),
                _ => settle(lease, &mut output, began + limit),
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
        Ok(Err(lost)) => (Err(Failure::of(&lost, &function.name, &mut output)), None),
        Err(_) => (Err(Failure::Timeout(limit)), None),
    };
    Ok(Completion { result, start, output, wait: began - arrived, duration, peak_mib })
}

fn rewind(mut lease: Lease) {
    if lease.instance.rewind().is_ok() {
        lease.release();
    }
}

/// Makes an instance idle once its runtime asks for more work. Usually it already has, and then
/// the instance is idle before the caller hears, so that the caller's next request finds it.
fn settle(mut lease: Lease, output: &mut Log, deadline: Instant) {
    let ready = pin!(lease.instance.ready(output)).poll(&mut Context::from_waker(Waker::noop()));
    match ready {
        Poll::Ready(Ok(())) => lease.release(),
        Poll::Ready(Err(_)) => {}
        Poll::Pending => {
            lease.settling();
            tokio::spawn(async move {
                let mut unread = Log::default();
                if let Ok(Ok(())) = timeout_at(deadline, lease.instance.ready(&mut unread)).await {
                    lease.release();
                }
            });
        }
    }
}

impl From<InitFailure> for Completion {
    fn from(InitFailure { failure, log, duration }: InitFailure) -> Self {
        let (result, start) = (Err(failure), Start::Cold);
        Self {
            result,
            start,
            output: log,
            wait: duration,
            duration: Duration::ZERO,
            peak_mib: None,
        }
    }
}

impl Completion {
    /// What the function printed, between Lambda's `START`, and its `END` and `REPORT`.
    pub fn log(&self, function: &Function, request_id: &str) -> Log {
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
        let mut log = Log::default();
        log.push_line(&format!("START RequestId: {request_id} Version: {}", function.version));
        log.push(self.output.tail());
        log.push_line(&format!("END RequestId: {request_id}"));
        log.push_line(&report);
        log
    }
}
