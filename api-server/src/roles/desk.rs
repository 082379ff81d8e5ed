//! The container credentials endpoint, as one function's guests see it.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use axum::http::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, USER_AGENT};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use quickmatch_gateway::Service;
use serde_json::json;
use tokio::io::DuplexStream;

use super::{Credentials, Issuer};

/// No secret: the channel says who is asking. Needing a header only keeps out a function that is
/// tricked into fetching a URL.
const TOKEN: &str = "quickmatch";

/// What tells AWS's SDKs to ask here.
pub const VARIABLES: [(&str, &str); 2] = [
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://169.254.170.2/credentials"),
    ("AWS_CONTAINER_AUTHORIZATION_TOKEN", TOKEN),
];

/// botocore signs with this if it can get nothing better, and AWS's refusal may quote it.
const BLANK: &str = "NONE_SEE_THE_QUICKMATCH_SERVER_LOG";

/// The least that hyper allows.
const MAX_HEAD: usize = 8192;

#[derive(Debug)]
pub struct Desk {
    issuer: Arc<Issuer>,
    /// botocore asks as soon as a client is made, long before it signs anything, and asks again if
    /// what it has is stale. So its first request from a guest that may become a template is put
    /// off with blanks.
    may_stall: AtomicBool,
    has_issued: AtomicBool,
}

impl Desk {
    pub fn new(issuer: Arc<Issuer>, is_for_template: bool) -> Arc<Self> {
        Arc::new(Self { issuer, may_stall: is_for_template.into(), has_issued: false.into() })
    }

    /// Whether a guest may now hold real credentials.
    pub fn has_issued(&self) -> bool {
        self.has_issued.load(SeqCst)
    }

    async fn answer(&self, headers: &HeaderMap) -> Response {
        let text = |name| headers.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
        if text(AUTHORIZATION) != TOKEN {
            return refusal(
                StatusCode::UNAUTHORIZED,
                "Send AWS_CONTAINER_AUTHORIZATION_TOKEN as Authorization",
            );
        }
        let is_botocore =
            text(ACCEPT) == "application/json" && text(USER_AGENT).starts_with("python-urllib3/");
        let credentials = if is_botocore && self.may_stall.swap(false, SeqCst) {
            let (access_key_id, secret_access_key) = (BLANK.into(), BLANK.into());
            let expiration = Some(Timestamp::UNIX_EPOCH);
            Credentials { access_key_id, secret_access_key, session_token: None, expiration }
        } else if let Some(credentials) = self.issuer.credentials().await {
            self.has_issued.store(true, SeqCst);
            credentials
        } else {
            return refusal(
                StatusCode::BAD_GATEWAY,
                "The role's command failed. The server's log says why",
            );
        };
        let body = json!({
            "AccessKeyId": credentials.access_key_id,
            "SecretAccessKey": credentials.secret_access_key,
            "Token": credentials.session_token.unwrap_or_default(),
            "Expiration": credentials.expiration.map(|time| format!("{time:.0}")),
        });
        ([(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
    }
}

impl Service for Desk {
    fn serve(self: Arc<Self>, stream: DuplexStream) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        let service = service_fn(move |request: hyper::Request<_>| {
            let (desk, (head, _)) = (self.clone(), request.into_parts());
            async move { Ok::<_, Infallible>(desk.answer(&head.headers).await) }
        });
        let mut builder = http1::Builder::new();
        builder.keep_alive(false).half_close(true).max_buf_size(MAX_HEAD);
        let connection = builder.serve_connection(TokioIo::new(stream), service);
        Box::pin(async { _ = connection.await })
    }
}

fn refusal(status: StatusCode, message: &str) -> Response {
    let body = json!({"code": status.canonical_reason(), "message": message});
    (status, [(CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}
