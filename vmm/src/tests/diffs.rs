//! The record of written pages, from which diff snapshots are made.

use std::fs::File;
use std::os::unix::fs::FileExt;

use quickmatch_mmtemplate::PageSet;
use rustix::fs::{SeekFrom, seek};
use tempfile::tempfile;
use vm_memory::{Bytes, GuestAddress};

use super::puppet::Command::*;
use super::puppet::{DATA, FREE};
use crate::map::{GIB, PAGE, ram_offset};
use crate::memory::{HugePageUse, Plan, discard, write_ram};
use crate::microvm::{MicroVm, Turn};

const HIGH: u64 = 4 * GIB;

/// Every page of a sparse file that is not zero.
fn contents(file: &File) -> Vec<(u64, Vec<u8>)> {
    let mut next = 0;
    let pages = std::iter::from_fn(|| {
        let (at, mut page) = (seek(file, SeekFrom::Data(next)).ok()?, vec![0; PAGE as usize]);
        file.read_exact_at(&mut page, at).unwrap();
        next = at + PAGE;
        Some((at, page))
    });
    pages.filter(|(_, page)| page.iter().any(|&byte| byte != 0)).collect()
}

#[test]
fn base_plus_diff_is_all_of_ram_above_4_gib_too_and_after_a_failed_write() {
    let plan = Plan { mib: 3 * 1024 + 8, huge_pages: HugePageUse::Transparent, tracked: true };
    // Each round writes low and high, also zeros over what an earlier one wrote, and then waits.
    let round = |number: u16| {
        let pages = [FREE, HIGH].map(|start| start + u64::from(number) * 8 * PAGE);
        let zeros = pages.map(|page| Store(page - 8 * PAGE + 8, 0));
        let rest = [Print(DATA, 1), Await(DATA, number)];
        [&pages.map(|page| Scribble(page, 3))[..], &zeros, &rest].concat()
    };
    let (mut vm, output) = super::pauses::boot(plan, &[1, 2, 3].map(round).concat());
    let run_round = |vm: &mut MicroVm, number: u16| {
        vm.memory.ram().write_obj(number - 1, GuestAddress(DATA)).unwrap();
        vm.resume();
        while output.metadata().unwrap().len() < number.into() {
            assert!(vm.turn(&[], None).unwrap() == Turn::Nothing);
        }
        vm.pause();
        vm.memory.changed(&vm.vm).unwrap().unwrap()
    };
    let full = |vm: &MicroVm| {
        let file = tempfile().unwrap();
        write_ram(&vm.memory, &vm.memory.regions()[0].all(), true, &file).unwrap();
        file
    };

    run_round(&mut vm, 1);
    let base = full(&vm);
    vm.memory.mark_saved();

    let changed = run_round(&mut vm, 2);
    assert!(write_ram(&vm.memory, &changed, false, &File::open("/dev/full").unwrap()).is_err());
    // A balloon's page, which reads as zeros from now on.
    discard(vm.memory.ram(), HIGH + 9 * PAGE, PAGE).unwrap();
    let changed: PageSet = run_round(&mut vm, 3);
    assert!(changed.len() < 64, "{changed:?}");
    write_ram(&vm.memory, &changed, false, &base).unwrap();

    let expected = contents(&full(&vm));
    assert!(expected.iter().any(|&(at, _)| at == ram_offset(HIGH + 17 * PAGE)));
    assert!(contents(&base) == expected);
}
