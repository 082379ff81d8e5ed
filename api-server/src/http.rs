//! Every route, and how results and refusals are put on the wire.

mod auth;
mod functions;
mod gatekeeper;
mod invocations;
mod sigv4;
mod v1;

use std::borrow::Cow;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post, put};
use axum::{Router, middleware};
use serde_json::Value;

use crate::error::{ApiError, Kind, excerpt};
use crate::node::Node;

const JSON: HeaderValue = HeaderValue::from_static("application/json");
const ERROR_TYPE: HeaderName = HeaderName::from_static("x-amzn-errortype");

/// Work on more bytes than this would hold up the other requests on its thread.
const BRIEF_WORK: usize = 128 * 1024;

type Shared = axum::extract::State<Arc<Node>>;

pub fn router(node: Arc<Node>) -> Router {
    Router::new()
        .route("/2015-03-31/functions", get(functions::list).post(functions::create))
        .route("/2015-03-31/functions/", get(functions::list).post(functions::create))
        .route("/2015-03-31/functions/{name}", get(functions::get).delete(functions::delete))
        .route("/2015-03-31/functions/{name}/configuration", get(functions::get_configuration))
        .route("/2015-03-31/functions/{name}/invocations", post(invocations::invoke))
        .route("/2017-03-31/tags/{name}", get(functions::list_tags))
        .route("/v1/functions/{name}", put(v1::deploy))
        .route("/v1/functions/{name}/instances", get(v1::instances).delete(v1::end_instances))
        .route("/v1/functions/{name}/template", get(v1::template))
        .method_not_allowed_fallback(unsupported)
        .fallback(unsupported)
        .layer(middleware::from_fn_with_state(node.clone(), gatekeeper::admit))
        // Only what is added after the layer is open to all.
        .route("/healthz", get("ok\n"))
        .with_state(node)
}

async fn unsupported(method: Method, uri: Uri) -> ApiError {
    let (method, path) = (excerpt(method.as_str()), excerpt(uri.path()));
    Kind::UnknownOperation.because(format!("{method} {path} is not supported by Quickmatch"))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, error_type) = self.kind.wire();
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let fault = if status.is_server_error() { "Service" } else { "User" };
        let mut body = self.details;
        body.extend([("Type".into(), fault.into()), ("message".into(), self.message.into())]);
        (status, [(ERROR_TYPE, HeaderValue::from_static(error_type))], Json(body.into()))
            .into_response()
    }
}

/// A JSON body.
struct Json(Value);

impl IntoResponse for Json {
    fn into_response(self) -> Response {
        ([(CONTENT_TYPE, JSON)], self.0.to_string()).into_response()
    }
}

/// The `{name}` in a route, decoded.
struct Name(String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let path = Path::from_request_parts(parts, state).await;
        path.map(|Path(name)| Self(name)).map_err(|rejection| Kind::Validation.because(rejection))
    }
}

/// The value of a query parameter.
fn parameter<'a>(uri: &'a Uri, name: &str) -> Option<Cow<'a, str>> {
    let mut pairs = form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.find(|(key, _)| key == name).map(|(_, value)| value)
}

/// Runs `work`, whose cost grows with `bytes`.
fn in_proportion_to<T>(bytes: &[u8], work: impl FnOnce() -> T) -> T {
    if bytes.len() > BRIEF_WORK { tokio::task::block_in_place(work) } else { work() }
}
