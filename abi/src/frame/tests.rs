use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::{flow, rings};

/// Checks that `stored` reads as `messages`, and that they are still written so.
fn assert_same<'a, T>(stored: &'a [u8], messages: &[T])
where
    T: Serialize + Deserialize<'a> + PartialEq + fmt::Debug,
{
    let mut rest = stored;
    for message in messages {
        let (read, size) = decode::<T>(rest).unwrap().unwrap();
        assert_eq!((&read, &samples::encoded(message)[..]), (message, &rest[..size]));
        rest = &rest[size..];
    }
    assert!(rest.is_empty());
}

#[test]
fn a_guest_of_version_1_and_the_host_understand_each_other() {
    assert_eq!(VERSION, 1);
    assert_same(include_bytes!("../../fixtures/v1/to-guest.frames"), &samples::to_guest());
    assert_same(include_bytes!("../../fixtures/v1/to-host.frames"), &samples::to_host());
}

#[test]
fn what_a_guest_of_version_1_was_built_with_still_holds() {
    use rings::*;
    assert_eq!((MAX_FRAME, [128, 10_240].map(crate::ram_mib)), (6_357_092, [166, 10_594]));
    assert_eq!((flow::WINDOW, flow::MAX_DATA, flow::MAX_FLOWS), (131_072, 65_536, 1024));
    assert_eq!((flow::STDIN, flow::INBOUND, crate::VSOCK_PORT), (0, 1 << 63, 52));
    let ports = [PORT_AREA, PORT_DOORBELL, PORT_TABLES_START, PORT_TABLES_END];
    assert_eq!((ports, PARK_FOREVER), ([0x700, 0x704, 0x708, 0x70c], u32::MAX));
    let places = [TO_HOST, TO_GUEST].map(|ring| [ring.produced, ring.consumed, ring.data]);
    assert_eq!((places, RING_SIZE), ([[0, 64, 4096], [128, 192, 69_632]], 65_536));
    assert_eq!([STALE_MAP_ADDRESS, STALE_MAP_LEN], [256, 260]);
}

#[test]
fn an_oversized_frame_is_refused_from_its_prefix_alone() {
    let prefix = (MAX_FRAME as u32 + 1).to_le_bytes();
    assert_eq!(decode::<ToHost>(&prefix), Err(FrameError::TooLong(MAX_FRAME + 1)));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn a_frame_decodes_only_once_it_is_whole(body: Vec<u8>, peak_mib: u32) {
        let message = ToHost::Reply { outcome: Outcome::Result, peak_mib, body: &body };
        let mut bytes = Vec::new();
        encode(&message, &mut bytes).unwrap();
        for cut in 0..bytes.len() {
            prop_assert_eq!(decode::<ToHost>(&bytes[..cut]), Ok(None));
        }
        prop_assert_eq!(decode(&bytes), Ok(Some((message, bytes.len()))));
    }

    #[test]
    fn noise_is_one_whole_frame_or_an_error(noise in prop::collection::vec(0..5u8, 0..8)) {
        let bytes = [&(noise.len() as u32).to_le_bytes()[..], &noise].concat();
        match decode::<ToHost>(&bytes) {
            Ok(frame) => prop_assert_eq!(frame.map(|(_, size)| size), Some(bytes.len())),
            Err(error) => prop_assert_eq!(error, FrameError::Malformed),
        }
    }
}
