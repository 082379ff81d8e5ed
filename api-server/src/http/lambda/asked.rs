//! A request to one of Lambda's routes, from a known account.

use std::collections::HashMap;
use std::sync::Arc;

use axum::extract::FromRequestParts;
use axum::http::Uri;
use axum::http::request::Parts;
use bytes::Bytes;
use serde::de::DeserializeOwned;

use crate::catalog::{Draft, Entry};
use crate::error::{ApiError, Kind};
use crate::function::{Target, request};
use crate::http::gatekeeper::Admitted;
use crate::http::{Name, in_proportion_to, parameter};
use crate::node::Node;

pub struct Asked {
    pub node: Arc<Node>,
    pub domain: String,
    pub uri: Uri,
    body: Bytes,
    parts: HashMap<String, String>,
    qualifier: Option<String>,
}

impl FromRequestParts<Arc<Node>> for Asked {
    type Rejection = ApiError;

    async fn from_request_parts(request: &mut Parts, node: &Arc<Node>) -> Result<Self, ApiError> {
        let unknown = || Kind::MissingAuthenticationToken.because("Missing Authentication Token");
        let Admitted { domain, body, .. } = request.extensions.remove().ok_or_else(unknown)?;
        let (Name(parts), uri) =
            (Name::from_request_parts(request, node).await?, request.uri.clone());
        let qualifier = parameter(&uri, "Qualifier").map(Into::into);
        Ok(Self { node: node.clone(), domain, uri, body, parts, qualifier })
    }
}

impl Asked {
    /// What stands for `{name}` in the route's path.
    pub fn part(&self, name: &str) -> &str {
        self.parts.get(name).map_or("", String::as_str)
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        parameter(&self.uri, name).map(Into::into)
    }

    pub fn body<T: DeserializeOwned>(&self) -> Result<T, ApiError> {
        in_proportion_to(&self.body, || request::parse(&self.body))
    }

    /// The function in the path, with any qualifier.
    pub fn target(&self) -> Result<Target<'_>, ApiError> {
        Target::parse(&self.domain, self.part("name"), self.qualifier.as_deref())
    }

    /// The same, for a route that is about all its versions.
    pub fn whole(&self) -> Result<Target<'_>, ApiError> {
        Target::unqualified(&self.domain, self.part("name"))
    }

    /// The function that `target` names, which must have that qualifier.
    pub fn entry(&self, target: &Target) -> Result<Arc<Entry>, ApiError> {
        let entry = self.node.catalog.get(target)?;
        entry.version(target)?;
        Ok(entry)
    }

    /// Changes it durably, and gives what `change` does.
    pub async fn change<T>(
        &self,
        target: &Target<'_>,
        change: impl FnOnce(&mut Draft) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        Ok(self.node.catalog.change(target, change).await?.0)
    }
}
