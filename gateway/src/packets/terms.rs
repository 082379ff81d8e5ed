//! A network function's rights, as they bear on each way.

use ipnet::IpNet;
use quickmatch_byway::layout::right;
use serde::{Deserialize, Serialize};

use super::packet::{Packet, Way};

/// What a network function may do.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Terms {
    /// The bits of [`quickmatch_byway::layout::right`].
    pub rights: u32,
    /// If there are any, its own packets go nowhere else.
    pub destinations: Vec<IpNet>,
    /// How many of its own it may send.
    pub packets_per_second: u32,
    /// Whether a packet that it cannot judge goes on.
    pub fails_open: bool,
}

impl Terms {
    pub(super) fn may_see(&self, way: Way) -> bool {
        self.has([right::RX_NET, right::RX_VM][way as usize])
    }

    pub(super) fn may_change(&self, way: Way) -> bool {
        self.has([right::XFORM_VM, right::XFORM_NET][way as usize])
    }

    pub(super) fn may_drop(&self, way: Way) -> bool {
        self.has([right::FILTER_VM, right::FILTER_NET][way as usize])
    }

    /// Whether packets must wait for its verdict.
    pub(super) fn decides(&self, way: Way) -> bool {
        self.may_change(way) || self.may_drop(way)
    }

    pub(super) fn may_send(&self, packet: &Packet) -> bool {
        let (listed, client) = (&self.destinations, packet.flow.client.ip());
        match packet.way {
            Way::ToVm => self.has(right::TX_VM),
            Way::ToNet => {
                self.has(right::TX_NET)
                    && (listed.is_empty() || listed.iter().any(|it| it.contains(&client)))
            }
        }
    }

    pub(super) fn may_set_status(&self) -> bool {
        self.has(right::VM_STATUS)
    }

    fn has(&self, right: u32) -> bool {
        self.rights & right != 0
    }
}
