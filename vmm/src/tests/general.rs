//! General VMs in a pooled sandbox. The puppet speaks through the serial port.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::TestRunner;
use quickmatch_protocol::{MicroVm, Origin, Report, Request, Saving, WorkingSet, blob};
use tempfile::tempfile;

use super::harness::{PATIENCE, Pooled, RAM_MIB, Vmm, intern};
use super::puppet::Command::{self, *};
use super::puppet::{DATA, FREE, Puppet};
use super::vsock::Listener;
use crate::map::{GENERATION_ID, RSDP, SYSTEM_TABLES};
use crate::microvm::Snapshot;
use crate::state::Format;

const EXIT: Command = Out8(0x64, 0xfe);
/// A word that tests change in a saved VM's RAM, to let its clones go on.
const GATE: u64 = FREE;

struct Guest {
    vmm: Vmm,
    console: UnixStream,
}

impl Guest {
    fn start(origin: Origin<BorrowedFd<'_>>) -> Self {
        let (vmm, (console, theirs)) = (Vmm::spawn(), UnixStream::pair().unwrap());
        console.set_read_timeout(Some(PATIENCE)).unwrap();
        let listener = Listener::new().share();
        let (vsock, disk, frames) = (listener.as_fd(), None, None);
        vmm.send(Request::Start(MicroVm { origin, disk, frames, vsock, console: theirs.as_fd() }));
        Self { vmm, console }
    }

    fn boot(script: &[Command], vcpus: u8) -> Self {
        let kernel = blob::seal("kernel", &Puppet::bare().with(DATA, b"up").then(script).elf());
        let (kernel, images) = (kernel.unwrap(), Pooled::images(&[]));
        let (kernel, images, cmdline) = (kernel.as_fd(), images.lend(), String::new());
        Self::start(Origin::Kernel {
            kernel,
            initrd: None,
            cmdline,
            vcpus,
            ram_mib: RAM_MIB,
            images,
        })
    }

    fn restore(state: &[u8], ram: &Pooled) -> Self {
        let state = blob::seal("state", state).unwrap();
        let (memory, working_set) = (ram.lend(), WorkingSet::Ignore);
        Self::start(Origin::Template { memory, state: state.as_fd(), working_set })
    }

    fn running(self) -> Self {
        let report = self.vmm.report();
        assert!(matches!(report, Report::Running), "{report:?}");
        self
    }

    fn read<const N: usize>(&mut self) -> [u8; N] {
        let mut bytes = [0; N];
        self.console.read_exact(&mut bytes).unwrap();
        bytes
    }

    fn try_save(&self) -> (Report<std::os::fd::OwnedFd>, Vec<u8>, File) {
        let [state, ram] = [(); 2].map(|()| tempfile().unwrap());
        let report = self.vmm.ask(Request::Save(Saving {
            state: state.as_fd(),
            ram: ram.as_fd(),
            disk: None,
        }));
        (report, blob::read(state, Snapshot::MAX_LEN).unwrap(), ram)
    }

    fn save(&self) -> (Vec<u8>, File) {
        assert!(matches!(self.vmm.ask(Request::Pause), Report::Frozen));
        let (report, state, ram) = self.try_save();
        assert!(matches!(report, Report::Saved), "{report:?}");
        (state, ram)
    }
}

fn word(ram: &File, address: u64) -> u64 {
    let mut word = [0; 8];
    ram.read_exact_at(&mut word, address).unwrap();
    u64::from_le_bytes(word)
}

/// A VM whose clones print their generation and end.
fn template(vcpus: u8) -> (Vec<u8>, Pooled) {
    let script = [Print(DATA, 2), Await(GATE, 1), Print(GENERATION_ID, 16), EXIT];
    let mut guest = Guest::boot(&script, vcpus).running();
    guest.read::<2>();
    let (state, ram) = guest.save();
    ram.write_all_at(&[1], GATE).unwrap();
    (state, Pooled::new(vec![intern(ram.into())]))
}

#[test]
fn a_paused_guest_stands_still_and_a_running_one_cannot_be_saved() {
    let mut guest = Guest::boot(&[Print(DATA, 2), Count(FREE)], 2).running();
    guest.read::<2>();
    let (refusal, ..) = guest.try_save();
    assert!(matches!(refusal, Report::Refused(why) if why.ends_with("is not paused")));
    let count = || word(&guest.save().1, FREE);
    let first = count();
    assert_eq!(count(), first);
    let has_moved =
        |_| matches!(guest.vmm.ask(Request::Resume), Report::Running) && count() > first;
    assert!((0..10_000).any(has_moved));
}

