//! Requests to etcd's JSON gateway, at whichever of its members answers.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, StatusCode, Uri};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::EtcdSettings;
use crate::{keepalive, tls};

/// The most bytes in one reply, or in one line of a watch.
pub const MAX_REPLY: usize = 512 << 20;

/// gRPC's codes for a request that any member would refuse: one that is invalid, names no lease,
/// finds etcd full, or asks for a revision that is gone.
const VERDICTS: [u64; 4] = [3, 5, 8, 11];

type Sender = SendRequest<Full<Bytes>>;

pub struct Client {
    members: Vec<Member>,
    patience: Duration,
    /// How many requests have failed. Each moves it on to the next member.
    pub failures: watch::Sender<usize>,
    /// That of the last request.
    failure: Mutex<Option<String>>,
    idle: Mutex<Option<Sender>>,
    is_disowned: AtomicBool,
}

struct Member {
    host: String,
    port: u16,
    tls: Option<TlsConnector>,
}

/// An answer that is not a success.
#[derive(Debug, thiserror::Error)]
#[error("status {status}: {why:.200}")]
struct Refusal {
    status: StatusCode,
    why: String,
    /// Whether it is about the request, and so says nothing against the member.
    is_verdict: bool,
}

impl Client {
    pub fn new(settings: &EtcdSettings, patience: Duration) -> io::Result<Self> {
        let member = |url: &String| {
            let wrong =
                || io::Error::other(format!("etcd's URL is http[s]://HOST:PORT, unlike {url:?}"));
            let uri = url.parse::<Uri>().ok().filter(|it| it.path() == "/").ok_or_else(wrong)?;
            let tls = match uri.scheme_str() {
                Some("https") => {
                    let config =
                        tls::client(settings.authority.as_deref(), settings.identity.as_ref());
                    Some(Arc::new(config?).into())
                }
                Some("http") if settings.authority.is_none() && settings.identity.is_none() => None,
                Some("http") => {
                    return Err(io::Error::other(format!("{url} would not use the certificates")));
                }
                _ => return Err(wrong()),
            };
            let host = uri.host().ok_or_else(wrong)?.trim_matches(['[', ']']).into();
            let member = Member { host, port: uri.port_u16().unwrap_or(2379), tls };
            if member.is_exposed() {
                tracing::warn!("Every account's keys go to {url} in the clear. Use https");
            }
            Ok(member)
        };
        let members = settings.urls.iter().map(member).collect::<io::Result<Vec<_>>>()?;
        members.first().ok_or_else(|| io::Error::other("etcd has no URL"))?;
        let (failures, failure, idle, is_disowned) = Default::default();
        Ok(Self { members, patience, failures, failure, idle, is_disowned })
    }

    pub fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    /// Fails every request from now on, since etcd has lost writes that this node has acted on.
    pub fn disown(&self) {
        self.is_disowned.store(true, Relaxed);
    }

    /// A request is never sent twice.
    pub async fn call(&self, method: &str, request: Value) -> io::Result<Value> {
        self.call_within(self.patience * 2, method, request).await
    }

    /// The same for one that costs little to try at the next member.
    pub async fn call_briefly(&self, method: &str, request: Value) -> io::Result<Value> {
        self.call_within(self.patience, method, request).await
    }

    async fn call_within(
        &self,
        limit: Duration,
        method: &str,
        request: Value,
    ) -> io::Result<Value> {
        let exchange = async {
            self.check_owned()?;
            let idle = self.idle.lock().take().filter(Sender::is_ready);
            let mut sender = match idle {
                Some(idle) => idle,
                None => self.connect(0).await?,
            };
            let reply = parse(&whole(send(&mut sender, method, &request).await?).await?)?;
            *self.idle.lock() = Some(sender);
            Ok(reply)
        };
        let outcome = timeout(limit, exchange).await.unwrap_or_else(|_| Err(silence()));
        if let Some(refusal) = outcome.as_ref().err().and_then(verdict) {
            *self.failure.lock() = None;
            return Err(io::Error::other(format!("etcd refused: {:.200}", refusal.why)));
        }
        let outcome =
            outcome.map_err(|error| io::Error::other(format!("etcd cannot be used: {error}")));
        *self.failure.lock() = outcome.as_ref().err().map(ToString::to_string);
        outcome.inspect_err(|_| self.failures.send_modify(|count| *count += 1))
    }

    /// Likewise for one whose reply is a stream of lines. It passes over `skip` members.
    pub async fn open(&self, method: &str, request: Value, skip: usize) -> io::Result<Incoming> {
        self.check_owned()?;
        timeout(self.patience, send(&mut self.connect(skip).await?, method, &request)).await?
    }

