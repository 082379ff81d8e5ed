//! HTTP to hosts that a tenant names, and so to none that the operator has not allowed.

use std::io::{self, Read};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ureq::config::Config;
use ureq::http::{StatusCode, Uri, header};
use ureq::tls::{Certificate, TlsConfig};
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{DefaultConnector, NextTimeout};
use ureq::{Agent, Body};
use url::{Position, Url};

use super::{ContainerError, Registries, printable};

const MAX_REDIRECTS: usize = 5;
/// How long a host may take to be found, to connect, or to send more.
const SILENCE: Duration = Duration::from_secs(20);

pub struct Http {
    agent: Agent,
    registries: Registries,
    deadline: Instant,
}

pub struct Reply {
    pub status: StatusCode,
    /// Its `WWW-Authenticate` headers. Those after a redirect are left out, since that host must
    /// have no say in where credentials go.
    pub challenges: Vec<String>,
    /// Who answered.
    pub host: String,
    body: ureq::BodyReader<'static>,
}

impl Http {
    pub fn new(registries: &Registries, deadline: Instant) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        let roots = Vec::from_iter(roots.iter().map(|der| Certificate::from_der(der).to_owned()));
        #[expect(deprecated, reason = "it lacks post-quantum key exchange, but builds in seconds")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.root_certs(roots.into()).build())
            // A proxy would look hosts up itself, out of the guard's sight.
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .user_agent(concat!("quickmatch/", env!("CARGO_PKG_VERSION")))
            .timeout_resolve(Some(SILENCE))
            .timeout_connect(Some(SILENCE))
            .timeout_per_read(Some(SILENCE))
            .timeout_per_write(Some(SILENCE));
        let resolver = Guarded(registries.clone());
        let agent = Agent::with_parts(config.build(), DefaultConnector::new(), resolver);
        Self { agent, registries: registries.clone(), deadline }
    }

    /// Gets `url`, and follows redirects. Only the first request has `authorization`.
    pub fn get(
        &self,
        mut url: Url,
        accept: &str,
        mut authorization: Option<&str>,
    ) -> Result<Reply, ContainerError> {
        for redirects in 0..=MAX_REDIRECTS {
            let (head, body) = self.get_once(&url, accept, authorization.take())?.into_parts();
            let values = |name| head.headers.get_all(name).iter().flat_map(|it| it.to_str());
            if !head.status.is_redirection() {
                let challenges = values(header::WWW_AUTHENTICATE).filter(|_| redirects == 0);
                let challenges = challenges.map(str::to_owned).collect();
                let body = body.into_reader();
                return Ok(Reply { status: head.status, challenges, host: host(&url), body });
            }
            let next = values(header::LOCATION).next().and_then(|place| url.join(place).ok());
            url = next.ok_or_else(|| failure(&host(&url), "it redirects to nowhere"))?;
        }
        Err(failure(&host(&url), format!("it redirects more than {MAX_REDIRECTS} times")))
    }

    fn get_once(
        &self,
        url: &Url,
        accept: &str,
        authorization: Option<&str>,
    ) -> Result<ureq::http::Response<Body>, ContainerError> {
        if url.scheme() != "https" && self.registries.find(url).is_none() {
            return Err(ContainerError::PlainHttp { host: host(url) });
        }
        // Without any user name or fragment.
        let bare =
            format!("{}://{}", url.scheme(), &url[Position::BeforeHost..Position::AfterQuery]);
        let mut request = self.agent.get(bare).header(header::ACCEPT, accept);
        if let Some(value) = authorization {
            request = request.header(header::AUTHORIZATION, value);
        }
        let left = self.deadline.saturating_duration_since(Instant::now());
        request.config().timeout_global(Some(left)).build().call().map_err(|error| match error {
            ureq::Error::Other(cause) if cause.is::<Refused>() => {
                ContainerError::Forbidden { host: host(url) }
            }
            other => failure(&host(url), explain(other)),
        })
    }
}

impl Read for Reply {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.body.read(buffer);
        read.map_err(|error| io::Error::other(failure(&self.host, explain(error.into()))))
    }
}

pub fn failure(host: &str, cause: impl AsRef<str>) -> ContainerError {
    ContainerError::Fetch { host: host.into(), cause: printable(cause.as_ref()) }
}

fn host(url: &Url) -> String {
    printable(&url[Position::BeforeHost..Position::AfterPort])
}

/// The cause, without any URL, since one may be signed.
fn explain(error: ureq::Error) -> String {
    match error {
        ureq::Error::Timeout(_) => "it does not answer in time".into(),
        ureq::Error::BadUri(_) => "it gives a bad URL".into(),
        ureq::Error::Io(error) if error.to_string().contains("InvalidContentType") => {
            "it does not speak TLS, and plain HTTP is not turned on for it".into()
        }
        other => other.into_io().to_string(),
    }
}

/// Gives only the addresses that may be reached. Those are then the ones connected to, so a name
/// cannot change its address after the check.
#[derive(Debug)]
struct Guarded(Registries);

#[derive(Debug, thiserror::Error)]
#[error("the guard passes none of its addresses")]
struct Refused;

impl Resolver for Guarded {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let found = DefaultResolver::default().resolve(uri, config, timeout)?;
        if Url::parse(&uri.to_string()).is_ok_and(|url| self.0.find(&url).is_some()) {
            return Ok(found);
        }
        let mut passed = self.empty();
        // An IPv4 address in IPv6's form is judged as what it is.
        let plain = found.iter().map(|it| SocketAddr::new(it.ip().to_canonical(), it.port()));
        plain.filter(|&address| (self.0.guard)(address)).for_each(|address| passed.push(address));
        if passed.is_empty() { Err(ureq::Error::Other(Refused.into())) } else { Ok(passed) }
    }
}
