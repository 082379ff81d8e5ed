//! Every route, and how results and refusals are put on the wire.

mod accounts;
mod auth;
mod byways;
mod code;
mod figures;
mod gatekeeper;
mod lambda;
mod logs;
mod nodes;
mod openapi;
mod ports;
mod relay;
mod sidecar;
pub mod sigv4;
mod templates;
mod uploads;
mod v1;
pub mod visit;
mod vms;
mod work;

use std::borrow::Cow;
use std::sync::Arc;

use axum::extract::{FromRequestParts, Path};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Router, middleware};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::figures::of_domain as figures_of;
pub use self::gatekeeper::Vouched;
pub use self::nodes::load;
use crate::error::{ApiError, Kind, excerpt};
use crate::node::Node;

const JSON: HeaderValue = HeaderValue::from_static("application/json");
const ERROR_TYPE: HeaderName = HeaderName::from_static("x-amzn-errortype");

/// Work on more bytes than this would hold up the other requests on its thread.
const BRIEF_WORK: usize = 128 * 1024;

type Shared = axum::extract::State<Arc<Node>>;

pub fn router(node: Arc<Node>) -> Router {
    let lambda = if node.runs_guests { lambda::routes() } else { Vec::new() };
    let own = openapi::routes(node.runs_guests, &lambda);
    (lambda.into_iter().fold(own, |router, route| router.route(route.path, route.handler)))
        .route("/healthz", get("ok\n"))
        .route("/code/{ticket}", get(code::download))
        .method_not_allowed_fallback(unsupported)
        .fallback(unsupported)
        .layer(middleware::from_fn_with_state(node.clone(), gatekeeper::admit))
        .with_state(node)
}

async fn unsupported(node: Shared, method: Method, uri: Uri) -> ApiError {
    let (method, path) = (excerpt(method.as_str()), excerpt(uri.path()));
    let server = if node.runs_guests {
        "Quickmatch"
    } else {
        "quickmatch snapshotd, which only keeps templates"
    };
    Kind::UnknownOperation.because(format!("{method} {path} is not supported by {server}"))
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let (status, error_type) = self.kind.wire();
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
        let fault = if status.is_server_error() { "Service" } else { "User" };
        let body = openapi::Refusal { fault, message: self.message, details: self.details };
        (status, [(ERROR_TYPE, HeaderValue::from_static(error_type))], Json(body)).into_response()
    }
}

/// A JSON body.
struct Json<T = Value>(T);

impl<T: Serialize> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        let body = serde_json::to_vec(&self.0);
        let body = body.map_err(|error| ApiError::host("encode a reply", error));
        body.map(|body| ([(CONTENT_TYPE, JSON)], body)).into_response()
    }
}

/// Reads one of our own requests. No body stands for `{}`.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
    if body.len() > BRIEF_WORK {
        return Err(Kind::RequestEntityTooLarge
            .because(format!("The request's JSON must be at most {BRIEF_WORK} bytes")));
    }
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body }).map_err(|error| {
        let error = error.to_string();
        Kind::InvalidRequestContent
            .because(format!("The request is not valid: {}", excerpt(&error)))
    })
}

/// The `{name}` in a route, decoded, or a tuple of its parameters.
struct Name<T = String>(T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Name<T> {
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
pub fn in_proportion_to<T>(bytes: &[u8], work: impl FnOnce() -> T) -> T {
    if bytes.len() > BRIEF_WORK { tokio::task::block_in_place(work) } else { work() }
}
