//! The ports of a function or a VM that are published, as their owner writes them and as they are stored.

use std::net::IpAddr;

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
    /// The port on which the guest listens.
    pub port: u16,
    /// Where a node takes its connections. By default it stays as it was, or a free one is chosen.
    #[serde(default)]
    pub node_port: u16,
    /// An address of the packet path's. The port is then there, and is not among the host's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub address: Option<IpAddr>,
    /// A function's version or alias.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub qualifier: Option<String>,
}

/// What only one owner can have: a node port, at an address of the packet path's or at the host's.
pub type Place = (Option<IpAddr>, u16);

impl Port {
    pub fn place(&self) -> Place {
        (self.address, self.node_port)
    }
}
