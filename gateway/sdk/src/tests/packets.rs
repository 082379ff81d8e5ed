use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{datagram, ends, segment};
use crate::Direction::{ToNet, ToVm};
use crate::layout::SLOT;
use crate::{Error, Packet, Protocol, Tcp, build};

#[test]
fn a_segment_shows_its_fields() {
    let mut bytes = segment(Tcp::SYN);
    let mut packet = Packet::new(ToVm, &mut bytes, 46).unwrap();
    assert_eq!([packet.source(), packet.destination()], ends()[0]);
    assert_eq!(packet.tcp(), Some(Tcp { seq: 256, ack: 512, flags: Tcp::SYN }));
    assert_eq!((packet.protocol(), packet.payload()), (Protocol::Tcp, &b"hi"[..]));
    assert!(!packet.changed);
    assert_eq!(packet.bytes_mut().unwrap()[40..44], [2, 4, 5, 0xb4]);
    assert!(packet.changed);
}

#[test]
fn a_datagram_has_the_standard_headers() {
    let [from, to] = ends()[0];
    let ip = [0x45, 0, 0, 30, 0, 0, 0x40, 0, 64, 17, 0, 0, 192, 0, 2, 1, 10, 0, 0, 5];
    let udp = [0x13, 0x88, 0, 80, 0, 10, 0, 0];
    assert_eq!(datagram(from, to, b"hi"), [&ip[..], &udp, b"hi"].concat());
    let [from6, to6] = ends()[1];
    assert_eq!(datagram(from6, to6, b"hi")[..8], [0x60, 0, 0, 0, 0, 10, 17, 64]);
    assert!(matches!(build::udp(&mut [0; SLOT], from, to6, b""), Err(Error::Unsuitable)));
    assert!(matches!(build::udp(&mut [0; SLOT], from, to, &[0; 1473]), Err(Error::TooLong)));
}

#[test]
fn a_reset_is_one_that_its_receiver_accepts() {
    let answer = |flags| {
        let (mut bytes, mut room) = (segment(flags), [0xff; SLOT]);
        let len = build::reset(&mut room, &Packet::new(ToVm, &mut bytes, 46).unwrap()).ok()?;
        let reset = Packet::new(ToNet, &mut room, len).unwrap();
        assert_eq!([reset.destination(), reset.source()], ends()[0]);
        reset.tcp()
    };
    assert_eq!(answer(Tcp::SYN), Some(Tcp { seq: 0, ack: 259, flags: Tcp::RST | Tcp::ACK }));
    assert_eq!(answer(Tcp::ACK), Some(Tcp { seq: 512, ack: 0, flags: Tcp::RST }));
    assert_eq!(answer(Tcp::RST), None);
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_resized_datagram_is_as_if_built_so(
        family in 0..2usize,
        mut payload in vec(any::<u8>(), 0..1400),
        len in 0..1600usize,
    ) {
        let ([from, to], mut room) = (ends()[family], [0xff; SLOT]);
        let built = build::udp(&mut room, from, to, &payload).unwrap();
        let mut packet = Packet::new(ToVm, &mut room, built).unwrap();
        let fits = len <= [1472, 1452][family];
        prop_assert_eq!(packet.set_payload_len(len).is_ok(), fits);
        if fits {
            payload.resize(len, 0);
        }
        prop_assert_eq!(packet.bytes(), datagram(from, to, &payload));
        prop_assert_eq!([packet.source(), packet.destination()], [from, to]);
    }

    #[test]
    fn whatever_parses_can_be_read(
        first in prop_oneof![Just(0x45u8), Just(0x60), any::<u8>()],
        protocol in prop_oneof![Just(6u8), Just(17), any::<u8>()],
        mut room in vec(any::<u8>(), 10..120),
        len in 0..130usize,
    ) {
        (room[0], room[6], room[9]) = (first, protocol, protocol);
        if let Ok(mut packet) = Packet::new(ToVm, &mut room, len) {
            prop_assert!(packet.payload().len() + 28 <= len);
            prop_assert_eq!(packet.source().is_ipv4(), packet.destination().is_ipv4());
            prop_assert_eq!(packet.tcp().is_some(), protocol == 6);
            prop_assert_eq!(packet.set_tcp(Tcp { seq: 0, ack: 0, flags: 0 }).is_ok(), protocol == 6);
        }
    }
}
