//! What functions are doing, as JSON and for Prometheus.

use std::collections::HashMap;
use std::fmt::Write;

use axum::Extension;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use quickmatch_abi::shm::sidecar::Counts;
use quickmatch_gateway::Status;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::gatekeeper::Admitted;
use super::{Json, Shared};
use crate::account::OPERATOR;
use crate::activity::{BOUNDS_US, Count};
use crate::catalog::Entry;
use crate::error::ApiError;
use crate::instances::Start;
use crate::node::Node;
use crate::scheduler;
use crate::survey::{Query, survey};

/// A function's figures, of all its versions. Counts begin when the server does.
#[derive(Serialize, ToSchema)]
#[schema(as = FunctionFigures)]
pub struct Figures {
    name: String,
    /// Calls under way.
    busy: u64,
    /// Instances that are idle or frozen.
    idle: u64,
    /// Events that wait or run.
    queued: u64,
    /// Calls that have reached the function, by kind of start.
    cold: u64,
    warm: u64,
    rewind: u64,
    /// Those of them that failed.
    errors: u64,
    throttles: u64,
    /// Events that were given up on.
    failed_events: u64,
    /// The time of all its calls together.
    latency_us: u64,
    /// The calls within each of `bounds_us`, and not within the one before.
    latencies: Vec<u64>,
    /// What its sidecar's metrics handler has counted.
    messages_sent: u64,
    messages_received: u64,
    bytes_sent: u64,
    bytes_received: u64,
    messages_denied: u64,
    messages_delayed: u64,
}

/// The shared memory that an account's instances hold.
#[derive(Serialize, ToSchema)]
pub struct SharedMemory {
    /// A connection has two, until one side lets go.
    connection_ends: u64,
    region_bytes: u64,
}

#[derive(Serialize, ToSchema)]
pub struct FunctionList {
    functions: Vec<Figures>,
    bounds_us: Vec<u64>,
    shared_memory: SharedMemory,
}

/// A metric's name, type and meaning, and how to read it.
type Metric = (&'static str, &'static str, &'static str, fn(&Figures) -> u64);

/// What follows its name, what follows the function's labels, and a value.
type Sample = (&'static str, String, f64);

const METRICS: [Metric; 12] = [
    ("errors_total", "counter", "Calls that the function failed.", |it| it.errors),
    ("throttles_total", "counter", "Calls refused for want of concurrency.", |it| it.throttles),
    ("failed_events_total", "counter", "Events that were given up on.", |it| it.failed_events),
    ("concurrent_executions", "gauge", "Calls under way.", |it| it.busy),
    ("idle_instances", "gauge", "Instances that are idle or frozen.", |it| it.idle),
    ("queued_events", "gauge", "Events that wait or run.", |it| it.queued),
    ("messages_sent_total", "counter", "Messages to other functions.", |it| it.messages_sent),
    ("messages_received_total", "counter", "Messages from them.", |it| it.messages_received),
    ("sent_bytes_total", "counter", "The bytes of those sent.", |it| it.bytes_sent),
    ("received_bytes_total", "counter", "The bytes of those received.", |it| it.bytes_received),
    ("messages_denied_total", "counter", "Those that an allow-list stopped.", |it| {
        it.messages_denied
    }),
    ("messages_delayed_total", "counter", "Those that a rate limit held up.", |it| {
        it.messages_delayed
    }),
];

/// A metric of an account's gateway worker, likewise.
type GatewayMetric = (&'static str, &'static str, fn(&Status) -> u64);

const GATEWAY: [GatewayMetric; 7] = [
    ("connections_total", "Connections that left the account or the node.", |it| {
        it.counts.connections
    }),
    ("sent_bytes_total", "Payloads given to sockets.", |it| it.counts.sent),
    ("received_bytes_total", "Payloads taken from sockets.", |it| it.counts.received),
    ("io_uring_bytes_total", "Those of both that went through io_uring.", |it| {
        it.counts.by_io_uring
    }),
    ("user_copied_bytes_total", "Payloads that the worker copied.", |it| it.counts.copied),
    ("kernel_copied_bytes_total", "Payloads that the kernel copied.", |it| {
        it.counts.received.saturating_add(it.counts.copied_to_send)
    }),
    ("restarts_total", "Workers that died.", |it| it.restarts),
];

/// Lists functions, with their figures on all nodes together.
#[utoipa::path(get, path = "/v1/functions",
    responses((status = 200, description = "All, in order of name", body = FunctionList)))]
pub async fn list_functions(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
) -> Result<Json, ApiError> {
    let lists = survey::<Value>(&node, Query::Figures(domain)).await?.into_iter().map(|it| it.1);
    let sum = lists.reduce(|mut sum, mut more| {
        add(&mut sum["shared_memory"], &more["shared_memory"]);
        let more = HashMap::<_, _>::from_iter(
            functions(&mut more).map(|it| (it["name"].to_string(), &*it)),
        );
        functions(&mut sum)
            .for_each(|it| _ = more.get(&it["name"].to_string()).inspect(|more| add(it, more)));
        sum
    });
    Ok(Json(sum.unwrap_or_default()))
}

fn functions(list: &mut Value) -> impl Iterator<Item = &mut Value> {
    list["functions"].as_array_mut().into_iter().flatten()
}

