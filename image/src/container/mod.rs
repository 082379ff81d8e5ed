//! A container image, fetched and flattened into one root file system.
//!
//! Files wait in a nameless spool until the last layer is known, so no name from an image ever
//! reaches the host's file system.

mod archive;
mod digest;
mod flatten;
#[cfg(feature = "fuzz")]
pub(crate) mod fuzz;
mod http;
mod manifest;
mod reference;
mod registries;
mod registry;
mod stream;
mod untar;

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::erofs::PathError;
pub(crate) use flatten::Flattened;
pub use reference::Reference;
pub use registries::{Registries, Registry};

/// The most that an image's layers may hold together, in bytes, both as stored and unpacked.
const MAX_CONTAINER_BYTES: u64 = 2 << 30;

/// The most entries in an image's layers together.
const MAX_ENTRIES: usize = 300_000;

/// How long fetching and unpacking an image may take.
const PATIENCE: Duration = Duration::from_mins(15);

/// Where a container image comes from.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// An OCI or Docker registry.
    Registry {
        /// What [`Reference`] parses.
        reference: &'a str,
        /// Which addresses may be reached, and with which credentials.
        registries: &'a Registries,
    },
    /// A tar of an OCI layout, or one from `docker save`. It may be compressed, and is read from
    /// its start without moving its cursor.
    Archive(&'a File),
}

/// What an image says of itself.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    /// `sha256:...`, of the manifest or index that was named. An archive that has neither gives
    /// that of its configuration.
    pub digest: String,
    /// Its `ENTRYPOINT`.
    pub entrypoint: Vec<String>,
    /// Its `CMD`.
    pub command: Vec<String>,
    /// Its `ENV`, as `NAME=value` pairs.
    pub env: Vec<String>,
    /// Its `WORKDIR`, or else [`crate::TASK_ROOT`].
    pub working_directory: String,
}

/// Why there is no image. All but [`ContainerError::Output`] are the fault of the image, its name
/// or its registry.
///
/// What comes from those is cut short and escaped, so the messages are fit to show.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ContainerError {
    #[error("{reference:?} is not an image reference: {cause}")]
    Reference { reference: String, cause: &'static str },
    #[error("The registry {host:?} is set up wrongly: {cause}")]
    Settings { host: String, cause: &'static str },
    #[error("Images may not be fetched from {host}, unless the operator lists it as a registry")]
    Forbidden { host: String },
    #[error("{host} may not be reached without TLS, unless the operator sets plain-http for it")]
    PlainHttp { host: String },
    #[error("Could not fetch the image from {host}: {cause}")]
    Fetch { host: String, cause: String },
    #[error("{host} denies access to the image, or has none of that name: {cause}")]
    Denied { host: String, cause: String },
    #[error("The image does not exist on {host}: {cause}")]
    NotFound { host: String, cause: String },
    #[error("The image is not for linux/amd64, but for {0}")]
    Platform(String),
    #[error("The archive holds several images. Save one alone")]
    SeveralImages,
    #[error("The image is over the limit of {0}")]
    Limit(String),
    #[error("The image's {part} cannot be read: {cause}")]
    Unreadable { part: String, cause: String },
    #[error("The image's {part} does not match its digest {digest}")]
    Digest { part: String, digest: String },
    #[error("The image's entry {name:?} {cause}")]
    Path { name: String, cause: PathError },
    #[error("Could not write the container image: {0}")]
    Output(#[source] io::Error),
}

/// Streams the root file system of `source` to `out`. The same image always gives the same bytes.
///
/// The folder `scratch` needs room for the unpacked layers, and for an archive's contents.
pub fn write_container_image(
    source: Source,
    scratch: &Path,
    out: impl Write,
) -> Result<Container, ContainerError> {
    Flattened::of(source, scratch)?.write(out)
}

impl ContainerError {
    fn unreadable(part: &str, cause: impl ToString) -> Self {
        Self::Unreadable { part: part.into(), cause: printable(&cause.to_string()) }
    }

    /// Blames `part` for a failed read, unless the reader had a cause of its own.
    fn reading(part: &str) -> impl Fn(io::Error) -> Self {
        move |error| error.downcast().unwrap_or_else(|error| Self::unreadable(part, error))
    }

    fn path(name: &[u8], cause: PathError) -> Self {
        Self::Path { name: String::from_utf8_lossy(name).chars().take(200).collect(), cause }
    }

    fn too_large() -> Self {
        Self::Limit(format!("{MAX_CONTAINER_BYTES} bytes"))
    }
}

/// As much of a stranger's text as a message should quote.
fn printable(text: &str) -> String {
    text.chars().take(200).map(|it| if matches!(it, ' '..='~') { it } else { '?' }).collect()
}
