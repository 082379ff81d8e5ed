use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use quickmatch_byway::layout::{Control, Lane, REQUESTS, SLOT, SLOTS, request, right};

use super::rig::{NOW, Rig, lane, packet};
use super::*;

const INLINE: u32 = right::RX_NET | right::RX_VM | right::FILTER_VM | right::FILTER_NET;

impl Rig {
    /// Has a function answer all that it has been offered, with the labels as they are.
    fn answer(&mut self, position: usize, way: Way) -> Vec<Packet> {
        self.byway.publish(NOW);
        let mut offered = [0; 4];
        self.functions[position].1[0].read_exact_at(&mut offered, lane(way) as u64).unwrap();
        self.write(position, lane(way) + offset_of!(Lane, answered), u32::from_le_bytes(offered));
        self.collect(NOW)
    }
}

#[test]
fn answers_meet_a_chain_in_reverse() {
    let mut rig = Rig::new(&[INLINE; 2], false);
    for (way, [first, second]) in [(Way::ToVm, [0, 1]), (Way::ToNet, [1, 0])] {
        assert_eq!(rig.byway.enter(packet(way, 0)), None);
        assert_eq!([rig.answer(second, way), rig.answer(first, way)], [[], []]);
        assert_eq!(rig.answer(second, way), [packet(way, 0)]);
    }
}

#[test]
fn more_than_a_ringful_waits_in_order_and_the_excess_fails_as_told() {
    for fails_open in [false, true] {
        let mut rig = Rig::new(&[INLINE], fails_open);
        let all = Vec::from_iter((0..4097).map(|number| packet(Way::ToVm, number)));
        let early = Vec::from_iter(all.iter().filter_map(|it| rig.byway.enter(it.clone())));
        assert_eq!(early, all[4096..][..fails_open.into()]);
        let passed = Vec::from_iter((0..4096 / SLOTS).flat_map(|_| rig.answer(0, Way::ToVm)));
        assert_eq!(passed, all[..4096]);
    }
}

#[test]
fn a_function_is_given_up_only_after_two_seconds_with_no_answer() {
    let mut rig = Rig::new(&[INLINE], true);
    let later = Duration::from_secs(100);
    assert_eq!([rig.collect(NOW), rig.collect(later)], [[], []]);
    rig.byway.enter(packet(Way::ToVm, 0));
    rig.byway.publish(later);
    assert_eq!(rig.collect(later + Duration::from_millis(1999)), []);
    assert_eq!(rig.collect(later + Duration::from_secs(2)), [packet(Way::ToVm, 0)]);
    assert_eq!(rig.desk.reports().iter().filter(|it| matches!(it, Report::Lost(..))).count(), 1);
}

#[test]
fn requests_are_taken_at_their_rate_and_no_faster() {
    let mut rig = Rig::new(&[right::TX_NET], false);
    let (requests, own) = (offset_of!(Control, requests), packet(Way::ToNet, 0));
    for index in 0..REQUESTS {
        let at = size_of::<Control>() + index * SLOT;
        rig.functions[0].1[0].write_all_at(own.bytes(), at as u64).unwrap();
        rig.write(0, requests + 128 + 4 * index, request::TO_NET << 16 | own.bytes().len() as u32);
    }
    rig.write(0, requests, 64);
    assert_eq!(rig.collect(NOW).len(), 64);
    rig.write(0, requests, 128);
    assert_eq!(rig.collect(NOW).len(), 37);
    assert_eq!(rig.byway.doze(NOW), Some(Duration::from_millis(1)));
    assert_eq!(rig.collect(Duration::from_millis(10)).len(), 10);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn whatever_a_function_writes_it_gets_only_what_its_rights_give(
        rights in 0..512u32,
        words in prop::collection::vec((prop::sample::select(WORDS.as_slice()), 0..4u32, 0..40u32), 0..12),
        bytes in prop::collection::vec((0..36usize, any::<u8>()), 0..3),
    ) {
        let has = |right| rights & right != 0;
        let (mut rig, sent) = (Rig::new(&[rights], true), packet(Way::ToVm, 7));
        let mut out = Vec::from_iter(rig.byway.enter(sent.clone()));
        prop_assert!(out.len() == 1 || has(right::XFORM_VM | right::FILTER_VM));
        rig.byway.publish(NOW);
        let files = &rig.functions[0].1;
        files[0].write_all_at(sent.bytes(), size_of::<Control>() as u64).unwrap();
        files[0].write_all_at(packet(Way::ToNet, 7).bytes(), (size_of::<Control>() + SLOT) as u64).unwrap();
        for (at, byte) in bytes {
            prop_assert_eq!(files[1].write_all_at(&[byte], at as u64).is_ok(), has(right::XFORM_VM));
            files[0].write_all_at(&[byte], (size_of::<Control>() + at) as u64).unwrap();
        }
        for ((at, is_label), high, low) in words {
            rig.write(0, at, if is_label { high << 16 | low.max(36) } else { high });
        }
        let mut last = Yield::default();
        rig.byway.collect(NOW, &mut rig.desk, &mut last);
        out.extend(last.packets.into_iter().chain(rig.collect(Duration::from_secs(60))));

        prop_assert!(last.status.is_none() || has(right::VM_STATUS));
        prop_assert!(out.contains(&sent) || has(right::XFORM_VM | right::FILTER_VM));
        prop_assert!(out.len() <= 1 || has(right::TX_VM | right::TX_NET));
        for packet in out {
            prop_assert_eq!(packet.flow.service, sent.flow.service);
            let is_allowed = match packet.way {
                Way::ToNet => has(right::TX_NET),
                _ if packet.flow != sent.flow => has(right::TX_VM),
                _ => packet == sent || has(right::TX_VM | right::XFORM_VM),
            };
            prop_assert!(is_allowed);
        }
    }
}

/// The words that decide anything, and whether each is a label.
const WORDS: [(usize, bool); 6] = {
    let (lane, requests) = (offset_of!(Control, lanes), offset_of!(Control, requests));
    [
        (offset_of!(Control, rights), true),
        (lane + offset_of!(Lane, answered), false),
        (lane + offset_of!(Lane, labels), true),
        (requests, false),
        (requests + 128, true),
        (requests + 132, true),
    ]
};
