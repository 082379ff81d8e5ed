//! Calling a server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use quickmatch_api_server::Presence;
use serde::Deserialize;
use ureq::http::{HeaderMap, Method, Request, Response, Uri, request};
use ureq::{Agent, AsSendBody, Body};

use crate::data_dir::DataDir;

/// More than the largest result.
const MAX_REPLY: u64 = 8 << 20;

/// More than the longest initialisation and the longest invocation together.
const PATIENCE: Duration = Duration::from_secs(35 * 60);

/// More than the status line and headers of any reply.
const MAX_HEAD: u64 = 16 * 1024;

/// A server, and the right to call it.
#[derive(Clone)]
pub struct Client {
    agent: Agent,
    endpoint: String,
    token: String,
}

/// A reply whose status is 2xx.
pub struct Reply {
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

/// Any other reply.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Refusal {
    #[serde(skip)]
    pub status: u16,
    #[serde(rename = "message")]
    pub message: String,
    /// What a function's runtime said, if a deploy failed to initialise.
    pub function_error: Option<String>,
    pub log: String,
}

impl Client {
    /// Finds the server: by `--data-dir`, by what `quickmatch env` exports, or in the usual folder.
    pub fn find(data_dir: &DataDir) -> Result<Self> {
        let exported = (env::var("AWS_ENDPOINT_URL"), env::var("QUICKMATCH_TOKEN"));
        let (endpoint, token) = match exported {
            (Ok(endpoint), Ok(token)) if data_dir.given.is_none() => (endpoint, token),
            _ => match data_dir.presence()? {
                Presence::Running(access) => (access.endpoint, access.token),
                Presence::Stopped(_) | Presence::Never => bail!(data_dir.no_server()?),
            },
        };
        // ureq has TLS for the sake of S3, and would panic for want of certificates here.
        if !endpoint.get(..7).is_some_and(|it| it.eq_ignore_ascii_case("http://")) {
            bail!("AWS_ENDPOINT_URL must begin with http://, unlike {endpoint:?}");
        }
        // The token is for this server alone: no proxy or redirect may see it.
        let config = Agent::config_builder().proxy(None).max_redirects(0);
        let config = config.http_status_as_error(false).timeout_global(Some(PATIENCE));
        let agent = config.timeout_connect(Some(Duration::from_secs(10))).build().new_agent();
        Ok(Self { agent, endpoint: endpoint.trim_end_matches('/').into(), token })
    }

    /// Begins a request to `route`, with `name` in place of its `{name}`.
    pub fn request(&self, method: Method, route: &str, name: &str) -> request::Builder {
        let name = utf8_percent_encode(name, NON_ALPHANUMERIC).to_string();
        Request::builder()
            .method(method)
            .uri(format!("{}{}", self.endpoint, route.replace("{name}", &name)))
            .header("authorization", format!("Bearer {}", self.token))
    }

    /// The outer error is a failure to get any reply.
    pub fn send(
        &self,
        request: request::Builder,
        body: impl AsSendBody,
    ) -> Result<Result<Reply, Refusal>> {
        let exchange = || {
            let (head, mut body) = self.agent.run(request.body(body)?)?.into_parts();
            anyhow::Ok((head, body.with_config().limit(MAX_REPLY).read_to_vec()?))
        };
        let (head, body) =
            exchange().with_context(|| format!("no reply from {}", self.endpoint))?;
        if head.status.is_success() {
            return Ok(Ok(Reply { headers: head.headers, body }));
        }
        Ok(Err(Refusal::new(head.status.as_u16(), &body)))
    }

    /// Sends a request whose body, or whose reply's, may take any time. A refusal is an error.
    pub fn stream(
        &self,
        request: request::Builder,
        body: impl AsSendBody,
    ) -> Result<Response<Body>> {
        let request =
            self.agent.configure_request(request.body(body)?).timeout_global(None).build();
        let mut reply =
            self.agent.run(request).with_context(|| format!("no reply from {}", self.endpoint))?;
        if !reply.status().is_success() {
            bail!(Refusal::new(reply.status().as_u16(), &reply.body_mut().read_to_vec()?));
        }
        Ok(reply)
    }

    /// Turns a new connection into one that speaks `protocol`, which ureq cannot.
    pub fn upgrade(&self, uri: &Uri, protocol: &str) -> Result<BufReader<TcpStream>> {
        let host = uri.authority().filter(|_| uri.scheme_str() == Some("http"));
        let host = host.with_context(|| format!("{} is not an http: URL", self.endpoint))?;
        let mut stream =
            TcpStream::connect(format!("{}:{}", host.host(), host.port_u16().unwrap_or(80)))
                .with_context(|| format!("no reply from {}", self.endpoint))?;
        stream.set_nodelay(true)?;
        let (path, token) = (uri.path(), &self.token);
        let request = format!(
            "GET {path} HTTP/1.1\r\nhost: {host}\r\nauthorization: Bearer {token}\r\n\
             connection: upgrade\r\nupgrade: {protocol}\r\n\r\n"
        );
        stream.write_all(request.as_bytes())?;
        let mut stream = BufReader::new(stream);
        let lines = stream.by_ref().take(MAX_HEAD).lines().map_while(Result::ok);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let status = head.first().and_then(|line| line.split(' ').nth(1)?.parse().ok());
        let status = status.with_context(|| format!("no reply from {}", self.endpoint))?;
        if status != 101 {
            let len =
                head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
            let mut body = Vec::new();
            stream.take(len.unwrap_or(0).min(MAX_REPLY)).read_to_end(&mut body)?;
            bail!(Refusal::new(status, &body));
        }
        Ok(stream)
    }
}

impl Refusal {
    fn new(status: u16, body: &[u8]) -> Self {
        Self { status, ..serde_json::from_slice(body).unwrap_or_default() }
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.message.as_str() {
            "" => write!(f, "the server answered with status {}", self.status),
            message => f.write_str(message),
        }
    }
}

impl std::error::Error for Refusal {}
