//! Pulling by OCI's distribution protocol, and signing in to do so.

use std::cell::RefCell;
use std::io::Read;
use std::time::Instant;

use serde_json::Value;
use ureq::http::StatusCode;
use url::Url;

use super::digest::Digest;
use super::http::{Http, Reply, failure};
use super::manifest::{self, Document, Store};
use super::{ContainerError, Reference, Registries, Registry, printable};

const MANIFESTS: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";

/// The most that is read of a token server's answer, or of an error.
const MAX_ANSWER: u64 = 64 << 10;

/// One image's repository, for as long as it is pulled.
pub struct Repository {
    http: Http,
    reference: Reference,
    base: Url,
    /// The operator's credentials for this registry, as a header.
    basic: Option<String>,
    /// The header that the registry last asked for.
    authorization: RefCell<Option<String>>,
}

impl Repository {
    pub fn new(
        reference: Reference,
        registries: &Registries,
        deadline: Instant,
    ) -> Result<Self, ContainerError> {
        let base =
            registries.locate(reference.host()).map_err(|it| failure(reference.host(), it))?;
        let basic = registries.find(&base).and_then(Registry::basic);
        let http = Http::new(registries, deadline);
        Ok(Self { http, reference, base, basic, authorization: RefCell::default() })
    }

    /// The index or manifest that the reference names, and its digest.
    pub fn named(&self) -> Result<(Digest, Document), ContainerError> {
        if let Some(digest) = &self.reference.digest {
            let document = manifest::read_checked(self.manifest(digest)?, digest, "manifest")?;
            return Ok((digest.clone(), document));
        }
        let reply = self.get(&format!("manifests/{}", self.reference.tag), MANIFESTS)?;
        let bytes = manifest::read(reply, "manifest")?;
        Ok((Digest::of(&bytes), manifest::parse(&bytes, "manifest")?))
    }

    fn get(&self, path: &str, accept: &str) -> Result<Reply, ContainerError> {
        let mut url = self.base.clone();
        url.set_path(&format!("v2/{}/{path}", self.reference.repository));
        let get = || self.http.get(url.clone(), accept, self.authorization.borrow().as_deref());
        let mut reply = get()?;
        // Any request may be challenged, since a token can expire during a pull.
        if reply.status == StatusCode::UNAUTHORIZED
            && let Some(authorization) = self.answer(&reply.challenges)?
        {
            self.authorization.replace(Some(authorization));
            reply = get()?;
        }
        successful(reply)
    }

    /// The header that meets one of the `challenges`, if any can be met.
    fn answer(&self, challenges: &[String]) -> Result<Option<String>, ContainerError> {
        let offered = |wanted: &str| {
            let mut split = challenges.iter().map(|it| it.split_once(' ').unwrap_or((it, "")));
            split.find(|(scheme, _)| scheme.eq_ignore_ascii_case(wanted)).map(|it| it.1)
        };
        match offered("Bearer") {
            Some(parameters) => self.token(parameters).map(|token| Some(format!("Bearer {token}"))),
            None => Ok(offered("Basic").and(self.basic.clone())),
        }
    }

    fn token(&self, parameters: &str) -> Result<String, ContainerError> {
        let realm = parameter(parameters, "realm").and_then(|realm| Url::parse(realm).ok());
        let mut url =
            realm.ok_or_else(|| failure(self.reference.host(), "it names no token server"))?;
        url.query_pairs_mut()
            .extend_pairs(parameter(parameters, "service").map(|service| ("service", service)))
            .append_pair("scope", &format!("repository:{}:pull", self.reference.repository));
        let mut reply =
            successful(self.http.get(url, "application/json", self.basic.as_deref())?)?;
        let answer = json(&mut reply);
        let is_token = |it: &&str| !it.is_empty() && it.bytes().all(|byte| byte.is_ascii_graphic());
        let token =
            ["token", "access_token"].iter().find_map(|key| answer[key].as_str().filter(is_token));
        token.map(str::to_owned).ok_or_else(|| failure(&reply.host, "it gives no token"))
    }
}

impl Store for Repository {
    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, ContainerError> {
        Ok(Box::new(self.get(&format!("manifests/{digest}"), MANIFESTS)?))
    }

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, ContainerError> {
        Ok(Box::new(self.get(&format!("blobs/{digest}"), "*/*")?))
    }
}

fn successful(mut reply: Reply) -> Result<Reply, ContainerError> {
    if reply.status == StatusCode::OK {
        return Ok(reply);
    }
    let said = json(&mut reply)["errors"][0]["message"].as_str().map(|it| format!(", {it}"));
    let cause = printable(&format!("{}{}", reply.status, said.unwrap_or_default()));
    let host = reply.host;
    Err(match reply.status {
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => ContainerError::Denied { host, cause },
        StatusCode::NOT_FOUND => ContainerError::NotFound { host, cause },
        _ => ContainerError::Fetch { host, cause },
    })
}

/// Null, if the body is no JSON.
fn json(reply: &mut Reply) -> Value {
    serde_json::from_reader(reply.take(MAX_ANSWER)).unwrap_or_default()
}

/// The value of `wanted` in a list such as `realm="a,b", service=c`.
pub(super) fn parameter<'a>(mut list: &'a str, wanted: &str) -> Option<&'a str> {
    loop {
        let (name, rest) = list.split_once('=')?;
        let value;
        (value, list) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => rest.split_once(',').unwrap_or((rest, "")),
        };
        if name.trim_matches([' ', ',']).eq_ignore_ascii_case(wanted) {
            return Some(value);
        }
    }
}
