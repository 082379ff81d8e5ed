//! Entry points for fuzzing. Each panics if what is accepted breaks a promise, and none needs KVM.

mod kernel;
mod network;
mod rings;
mod state;
mod virtio;

pub use self::kernel::{kernel, kernel_samples};
pub use self::network::{http, http_samples, mmds, mmds_samples};
pub use self::rings::{rings, rings_samples};
pub use self::state::{function_state, function_state_samples, vm_snapshot, vm_snapshot_samples};
pub use self::virtio::{virtio_chains, virtio_chains_samples, virtio_state, virtio_state_samples};
pub use crate::devices::virtio::vsock::fuzz::{vsock, vsock_samples};

/// The most steps that are taken from one input.
const MAX_STEPS: usize = 32;

/// An input as steps: a byte for the kind, one for a length, and so many more.
pub(crate) fn steps(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    let next = move || {
        let (&[kind, len], rest) = bytes.split_first_chunk()?;
        let body;
        (body, bytes) = rest.split_at(rest.len().min(len.into()));
        Some((kind, body))
    };
    std::iter::from_fn(next).take(MAX_STEPS)
}

pub(crate) fn step(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind, body.len().try_into().unwrap()], body].concat()
}

/// The first `N` bytes, with zeros for any that are missing.
pub(crate) fn padded<const N: usize>(bytes: &[u8]) -> [u8; N] {
    std::array::from_fn(|index| bytes.get(index).copied().unwrap_or(0))
}

/// The byte at a place in a stream. Its period fits no ring and no page.
pub(crate) fn pattern(place: usize) -> u8 {
    (place % 251) as u8
}