    fn check_owned(&self) -> io::Result<()> {
        let why = "it has gone back to an earlier revision. Restart this node to follow it";
        if self.is_disowned.load(Relaxed) { Err(io::Error::other(why)) } else { Ok(()) }
    }

    async fn connect(&self, skip: usize) -> io::Result<Sender> {
        let (first, count) = (*self.failures.borrow() + skip, self.members.len());
        let mut outcome = Err(silence());
        for member @ Member { host, port, .. } in
            self.members.iter().cycle().skip(first % count).take(count)
        {
            outcome = timeout(self.patience, member.connect(self.patience))
                .await
                .unwrap_or_else(|_| Err(silence()));
            outcome = outcome.map_err(|error| io::Error::other(format!("{host}:{port}: {error}")));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

impl Member {
    /// Whether what is said to it may cross a network unencrypted.
    fn is_exposed(&self) -> bool {
        let is_loopback = |ip: IpAddr| ip.to_canonical().is_loopback();
        self.tls.is_none() && !self.host.parse().map_or(self.host == "localhost", is_loopback)
    }

    async fn connect(&self, patience: Duration) -> io::Result<Sender> {
        let socket = TcpStream::connect((self.host.as_str(), self.port)).await?;
        keepalive::watch(&socket, patience)?;
        match &self.tls {
            None => speak_http(socket).await,
            Some(tls) => {
                let name = ServerName::try_from(self.host.clone()).map_err(io::Error::other)?;
                speak_http(tls.connect(name, socket).await?).await
            }
        }
    }
}

async fn speak_http(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
) -> io::Result<Sender> {
    let (sender, connection) =
        http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
    tokio::spawn(connection);
    Ok(sender)
}

async fn send(sender: &mut Sender, method: &str, body: &Value) -> io::Result<Incoming> {
    // A member that is cut off from the others then refuses at once, and ends its watches.
    let request = Request::post(format!("/v3/{method}"))
        .header("host", "localhost")
        .header("grpc-metadata-hasleader", "true");
    let request = request.body(body.to_string().into()).map_err(io::Error::other)?;
    let reply = sender.send_request(request).await;
    let (head, body) = reply.map_err(|error| io::Error::other(format!("{error:?}")))?.into_parts();
    if head.status.is_success() {
        return Ok(body);
    }
    Err(io::Error::other(Refusal::of(head.status, &whole(body).await?)))
}

impl Refusal {
    fn of(status: StatusCode, body: &[u8]) -> Self {
        let json = serde_json::from_slice::<Value>(body).unwrap_or_default();
        let why = match json["message"].as_str() {
            Some(message) => message.into(),
            None if status == StatusCode::NOT_FOUND => "it needs enable-grpc-gateway".into(),
            None => String::from_utf8_lossy(body).into(),
        };
        let is_verdict = json["code"].as_u64().is_some_and(|code| VERDICTS.contains(&code));
        Self { status, why, is_verdict }
    }
}

fn verdict(error: &io::Error) -> Option<&Refusal> {
    error.get_ref()?.downcast_ref::<Refusal>().filter(|it| it.is_verdict)
}

async fn whole(body: Incoming) -> io::Result<Bytes> {
    Ok(Limited::new(body, MAX_REPLY).collect().await.map_err(io::Error::other)?.to_bytes())
}

/// A stream's failure comes as one of its lines.
pub fn parse(reply: &[u8]) -> io::Result<Value> {
    let reply: Value = serde_json::from_slice(reply)?;
    match reply.get("error") {
        Some(error) => Err(io::Error::other(format!("{:.200}", error.to_string()))),
        None => Ok(reply),
    }
}

fn silence() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "it does not answer")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_refusal_of_the_request_itself_is_not_held_against_the_member() {
        // Since 3.6 there is no `error`.
        for (status, body, is_verdict, why) in [
            (429, r#"{"error":"full","message":"full","code":8}"#, true, "full"),
            (400, r#"{"code":3, "message":"too large"}"#, true, "too large"),
            (503, r#"{"code":14, "message":"no leader"}"#, false, "no leader"),
            (400, r#"{"code":9, "message":"a learner"}"#, false, "a learner"),
            (404, "404 page not found", false, "it needs enable-grpc-gateway"),
        ] {
            let refusal = Refusal::of(StatusCode::from_u16(status).unwrap(), body.as_bytes());
            assert_eq!((refusal.is_verdict, refusal.why.as_str()), (is_verdict, why));
        }
    }

    #[test]
    fn plain_http_is_safe_only_on_loopback() {
        let is_exposed = |host: &str| Member { host: host.into(), port: 0, tls: None }.is_exposed();
        assert_eq!(["127.0.0.2", "::1", "localhost"].map(is_exposed), [false; 3]);
        assert_eq!(["192.0.2.1", "etcd.test"].map(is_exposed), [true; 2]);
    }
}