#[test]
fn each_clone_goes_on_in_a_generation_of_its_own() {
    let (state, ram) = template(3);
    let generations = [(); 2].map(|()| {
        let mut clone = Guest::restore(&state, &ram).running();
        let generation = clone.read::<16>();
        assert!(matches!(clone.vmm.report(), Report::Exited));
        generation
    });
    assert_ne!(generations[0], generations[1]);
}

#[test]
fn the_firmwares_tables_are_whole() {
    let ram = Guest::boot(&[Count(FREE)], 4).running().save().1;
    let table = |address: u64, signature: &[u8], len: usize| {
        let mut bytes = vec![0; len];
        ram.read_exact_at(&mut bytes, address).unwrap();
        assert!(bytes.starts_with(signature));
        assert_eq!(bytes.iter().fold(0_u8, |sum, &byte| sum.wrapping_add(byte)), 0);
        bytes
    };
    let mp = SYSTEM_TABLES.start;
    table(mp, b"_MP_", 16);
    let entries = table(mp + 16, b"PCMP", word(&ram, mp + 20) as u16 as usize).split_off(44);
    assert_eq!(
        [0, 20, 40, 60, 80].map(|at| [entries[at], entries[at + 1]]),
        [[0, 0], [0, 1], [0, 2], [0, 3], [1, 0]]
    );

    let acpi =
        |address, signature| table(address, signature, word(&ram, address + 4) as u32 as usize);
    table(RSDP, b"RSD PTR ", 36);
    let root = word(&ram, RSDP + 24);
    acpi(root, b"XSDT");
    let [fixed, controllers] = [36, 44].map(|at| word(&ram, root + at));
    acpi(fixed, b"FACP");
    acpi(word(&ram, fixed + 140), b"DSDT");
    assert_eq!(acpi(controllers, b"APIC").len(), 44 + 12 + 4 * 8);
}

#[test]
fn a_snapshot_that_cannot_be_used_is_refused_by_name() {
    let (good, ram) = template(1);
    let altered = |alter: fn(&mut Snapshot)| {
        let mut saved = Snapshot::read(blob::seal("state", &good).unwrap()).unwrap();
        alter(&mut saved);
        saved.to_file().unwrap()
    };
    for (state, why) in [
        (b"\x7fELF".to_vec(), "is not a Quickmatch VM's"),
        (0x0710_1984_8664_0000_u64.to_le_bytes().to_vec(), "is Firecracker's own"),
        (Vec::new(), "truncated or damaged"),
        (good[..good.len() - 1].to_vec(), "truncated or damaged"),
        ([&good[..99], &[!good[99]], &good[100..]].concat(), "truncated or damaged"),
        ([b"QMSN\x09\0\0\0", &good[8..]].concat(), "has version 9, and this VMM reads version 1"),
        (altered(|it| it.features.vendor = *b"CyrixInstead"), "lacks: the vendor CyrixInstead"),
        // The bit is one that no CPU has.
        (altered(|it| it.features.words[0].1 |= 1 << 16), "lacks: CPUID 0x1.0:ecx bit 16"),
        (altered(|it| it.vcpus.clear()), "1 to 32 vCPUs"),
    ] {
        let failure = Guest::restore(&state, &ram).vmm.failure();
        assert!(failure.contains(why), "{failure}");
    }
}

#[test]
fn a_forged_snapshot_runs_or_is_refused_and_never_wedges_the_vmm() {
    let (good, ram) = template(2);
    let body = &good[..good.len() - blake3::OUT_LEN];
    let targets = Vec::from_iter((0..body.len()).filter(|&at| body[at] != 0));
    let flips = prop::collection::vec((any::<Index>(), 1..=u8::MAX), 1..4);
    let outcome = TestRunner::new(super::seeded(32)).run(&flips, |flips| {
        let mut state = body.to_vec();
        flips.iter().for_each(|(at, bits)| state[*at.get(&targets)] ^= bits);
        state.extend(blake3::hash(&state).as_bytes());
        let vmm = Guest::restore(&state, &ram).vmm;
        prop_assert!(matches!(vmm.report(), Report::Running | Report::Failed(_)));
        vmm.hang_up();
        Ok(())
    });
    outcome.unwrap();
}
