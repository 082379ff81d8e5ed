//! The ports of a function or a VM that are published, as their owner writes them and as they are stored.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Ports {
    /// At most 16.
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Port {
    /// The TCP port on which the guest listens.
    pub port: u16,
    /// Where a node takes its connections. By default it stays as it was, or a free one is chosen.
    #[serde(default)]
    pub node_port: u16,
    /// A function's version or alias.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub qualifier: Option<String>,
}
