//! The layers that exist: this node's copy of them, and the way to change them.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::account::REGION;
use crate::code::{Blob, CodeStore};
use crate::error::{ApiError, Kind, excerpt};
use crate::function::{self, is_word};
use crate::store::{Change, Mirror, Revision, Store, SwapError};
use crate::versioned::Versioned;

const PREFIX: &str = "layers/";
const MAX_NAME: usize = 140;

/// Of one account. A name counts even once its versions are deleted, since it keeps their numbers.
const MAX_LAYERS: usize = 1000;
const MAX_VERSIONS: usize = 500;

/// The versions of one name.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Layer {
    last: u32,
    pub versions: BTreeMap<u32, LayerVersion>,
}

impl Versioned for Layer {
    const FORMAT: u32 = 1;
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LayerVersion {
    pub blob: Blob,
    pub created: String,
    pub description: String,
    pub license: Option<String>,
    pub runtimes: Vec<String>,
    pub architectures: Vec<String>,
}

/// A well-formed name in the caller's own domain. The layer need not exist.
#[derive(Clone, Copy)]
pub struct LayerName<'a> {
    pub domain: &'a str,
    pub name: &'a str,
}

/// Every layer of every domain.
pub struct Layers {
    mirror: Mirror,
    code: CodeStore,
    by_key: RwLock<BTreeMap<String, (Arc<Layer>, Revision)>>,
}

impl<'a> LayerName<'a> {
    /// Reads a name, or an ARN with no version.
    pub fn parse(domain: &'a str, text: &'a str) -> Result<Self, ApiError> {
        let name = match Vec::from_iter(text.splitn(8, ':'))[..] {
            ["arn", "aws", "lambda", REGION, account, "layer", name] if account == domain => name,
            ["arn", "aws", "lambda", _, _, "layer", _] => {
                return Err(Kind::AccessDenied.because(format!(
                    "{} is of another account or region, and that is not supported by Quickmatch. \
                     Publish the layer's zip in this one",
                    excerpt(text)
                )));
            }
            _ => text,
        };
        let must = "be a name of 1 to 140 letters, digits, hyphens and underscores, or its ARN";
        let malformed = || ApiError::constraint(text, "layerName", must);
        is_word(name, MAX_NAME).then_some(Self { domain, name }).ok_or_else(malformed)
    }

    /// Reads the ARN of a version.
    pub fn parse_version(domain: &'a str, arn: &'a str) -> Result<(Self, u32), ApiError> {
        let parts = arn.rsplit_once(':').filter(|(layer, _)| layer.starts_with("arn:"));
        let parts = parts.and_then(|(layer, number)| Some((layer, number.parse().ok()?)));
        let must = "be the ARN of a layer, ending in a version";
        let (layer, number) = parts.ok_or_else(|| ApiError::constraint(arn, "layers", must))?;
        Ok((Self::parse(domain, layer)?, number))
    }

    pub fn arn(&self, version: Option<u32>) -> String {
        function::arn(self.domain, "layer", self.name, version.map(|it| it.to_string()).as_deref())
    }

    fn key(&self) -> String {
        [PREFIX, self.domain, "/", self.name].concat()
    }
}

impl Layers {
    /// Reads `store`, and follows it from then on.
    pub async fn open(store: Arc<dyn Store>, code: CodeStore) -> io::Result<Arc<Self>> {
        let layers = Arc::new(Self { mirror: Mirror::new(store), code, by_key: RwLock::default() });
        let copy = layers.clone();
        let apply = move |changes: Vec<_>| changes.into_iter().try_for_each(|it| copy.apply(it));
        layers.mirror.follow(PREFIX, apply).await.and(Ok(layers))
    }

    /// One with no versions, if there is none.
    pub fn get(&self, name: &LayerName) -> Arc<Layer> {
        self.by_key.read().get(&name.key()).map(|it| it.0.clone()).unwrap_or_default()
    }

