//! The saved form of a function's VM, all but its memory. It is stored with its template.

use serde::{Deserialize, Serialize};

use super::bus::BusState;
use crate::kvm::{ChipState, VcpuState};
use crate::state::Format;

/// CPU and device state.
#[derive(Serialize, Deserialize)]
pub struct State {
    /// The size of RAM, then of each image, in bytes.
    pub regions: Vec<u64>,
    pub vcpu: VcpuState,
    pub chips: ChipState,
    pub devices: BusState,
}

impl Format for State {
    const MAGIC: [u8; 4] = *b"QMVM";
    const VERSION: u32 = 1;
    const MAX_LEN: usize = 64 << 10;
}
