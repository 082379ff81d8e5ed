//! Saved states that earlier builds wrote. They are made of other crates' types too, so an upgrade
//! could change them unseen. A disk's layer is among the tests of `devices`.

use quickmatch_protocol::blob;

use crate::function::state::State;
use crate::map::{MIB, PAGE};
use crate::microvm::Snapshot;
use crate::state::Format;

const FUNCTION: &[u8] = include_bytes!("../../fixtures/v1/function.state");
const VM: &[u8] = include_bytes!("../../fixtures/v1/vm.snapshot");

#[test]
fn a_functions_state_of_version_1_opens_whole() {
    let state = State::decode(FUNCTION).unwrap();
    assert!(state.encode().unwrap() == FUNCTION);
    assert_eq!(state.regions, [32 * MIB, PAGE, 2 * PAGE]);
    assert_eq!(state.devices.page_tables(), Some(0x11_0000..0x12_0000));
}

#[test]
fn a_later_version_of_either_is_refused_by_its_number() {
    let later = |stored: &[u8]| [&stored[..4], &[2], &stored[5..]].concat();
    let refusals = [
        State::decode(&later(FUNCTION)).err().unwrap().to_string(),
        Snapshot::read(blob::seal("snapshot", &later(VM)).unwrap()).err().unwrap().to_string(),
    ];
    assert_eq!(refusals, ["the saved state has version 2, and this VMM reads version 1"; 2]);
}
