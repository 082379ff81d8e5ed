//! The saved form of a VM, all but its memory: a magic word, a version, then `postcard`.
//!
//! Decoding gives plain values. Each device checks its own as it takes them, and KVM the rest.

use serde::{Deserialize, Serialize};

use crate::devices::BusState;
use crate::kvm::{ChipState, VcpuState};

const MAGIC: [u8; 4] = *b"QMVM";

/// Raised by any change to [`State`] or to a type inside it.
const VERSION: u32 = 1;

/// The largest saved state, in bytes.
pub const MAX_STATE: usize = 64 << 10;

/// CPU and device state.
#[derive(Serialize, Deserialize)]
pub struct State {
    /// The size of RAM, then of each image, in bytes.
    pub regions: Vec<u64>,
    pub vcpu: VcpuState,
    pub chips: ChipState,
    pub devices: BusState,
}

/// Why a saved state cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("the saved state is not a Quickmatch VM's")]
    Foreign,
    #[error("the saved state has version {0}, and this VMM reads version {VERSION}")]
    Version(u32),
    #[error("the saved state is malformed")]
    Malformed,
    #[error("the saved state is for a VM with another {0}")]
    Mismatch(&'static str),
    #[error("the saved state of {0} is impossible")]
    Impossible(&'static str),
}

impl State {
    pub fn encode(&self) -> Result<Vec<u8>, StateError> {
        let header = [MAGIC, VERSION.to_le_bytes()].concat();
        postcard::to_extend(self, header).or(Err(StateError::Malformed))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, StateError> {
        let rest = bytes.strip_prefix(&MAGIC).ok_or(StateError::Foreign)?;
        let (version, body) = rest.split_first_chunk().ok_or(StateError::Malformed)?;
        match (u32::from_le_bytes(*version), postcard::take_from_bytes(body)) {
            (VERSION, Ok((state, []))) => Ok(state),
            (VERSION, _) => Err(StateError::Malformed),
            (other, _) => Err(StateError::Version(other)),
        }
    }
}
