//! Invoke, and InvokeWithResponseStream.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::*;

use super::event_stream;
use crate::error::{ApiError, Kind};
use crate::events::{self, Event};
use crate::function::Target;
use crate::function::check::one_of;
use crate::http::gatekeeper::Admitted;
use crate::http::{JSON, Name, Shared, parameter};
use crate::invoke::{Admission, Call, Streaming};
use crate::node::Node;

const CLIENT_CONTEXT: HeaderName = HeaderName::from_static("x-amz-client-context");
const EXECUTED_VERSION: HeaderName = HeaderName::from_static("x-amz-executed-version");
const FUNCTION_ERROR: HeaderName = HeaderName::from_static("x-amz-function-error");
const INVOCATION_TYPE: HeaderName = HeaderName::from_static("x-amz-invocation-type");
const LOG_RESULT: HeaderName = HeaderName::from_static("x-amz-log-result");
const LOG_TYPE: HeaderName = HeaderName::from_static("x-amz-log-type");
const START: HeaderName = HeaderName::from_static("x-quickmatch-start");
const TRACE_ID: HeaderName = HeaderName::from_static("x-amzn-trace-id");

/// In bytes of base64.
const MAX_CLIENT_CONTEXT: usize = 3583;
const MAX_TRACE_ID: usize = 1024;

/// What is left to do once a request has been checked.
enum Checked {
    /// Nothing: it was an event, or a dry run.
    Done(StatusCode),
    Admitted {
        admission: Admission,
        call: Call,
        wants_log: bool,
    },
}

pub async fn invoke(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    request: Request,
) -> Result<Response, ApiError> {
    let kinds = ["RequestResponse", "Event", "DryRun"];
    let (admission, call, wants_log) = match check(&node, admitted, &name, request, &kinds).await? {
        Checked::Done(status) => return Ok(status.into_response()),
        Checked::Admitted { admission, call, wants_log } => (admission, call, wants_log),
    };
    let mut headers = HeaderMap::with_capacity(8);
    headers.insert(CONTENT_TYPE, JSON);
    headers.insert(EXECUTED_VERSION, header(admission.version().to_string())?);
    let completion = crate::invoke::invoke(&node, admission, &call, None).await?;
    headers.insert(START, HeaderValue::from_static(completion.start.as_str()));
    if wants_log {
        headers.insert(LOG_RESULT, header(BASE64_STANDARD.encode(completion.log.tail()))?);
    }
    let body = completion.result.unwrap_or_else(|failure| {
        headers.insert(FUNCTION_ERROR, HeaderValue::from_static("Unhandled"));
        failure.body(&call.request_id)
    });
    let mut response = Response::new(Body::from(body));
    *response.headers_mut() = headers;
    Ok(response)
}

pub async fn stream(
    State(node): Shared,
    Extension(admitted): Extension<Admitted>,
    Name(name): Name,
    request: Request,
) -> Result<Response, ApiError> {
    let kinds = ["RequestResponse", "DryRun"];
    let (admission, call, wants_log) = match check(&node, admitted, &name, request, &kinds).await? {
        Checked::Done(status) => return Ok(status.into_response()),
        Checked::Admitted { admission, call, wants_log } => (admission, call, wants_log),
    };
    let (version, request_id) = (admission.version().to_string(), call.request_id.clone());
    let body =
        event_stream::body(Streaming::begin(node, admission, call).await?, request_id, wants_log);
    Ok(([(CONTENT_TYPE, event_stream::CONTENT_TYPE), (EXECUTED_VERSION, &version)], body)
        .into_response())
}

/// `kinds` are the invocation types that the route has.
async fn check(
    node: &Arc<Node>,
    Admitted { id, domain, body, .. }: Admitted,
    name: &str,
    request: Request,
    kinds: &[&'static str],
) -> Result<Checked, ApiError> {
    let (request, _) = request.into_parts();
    let (headers, qualifier) = (&request.headers, parameter(&request.uri, "Qualifier"));
    let target = Target::parse(&domain, name, qualifier.as_deref())?;
    let kind = choice(headers, INVOCATION_TYPE, "invocationType", kinds)?;
    let wants_log = choice(headers, LOG_TYPE, "logType", &["None", "Tail"])? == "Tail";
    let (client_context, trace_id) = (client_context(headers)?, trace_id(headers));
    let payload = Call::event(body)?;
    let entry = node.catalog.get(&target)?;
    entry.version(&target)?;
    match kind {
        "DryRun" => Ok(Checked::Done(StatusCode::NO_CONTENT)),
        "Event" if payload.len() > events::MAX_PAYLOAD => {
            Err(Kind::RequestTooLarge.because(format!(
                "{} byte payload is too large for the Event invocation type (limit {} bytes)",
                payload.len(),
                events::MAX_PAYLOAD
            )))
        }
        "Event" => {
            let event = Event::new(id, &entry, &target, trace_id, &payload);
            Box::pin(events::submit(node, event, payload))
                .await
                .and(Ok(Checked::Done(StatusCode::ACCEPTED)))
        }
        _ => {
            let admission = Admission::at_once(node, &entry, &target, id).await?;
            let call = Call { client_context, ..Call::new(id, &target, trace_id, payload) };
            Ok(Checked::Admitted { admission, call, wants_log })
        }
    }
}

fn header(text: String) -> Result<HeaderValue, ApiError> {
    text.try_into().map_err(|error| ApiError::host("reply", error))
}

/// A header that must be one of `choices`, and is the first if it is absent.
fn choice(
    headers: &HeaderMap,
    name: HeaderName,
    field: &str,
    choices: &[&'static str],
) -> Result<&'static str, ApiError> {
    let Some(value) = headers.get(name) else { return Ok(choices[0]) };
    one_of(&String::from_utf8_lossy(value.as_bytes()), field, choices)
}

/// The caller's context as one line of JSON, or nothing.
fn client_context(headers: &HeaderMap) -> Result<String, ApiError> {
    let Some(encoded) = headers.get(CLIENT_CONTEXT) else { return Ok(String::new()) };
    let refuse = |must: &str| Kind::InvalidRequestContent.because(format!("Client context {must}"));
    if encoded.len() > MAX_CLIENT_CONTEXT {
        return Err(refuse(&format!("must be at most {MAX_CLIENT_CONTEXT} bytes of Base64.")));
    }
    let decoded = BASE64_STANDARD.decode(encoded).ok();
    match decoded.and_then(|json| serde_json::from_slice(&json).ok()) {
        Some(object @ serde_json::Value::Object(_)) => Ok(object.to_string()),
        _ => Err(refuse("must be a valid Base64-encoded JSON object.")),
    }
}

/// The caller's trace header.
pub fn trace_id(headers: &HeaderMap) -> Option<&str> {
    headers.get(TRACE_ID)?.to_str().ok().filter(|given| given.len() <= MAX_TRACE_ID)
}
