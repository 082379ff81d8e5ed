//! Calling a server.

mod raw;
mod tls;

use std::io::{BufRead, BufReader, Read};
use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use quickmatch_api_server::Presence;
use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::{HeaderMap, Method, Request, Response, request};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::{Agent, AsSendBody, Body};

pub use self::raw::read_reply;
use self::tls::Tls;
use crate::data_dir::DataDir;
use crate::terminal;

/// More than the largest result.
const MAX_REPLY: u64 = 8 << 20;

/// More than the longest initialisation and the longest invocation together.
const PATIENCE: Duration = Duration::from_secs(35 * 60);

const CONNECT_LIMIT: Duration = Duration::from_secs(10);

/// The type of a reply that reports its progress.
const LINES: &str = "application/x-ndjson";

const NODE: &str = "x-quickmatch-node";

/// A server, and the right to call it.
#[derive(Clone)]
pub struct Client {
    agent: Agent,
    pub endpoint: String,
    pub ca_bundle: Option<String>,
    tls: Option<Tls>,
    token: String,
    /// The node of a cluster that is to answer.
    node: Option<String>,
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
        let (endpoint, token, own_bundle) = match exported {
            (Ok(endpoint), Ok(token)) if data_dir.given.is_none() => (endpoint, token, None),
            _ => match data_dir.presence()? {
                Presence::Running(access) => (access.endpoint, access.token, access.ca_bundle),
                Presence::Stopped(_) | Presence::Never => bail!(data_dir.no_server()?),
            },
        };
        let ca_bundle = own_bundle.or_else(|| env::var("AWS_CA_BUNDLE").ok());
        let (tls, ca_bundle) = match endpoint.to_ascii_lowercase().split_once("://") {
            Some(("http", _)) => (None, None),
            Some(("https", _)) => (Some(Tls::new(ca_bundle.as_deref())?), ca_bundle),
            _ => bail!("AWS_ENDPOINT_URL must begin with http:// or https://, unlike {endpoint:?}"),
        };
        // The token is for this server alone: no proxy or redirect may see it.
        let config = Agent::config_builder().proxy(None).max_redirects(0);
        let config = config.http_status_as_error(false).timeout_global(Some(PATIENCE));
        let config = config.timeout_connect(Some(CONNECT_LIMIT)).build();
        let agent = match &tls {
            Some(tls) => Agent::with_parts(config, tls.clone(), DefaultResolver::default()),
            None => config.new_agent(),
        };
        let node = env::var("QUICKMATCH_NODE").ok().filter(|it| !it.is_empty());
        if node.as_ref().is_some_and(|it| !it.bytes().all(|byte| byte.is_ascii_graphic())) {
            bail!("QUICKMATCH_NODE is not the name of a node");
        }
        Ok(Self {
            agent,
            endpoint: endpoint.trim_end_matches('/').into(),
            ca_bundle,
            tls,
            token,
            node,
        })
    }

    /// Begins a request to `route`, with `name` in place of its `{name}`.
    pub fn request(&self, method: Method, route: &str, name: &str) -> request::Builder {
        (self.node.iter().fold(Request::builder(), |it, node| it.header(NODE, node)))
            .method(method)
            .uri(format!("{}{}", self.endpoint, route.replace("{name}", &encode(name))))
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

    /// Makes a call in JSON, and shows its progress if it takes long. A reply with no body is `null`.
    pub fn call(
        &self,
        method: Method,
        route: &str,
        name: &str,
        body: Option<Value>,
    ) -> Result<Value> {
        let request = self
            .request(method, route, name)
            .header("accept", format!("application/json, {LINES}"));
        let reply = match body {
            Some(body) => {
                self.stream(request.header("content-type", "application/json"), body.to_string())?
            }
            None => self.stream(request, ())?,
        };
        let mut body = reply.into_body();
        if body.mime_type() != Some(LINES) {
            let bytes = body.with_config().limit(MAX_REPLY).read_to_vec()?;
            return Ok(if bytes.is_empty() {
                Value::Null
            } else {
                serde_json::from_slice(&bytes)?
            });
        }
        let (progress, mut lines) = (terminal::progress(0), BufReader::new(body.into_reader()));
        loop {
            let mut line = Vec::new();
            let read = lines.by_ref().take(MAX_REPLY).read_until(b'\n', &mut line);
            let line = read.ok().and_then(|_| serde_json::from_slice::<Value>(&line).ok());
            let mut line = line.with_context(|| format!("no reply from {}", self.endpoint))?;
            match (
                line["done_bytes"].as_u64(),
                line["total_bytes"].as_u64(),
                line["error"]["message"].as_str(),
            ) {
                (Some(done), Some(total), _) => progress.update(|state| {
                    state.set_len(total);
                    state.set_pos(done);
                }),
                (_, _, Some(message)) => bail!("{message}"),
                _ => return Ok(line.get_mut("result").map(Value::take).unwrap_or_default()),
            }
        }
    }

    /// Tries them all, so that one that has expired does not keep the rest alive.
    pub fn delete_all(&self, route: &str, names: Vec<String>) -> Result<Value> {
        let errors =
            names.iter().filter_map(|name| self.call(Method::DELETE, route, name, None).err());
        let errors = Vec::from_iter(errors.map(|error| format!("{error:#}")));
        if !errors.is_empty() {
            bail!(errors.join("; "));
        }
        Ok(json!({"deleted": names}))
    }
}

/// Text as one piece of a URL.
pub fn encode(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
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
