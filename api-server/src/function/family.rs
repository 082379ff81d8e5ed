//! All that goes by one function's name, but for its published versions.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::{Function, Ports, Sidecar, Version};
use crate::versioned::Versioned;

pub type Tags = BTreeMap<String, String>;

/// A function's `$LATEST`, and what is shared by its versions or points at them.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Family {
    /// Tells it from an earlier function of the same name, whose events and logs are not its own.
    pub id: Uuid,
    pub latest: Function,
    /// The number that was last given out, and a hash of what was published under it.
    pub published: Option<(u32, String)>,
    pub tags: Tags,
    pub aliases: BTreeMap<String, Alias>,
    /// The calls at once that are both set aside for it and its limit.
    pub reserved: Option<u32>,
    /// By qualifier. What was given with none is under `$LATEST`.
    pub attached: BTreeMap<String, Attached>,
    #[serde(default)]
    pub sidecar: Sidecar,
    #[serde(default)]
    pub ports: Ports,
}

impl Versioned for Family {
    const FORMAT: u32 = 1;
}

/// A name for a version, or for a mix of two.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alias {
    pub version: Version,
    /// Another version, and its share of the calls.
    pub additional: Option<(Version, f64)>,
    pub description: String,
    pub revision_id: Uuid,
}

/// What belongs to one qualifier.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attached {
    pub provisioned: Option<Provisioned>,
    pub events: Option<EventRules>,
    pub url: Option<Url>,
    /// The statements of its resource policy. Nothing acts on them.
    pub statements: Vec<Value>,
}

/// Instances that are started ahead of their calls.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Provisioned {
    pub count: u32,
    pub last_modified: String,
}

/// What becomes of an event. What is absent has Lambda's default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct EventRules {
    pub retries: Option<u32>,
    pub max_age_s: Option<u32>,
    /// The ARNs of functions.
    pub on_success: Option<String>,
    pub on_failure: Option<String>,
    /// Seconds since the Unix epoch.
    pub last_modified: f64,
}

/// A function URL.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Url {
    pub id: String,
    /// Whether anyone may call it, and not just its account.
    pub is_public: bool,
    pub streams: bool,
    pub cors: Option<Cors>,
    pub created: String,
    pub last_modified: String,
}

/// Lambda's `Cors`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Cors {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allow_credentials: Option<bool>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_headers: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_methods: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub allow_origins: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expose_headers: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_age: Option<u32>,
}

impl Family {
    pub fn new(id: Uuid, latest: Function, tags: Tags) -> Self {
        let (aliases, attached, sidecar, ports) = Default::default();
        Self {
            id,
            latest,
            published: None,
            tags,
            aliases,
            reserved: None,
            attached,
            sidecar,
            ports,
        }
    }

    /// The versions that a qualifier leads to, each with its share of the calls.
    pub fn shares(&self, qualifier: &str) -> Vec<(Version, f64)> {
        match self.aliases.get(qualifier) {
            Some(&Alias { version, additional: Some((other, share)), .. }) => {
                vec![(version, 1.0 - share), (other, share)]
            }
            Some(alias) => vec![(alias.version, 1.0)],
            None => Vec::from_iter(qualifier.parse().ok().map(|version| (version, 1.0))),
        }
    }

    /// The instances that are asked for ahead, of all versions.
    pub fn provisioned(&self) -> u32 {
        self.attached.values().filter_map(|it| Some(it.provisioned.as_ref()?.count)).sum()
    }

    /// How those of one qualifier are split between versions.
    pub fn standbys(&self, qualifier: &str) -> Vec<(Version, usize)> {
        let wanted = self.attached.get(qualifier).and_then(|it| it.provisioned.as_ref());
        let (count, mut given, mut so_far) = (wanted.map_or(0, |it| it.count), 0, 0.0);
        // The running total is what is rounded, so that the parts add up.
        let split = |(version, share): (_, f64)| {
            so_far += share;
            let total = (f64::from(count) * so_far).round() as usize;
            (version, total - std::mem::replace(&mut given, total))
        };
        self.shares(qualifier).into_iter().map(split).filter(|it| it.1 > 0).collect()
    }

    /// The part of its account's concurrency that no other function can be promised.
    pub fn promised(&self) -> u32 {
        self.reserved.unwrap_or_else(|| self.provisioned())
    }
}

impl Alias {
    /// The version for a call that has drawn `lot`, from 0 up to 1.
    pub fn pick(&self, lot: f64) -> Version {
        self.additional.filter(|&(_, share)| lot < share).map_or(self.version, |it| it.0)
    }
}