    /// In order of name.
    pub fn list(&self, domain: &str) -> Vec<(String, Arc<Layer>)> {
        let (by_key, prefix) = (self.by_key.read(), LayerName { domain, name: "" }.key());
        let onward = by_key.range(prefix.clone()..);
        onward
            .map_while(|(key, it)| Some((key.strip_prefix(&prefix)?.into(), it.0.clone())))
            .collect()
    }

    /// What a function keeps of the version that has this ARN.
    pub fn find(&self, domain: &str, arn: &str) -> Result<function::Layer, ApiError> {
        let (name, number) = LayerName::parse_version(domain, arn)?;
        let (arn, blob) =
            (name.arn(Some(number)), self.get(&name).versions.get(&number).map(|it| it.blob));
        let blob =
            blob.ok_or_else(|| ApiError::invalid(format!("Layer version {arn} does not exist.")))?;
        Ok(function::Layer { arn, blob })
    }

    /// Stores a version durably, and gives its number. The caller holds its code.
    pub async fn publish(
        &self,
        name: &LayerName<'_>,
        version: LayerVersion,
    ) -> Result<u32, ApiError> {
        let (blob, mut number) = (version.blob, 0);
        self.code.retain(name.domain, &blob);
        let changed = self.change(name, |layer| {
            let is_over = layer.last == 0 && self.list(name.domain).len() >= MAX_LAYERS;
            number = layer.last.saturating_add(1);
            if is_over || layer.versions.len() >= MAX_VERSIONS || number == layer.last {
                return Err(Kind::CodeStorageExceeded.because(format!(
                    "An account may have {MAX_LAYERS} layers, each with {MAX_VERSIONS} versions"
                )));
            }
            layer.last = number;
            Ok(layer.versions.insert(number, version).is_none())
        });
        let changed = changed.await;
        // If the record may have been written, its code stays until a sweep can tell.
        if !changed.as_ref().is_err_and(ApiError::is_in_doubt) {
            self.code.release(name.domain, &blob);
        }
        changed.and(Ok(number))
    }

    /// Functions that have the version keep it.
    pub async fn unpublish(&self, name: &LayerName<'_>, number: u32) -> Result<(), ApiError> {
        self.change(name, |layer| Ok(layer.versions.remove(&number).is_some())).await
    }

    /// Deletes all that a domain has.
    pub async fn clear(&self, domain: &str) -> Result<(), SwapError> {
        let writer = self.mirror.writer().await;
        for (name, _) in self.list(domain) {
            let key = LayerName { domain, name: &name }.key();
            let revision = self.by_key.read().get(&key).map(|it| it.1);
            writer.swap(revision, vec![(key, None)]).await?;
        }
        Ok(())
    }

    /// `change` says whether it has changed anything.
    async fn change(
        &self,
        name: &LayerName<'_>,
        change: impl FnOnce(&mut Layer) -> Result<bool, ApiError>,
    ) -> Result<(), ApiError> {
        let writer = self.mirror.writer().await;
        let (old, revision) = self.by_key.read().get(&name.key()).cloned().unzip();
        let mut layer = old.map(Arc::unwrap_or_clone).unwrap_or_default();
        if change(&mut layer)? {
            let record = layer.encode().map_err(|error| ApiError::host("encode a layer", error))?;
            writer.swap(revision, vec![(name.key(), Some(record))]).await?;
        }
        Ok(())
    }

    fn apply(&self, Change { key, value, revision }: Change) -> io::Result<()> {
        let domain = key[PREFIX.len()..].split('/').next().unwrap_or_default();
        let old = match value.map(|record| Layer::decode(&record, &key)).transpose()? {
            Some(new) => {
                new.versions.values().for_each(|it| _ = self.code.retain(domain, &it.blob));
                self.by_key.write().insert(key.clone(), (new.into(), revision))
            }
            None => self.by_key.write().remove(&key),
        };
        let gone = old.iter().flat_map(|(old, _)| old.versions.values());
        gone.for_each(|version| self.code.release(domain, &version.blob));
        Ok(())
    }
}
