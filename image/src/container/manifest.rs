//! The JSON documents that describe an image, in OCI's format and in Docker's.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::digest::Digest;
use super::{Container, ContainerError, MAX_CONTAINER_BYTES, printable};
use crate::TASK_ROOT;

/// The largest index, manifest or configuration. It is what registries accept.
const MAX_DOCUMENT: u64 = 4 << 20;
/// The most indexes that may come before a manifest.
const MAX_INDEXES: usize = 4;
/// As many as Docker can stack.
const MAX_LAYERS: usize = 128;
/// The most bytes of `ENTRYPOINT`, `CMD`, `ENV` and `WORKDIR` together.
const MAX_SETTINGS: usize = 32 << 10;

/// Where the parts of an image are kept. Nothing that it gives has been checked.
pub trait Store {
    fn manifest(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, ContainerError>;
    fn blob(&self, digest: &Digest) -> Result<Box<dyn Read + '_>, ContainerError>;
}

/// An index or a manifest. Their fields tell them apart, since `mediaType` is optional.
#[derive(Deserialize)]
pub struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
pub struct Configuration {
    #[serde(default)]
    os: String,
    #[serde(default)]
    architecture: String,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Settings {
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    env: Option<Vec<String>>,
    working_dir: Option<String>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

/// Reads the bytes of a document, which is `part` of the image.
pub fn read(reader: impl Read, part: &str) -> Result<Vec<u8>, ContainerError> {
    let mut bytes = Vec::new();
    reader.take(MAX_DOCUMENT + 1).read_to_end(&mut bytes).map_err(ContainerError::reading(part))?;
    if bytes.len() as u64 > MAX_DOCUMENT {
        return Err(ContainerError::Limit(format!("{MAX_DOCUMENT} bytes for its {part}")));
    }
    Ok(bytes)
}

pub fn parse<T: DeserializeOwned>(bytes: &[u8], part: &str) -> Result<T, ContainerError> {
    serde_json::from_slice(bytes).map_err(|error| ContainerError::unreadable(part, error))
}

/// Reads the document that must have `digest`.
pub fn read_checked<T: DeserializeOwned>(
    reader: impl Read,
    digest: &Digest,
    part: &str,
) -> Result<T, ContainerError> {
    let bytes = read(reader, part)?;
    digest.check(&Digest::of(&bytes), part)?;
    parse(&bytes, part)
}

/// The entries of an index that could be for linux/amd64, best first. There is at least one.
pub fn candidates(mut index: Vec<Descriptor>) -> Result<Vec<Descriptor>, ContainerError> {
    index.retain(|entry| !entry.is_attestation());
    let platforms = index.iter().flat_map(|entry| &entry.platform).map(Platform::name);
    let platforms = Vec::from_iter(BTreeSet::from_iter(platforms)).join(", ");
    index.retain(|entry| entry.platform.as_ref().is_none_or(Platform::is_ours));
    // The lowest variant asks the least of the processor.
    index.sort_by_key(|it| (it.platform.is_none(), it.platform.as_ref().map(Platform::name)));
    match (index.is_empty(), platforms.is_empty()) {
        (true, true) => Err(ContainerError::unreadable("index", "it lists no image")),
        (true, false) => Err(ContainerError::Platform(printable(&platforms))),
        _ => Ok(index),
    }
}

impl Document {
    /// Follows indexes to the image for linux/amd64, and gives its configuration and layers.
    pub fn image(
        mut self,
        store: &dyn Store,
    ) -> Result<(Configuration, Vec<Descriptor>), ContainerError> {
        for _ in 0..=MAX_INDEXES {
            let Some(index) = self.manifests else { return self.manifest(store) };
            let digest = &candidates(index)?[0].digest;
            self = read_checked(store.manifest(digest)?, digest, "manifest")?;
        }
        Err(ContainerError::Limit(format!("{MAX_INDEXES} nested indexes")))
    }

    fn manifest(
        self,
        store: &dyn Store,
    ) -> Result<(Configuration, Vec<Descriptor>), ContainerError> {
        let (Some(config), layers) = (self.config, self.layers.unwrap_or_default()) else {
            return Err(ContainerError::unreadable("manifest", "it is not of OCI's or schema 2"));
        };
        if layers.iter().fold(0, |sum, it| it.size.saturating_add(sum)) > MAX_CONTAINER_BYTES {
            return Err(ContainerError::too_large());
        }
        Ok((read_checked(store.blob(&config.digest)?, &config.digest, "configuration")?, layers))
    }
}

impl Descriptor {
    /// Whether it is what Docker's builder says about an image, and no image itself.
    fn is_attestation(&self) -> bool {
        let marks = ["vnd.docker.reference.type", "io.containerd.manifest.subject"];
        self.annotations.iter().any(|all| marks.iter().any(|mark| all.contains_key(*mark)))
    }
}

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == "amd64"
    }

    fn name(&self) -> String {
        let variant = self.variant.as_ref().map(|it| format!("/{it}")).unwrap_or_default();
        format!("{}/{}{variant}", self.os, self.architecture)
    }
}

impl Configuration {
    /// Checks it against an image of so many `layers`. Gives each one's digest once unpacked.
    pub fn check(
        self,
        digest: &Digest,
        layers: usize,
    ) -> Result<(Container, Vec<Digest>), ContainerError> {
        let unreadable = |cause| Err(ContainerError::unreadable("configuration", cause));
        let platform = Platform { os: self.os, architecture: self.architecture, variant: None };
        if !platform.is_ours() {
            return Err(ContainerError::Platform(printable(&platform.name())));
        }
        if layers > MAX_LAYERS {
            return Err(ContainerError::Limit(format!("{MAX_LAYERS} layers")));
        }
        let unpacked = self.rootfs.diff_ids.unwrap_or_default();
        if unpacked.len() != layers {
            return unreadable("it does not list the same number of layers as the manifest");
        }

        let settings = self.config.unwrap_or_default();
        let directory = settings.working_dir.filter(|it| !it.is_empty());
        let directory = directory.as_deref().unwrap_or(TASK_ROOT).trim_start_matches('/');
        let container = Container {
            digest: digest.to_string(),
            entrypoint: settings.entrypoint.unwrap_or_default(),
            command: settings.cmd.unwrap_or_default(),
            env: settings.env.unwrap_or_default(),
            working_directory: format!("/{directory}"),
        };
        let lists = [&container.entrypoint, &container.command, &container.env];
        let strings = || lists.into_iter().flatten().chain([&container.working_directory]);
        if strings().map(|it| it.len() + 1).sum::<usize>() > MAX_SETTINGS {
            let limit = format!("{MAX_SETTINGS} bytes of ENTRYPOINT, CMD, ENV and WORKDIR");
            return Err(ContainerError::Limit(limit));
        }
        if strings().any(|it| it.contains('\0')) {
            return unreadable("its ENTRYPOINT, CMD, ENV or WORKDIR has a NUL");
        }
        Ok((container, unpacked))
    }
}
