//! The VMM's side of a guest's rings.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use quickmatch_abi::rings::*;
use vm_memory::{Bytes, GuestAddress};

use super::{padded, pattern, step, steps};
use crate::driver::{self, BUFFERS, is_dirty};
use crate::function::rings::Rings;
use crate::map::{MIB, PAGE};
use crate::memory::Ram;

const PORT: u8 = 0;
const STORE: u8 = 1;
const INPUT: u8 = 2;

/// Steps in which a guest writes to a port or to its page of cursors, or the host sends it bytes.
/// Bytes cross in order, impossible cursors are a fault, and nothing outside the area is written.
pub fn rings(bytes: &[u8]) -> Option<()> {
    let (ram, (mut host, channel)) = (driver::ram(), UnixStream::pair().unwrap());
    host.set_nonblocking(true).unwrap();
    let mut device = Rings::new(ram.clone(), channel.into());
    let (mut area, mut written, mut delivered) = (None, 0, 0);
    let data = Vec::from_iter((0..RING_SIZE).map(pattern));
    for (kind, body) in steps(bytes) {
        let [which, value @ ..] = padded::<5>(body);
        let (port, value) = (PORT_AREA + u16::from(which % 16), u32::from_le_bytes(value));
        match (kind % 3, area) {
            (PORT, None) if port == PORT_AREA => {
                let start = u64::from(value) * PAGE;
                let fits = start + AREA_SIZE as u64 <= BUFFERS.end;
                assert_eq!(device.write(port, value).is_ok(), fits);
                area = fits.then_some(start);
                area.inspect(|_| ram.write_slice(&data, at(start, TO_HOST.data)).unwrap());
            }
            (PORT, _) => device.write(port, value).unwrap(),
            (STORE, Some(area)) => ram.write_obj(value, at(area, 4 * usize::from(which))).unwrap(),
            (INPUT, _) => {
                let input = Vec::from_iter((written..written + value as usize % 5000).map(pattern));
                written += host.write(&input).unwrap_or(0);
            }
            _ => {}
        }
        let Some(area) = area else { continue };

        let (produced, consumed) = cursors(&ram, area, TO_HOST);
        let is_possible = produced.wrapping_sub(consumed) as usize <= RING_SIZE;
        assert_eq!(device.send().is_ok(), is_possible);
        let mut output = Vec::new();
        _ = host.read_to_end(&mut output);
        assert!(output.len() <= produced.wrapping_sub(consumed) as usize);
        assert_eq!(
            cursors(&ram, area, TO_HOST),
            (produced, consumed.wrapping_add(output.len() as u32))
        );
        assert!((consumed as usize..).zip(output).all(|(place, it)| it == data[place % RING_SIZE]));

        let (produced, consumed) = cursors(&ram, area, TO_GUEST);
        let is_possible = produced.wrapping_sub(consumed) as usize <= RING_SIZE;
        let has_input = device.receive();
        assert_eq!(device.deliver().is_ok(), is_possible || !has_input);
        let (now, _) = cursors(&ram, area, TO_GUEST);
        assert!(now == produced || now.wrapping_sub(consumed) as usize <= RING_SIZE);
        let mut input = vec![0; RING_SIZE];
        ram.read_slice(&mut input, at(area, TO_GUEST.data)).unwrap();
        for place in (produced as usize..).take(now.wrapping_sub(produced) as usize) {
            assert_eq!(input[place % RING_SIZE], pattern(delivered));
            delivered += 1;
        }
        assert!(device.has_delivered(delivered as u64));
        let spare = device.stale_pages().unwrap_or_default();
        assert!(!spare.overlaps((BUFFERS.end / PAGE) as u32..u32::MAX));
    }
    let own = area.map_or(0..0, |area| area..area + AREA_SIZE as u64);
    let mut pages = (0..BUFFERS.end).step_by(PAGE as usize);
    assert!(pages.all(|page| own.contains(&page) || !is_dirty(&ram, page)));
    device.restore(device.save()).unwrap();
    (delivered > 0).then_some(())
}

/// Inputs for [`rings`].
pub fn rings_samples() -> Vec<Vec<u8>> {
    let act = |kind, which: usize, value: u32| {
        step(kind, &[&[which as u8][..], &value.to_le_bytes()].concat())
    };
    let port = |port: u16, value| act(PORT, (port - PORT_AREA).into(), value);
    let store = |offset: usize, value| act(STORE, offset / 4, value);
    let (start, near_wrap) = (port(PORT_AREA, (MIB / PAGE) as u32), u32::MAX - 9);
    let stale = [store(STALE_MAP_ADDRESS, (MIB + PAGE) as u32), store(STALE_MAP_LEN, 64)].concat();
    let wrapping =
        [TO_HOST.consumed, TO_GUEST.consumed, TO_GUEST.produced].map(|it| store(it, near_wrap));
    vec![
        [
            start.clone(),
            act(INPUT, 0, 100),
            store(TO_HOST.produced, 40),
            stale,
            port(PORT_DOORBELL, 5),
        ]
        .concat(),
        [start, wrapping.concat(), act(INPUT, 0, 4000)].concat(),
    ]
}

fn at(area: u64, offset: usize) -> GuestAddress {
    GuestAddress(area + offset as u64)
}

fn cursors(ram: &Ram, area: u64, ring: Ring) -> (u32, u32) {
    [ring.produced, ring.consumed].map(|offset| ram.read_obj(at(area, offset)).unwrap()).into()
}
