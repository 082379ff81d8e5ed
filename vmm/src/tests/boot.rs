//! The boot protocol, the serial port, and the ways in which a VM ends.

use std::io::Cursor;
use std::mem::offset_of;
use std::os::fd::AsFd;

use linux_loader::elf::{Elf64_Ehdr, Elf64_Phdr, PT_LOAD};
use linux_loader::loader::bootparam::setup_header;
use quickmatch_protocol::{Carrier, Request};
use vm_memory::ByteValued;

use super::harness::{Channel, Pooled, RAM_MIB, Vmm};
use super::puppet::Command::{self, *};
use super::puppet::{DATA, FREE, Puppet};
use crate::boot::Kernel;
use crate::driver;
use crate::map::{MIB, PAGE};

const EXIT: Command = Out8(0x64, 0xfe);
const ZERO_PAGE: u64 = 0x7000;

#[test]
fn the_command_line_announces_each_device() {
    let expected = "reboot=k panic=1 pci=off quickmatch.rings \
        virtio_mmio.device=4K@0xc0001000:5 virtio_mmio.device=4K@0xc0002000:6";
    let (vmm, mut channel) = Vmm::boot(&Puppet::new(), RAM_MIB, &Pooled::images(&[b"a", b"b"]));
    let cmdline = channel.ask(Load32(ZERO_PAGE + 0x228));
    assert_eq!(channel.ask(Load(cmdline + expected.len() as u64)), 0);
    channel.tell(&[Print(cmdline, expected.len() as u64), EXIT]);
    assert_eq!(vmm.output(), expected);
}

#[test]
fn the_largest_ram_skips_the_hole_and_survives_a_snapshot() {
    let images = Pooled::images(&[]);
    let (vmm, mut channel) = Vmm::boot(&Puppet::new(), 11 << 10, &images);
    let count = channel.ask(Load32(ZERO_PAGE + 0x1e8)) & 0xff;
    let e820 =
        Vec::from_iter((0..count).map(|index| ZERO_PAGE + 0x2d0 + 20 * index).map(|at| {
            [Load(at), Load(at + 8), Load32(at + 16)].map(|command| channel.ask(command))
        }));
    let high = [[MIB, (3 << 30) - MIB, 1], [4 << 30, 8 << 30, 1]];
    assert_eq!(e820, [[[0, 0x9_fc00, 1], [0x9_fc00, 0x4_0400, 2]], high].concat());

    let last = (12 << 30) - 8;
    channel.tell(&[Store(4 << 30, 1), Store(last, 2)]);
    channel.sync();
    let (clone, mut channel) = vmm.snapshot(images).start();
    channel.tell(&[Store(last, 3)]);
    assert_eq!([channel.ask(Load(4 << 30)), channel.ask(Load(last))], [1, 3]);
    assert_eq!(clone.rewind().ask(Load(last)), 2);
}

#[test]
fn there_is_nothing_past_the_end_of_a_small_ram() {
    let (_vmm, mut channel) = Vmm::run(&Puppet::new());
    let end = u64::from(RAM_MIB) * MIB;
    channel.tell(&[Store(end - 8, 1), Store(end, 1)]);
    assert_eq!([channel.ask(Load(end - 8)), channel.ask(Load(end))], [1, u64::MAX]);
}

#[test]
fn serial_output_is_plain_text_and_bounded() {
    let script = [Print(DATA, 8), Print(FREE, 33_000), EXIT];
    let (vmm, _channel) = Vmm::run(&Puppet::bare().with(DATA, b"hi\x1b[2J\r\n").then(&script));
    let output = vmm.output();
    assert_eq!((&output[..9], output.len()), ("hi?[2J\n??", 32 << 10));
}

#[test]
fn a_triple_fault_is_a_failure_that_loses_no_output() {
    let (vmm, channel) =
        Vmm::run(&Puppet::new().with(DATA, b"farewell").then(&[Load(DATA), Crash]));
    assert_eq!(channel.rest(), b"farewell");
    assert_eq!(vmm.failure(), "the guest triple-faulted");
}

#[test]
fn a_spinning_guest_ends_with_its_server() {
    let (vmm, mut channel) = Vmm::run(&Puppet::new().then(&[Load(DATA), Count(FREE)]));
    channel.word();
    assert!(vmm.hang_up());
}

