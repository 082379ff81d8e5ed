//! An authenticated client of the front end, on one kept connection.

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use quickmatch_api_server::Server;
use serde_json::Value;

use crate::http;
use crate::rig::Function;
use crate::workload::Case;

pub const FUNCTIONS: &str = "/2015-03-31/functions";

/// Longer than any call should take.
const PATIENCE: Duration = Duration::from_secs(300);

/// The server closes a connection that has been idle for not much longer.
const MAX_IDLE: Duration = Duration::from_secs(200);

pub struct Client {
    address: SocketAddr,
    /// With the time of its last use.
    stream: Mutex<(TcpStream, Instant)>,
    headers: String,
}

/// An invocation whose reply was right.
pub struct Served {
    pub sent: Instant,
    pub replied: Instant,
    /// Its `X-Quickmatch-Start`.
    pub start: String,
}

impl Client {
    pub fn connect(server: &Server) -> Result<Self> {
        let (address, token) = (server.address(), &server.access().token);
        let headers = format!("Host: {address}\r\nAuthorization: Bearer {token}");
        Ok(Self { address, stream: (dial(address)?, Instant::now()).into(), headers })
    }

    fn exchange(&self, request: &[u8]) -> Result<http::Response> {
        let (stream, used) = &mut *self.stream.lock();
        if std::mem::replace(used, Instant::now()).elapsed() > MAX_IDLE {
            *stream = dial(self.address)?;
        }
        Ok(http::exchange(&*stream, request)?)
    }

    /// Makes a request such as `GET /path`, and gives the body of its reply.
    pub fn call(&self, route: &str, body: &[u8]) -> Result<Vec<u8>> {
        let response = self.exchange(&self.request(route, body));
        Ok(response.with_context(|| route.to_owned())?.body)
    }

    /// The same for one node of a cluster to answer.
    pub fn call_node(&self, node: &str, route: &str) -> Result<Vec<u8>> {
        let head = format!("{route} HTTP/1.1\r\n{}\r\nX-Quickmatch-Node: {node}", self.headers);
        Ok(self.exchange(&http::encode(&head, b""))?.body)
    }

    /// The same in JSON.
    pub fn ask(&self, route: &str, body: Value) -> Result<Value> {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let reply = self.call(route, body.as_bytes())?;
        Ok(if reply.is_empty() { Value::Null } else { serde_json::from_slice(&reply)? })
    }

    pub fn invoke(&self, function: &Function, case: &Case) -> Result<Served> {
        self.invoke_named(&function.name, case).with_context(|| function.to_string())
    }

    pub fn invoke_named(&self, name: &str, case: &Case) -> Result<Served> {
        let request = self.request(&format!("POST {FUNCTIONS}/{name}/invocations"), &case.event);
        let sent = Instant::now();
        let response = self.exchange(&request)?;
        let replied = Instant::now();
        case.check(&response.body)?;
        let start = response.header("X-Quickmatch-Start").context("the reply names no start")?;
        Ok(Served { sent, replied, start: start.into() })
    }

    /// Ends every instance, so that the next start is cold.
    pub fn end_instances(&self, name: &str) -> Result<()> {
        self.call(&format!("DELETE /v1/functions/{name}/instances"), b"").map(drop)
    }

    /// The process of each instance.
    pub fn pids(&self, function: &Function) -> Result<Vec<u64>> {
        let list =
            self.ask(&format!("GET /v1/functions/{}/instances", function.name), Value::Null)?;
        let instances = list["instances"].as_array().into_iter().flatten();
        Ok(instances.filter_map(|instance| instance["pid"].as_u64()).collect())
    }

    fn request(&self, route: &str, body: &[u8]) -> Vec<u8> {
        http::encode(&format!("{route} HTTP/1.1\r\n{}", self.headers), body)
    }
}

fn dial(address: SocketAddr) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(address)?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(PATIENCE)).and(Ok(stream))
}

impl Served {
    pub fn micros(&self) -> f64 {
        crate::figures::micros(self.replied - self.sent)
    }

    /// Fails if the start was of another kind.
    pub fn of_kind(self, start: &str) -> Result<Self> {
        anyhow::ensure!(self.start == start, "wanted a {start} start, got a {} one", self.start);
        Ok(self)
    }
}
