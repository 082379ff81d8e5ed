//! Calling a server.

use std::time::Duration;
use std::{env, fmt};

use anyhow::{Context, Result, bail};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use quickmatch_api_server::Presence;
use serde::Deserialize;
use ureq::http::{HeaderMap, Method, Request, request};
use ureq::{Agent, AsSendBody};

use crate::data_dir::DataDir;

/// More than the largest result.
const MAX_REPLY: u64 = 8 << 20;

/// More than the longest initialisation and the longest invocation together.
const PATIENCE: Duration = Duration::from_secs(35 * 60);

/// A server, and the right to call it.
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
        let refusal = serde_json::from_slice(&body).unwrap_or_default();
        Ok(Err(Refusal { status: head.status.as_u16(), ..refusal }))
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
