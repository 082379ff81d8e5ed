//! The tags that are Quickmatch's own, and Lambda's checks on all tags.

use quickmatch_abi::frame::Gates;
use quickmatch_abi::shm::INVOKER;
use serde::{Deserialize, Serialize};

use super::check::no_longer;
use super::{Tags, is_word};
use crate::error::ApiError;

const MAX_TAGS: usize = 50;

const ISOLATION: &str = "quickmatch:isolation";
const SNAPSHOT: &str = "quickmatch:snapshot";
const GATES: &str = "quickmatch:gates";
const SERVICE: &str = "quickmatch:service";
const NODES: &str = "quickmatch:nodes";

/// What a function's tags ask of its instances.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Traits {
    /// Nothing that one request does may reach the next.
    pub is_fresh: bool,
    /// Each runs the initialisation itself.
    pub is_uncloned: bool,
    pub gates: Gates,
    /// Where it listens, if it takes connections and no invocations.
    pub service_port: Option<u16>,
}

impl Traits {
    pub fn of(tags: &Tags) -> Self {
        let value = |key| tags.get(key).map(String::as_str);
        let port = value(SERVICE).and_then(|port| port.parse().ok());
        Self {
            is_fresh: value(ISOLATION) == Some("fresh"),
            is_uncloned: value(SNAPSHOT) == Some("off"),
            gates: match value(GATES) {
                Some("off") => Gates::Off,
                Some("strict") => Gates::Strict,
                _ => Gates::On,
            },
            service_port: port.filter(|port| ![0, INVOKER.port()].contains(port)),
        }
    }

    /// Makes `tags` say the same.
    pub fn write(self, tags: &mut Tags) {
        let gates = match self.gates {
            Gates::Off => Some("off"),
            Gates::On => None,
            Gates::Strict => Some("strict"),
        };
        let values = [
            (ISOLATION, self.is_fresh.then(|| "fresh".into())),
            (SNAPSHOT, self.is_uncloned.then(|| "off".into())),
            (GATES, gates.map(Into::into)),
            (SERVICE, self.service_port.map(|port| port.to_string())),
        ];
        for (key, value) in values {
            _ = match value {
                Some(value) => tags.insert(key.into(), value),
                None => tags.remove(key),
            };
        }
    }

    /// Whether `tags` let a cluster run their function on the node `name`. That is no trait, since it
    /// changes nothing in an instance.
    pub fn allow_node(tags: &Tags, name: &str) -> bool {
        tags.get(NODES).is_none_or(|names| names.split(' ').any(|it| it == name))
    }

    /// Refuses tags that Lambda would, and those that look like ours and are not.
    pub fn check(tags: &Tags) -> Result<(), ApiError> {
        let refuse = |why: String| Err(ApiError::invalid(why));
        if tags.len() > MAX_TAGS {
            return refuse(format!("Number of tags exceeds resource tag limit of {MAX_TAGS}."));
        }
        let mut understood = Tags::new();
        Self::of(tags).write(&mut understood);
        let nodes =
            tags.get_key_value(NODES).filter(|it| it.1.split(' ').all(|name| is_word(name, 63)));
        understood.extend(nodes.map(|(key, names)| (key.clone(), names.clone())));
        for (key, value) in tags {
            no_longer(key, "tags", 128)?;
            no_longer(value, "tags", 256)?;
            if key.is_empty() {
                return refuse("A tag's key cannot be empty".into());
            }
            // A slip of the keyboard must not quietly cost a function its isolation.
            if key.to_ascii_lowercase().starts_with("quickmatch:")
                && understood.get(key) != Some(value)
            {
                return refuse(format!(
                    "The tag {key}={value} means nothing. There are {ISOLATION}=fresh, {SNAPSHOT}=off, \
                     {GATES}=strict or off, {NODES}=NAME NAME, and {SERVICE}=PORT, for any port but {}",
                    INVOKER.port()
                ));
            }
        }
        Ok(())
    }
}
