//! A network function that writes anything to its memory.

use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use quickmatch_byway::layout::{Control, Lane, REQUESTS, Requests, SLOT, right};

use super::super::packet::{Packet, Way};
use super::Yield;
use super::rig::{Rig, lane, packet};

const WAYS: [Way; 2] = [Way::ToVm, Way::ToNet];

/// What a step does. It also has a way, a slot, a byte and a word.
const OFFER: u8 = 0;
const LABEL: u8 = 1;
const CHANGE: u8 = 2;
const ANSWER: u8 = 3;
const REQUEST: u8 = 4;
const ASK: u8 = 5;
const SCRIBBLE: u8 = 6;
const WAIT: u8 = 7;

/// Two bytes of terms, and then steps. Whatever the function does, it gets only what its rights give.
pub fn byway_memory(bytes: &[u8]) -> Option<()> {
    let (&terms, steps) = bytes.split_first_chunk()?;
    let (rights, fails_open) = (u32::from(u16::from_le_bytes(terms)), terms[1] & 0x80 != 0);
    let (mut rig, mut now) = (Rig::new(&[rights], fails_open), Duration::ZERO);
    let (mut entered, mut out) = (Vec::new(), Yield::default());
    for &[step, way, slot, byte, a, b, c, d] in steps.as_chunks().0 {
        let (way, word) = (WAYS[usize::from(way % 2)], u32::from_le_bytes([a, b, c, d]));
        let (files, slot) = (&rig.functions[0].1, usize::from(slot));
        let requests = offset_of!(Control, requests);
        match step % 8 {
            OFFER => {
                entered.push(packet(way, entered.len()));
                out.packets.extend(rig.byway.enter(packet(way, entered.len() - 1)));
            }
            LABEL => rig.write(0, lane(way) + offset_of!(Lane, labels) + 4 * slot, word),
            CHANGE => {
                let at = slot * SLOT + usize::from(byte);
                let written = files[1 + way as usize].write_all_at(&[a], at as u64);
                assert_eq!(written.is_ok(), rights & right::XFORM_VM << way as u32 != 0);
            }
            ANSWER => rig.write(0, lane(way) + offset_of!(Lane, answered), word),
            REQUEST => {
                let (slot, mut own) = (slot % REQUESTS, packet(way, 0).bytes().to_vec());
                own.get_mut(usize::from(byte)).into_iter().for_each(|it| *it ^= d);
                files[0].write_all_at(&own, (size_of::<Control>() + slot * SLOT) as u64).unwrap();
                rig.write(0, requests + offset_of!(Requests, labels) + 4 * slot, word & 0xff_ffff);
            }
            ASK => rig.write(0, requests + offset_of!(Requests, made), word),
            SCRIBBLE => rig.write(0, 64 * slot + usize::from(byte), word),
            _ => now += Duration::from_millis(10 * u64::from(byte)),
        }
        rig.byway.publish(now);
        rig.byway.collect(now, &mut rig.desk, &mut out);
    }
    let is_running = rig.byway.stations()[0].bell().is_some();
    let has_passed = out.packets.iter().any(|it| !it.is_own);
    rig.byway.publish(now);
    out.packets.extend(rig.collect(now + Duration::from_secs(60)));
    assert!(out.status.is_none() || rights & right::VM_STATUS != 0);
    for way in WAYS {
        let [entered, left] = [&entered, &out.packets]
            .map(|all| Vec::from_iter(all.iter().filter(|it| it.way == way)));
        check(|right| rights & right << way as u32 != 0, fails_open, &entered, left);
    }
    (is_running && has_passed).then_some(())
}

/// `has` is given the right that bears on the way to the VM, and answers for this way.
fn check(has: impl Fn(u32) -> bool, fails_open: bool, entered: &[&Packet], mut left: Vec<&Packet>) {
    for &it in &left {
        assert_eq!(it.flow.service, packet(it.way, 0).flow.service);
        assert_eq!(Packet::sealed(it.bytes().into(), it.way).unwrap().bytes(), it.bytes());
        assert!(if it.is_own { has(right::TX_VM) } else { it.flow == packet(it.way, 0).flow });
    }
    left.retain(|it| !it.is_own);
    assert!(left.len() <= entered.len());
    let (changes, drops) = (has(right::XFORM_VM), has(right::FILTER_VM));
    if !has(right::RX_NET) || !changes && !drops {
        assert_eq!(left, entered);
    }
    if !changes {
        assert!(left.iter().all(|it| entered.contains(it)));
    }
    if fails_open && !drops {
        assert_eq!(left.len(), entered.len());
    }
}

/// Every verdict and every request, with all rights and with few.
pub fn byway_memory_samples() -> Vec<Vec<u8>> {
    let step =
        |step, way, slot, byte, [low, high]: [u8; 2]| [step, way, slot, byte, low, 0, high, 0];
    let len = packet(Way::ToVm, 0).bytes().len() as u8;
    let mut steps = Vec::new();
    for way in 0..2 {
        for verdict in 0..3 {
            steps.extend([
                step(OFFER, way, 0, 0, [0, 0]),
                step(CHANGE, way, verdict, len - 1, [7, 0]),
                step(LABEL, way, verdict, 0, [len, verdict]),
                step(ANSWER, way, 0, 0, [verdict + 1, 0]),
            ]);
        }
    }
    steps.extend((0..4).map(|request| step(REQUEST, request, request, 0, [len, request])));
    steps.extend([step(ASK, 0, 0, 0, [4, 0]), step(WAIT, 0, 0, 1, [0, 0])]);
    [[0xff, 1], [0xc3, 0x80], [3, 0]].map(|terms| [&terms, steps.as_flattened()].concat()).into()
}
