//! Requests to etcd's JSON gateway, at whichever of its members answers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, Uri};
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
            Ok(Member { host, port: uri.port_u16().unwrap_or(2379), tls })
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
                None => self.connect().await?,
            };
            let reply = parse(&whole(send(&mut sender, method, &request).await?).await?)?;
            *self.idle.lock() = Some(sender);
            Ok(reply)
        };
        let outcome = timeout(limit, exchange).await.unwrap_or_else(|_| Err(silence()));
        let outcome =
            outcome.map_err(|error| io::Error::other(format!("etcd cannot be used: {error}")));
        *self.failure.lock() = outcome.as_ref().err().map(ToString::to_string);
        outcome.inspect_err(|_| self.failures.send_modify(|count| *count += 1))
    }

    /// Likewise for one whose reply is a stream of lines.
    pub async fn open(&self, method: &str, request: Value) -> io::Result<Incoming> {
        self.check_owned()?;
        timeout(self.patience, send(&mut self.connect().await?, method, &request)).await?
    }

    fn check_owned(&self) -> io::Result<()> {
        let why = "it has gone back to an earlier revision. Restart this node to follow it";
        if self.is_disowned.load(Relaxed) { Err(io::Error::other(why)) } else { Ok(()) }
    }

    async fn connect(&self) -> io::Result<Sender> {
        let (first, count) = (*self.failures.borrow(), self.members.len());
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
    let text = whole(body).await?;
    Err(io::Error::other(format!(
        "status {}: {:.200}",
        head.status,
        String::from_utf8_lossy(&text)
    )))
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
