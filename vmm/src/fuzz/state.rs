//! Saved states.

use quickmatch_protocol::blob;

use crate::function::state::State;
use crate::microvm::{MAX_CPUS, Snapshot};
use crate::state::Format;

/// A function's state. One that is read is saved as one that reads the same.
pub fn function_state(bytes: &[u8]) -> Option<()> {
    let state = State::decode(bytes).ok()?;
    let again = state.encode().unwrap();
    assert!(again[..8] == bytes[..8] && State::decode(&again).unwrap().encode().unwrap() == again);
    assert!(state.devices.page_tables().is_none_or(|tables| tables.start < tables.end));
    Some(())
}

/// Inputs for [`function_state`].
pub fn function_state_samples() -> Vec<Vec<u8>> {
    vec![include_bytes!("../../fixtures/v1/function.state").into()]
}

/// The same for a general VM's, less the hash at its end. With another hash it is refused.
pub fn vm_snapshot(bytes: &[u8]) -> Option<()> {
    let read = |bytes: &[u8]| Snapshot::read(blob::seal("snapshot", bytes).unwrap());
    assert!(read(&[bytes, &[0; blake3::OUT_LEN]].concat()).is_err());
    let saved = read(&[bytes, blake3::hash(bytes).as_bytes()].concat()).ok()?;
    let again = saved.to_file().unwrap();
    assert!(again[..8] == bytes[..8] && read(&again).unwrap().to_file().unwrap() == again);
    assert!(saved.vcpus.len() <= usize::from(MAX_CPUS));

    let none = crate::kvm::Features { words: Vec::new(), ..saved.features.clone() };
    let has_any = saved.features.words.iter().any(|&(_, bits)| bits != 0);
    assert_eq!(none.lack(&saved.features).is_empty(), !has_any);
    Some(())
}

/// Inputs for [`vm_snapshot`].
pub fn vm_snapshot_samples() -> Vec<Vec<u8>> {
    let stored = include_bytes!("../../fixtures/v1/vm.snapshot");
    vec![stored[..stored.len() - blake3::OUT_LEN].into()]
}
