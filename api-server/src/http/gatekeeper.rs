//! What happens to every request before its route sees it.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::header::CONNECTION;
use axum::http::request::Parts;
use axum::http::{HeaderName, HeaderValue, Method};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use tokio::runtime::Handle;
use tokio::time::timeout;
use uuid::Uuid;

use super::{Shared, auth, in_proportion_to};
use crate::error::{ApiError, Kind};
use crate::node::Node;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-amzn-requestid");

/// Lambda's limits on a body, in bytes.
const MAX_EVENT: usize = 6_291_456;
const MAX_UPLOAD: usize = 70_167_211;

/// How long a body may take to arrive.
const BODY_LIMIT: Duration = Duration::from_secs(300);

/// A request whose sender is known. Routes take it as an extension.
#[derive(Clone)]
pub struct Admitted {
    pub id: Uuid,
    /// The sender's domain.
    pub domain: String,
    pub body: Bytes,
}

/// Authenticates a request, reads its body, and runs its route to the end.
pub async fn admit(State(node): Shared, request: Request, next: Next) -> Response {
    let id = Uuid::new_v4();
    let (mut parts, body) = request.into_parts();
    let mut response = match read(&node, &parts, body).await {
        Ok((body, stream)) => {
            parts.extensions.insert(Admitted { id, domain: node.account.id.clone(), body });
            to_completion(next.run(Request::from_parts(parts, stream))).await
        }
        // The body may be unread, and then the connection cannot carry another request.
        Err(error) => ([(CONNECTION, "close")], error).into_response(),
    };
    if let Ok(id) = HeaderValue::from_str(id.hyphenated().encode_lower(&mut Uuid::encode_buffer()))
    {
        response.headers_mut().insert(REQUEST_ID, id);
    }
    response
}

/// Makes every check that the headers allow before it reads the body, which it returns both whole
/// and as a stream. An upload whose sender is known from its headers is left unread for its route.
async fn read(node: &Arc<Node>, parts: &Parts, body: Body) -> Result<(Bytes, Body), ApiError> {
    let proof = auth::begin(&node.account, parts, jiff::Timestamp::now())?;
    let is_under = |route| parts.uri.path().starts_with(route);
    let is_upload =
        parts.method == Method::PUT && (is_under("/v1/uploads/") || is_under("/v1/templates/"));
    if is_upload && proof.is_settled(parts) {
        return Ok((Bytes::new(), body));
    }
    let (limit, kind) = match parts.method {
        Method::POST if parts.uri.path().ends_with("/invocations") => {
            (MAX_EVENT, Kind::RequestTooLarge)
        }
        _ => (MAX_UPLOAD, Kind::RequestEntityTooLarge),
    };
    let too_large =
        || kind.because(format!("Request must be smaller than {limit} bytes for this operation"));
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let body = match timeout(BODY_LIMIT, Limited::new(body, limit).collect()).await {
        Ok(Ok(body)) => body.to_bytes(),
        Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(too_large()),
        Ok(Err(error)) => return Err(Kind::InvalidRequestContent.because(error)),
        Err(_) => return Err(Kind::RequestTimeout.because("The request's body took too long")),
    };
    in_proportion_to(&body, || proof.finish(&body))?;
    Ok((body.clone(), body.into()))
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
