//! The ring device, and freezing and draining its guest.

use std::io::{Read, Write};
use std::thread;
use std::time::Duration;

use proptest::prelude::*;
use quickmatch_abi::rings::{PORT_AREA, PORT_DOORBELL, RING_SIZE, TO_GUEST, TO_HOST};
use quickmatch_protocol::Request;

use super::harness::{RAM_MIB, Template, Vmm};
use super::puppet::Command::*;
use super::puppet::{AREA, DATA, FREE, Puppet};

/// Whether the vCPU stays out of the guest for several of the VMM's ticks.
fn is_still(vmm: &Vmm) -> bool {
    let before = vmm.stats().exits;
    thread::sleep(Duration::from_millis(50));
    vmm.stats().exits == before
}

#[test]
fn megabytes_pass_both_ways_while_the_cursors_wrap() {
    let cursors = [TO_HOST.produced, TO_HOST.consumed, TO_GUEST.produced, TO_GUEST.consumed];
    let near_the_end = cursors.map(|cursor| Store32(AREA + cursor as u64, u32::MAX - 100_000));
    let start = Out32(PORT_AREA, (AREA >> 12) as u32);
    let (_vmm, mut channel) = Vmm::run(&Puppet::bare().then(&near_the_end).then(&[start]));

    let sent = Vec::from_iter((0..3_000_000_u32).map(|index| (index % 251) as u8));
    channel.tell(&[Echo(sent.len() as u64)]);
    let mut received = vec![0; sent.len()];
    thread::scope(|scope| {
        scope.spawn(|| (&channel.stream).write_all(&sent).unwrap());
        // A late reader makes both sockets fill.
        thread::sleep(Duration::from_millis(100));
        (&channel.stream).read_exact(&mut received).unwrap();
    });
    assert!(received == sent);
}

#[test]
fn a_timed_park_ends_without_input() {
    let script = [Out32(PORT_DOORBELL, 30_000), Out32(PORT_DOORBELL, 0), Load(DATA)];
    let (_vmm, mut channel) = Vmm::run(&Puppet::new().with(DATA, &[7]).then(&script));
    assert_eq!(channel.word(), 7);
}

#[test]
fn a_parked_guest_does_not_run() {
    let (vmm, mut channel) = Template::of(&Puppet::new(), &[]).start();
    assert_eq!(vmm.stats().vmm_exits, 0);
    channel.sync();
    // A tick may have sent the answer just before the guest parked.
    while vmm.stats().vmm_exits == 0 {}
    assert!(is_still(&vmm));
}

#[test]
fn a_frozen_guest_stops_spinning_until_it_has_input() {
    let input = AREA + TO_GUEST.produced as u64;
    let (vmm, mut channel) = Vmm::run(&Puppet::new().then(&[Load(DATA), Await(input, 24)]));
    channel.word();
    assert!((0..100).any(|_| !is_still(&vmm)));
    vmm.freeze(&channel);
    assert!(is_still(&vmm));
    assert_eq!(channel.ask(Load32(input)), 24);
}

#[test]
fn input_that_a_guest_left_unread_does_not_thaw_it() {
    let (vmm, mut channel) = Vmm::run(&Puppet::new().then(&[Load(DATA), Count(FREE)]));
    channel.word();
    channel.write(&vec![0; 2 * RING_SIZE + 100]);
    vmm.freeze(&channel);
    assert!(is_still(&vmm));
}

#[test]
fn a_freeze_that_input_overtook_holds_nothing() {
    let (vmm, mut channel) = Vmm::run(&Puppet::new().with(DATA, &[7]));
    channel.tell(&[Load(DATA), Out32(PORT_DOORBELL, 50_000), Load(DATA)]);
    channel.word();
    vmm.send(Request::Freeze { written: 0 });
    assert_eq!(channel.word(), 7);
}

#[test]
fn the_apic_timer_runs_again_after_a_freeze_and_in_a_clone() {
    const APIC: u64 = 0xfee0_0000;
    let masked_periodic = Store32(APIC + 0x320, 0x3_0030);
    let puppet = Puppet::new().then(&[masked_periodic, Store32(APIC + 0x380, 1 << 30)]);
    let (vmm, mut channel) = Template::of(&puppet, &[]).start();
    for _ in 0..2 {
        assert_eq!(channel.ask(Load32(APIC + 0x380)), 1 << 30);
        assert_ne!(channel.ask(Load32(APIC + 0x390)), channel.ask(Load32(APIC + 0x390)));
        vmm.freeze(&channel);
    }
}

#[test]
fn a_drain_sends_the_last_bytes_of_a_spinning_guest_and_closes() {
    let script = [Load(DATA), Out8(0x3f8, b'\n'), Count(FREE)];
    let (mut vmm, channel) = Vmm::run(&Puppet::new().with(DATA, b"farewell").then(&script));
    vmm.console.read_exact(&mut [0]).unwrap();
    vmm.send(Request::Drain);
    assert_eq!(channel.rest(), b"farewell");
    assert!(is_still(&vmm));
}

#[test]
fn rings_that_end_outside_ram_stop_the_vm() {
    for page in [(RAM_MIB << 8) - 32, 0xc_0000, u32::MAX] {
        let (vmm, _channel) = Vmm::run(&Puppet::bare().then(&[Out32(PORT_AREA, page)]));
        assert_eq!(
            vmm.failure(),
            format!("the guest put its rings at page {page:#x}, outside RAM")
        );
    }
}

proptest! {
    #![proptest_config(super::seeded(16))]

    #[test]
    fn cursors_give_at_most_one_ring_of_bytes_or_stop_the_vm(
        consumed: u32,
        used in prop_oneof![0..=RING_SIZE as u32, RING_SIZE as u32..],
    ) {
        let (vmm, channel) = Vmm::run(&Puppet::bare().then(&[
            Store32(AREA + TO_HOST.consumed as u64, consumed),
            Store32(AREA + TO_HOST.produced as u64, consumed.wrapping_add(used)),
            Out32(PORT_AREA, (AREA >> 12) as u32),
            Out8(0x64, 0xfe),
        ]));
        let sent = channel.rest().len();
        if used as usize <= RING_SIZE {
            prop_assert_eq!((sent, vmm.output()), (used as usize, String::new()));
        } else {
            prop_assert_eq!((sent, &*vmm.failure()), (0, "the guest's ring cursors are impossible"));
        }
    }
}

#[test]
fn impossible_input_cursors_stop_the_vm() {
    let (vmm, mut channel) = Vmm::run(&Puppet::bare().then(&[
        Store32(AREA + TO_GUEST.consumed as u64, 1),
        Out32(PORT_AREA, (AREA >> 12) as u32),
        Count(FREE),
    ]));
    channel.write(b"x");
    assert_eq!(vmm.failure(), "the guest's ring cursors are impossible");
}
