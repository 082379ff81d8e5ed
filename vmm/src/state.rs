//! Saved state: a magic word, a little-endian 32-bit version, then `postcard`.
//!
//! Decoding gives plain values. Each device checks its own as it takes them, and KVM the rest.

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Why a saved state cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum StateError {
    #[error("the saved state is not a Quickmatch VM's")]
    Foreign,
    #[error("the saved state has version {0}, and this VMM reads version {1}")]
    Version(u32, u32),
    #[error("the snapshot is Firecracker's own, whose format this VMM does not read")]
    Firecracker,
    #[error("the snapshot is truncated or damaged")]
    Damaged,
    #[error("the snapshot is from a CPU with features that this one lacks: {}", .0.join(", "))]
    Features(Vec<String>),
    #[error("the saved state is malformed")]
    Malformed,
    #[error("the saved state is for a VM with another {0}")]
    Mismatch(&'static str),
    #[error("the saved state of {0} is impossible")]
    Impossible(&'static str),
}

/// A kind of saved state.
pub trait Format: Serialize + DeserializeOwned {
    const MAGIC: [u8; 4];
    /// Raised by any change to the type, or to one inside it.
    const VERSION: u32;
    /// The most bytes that are read.
    const MAX_LEN: usize;

    fn encode(&self) -> Result<Vec<u8>, StateError> {
        let header = [Self::MAGIC, Self::VERSION.to_le_bytes()].concat();
        postcard::to_extend(self, header).or(Err(StateError::Malformed))
    }

    /// The version of a state, and the bytes after it.
    fn open(bytes: &[u8]) -> Result<(u32, &[u8]), StateError> {
        let rest = bytes.strip_prefix(&Self::MAGIC).ok_or(StateError::Foreign)?;
        let (version, body) = rest.split_first_chunk().ok_or(StateError::Malformed)?;
        Ok((u32::from_le_bytes(*version), body))
    }

    fn decode(bytes: &[u8]) -> Result<Self, StateError> {
        let (version, body) = Self::open(bytes)?;
        match postcard::take_from_bytes(body) {
            _ if version != Self::VERSION => Err(StateError::Version(version, Self::VERSION)),
            Ok((state, [])) => Ok(state),
            _ => Err(StateError::Malformed),
        }
    }
}
