//! The operator's word on where images may come from.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use base64::prelude::*;
use url::Url;

use super::ContainerError;

pub const DOCKER_HUB: &str = "docker.io";

/// A host that the operator trusts, whatever its address.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Registry {
    /// `HOST` or `HOST:PORT`, as references name it.
    pub host: String,
    /// Whether it is reached without TLS.
    pub plain_http: bool,
    /// Who to sign in as.
    pub username: Option<String>,
    /// That user's password or access token.
    pub password: Option<String>,
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").field("host", &self.host).finish_non_exhaustive()
    }
}

/// The hosts that the operator trusts, and the rule for all others.
#[derive(Clone)]
pub struct Registries {
    listed: Arc<[(Url, Registry)]>,
    pub(super) guard: Arc<dyn Fn(SocketAddr) -> bool + Send + Sync>,
}

impl Registries {
    /// A host that is not `listed` is reached only with TLS, and only at an address that `guard`
    /// passes. That goes for token servers and for each step of a redirect too.
    pub fn new(
        listed: Vec<Registry>,
        guard: impl Fn(SocketAddr) -> bool + Send + Sync + 'static,
    ) -> Result<Self, ContainerError> {
        let mut checked: Vec<(Url, Registry)> = Vec::new();
        for registry in listed {
            let refuse = |cause| ContainerError::Settings { host: registry.host.clone(), cause };
            let url = base_url(&registry.host, registry.plain_http).map_err(refuse)?;
            if registry.username.is_some() != registry.password.is_some() {
                return Err(refuse("give both a username and a password, or neither"));
            }
            if checked.iter().any(|(other, _)| *other == url) {
                return Err(refuse("it is listed twice"));
            }
            checked.push((url, registry));
        }
        Ok(Self { listed: checked.into(), guard: Arc::new(guard) })
    }

    /// Where the registry that references call `host` answers.
    pub(super) fn locate(&self, host: &str) -> Result<Url, &'static str> {
        let plain = base_url(host, true)?;
        if self.find(&plain).is_some() { Ok(plain) } else { base_url(host, false) }
    }

    /// The entry with the scheme, host and port of `url`.
    pub(super) fn find(&self, url: &Url) -> Option<&Registry> {
        self.listed.iter().find(|(base, _)| base.origin() == url.origin()).map(|it| &it.1)
    }
}

impl fmt::Debug for Registries {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.listed.iter().map(|it| &it.1)).finish()
    }
}

impl Registry {
    /// Its credentials as an `Authorization` header.
    pub(super) fn basic(&self) -> Option<String> {
        let pair = format!("{}:{}", self.username.as_ref()?, self.password.as_ref()?);
        Some(format!("Basic {}", BASE64_STANDARD.encode(pair)))
    }
}

pub fn base_url(host: &str, plain_http: bool) -> Result<Url, &'static str> {
    let host = if host == DOCKER_HUB { "registry-1.docker.io" } else { host };
    let is_bare = host.chars().all(|it| it.is_ascii_alphanumeric() || "._-:[]".contains(it));
    let scheme = if plain_http { "http" } else { "https" };
    // Checked first, since the library's own assertions fail on some other names.
    let url = is_bare.then(|| Url::parse(&format!("{scheme}://{host}")).ok());
    url.flatten().ok_or("a registry is HOST or HOST:PORT")
}