#[test]
fn a_bad_boot_is_refused_by_name() {
    let (elf, page) = (Puppet::new().elf(), &[1; 4096][..]);
    for (elf, ram_mib, images, why) in [
        (&b"#!/bin/sh"[..], RAM_MIB, 0, "not an ELF file"),
        (&elf[..4096], RAM_MIB, 0, "not an ELF file"),
        (&elf, 1, 0, "is not from 2 MiB to 11 GiB"),
        (&elf, (11 << 10) + 1, 0, "is not from 2 MiB to 11 GiB"),
        (&elf, u32::MAX, 0, "is not from 2 MiB to 11 GiB"),
        (&elf, RAM_MIB, 13, "13 images are over the limit of 12"),
    ] {
        let (images, (_ours, theirs)) = (Pooled::images(&vec![page; images]), Channel::pair());
        let failure = Vmm::boot_on(elf, ram_mib, &images, Carrier::Rings(theirs.as_fd())).failure();
        assert!(failure.contains(why), "{failure}");
    }
}

#[test]
fn a_request_out_of_turn_is_refused_by_name() {
    let empty = Vmm::spawn();
    empty.send(Request::Snapshot);
    assert_eq!(empty.failure(), "a request came out of turn: this VM has no guest");

    let (booted, _channel) = Vmm::run(&Puppet::new());
    booted.rewind();
    assert_eq!(booted.failure(), "a request came out of turn: this VM has no template");
}

#[test]
fn the_vmms_words_go_to_the_kernel_and_never_to_init() {
    for (given, expected) in [
        ("", "ours"),
        ("a --b", "a --b ours"),
        ("a -- b -- c", "a ours -- b -- c"),
        ("-- b", "ours -- b"),
        ("a --", "a ours --"),
        ("a\n--\tb", "a ours --\tb"),
        (r#"a="b -- c" -- d"#, r#"a="b -- c" ours -- d"#),
    ] {
        assert_eq!(crate::boot::extend_cmdline(given, "ours"), expected);
    }
}

/// Why a kernel and an initrd of so many bytes cannot be put in 8 MiB, if they cannot.
fn refusal(image: &[u8], initrd_len: u64) -> Option<String> {
    let [image, initrd] = [image.into(), vec![1; initrd_len as usize]].map(Cursor::new);
    let kernel = Kernel { image, initrd: Some(initrd), cmdline: String::new() };
    crate::boot::place(&driver::ram(), kernel).err().map(|why| why.to_string())
}

/// An ELF file with `count` segments at 1 MiB, each of these sizes in the file and in memory.
fn elf(count: u16, p_filesz: u64, p_memsz: u64) -> Vec<u8> {
    let mut header = Puppet::bare().elf()[..size_of::<Elf64_Ehdr>()].to_vec();
    header[offset_of!(Elf64_Ehdr, e_phnum)..][..2].copy_from_slice(&count.to_le_bytes());
    let segment =
        Elf64_Phdr { p_type: PT_LOAD, p_paddr: MIB, p_filesz, p_memsz, ..Default::default() };
    [header, segment.as_slice().repeat(count.into()), vec![0; p_filesz as usize]].concat()
}

#[test]
fn an_initrd_lies_over_no_page_of_the_kernel() {
    for elf in [elf(1, 1, 1), elf(1, 0, PAGE), elf(1, PAGE, 0)] {
        let room = 7 * MIB - PAGE;
        assert_eq!([room, room + 1].map(|len| refusal(&elf, len).is_none()), [true, false]);
    }
}

#[test]
fn segments_that_together_are_larger_than_ram_are_not_read() {
    assert_eq!(refusal(&elf(8, MIB, MIB), 0), None);
    assert!(refusal(&elf(9, MIB, MIB), 0).unwrap().ends_with("fit in RAM together"));
}

#[test]
fn a_bzimage_from_before_the_flag_for_64_bits_has_no_such_entry() {
    let refusal = |version| {
        let header = setup_header {
            header: u32::from_le_bytes(*b"HdrS"),
            version,
            loadflags: 1,
            code32_start: MIB as u32,
            initrd_addr_max: u32::MAX,
            xloadflags: u16::MAX,
            ..Default::default()
        };
        refusal(&[&[0; 0x1f1], header.as_slice(), &[0; 4096]].concat(), 0)
    };
    assert_eq!([0x20b, 0x20c].map(refusal), [Some("the bzImage has no 64-bit entry".into()), None]);
}
