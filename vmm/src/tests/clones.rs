//! Snapshots, clones and rewinds.

use std::io::{Read, Write};
use std::os::fd::AsFd;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::TestRunner;
use quickmatch_mmtemplate::{self as mm, MAX_WIRE_BYTES, Wire};
use quickmatch_protocol::{Attach, Carrier, Difference, Report, Request, WorkingSet, blob};

use super::harness::{Channel, Pooled, Template, Vmm};
use super::puppet::Command::*;
use super::puppet::{AREA, DATA, FREE, MAPPED, Puppet, WINDOW, WINDOW_ENTRY};
use crate::function::state::State;
use crate::map::{MIB, PAGE, PMEM_START};
use crate::state::Format;

fn page(address: u64) -> u32 {
    (address / PAGE) as u32
}

#[test]
fn clones_and_rewinds_start_from_the_templates_registers_and_memory() {
    let images = Pooled::images(&[]);
    let (vmm, mut channel) = Vmm::run(&Puppet::new().then(&[Store(FREE, 3)]));
    channel.ask(SwapRegister(1));
    channel.ask(SwapVector(2));
    let template = vmm.snapshot(images);

    let exchange = |channel: &mut Channel| {
        let old = [SwapRegister(7), SwapVector(8), Load(FREE)].map(|ask| channel.ask(ask));
        channel.tell(&[Store(FREE, 9)]);
        channel.sync();
        old
    };
    let [(first, mut one), (_second, mut other)] = [template.start(), template.start()];
    assert_eq!(exchange(&mut one), [1, 2, 3]);
    assert_eq!(exchange(&mut other), [1, 2, 3]);
    assert_eq!(exchange(&mut one), [7, 8, 9]);
    for _ in 0..3 {
        assert_eq!(exchange(&mut first.rewind()), [1, 2, 3]);
    }
}

#[test]
fn a_rewind_clears_vector_registers_that_the_template_never_used() {
    let (vmm, mut channel) = Template::of(&Puppet::new(), &[]).start();
    assert_eq!([channel.ask(SwapVector(1)), channel.ask(SwapVector(2))], [0, 1]);
    assert_eq!(vmm.rewind().ask(SwapVector(3)), 0);
}

#[test]
fn a_rewind_resets_msrs_interrupt_controllers_and_devices() {
    const LSTAR: u32 = 0xc000_0082;
    const MTRR_BASE: u32 = 0x200;
    let registers = [0xfee0_0080, 0xfec0_0000, 0xc000_1070];
    let set = |value| registers.map(|register| Store32(register, value));
    let template = Template::of(&Puppet::new().privileged().then(&set(0x10)), &[b"image"]);
    let (vmm, mut channel) = template.start();
    for _ in 0..3 {
        assert_eq!(registers.map(|register| channel.ask(Load32(register))), [0x10; 3]);
        assert_eq!([LSTAR, MTRR_BASE].map(|msr| channel.ask(SwapMsr(msr, 0x1000))), [0; 2]);
        channel.tell(&set(0x20));
        assert_eq!(registers.map(|register| channel.ask(Load32(register))), [0x20; 3]);
        channel = vmm.rewind();
    }
}

#[test]
fn a_rewind_leaves_no_page_different_whoever_wrote_it() {
    let (vmm, mut channel) = Template::of(&Puppet::new(), &[b"image"]).start();
    assert_eq!(vmm.verify(), Difference::default());
    // The second round outgrows the first, so its pages are freed and not copied.
    for pages in [3, 5000, 40] {
        channel.tell(&[Scribble(FREE, pages), Echo(20_000)]);
        channel.write(&[0xaa; 20_000]);
        channel.stream.read_exact(&mut [0; 20_000]).unwrap();
        let before = vmm.verify();
        let written_by_the_vmm = AREA + quickmatch_abi::rings::TO_GUEST.data as u64 + 2 * PAGE;
        assert!(before.count > pages);
        assert!([FREE, written_by_the_vmm].iter().all(|at| before.pages.contains(&(at / PAGE))));

        channel = vmm.rewind();
        assert_eq!(vmm.verify(), Difference::default());
    }
    assert_eq!(channel.ask(Load(FREE + 100 * PAGE + 8)), 0);
    assert_eq!(vmm.stats().translation_drops, 0);
}

