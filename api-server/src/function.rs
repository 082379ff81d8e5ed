//! What is stored of a function, and the rules for what callers may ask for.

mod name;
mod request;

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::*;
use quickmatch_image::Runtime;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

pub use self::name::Target;
pub use self::request::CreateRequest;
use crate::account::REGION;
use crate::backend::Cloning;
use crate::versioned::Versioned;

/// The version that is not published, and so far the only one.
pub const LATEST: &str = "$LATEST";

/// The start of every function's key in the store.
pub const KEY_PREFIX: &str = "functions/";

/// The tag that, with the value `fresh`, has instances rewound after every request.
const ISOLATION_TAG: &str = "quickmatch:isolation";

/// The tag that, with the value `off`, has each instance run the initialisation itself.
const SNAPSHOT_TAG: &str = "quickmatch:snapshot";

/// One revision of one version of a function. A change makes a new one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Function {
    pub domain: String,
    pub name: String,
    pub version: String,
    /// Unique among all functions. It also names the stored code.
    pub revision_id: Uuid,
    pub last_modified: String,
    pub code_size: u64,
    pub code_sha256: String,
    pub settings: Settings,
}

/// What a function's owner chooses, once it has been checked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    pub runtime: Runtime,
    pub handler: String,
    pub role: String,
    pub description: String,
    pub timeout_s: u32,
    pub memory_mib: u32,
    pub variables: BTreeMap<String, String>,
    pub tags: BTreeMap<String, String>,
    /// Whether the owner has said that the function copes with being cloned.
    #[serde(default)]
    pub snap_start: bool,
}

impl Versioned for Function {
    const FORMAT: u32 = 1;
}

impl Function {
    /// A new revision of `$LATEST`.
    pub fn new(domain: &str, name: &str, settings: Settings, zip: &[u8]) -> Self {
        Self {
            domain: domain.into(),
            name: name.into(),
            version: LATEST.into(),
            revision_id: Uuid::new_v4(),
            last_modified: jiff::Timestamp::now()
                .strftime("%Y-%m-%dT%H:%M:%S%.3f+0000")
                .to_string(),
            code_size: zip.len() as u64,
            code_sha256: code_sha256(zip),
            settings,
        }
    }

    /// Its key in the store.
    pub fn key(&self) -> String {
        key(&self.domain, &self.name, &self.version)
    }

    /// Its ARN, with no qualifier.
    pub fn arn(&self) -> String {
        arn(&self.domain, &self.name, None)
    }

    /// How long an invocation may take.
    pub fn timeout(&self) -> Duration {
        Duration::from_secs(self.settings.timeout_s.into())
    }

    /// Whether nothing that one request does may reach the next.
    pub fn is_fresh(&self) -> bool {
        self.settings.tags.get(ISOLATION_TAG).is_some_and(|value| value == "fresh")
    }

    /// When its instances may be clones.
    pub fn cloning(&self) -> Cloning {
        match self.settings.tags.get(SNAPSHOT_TAG) {
            Some(value) if value == "off" => Cloning::Never,
            _ if self.settings.snap_start => Cloning::Always,
            _ => Cloning::UnlessConnected,
        }
    }
}

/// A zip's hash, as Lambda writes it.
pub fn code_sha256(zip: &[u8]) -> String {
    BASE64_STANDARD.encode(Sha256::digest(zip))
}

/// The start of the keys of `domain`'s functions.
pub fn domain_prefix(domain: &str) -> String {
    [KEY_PREFIX, domain, "/"].concat()
}

/// The key of a version. No part can hold a slash.
pub fn key(domain: &str, name: &str, version: &str) -> String {
    [KEY_PREFIX, domain, "/", name, "/", version].concat()
}

fn arn(domain: &str, name: &str, qualifier: Option<&str>) -> String {
    let (colon, qualifier) = qualifier.map_or(("", ""), |qualifier| (":", qualifier));
    ["arn:aws:lambda:", REGION, ":", domain, ":function:", name, colon, qualifier].concat()
}
