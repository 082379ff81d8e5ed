//! An image in a tar: an OCI layout, or what `docker save` writes.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Instant;

use serde::Deserialize;

use super::ContainerError;
use super::digest::Digest;
use super::manifest::{self, Configuration, Document, Store};
use super::stream::{Allowance, At, decompressed};
use super::untar::Files;

const PART: &str = "archive";
const OCI_INDEX: &str = "index.json";
const DOCKER_INDEX: &str = "manifest.json";

pub struct Archive(Files);

pub enum Contents {
    /// An index or manifest, and its digest.
    Layout(Digest, Document),
    /// A configuration, its digest, and the layers' paths in the archive.
    Saved(Digest, Configuration, Vec<String>),
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Option<Vec<String>>,
}

impl Archive {
    pub fn read(file: &File, scratch: &Path, deadline: Instant) -> Result<Self, ContainerError> {
        let [stored_bytes, tar_bytes] = [deadline; 2].map(Allowance::of_image);
        let tar = decompressed(stored_bytes.meter(At(file, 0)));
        let mut files = Files::new(scratch, deadline)?;
        files.add(tar_bytes.meter(tar.map_err(ContainerError::reading(PART))?), PART)?;
        Ok(Self(files))
    }

    /// Newer versions of Docker write both indexes.
    pub fn contents(&self) -> Result<Contents, ContainerError> {
        if let Some(index) = self.0.open(OCI_INDEX) {
            self.layout(manifest::parse(&manifest::read(index, OCI_INDEX)?, OCI_INDEX)?)
        } else if let Some(index) = self.0.open(DOCKER_INDEX) {
            self.saved(manifest::parse(&manifest::read(index, DOCKER_INDEX)?, DOCKER_INDEX)?)
        } else {
            let cause = "it has no index.json or manifest.json. Make it with `docker save`, not \
                         `docker export`";
            Err(ContainerError::unreadable(PART, cause))
        }
    }

    pub fn open(&self, path: &str) -> Result<Box<dyn Read + '_>, ContainerError> {
        let missing = || ContainerError::unreadable(PART, format!("it lacks {path}"));
        Ok(Box::new(self.0.open(path).ok_or_else(missing)?))
    }

    fn layout(&self, index: Document) -> Result<Contents, ContainerError> {
        let candidates = manifest::candidates(index.manifests.unwrap_or_default())?;
        let best = &candidates[0];
        // One image is listed once for each of its tags.
        if candidates.iter().any(|it| it.platform == best.platform && it.digest != best.digest) {
            return Err(ContainerError::SeveralImages);
        }
        let document = manifest::read_checked(self.blob(&best.digest)?, &best.digest, "manifest")?;
        Ok(Contents::Layout(best.digest.clone(), document))
    }

    fn saved(&self, images: Vec<Saved>) -> Result<Contents, ContainerError> {
        if images.len() > 1 {
            return Err(ContainerError::SeveralImages);
        }
        let empty = || ContainerError::unreadable(DOCKER_INDEX, "it lists no image");
        let Saved { config, layers } = images.into_iter().next().ok_or_else(empty)?;
        // It is named by its digest, as `HEX.json`, `sha256:HEX` or `blobs/sha256/HEX`.
        let hex = config.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
        let digest = Digest::try_from(format!("sha256:{hex}")).map_err(|_| {
            ContainerError::unreadable(DOCKER_INDEX, "its Config is not named by its digest")
        })?;
        let configuration = manifest::read_checked(self.open(&config)?, &digest, "configuration")?;
        Ok(Contents::Saved(digest, configuration, layers.unwrap_or_default()))
    }
}

impl Store for Archive {
    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, ContainerError> {
        self.blob(digest)
    }

    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, ContainerError> {
        self.open(&format!("blobs/sha256/{}", digest.hex()))
    }
}