#[test]
fn a_guest_is_rewound_from_the_middle_of_anything() {
    let (vmm, mut channel) = Template::of(&Puppet::new().with(DATA, &[7]), &[]).start();
    for busy in [Count(FREE), Print(FREE, 1 << 20), Await(0xc000_0000, 0), Echo(1)] {
        channel.tell(&[Load(DATA), busy]);
        assert_eq!(channel.word(), 7);
        channel = vmm.rewind();
        assert_eq!(vmm.verify(), Difference::default());
    }
    assert_eq!(channel.ask(Load(DATA)), 7);
}

/// A puppet whose window shows a page that holds 1, beside one that holds 2.
fn with_two_pages(puppet: Puppet) -> Template {
    Template::of(&puppet.with(DATA, &[1]).with(DATA + PAGE, &[2]), &[])
}

#[test]
fn a_mapping_that_a_request_made_does_not_survive_a_rewind() {
    for (puppet, drops) in [(Puppet::new(), 1), (Puppet::secretive(), 2)] {
        let (vmm, mut channel) = with_two_pages(puppet).start();
        channel.tell(&[Store(WINDOW_ENTRY, (DATA + PAGE) | MAPPED)]);
        assert_eq!(channel.ask(Load(WINDOW)), 2);
        assert_eq!(vmm.rewind().ask(Load(WINDOW)), 1);
        // Once the tables are back, rewinds are cheap again for a guest that declared them.
        assert_eq!(vmm.rewind().ask(Load(WINDOW)), 1);
        assert_eq!(vmm.stats().translation_drops, drops);
    }
}

#[test]
fn a_mapping_that_was_undone_but_never_flushed_does_not_survive_a_rewind() {
    let (vmm, mut channel) = with_two_pages(Puppet::new()).start();
    channel.tell(&[Store(WINDOW_ENTRY, (DATA + PAGE) | MAPPED)]);
    assert_eq!(channel.ask(Load(WINDOW)), 2);
    channel.tell(&[Store(WINDOW_ENTRY, DATA | MAPPED)]);
    channel.sync();
    assert_eq!(vmm.rewind().ask(Load(WINDOW)), 1);
    assert_eq!(vmm.stats().translation_drops, 0);
}

#[test]
fn a_rewind_keeps_kvms_translations() {
    let (vmm, mut channel) = Template::of(&Puppet::new(), &[]).start();
    let faults = [(); 2].map(|()| {
        let before = vmm.stats().host_faults;
        channel.tell(&[Scribble(FREE, 500)]);
        channel.sync();
        channel = vmm.rewind();
        vmm.stats().host_faults - before
    });
    assert!(faults[0] >= 500 && faults[1] < 50, "{faults:?}");
}

#[test]
fn a_clone_keeps_a_large_requests_pages_only_while_large_requests_last() {
    const LARGE: u64 = 5000;
    let (vmm, mut channel) = Template::of(&Puppet::new(), &[]).start();
    let faults = [LARGE, LARGE, 3, LARGE, LARGE, LARGE].map(|pages| {
        let before = vmm.stats().host_faults;
        channel.tell(&[Scribble(FREE, pages)]);
        channel.sync();
        channel = vmm.rewind();
        vmm.stats().host_faults - before
    });
    // The small request frees them. After that, it takes two large ones to keep them again.
    let refaulted = faults.map(|count| count > LARGE / 2);
    assert_eq!(refaulted, [true, false, false, true, true, false], "{faults:?}");
    assert_eq!(vmm.verify(), Difference::default());
}

