//! What a guest does between the last turn of its VM's thread and a pause.

use std::fs::File;
use std::io::Cursor;
use std::time::{Duration, Instant};

use quickmatch_protocol::blob;
use tempfile::tempfile;
use vm_memory::{Bytes, GuestAddress};

use super::harness::PATIENCE;
use super::puppet::Command::{self, *};
use super::puppet::{FREE, Puppet};
use crate::boot::Kernel;
use crate::kvm::{Package, Vm};
use crate::memory::{Backing, HugePageUse, Memory, Plan};
use crate::microvm::{Console, MicroVm, Parts, Turn};
use crate::seccomp::Confinement;

/// A paused VM that belongs to no pool, and its console.
pub fn boot(plan: Plan, script: &[Command]) -> (MicroVm, File) {
    let mut vm = Vm::new(super::harness::kvm()).unwrap();
    let memory = Memory::lone(&mut vm, plan, Backing::Zeros).unwrap();
    let output = tempfile().unwrap();
    let mut vm = MicroVm::new(Parts {
        vm,
        first: None,
        cpus: 1,
        package: Package::SINGLE,
        devices: Vec::new(),
        console: Console::new(None, output.try_clone().unwrap().into(), None),
        boot_timer: None,
        confinement: Confinement::Off,
        memory,
        files: Vec::new(),
        shared: None,
    })
    .unwrap();
    let image = Cursor::new(Puppet::bare().then(script).elf());
    vm.boot(Kernel { image, initrd: None, cmdline: String::new() }, None).unwrap();
    (vm, output)
}

/// Runs `script` with no turn, and pauses once it `is_done`.
fn pause_after(script: &[Command], is_done: fn(&MicroVm) -> bool) -> (MicroVm, File) {
    let plan = Plan { mib: 64, huge_pages: HugePageUse::None, tracked: false };
    let ((mut vm, console), deadline) = (boot(plan, script), Instant::now() + PATIENCE);
    vm.resume();
    while !is_done(&vm) {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_millis(1));
    }
    vm.pause();
    (vm, console)
}

#[test]
fn what_a_guest_printed_before_a_pause_is_not_held_back() {
    let counts = |vm: &MicroVm| vm.memory.ram().read_obj::<u64>(GuestAddress(FREE)).unwrap() > 0;
    let (_vm, console) = pause_after(&[Out8(0x3f8, b'!'), Count(FREE)], counts);
    assert_eq!(blob::read(console, 9).unwrap(), b"!");
}

#[test]
fn a_guest_that_ends_as_it_is_paused_needs_no_request_to_be_noticed() {
    let (mut vm, _) = pause_after(&[Out8(0x64, 0xfe)], MicroVm::has_ended);
    let deadline = Instant::now() + PATIENCE;
    assert!(vm.turn(&[], Some(deadline)).unwrap() == Turn::Ended);
    assert!(Instant::now() < deadline);
}
