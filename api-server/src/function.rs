//! What is stored of a function, and the rules for what callers may ask for.

pub mod check;
mod family;
mod name;
mod noted;
mod ports;
pub mod request;
mod settings;
mod sidecar;
mod traits;

use std::time::Duration;

use quickmatch_image::Container;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

pub use self::family::{Alias, Attached, Cors, EventRules, Family, Provisioned, Tags, Url};
pub use self::name::{Target, Version, is_word};
pub use self::ports::{Place, Port, Ports};
pub use self::settings::{ImageConfig, Layer, Settings};
pub use self::sidecar::{OUTSIDE, Sidecar};
pub use self::traits::Traits;
use crate::account::REGION;
use crate::backend::Cloning;
use crate::code::Blob;
use crate::versioned::Versioned;

/// The version that is not published.
pub const LATEST: &str = "$LATEST";

/// One revision of one version of a function. A change makes a new one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Function {
    pub domain: String,
    pub name: String,
    pub version: Version,
    /// Unique among all functions.
    pub revision_id: Uuid,
    pub last_modified: String,
    pub package: Package,
    pub settings: Settings,
    /// What its tags say now. The catalog keeps this in step, for published versions too.
    pub traits: Traits,
}

/// A function's own code.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Package {
    /// A zip, or a container's root file system.
    pub blob: Blob,
    pub image: Option<Image>,
}

/// Where a container came from, and how it asks to be run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub uri: String,
    pub container: Container,
}

impl Versioned for Function {
    const FORMAT: u32 = 1;
}

impl Function {
    /// A new revision of `$LATEST`.
    pub fn new(target: &Target, package: Package, settings: Settings, traits: Traits) -> Self {
        Self {
            domain: target.domain.into(),
            name: target.name.into(),
            version: Version::Latest,
            revision_id: Uuid::new_v4(),
            last_modified: now(),
            package,
            settings,
            traits,
        }
    }

    /// Its name, with no qualifier.
    pub fn target(&self) -> Target<'_> {
        Target { domain: &self.domain, name: &self.name, qualifier: None }
    }

    /// Its code, and then its layers'.
    pub fn blobs(&self) -> impl Iterator<Item = &Blob> {
        [&self.package.blob].into_iter().chain(self.settings.layers.iter().map(|it| &it.blob))
    }

    /// How long an invocation may take.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.settings.timeout_s.into())
    }

    /// When its instances may be clones.
    pub fn cloning(&self) -> Cloning {
        match (self.traits.is_uncloned, self.settings.snap_start) {
            (true, _) => Cloning::Never,
            (false, true) => Cloning::Always,
            (false, false) => Cloning::UnlessConnected,
        }
    }
}

impl Package {
    /// Lambda's `CodeSha256`: a zip's hash in base64, or an image's digest in hexadecimal.
    pub fn code_sha256(&self) -> String {
        match &self.image {
            Some(image) => image.container.digest.trim_start_matches("sha256:").into(),
            None => self.blob.base64(),
        }
    }
}

/// The time, as Lambda writes it.
pub fn now() -> String {
    jiff::Timestamp::now().strftime("%Y-%m-%dT%H:%M:%S%.3f+0000").to_string()
}

/// The ARN of a `function` or a `layer`.
pub fn arn(domain: &str, kind: &str, name: &str, qualifier: Option<&str>) -> String {
    let (colon, qualifier) = qualifier.map_or(("", ""), |qualifier| (":", qualifier));
    ["arn:aws:lambda:", REGION, ":", domain, ":", kind, ":", name, colon, qualifier].concat()
}