/// Adds each number in `more` to that in the same place in `sum`.
fn add(sum: &mut Value, more: &Value) {
    match sum {
        Value::Object(fields) => fields.iter_mut().for_each(|(key, sum)| add(sum, &more[key])),
        Value::Array(items) => {
            items.iter_mut().enumerate().for_each(|(at, sum)| add(sum, &more[at]))
        }
        _ => {
            _ = sum.as_u64().zip(more.as_u64()).inspect(|(a, b)| *sum = a.saturating_add(*b).into())
        }
    }
}

/// This node's part of that.
pub fn of_domain(node: &Node, domain: &str) -> FunctionList {
    let functions =
        node.catalog.list(domain, "", usize::MAX).iter().map(|it| figures(node, it)).collect();
    let monitor = node.tenants.living(domain).ok().and_then(|it| it.shares.monitor.lock().clone());
    let usage = monitor.map(|it| it.usage()).unwrap_or_default();
    let shared_memory =
        SharedMemory { connection_ends: usage.ends, region_bytes: usage.region_bytes };
    FunctionList { functions, bounds_us: BOUNDS_US.into(), shared_memory }
}

/// This node's own, for Prometheus. The operator is given those of every account.
#[utoipa::path(get, path = "/v1/metrics",
    responses((status = 200, description = "Its text format", body = String, content_type = "text/plain")))]
pub async fn metrics(
    State(node): Shared,
    Extension(Admitted { domain, .. }): Extension<Admitted>,
) -> impl IntoResponse {
    let (mut all, mut workers) = (Vec::new(), Vec::new());
    for tenant in
        node.tenants.all().iter().filter(|it| [it.domain(), OPERATOR.0].contains(&&*domain))
    {
        workers.extend(
            tenant
                .shares
                .worker
                .lock()
                .as_ref()
                .map(|it| (tenant.account.name.clone(), it.status())),
        );
        for entry in node.catalog.list(tenant.domain(), "", usize::MAX) {
            // Neither name can hold anything that needs escaping.
            let labels = format!(
                r#"account="{}",function="{}""#,
                tenant.account.name, entry.family.latest.name
            );
            all.push((labels, figures(&node, &entry)));
        }
    }
    ([(CONTENT_TYPE, "text/plain; version=0.0.4")], expose(&all) + &expose_workers(&workers))
}

fn expose_workers(workers: &[(String, Status)]) -> String {
    let mut text = String::new();
    for (name, help, read) in GATEWAY {
        let name = format!("quickmatch_gateway_{name}");
        _ = writeln!(text, "# HELP {name} {help}\n# TYPE {name} counter");
        for (account, status) in workers {
            _ = writeln!(text, r#"{name}{{account="{account}"}} {}"#, read(status));
        }
    }
    text
}

fn figures(node: &Node, entry: &Entry) -> Figures {
    let (activity, instances) =
        (&entry.activity, entry.versions.values().flat_map(|it| node.instances.list(it)));
    let [cold, warm, rewind] = activity.starts.each_ref().map(Count::get);
    let Counts { messages, bytes, denied, delayed } = activity.messages.get();
    Figures {
        name: entry.family.latest.name.clone(),
        busy: activity.busy.load(std::sync::atomic::Ordering::Relaxed).into(),
        idle: instances.filter(|it| it.state != scheduler::State::Busy).count() as u64,
        queued: node.events.len(entry) as u64,
        cold,
        warm,
        rewind,
        errors: activity.errors.get(),
        throttles: activity.throttles.get(),
        failed_events: activity.failed_events.get(),
        latency_us: activity.latency_us.get(),
        latencies: activity.latencies.iter().map(Count::get).collect(),
        messages_sent: messages[0],
        messages_received: messages[1],
        bytes_sent: bytes[0],
        bytes_received: bytes[1],
        messages_denied: denied,
        messages_delayed: delayed,
    }
}

fn expose(all: &[(String, Figures)]) -> String {
    let mut text = String::new();
    let mut family =
        |name: &str, kind: &str, help: &str, samples: &dyn Fn(&Figures) -> Vec<Sample>| {
            _ = writeln!(text, "# HELP quickmatch_{name} {help}\n# TYPE quickmatch_{name} {kind}");
            for (labels, figures) in all {
                for (suffix, label, value) in samples(figures) {
                    _ = writeln!(text, "quickmatch_{name}{suffix}{{{labels}{label}}} {value}");
                }
            }
        };
    family("invocations_total", "counter", "Calls that reached the function.", &|it| {
        let sample = |(start, count): (Start, u64)| {
            ("", format!(r#",start="{}""#, start.as_str()), count as f64)
        };
        Start::ALL.into_iter().zip([it.cold, it.warm, it.rewind]).map(sample).collect()
    });
    for (name, kind, help, read) in METRICS {
        family(name, kind, help, &|it| vec![("", String::new(), read(it) as f64)]);
    }
    family("latency_seconds", "histogram", "From a call's admission to its result.", &|it| {
        let (mut samples, mut within) = (Vec::new(), 0);
        for (bound, count) in BOUNDS_US.iter().zip(&it.latencies) {
            within += count;
            samples.push(("_bucket", format!(r#",le="{}""#, *bound as f64 / 1e6), within as f64));
        }
        let count = within.max(it.cold + it.warm + it.rewind) as f64;
        samples.push(("_bucket", r#",le="+Inf""#.into(), count));
        samples.extend([
            ("_sum", String::new(), it.latency_us as f64 / 1e6),
            ("_count", String::new(), count),
        ]);
        samples
    });
    text
}