#[test]
fn a_working_set_is_learnt_and_then_prepopulated_with_huge_pages_or_without() {
    let template = Template::of(&Puppet::new().with(DATA, &[7]), &[&[9; 64 << 10]]);
    let invoke = |channel: &mut Channel| {
        channel.tell(&[Scribble(FREE, 300)]);
        assert_eq!(channel.ask(Load32(PMEM_START + 3 * PAGE)), 0x0909_0909);
        assert_eq!(channel.ask(Load(DATA)), 7);
    };
    let (vmm, mut channel) = template.start_with(WorkingSet::Learn, false);
    invoke(&mut channel);
    vmm.send(Request::Learnt);
    let Report::Learnt(pages) = vmm.report() else { panic!("nothing was learnt") };
    let regions = Vec::<mm::WorkingSet>::decode(&blob::read(pages, MAX_WIRE_BYTES).unwrap());
    let regions = regions.unwrap();
    assert!(regions[0].written.runs().contains(&(page(FREE)..page(FREE) + 300)));
    assert!(regions[0].read.overlaps(page(DATA)..page(DATA) + 1));
    assert!(regions[1].read.overlaps(3..4) && regions[1].written.is_empty());

    let pages = blob::seal("pages", &regions.encode()).unwrap();
    for (huge_pages, rewindable) in [(0, false), (2, false), (2, true)] {
        let (vmm, (mut channel, theirs)) = (Vmm::spawn(), Channel::pair());
        vmm.send(Request::Prepare { huge_pages, lasting: huge_pages });
        assert!(matches!(vmm.report(), Report::Ready));
        let working_set = WorkingSet::Prepopulate(pages.as_fd());
        let attach = template.attach(Carrier::Rings(theirs.as_fd()));
        vmm.send(Request::Attach(Attach { working_set, rewindable, ..attach }));
        assert_eq!(vmm.verify(), Difference::default());
        invoke(&mut channel);
    }
}

#[test]
fn a_clone_that_was_not_made_rewindable_refuses_to_rewind() {
    let (vmm, _channel) = Template::of(&Puppet::new(), &[]).start_with(WorkingSet::Ignore, false);
    vmm.rewind();
    assert!(vmm.failure().ends_with("was not attached to be rewound"));
}

fn attach_with_state(template: &Template, state: &[u8]) -> (Vmm, Channel) {
    let (vmm, (channel, theirs)) = (Vmm::spawn(), Channel::pair());
    let state = blob::seal("state", state).unwrap();
    let attach = template.attach(Carrier::Rings(theirs.as_fd()));
    vmm.send(Request::Attach(Attach { state: state.as_fd(), ..attach }));
    (vmm, channel)
}

#[test]
fn a_state_that_does_not_fit_is_refused_by_name() {
    let template = Template::of(&Puppet::new(), &[]);
    let good = blob::read(&template.state, State::MAX_LEN).unwrap();
    let larger = State { regions: vec![64 * MIB], ..State::decode(&good).unwrap() };
    for (state, why) in [
        (b"\x7fELF".to_vec(), "is not a Quickmatch VM's"),
        ([b"QMVM\x09\0\0\0", &good[8..]].concat(), "has version 9, and this VMM reads version 1"),
        (good[..good.len() - 1].to_vec(), "is malformed"),
        ([&good[..], &[0]].concat(), "is malformed"),
        (vec![0; State::MAX_LEN + 1], "is over 65536"),
        (larger.encode().unwrap(), "another size of memory"),
    ] {
        let failure = attach_with_state(&template, &state).0.failure();
        assert!(failure.contains(why), "{failure}");
    }
}

#[test]
fn a_corrupted_state_runs_or_is_refused_and_never_wedges_the_vmm() {
    let template = Template::of(&Puppet::new(), &[b"image"]);
    let good = blob::read(&template.state, State::MAX_LEN).unwrap();
    // Most of a state is zeros that mean little, so aim at the bytes that are not.
    let targets = Vec::from_iter((0..good.len()).filter(|&at| good[at] != 0));
    let flips = prop::collection::vec((any::<Index>(), 1..=u8::MAX), 1..4);
    let outcome = TestRunner::new(super::seeded(48)).run(&flips, |flips| {
        let mut state = good.clone();
        flips.iter().for_each(|(at, bits)| state[*at.get(&targets)] ^= bits);
        let (vmm, channel) = attach_with_state(&template, &state);
        // Either write fails if the VMM has already refused.
        let _ = (&channel.stream).write_all(&Load(DATA).bytes());
        let _ = vmm.control.send_request(Request::Stats);
        prop_assert!(matches!(vmm.report(), Report::Stats(_) | Report::Failed(_)));
        vmm.hang_up();
        Ok(())
    });
    outcome.unwrap();
}
