//! Lambda's Invoke route.

use axum::Extension;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use base64::prelude::*;
use serde::de::IgnoredAny;
use uuid::Uuid;

use super::gatekeeper::Admitted;
use super::{JSON, Name, Shared, in_proportion_to, parameter};
use crate::error::{ApiError, Kind};
use crate::function::Target;
use crate::invoke::Call;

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

pub async fn invoke(
    State(node): Shared,
    Extension(Admitted { id, domain, body }): Extension<Admitted>,
    Name(name): Name,
    request: Request,
) -> Result<Response, ApiError> {
    let (request, _) = request.into_parts();
    let headers = &request.headers;
    let qualifier = parameter(&request.uri, "Qualifier");
    let target = Target::parse(&domain, &name, qualifier.as_deref())?;
    let invocation_type = choice(
        headers,
        INVOCATION_TYPE,
        "invocationType",
        &["RequestResponse", "Event", "DryRun"],
    )?;
    let wants_log = choice(headers, LOG_TYPE, "logType", &["None", "Tail"])? == "Tail";
    let client_context = client_context(headers)?;
    let payload = if body.is_empty() { &b"{}"[..] } else { &body };
    in_proportion_to(payload, || check_json(payload)).map_err(|error| {
        Kind::InvalidRequestContent
            .because(format!("Could not parse request body into json: {error}"))
    })?;
    let deployment = node.catalog.get(&target)?.deployment;
    match invocation_type {
        "DryRun" => return Ok(StatusCode::NO_CONTENT.into_response()),
        "Event" => return Err(ApiError::unsupported("The invocation type Event")),
        _ => {}
    }

    let mut id_text = Uuid::encode_buffer();
    let call = Call {
        request_id: id.hyphenated().encode_lower(&mut id_text),
        function_arn: &target.arn(),
        trace_id: &trace_id(headers, id),
        client_context: &client_context,
        payload,
    };
    let completion =
        crate::invoke::invoke(&node.preparer, &node.instances, &deployment, &call).await?;

    let text = |text: &str| HeaderValue::from_str(text).map_err(|it| ApiError::host("reply", it));
    let mut headers = HeaderMap::with_capacity(8);
    headers.insert(CONTENT_TYPE, JSON);
    headers.insert(EXECUTED_VERSION, text(&deployment.function.version)?);
    headers.insert(START, HeaderValue::from_static(completion.start.as_str()));
    if wants_log {
        let log = completion.log(&deployment.function, call.request_id);
        headers.insert(LOG_RESULT, text(&BASE64_STANDARD.encode(log.tail()))?);
    }
    let body = completion.result.unwrap_or_else(|failure| {
        headers.insert(FUNCTION_ERROR, HeaderValue::from_static("Unhandled"));
        failure.body(call.request_id)
    });
    let mut response = Response::new(Body::from(body));
    *response.headers_mut() = headers;
    Ok(response)
}

/// A header that must be one of `choices`, and is the first if it is absent.
fn choice(
    headers: &HeaderMap,
    name: HeaderName,
    field: &str,
    choices: &[&'static str],
) -> Result<&'static str, ApiError> {
    let Some(value) = headers.get(name) else { return Ok(choices[0]) };
    choices.iter().copied().find(|choice| value == choice).ok_or_else(|| {
        let must = format!("satisfy enum value set: [{}]", choices.join(", "));
        ApiError::constraint(String::from_utf8_lossy(value.as_bytes()), field, must)
    })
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

/// The caller's trace header, or a new one that takes its randomness from the request's id.
fn trace_id(headers: &HeaderMap, id: Uuid) -> String {
    match headers.get(TRACE_ID).map(HeaderValue::to_str) {
        Some(Ok(given)) if given.len() <= MAX_TRACE_ID => given.into(),
        _ => {
            let (now, random) = (jiff::Timestamp::now().as_second(), id.as_u128() >> 32);
            format!("Root=1-{now:08x}-{random:024x};Sampled=0")
        }
    }
}

/// Builds nothing and does not recurse, so any depth is safe.
fn check_json(payload: &[u8]) -> Result<IgnoredAny, Box<dyn std::error::Error>> {
    Ok(serde_json::from_str(str::from_utf8(payload)?)?)
}
