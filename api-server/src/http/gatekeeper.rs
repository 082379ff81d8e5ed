//! What happens to every request before its route sees it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::{CONNECTION, HOST};
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::timeout;
use uuid::Uuid;

use super::lambda::sts;
use super::visit::{self, Visit};
use super::{Shared, auth, in_proportion_to, relay};
use crate::error::{ApiError, Kind};
use crate::node::Node;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-amzn-requestid");

/// Lambda's limits on a body, in bytes.
pub const MAX_EVENT: usize = 6_291_456;
const MAX_UPLOAD: usize = 70_167_211;

/// How long a body may take to arrive.
const BODY_LIMIT: Duration = Duration::from_secs(300);

/// A request whose sender is known. Routes take it as an extension.
#[derive(Clone)]
pub struct Admitted {
    pub id: Uuid,
    /// The sender's domain.
    pub domain: String,
    /// Whether its key has been replaced, and is in its grace.
    pub has_old_key: bool,
    pub body: Bytes,
}

/// The same, from the node that has checked the request and passes it on.
#[derive(Clone, Serialize, Deserialize)]
pub struct Vouched {
    id: Uuid,
    domain: String,
    has_old_key: bool,
    /// Whether the body is left for its route to read.
    is_stream: bool,
}

/// Authenticates a request, reads its body, and runs its route to the end.
pub async fn admit(State(node): Shared, request: Request, next: Next) -> Response {
    let id = Uuid::new_v4();
    let (parts, body) = request.into_parts();
    let (host, path) = (parts.headers.get(HOST).and_then(|it| it.to_str().ok()), parts.uri.path());
    let mut response =
        if let Some((url_id, path)) = node.links.visit(host.unwrap_or_default(), path) {
            let visit = Visit { request_id: id, url_id, path: path.into(), request: parts };
            to_completion(visit::answer(node, visit, body)).await.into_response()
        } else if is_open(path) {
            next.run(Request::from_parts(parts, Body::empty())).await
        } else {
            match read(&node, id, &parts, body).await {
                Ok((admitted, stream)) => {
                    to_completion(route(node, admitted, parts, stream, next)).await
                }
                Err(error) => {
                    let is_sts = parts.method == Method::POST && path == "/";
                    let refusal = if is_sts { sts::refuse(error) } else { error.into_response() };
                    // The body may be unread, and then the connection cannot carry another request.
                    ([(CONNECTION, "close")], refusal).into_response()
                }
            }
        };
    if let Ok(id) = HeaderValue::from_str(id.hyphenated().encode_lower(&mut Uuid::encode_buffer()))
    {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

/// Has this node answer, or the one that has what the request is about.
async fn route(
    node: Arc<Node>,
    admitted: Admitted,
    mut parts: Parts,
    body: Body,
    next: Next,
) -> Response {
    if let Some(cluster) =
        node.cluster.as_ref().filter(|_| parts.extensions.get::<Vouched>().is_none())
    {
        match Box::pin(relay::destination(cluster, &node, &admitted, &parts)).await {
            Ok(None) => {}
            Ok(Some(peer)) => {
                let (is_stream, Admitted { id, domain, has_old_key, .. }) =
                    (admitted.body.is_empty() && is_upload(&parts), admitted);
                let (vouched, request) = (
                    Vouched { id, domain, has_old_key, is_stream },
                    Request::from_parts(parts, body),
                );
                return Box::pin(relay::pass_on(cluster, &peer, vouched, request))
                    .await
                    .into_response();
            }
            Err(error) => return error.into_response(),
        }
    }
    parts.extensions.insert(admitted);
    next.run(Request::from_parts(parts, body)).await
}

fn is_upload(parts: &Parts) -> bool {
    parts.method == Method::PUT
        && ["/v1/uploads/", "/v1/templates/"].iter().any(|it| parts.uri.path().starts_with(it))
}

/// Whether anyone may ask for `path`. A link to code carries its own proof.
fn is_open(path: &str) -> bool {
    path == "/healthz" || path.starts_with("/code/")
}

/// Makes every check that the headers allow before it reads the body, which it returns both whole
/// and as a stream. An upload whose sender is known from its headers is left unread for its route.
async fn read(
    node: &Node,
    id: Uuid,
    parts: &Parts,
    body: Body,
) -> Result<(Admitted, Body), ApiError> {
    if let Some(Vouched { id, domain, has_old_key, is_stream }) = parts.extensions.get().cloned() {
        let admitted = |body| Admitted { id, domain, has_old_key, body };
        if is_stream {
            return Ok((admitted(Bytes::new()), body));
        }
        let body = collect(body, MAX_UPLOAD, Kind::RequestEntityTooLarge).await?;
        return Ok((admitted(body.clone()), body.into()));
    }
    let (holder, proof) = auth::begin(&node.tenants, parts, jiff::Timestamp::now())?;
    let has_old_key = holder.key().expires_at.is_some();
    let admitted = |body| Admitted { id, domain: holder.tenant.domain().into(), has_old_key, body };
    if is_upload(parts) && proof.is_settled(parts) {
        return Ok((admitted(Bytes::new()), body));
    }
    let is_call = ["/invocations", "/response-streaming-invocations"]
        .iter()
        .any(|it| parts.uri.path().ends_with(it));
    let (limit, kind) = match parts.method {
        Method::POST if is_call => (MAX_EVENT, Kind::RequestTooLarge),
        _ => (MAX_UPLOAD, Kind::RequestEntityTooLarge),
    };
    let body = collect(body, limit, kind).await?;
    in_proportion_to(&body, || proof.finish(&body))?;
    Ok((admitted(body.clone()), body.into()))
}

/// All of a body, unless it is over `limit`: that is an error of `kind`.
pub async fn collect(body: Body, limit: usize, kind: Kind) -> Result<Bytes, ApiError> {
    let too_large =
        || kind.because(format!("Request must be smaller than {limit} bytes for this operation"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    match timeout(BODY_LIMIT, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err(Kind::InvalidRequestContent.because(error)),
        Err(_) => Err(Kind::RequestTimeout.because("The request's body took too long")),
    }
}

/// Awaits `future` in place. If the client hangs up, and so this is dropped, `future` goes on as a
/// task: a handler finishes as it would on Lambda, and no change is left half made.
async fn to_completion<F: Future<Output: Send> + Send + 'static>(future: F) -> F::Output {
    struct Unfinished<F: Future<Output: Send> + Send + 'static>(Option<Pin<Box<F>>>);

    impl<F: Future<Output: Send> + Send + 'static> Drop for Unfinished<F> {
        fn drop(&mut self) {
            if let (Some(future), Ok(runtime)) = (self.0.take(), Handle::try_current()) {
                runtime.spawn(future);
            }
        }
    }

    let mut unfinished = Unfinished(Some(Box::pin(future)));
    poll_fn(|context| {
        // Out of the guard while it runs, so that one that finishes or panics is not resumed.
        let mut future = unfinished.0.take().expect("a finished future is not polled");
        let poll = future.as_mut().poll(context);
        unfinished.0 = poll.is_pending().then_some(future);
        poll
    })
    .await
}
