//! The block, network, entropy and balloon devices, each worked by a driver with no vCPU.

use std::fs::File;
use std::io::Write;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixDatagram;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use tempfile::tempfile;
use virtio_bindings::virtio_mmio::*;

use super::harness::{Pooled, kvm};
use super::virtio::survives_a_hostile_driver;
use crate::devices::virtio::*;
use crate::devices::{Bucket, Limits};
use crate::driver::{BUFFERS, Driver, NEXT, WRITABLE, available, descriptor, is_dirty};
use crate::kvm::Vm;
use crate::map::{MIB, PAGE, PMEM_START};
use crate::memory::{MappedFile, Reservation};

const READ: u32 = 0;
const WRITE: u32 = 1;
const OK: u8 = 0;
const FAILED: u8 = 1;

const REQUEST: u64 = BUFFERS.start;
const STATUS: u64 = REQUEST + 16;
const DATA: u64 = BUFFERS.start + PAGE;

fn file(bytes: &[u8]) -> File {
    let mut file = tempfile().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn block(disk: Disk) -> Driver {
    Driver::new(Block::new(disk, BlockOptions::default()))
}

/// Makes a request whose `len` bytes at `DATA` are in two pieces, and gives its status.
fn ask(driver: &mut Driver, kind: u32, sector: u64, len: u32) -> Option<u8> {
    driver.put(REQUEST, &(u128::from(sector) << 64 | u128::from(kind)).to_le_bytes());
    let flags = if kind == WRITE { NEXT } else { NEXT | WRITABLE };
    let chain = [
        descriptor(REQUEST, 16, NEXT, 1),
        descriptor(DATA, len / 3, flags, 2),
        descriptor(DATA + u64::from(len / 3), len - len / 3, flags, 3),
        descriptor(STATUS, 1, WRITABLE, 0),
    ];
    driver.offer(0, 0, &chain.concat()).unwrap();
    driver.collect(0).map(|_| driver.get(STATUS, 1)[0])
}

#[test]
fn a_request_outside_the_disk_or_against_its_rules_fails_and_changes_nothing() {
    let disk = file(&[7; 2048]);
    let mut driver = block(Disk::plain(disk.try_clone().unwrap()).unwrap());
    for (sector, len) in [(4, 512), (3, 1024), (0, 100), (u64::MAX, 512), (1 << 55, 512)] {
        assert_eq!(
            [READ, WRITE].map(|kind| ask(&mut driver, kind, sector, len)),
            [Some(FAILED); 2]
        );
    }
    assert_eq!(ask(&mut driver, 99, 0, 512), Some(2));
    let options = BlockOptions { read_only: true, ..Default::default() };
    let mut driver =
        Driver::new(Block::new(Disk::plain(disk.try_clone().unwrap()).unwrap(), options));
    assert_eq!(ask(&mut driver, WRITE, 0, 512), Some(FAILED));
    assert_eq!(quickmatch_protocol::blob::read(disk, 9999).unwrap(), [7; 2048]);
}

#[test]
fn what_a_disk_reads_into_ram_counts_as_written() {
    let mut driver = block(Disk::plain(file(&[7; 8192])).unwrap());
    assert_eq!(ask(&mut driver, READ, 0, 8192), Some(OK));
    assert_eq!(
        [0, 1, 2].map(|page| is_dirty(&driver.ram, DATA + page * PAGE)),
        [true, true, false]
    );
}

#[test]
fn a_limited_disk_holds_a_request_back_and_asks_for_a_later_turn() {
    let ops = Some(Bucket { size: 2, one_time_burst: None, refill_time: 3_600_000 });
    let options =
        BlockOptions { limits: Some(Limits { ops, bandwidth: None }), ..Default::default() };
    let mut driver = Driver::new(Block::new(Disk::plain(file(&[0; 512])).unwrap(), options));
    assert_eq!([(); 3].map(|()| ask(&mut driver, READ, 0, 512)), [Some(OK), Some(OK), None]);
    assert!(driver.mmio.process(None).unwrap().is_some());

    let lifted = Limits { ops: Some(Bucket::default()), bandwidth: None };
    driver.mmio.change(|block: &mut Block| block.limiter.change(lifted)).unwrap();
    assert_eq!(driver.mmio.process(None).unwrap(), None);
    assert_eq!(driver.collect(0), Some((0, 513)));
}

#[test]
fn layers_read_as_one_disk_through_generations_and_never_change_the_base() {
    const SECTORS: usize = 61;
    let original = Vec::from_iter((0..SECTORS * 512).map(|at| (at / 100) as u8));
    let base = file(&original);
    let writes = prop::collection::vec((0..SECTORS, 1..20_usize, any::<u8>()), 0..5);
    let outcome = TestRunner::new(super::seeded(32)).run(
        &[writes.clone(), writes.clone(), writes],
        |lives| {
            let (mut model, mut inherited) = (original.clone(), None);
            for writes in lives {
                let mut driver =
                    block(Disk::layered(base.try_clone()?, inherited.take(), tempfile()?)?);
                for (sector, count, byte) in writes {
                    let bytes = &mut model[sector * 512..SECTORS.min(sector + count) * 512];
                    bytes.fill(byte);
                    driver.put(DATA, bytes);
                    prop_assert_eq!(
                        ask(&mut driver, WRITE, sector as u64, bytes.len() as u32),
                        Some(OK)
                    );
                }
                prop_assert_eq!(ask(&mut driver, READ, 0, model.len() as u32), Some(OK));
                prop_assert!(driver.get(DATA, model.len()) == model);
                let saved = inherited.insert(tempfile()?).try_clone()?;
                driver.mmio.get::<Block>().unwrap().disk.save(saved)?;
            }
            Ok(())
        },
    );
    outcome.unwrap();
    assert!(quickmatch_protocol::blob::read(base, original.len()).unwrap() == original);
}

#[test]
fn a_layer_of_another_disk_is_refused() {
    let (saved, layered) = (tempfile().unwrap(), |len, inherited| {
        Disk::layered(file(&vec![0; len]), inherited, tempfile()?)
    });
    layered(4096, None).unwrap().save(saved.try_clone().unwrap()).unwrap();
    assert!(
        layered(8192, saved.try_clone().ok())
            .is_err_and(|why| why.to_string().contains("another disk"))
    );
    saved.write_all_at(&[2], 4096 + 4).unwrap();
    assert!(layered(4096, Some(saved)).is_err_and(|why| why.to_string().contains("has version 2")));
}

#[test]
fn a_stored_layer_of_version_1_reads_over_its_base() {
    let layer = file(include_bytes!("../../fixtures/v1/disk.layer"));
    let disk = Disk::layered(file(&[1; 19 * 512]), Some(layer), tempfile().unwrap());
    let mut driver = block(disk.unwrap());
    assert_eq!(ask(&mut driver, READ, 0, 19 * 512), Some(OK));
    let sectors = [1, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 3];
    assert!(driver.get(DATA, 19 * 512) == sectors.map(|fill| [fill; 512]).concat());
}

#[test]
fn a_request_counts_no_byte_as_written_that_was_not() {
    let mut driver = block(Disk::plain(file(&[7; 512])).unwrap());
    let chain = [descriptor(REQUEST, 16, NEXT, 1), descriptor(DATA, 513, WRITABLE, 0)].concat();
    for (kind, sector, written) in [(READ, 0, 513), (READ, 1, 0), (8, 0, 20)] {
        driver.put(REQUEST, &[kind, 0, sector, 0].map(u32::to_le_bytes).concat());
        driver.offer(0, 0, &chain).unwrap();
        assert_eq!(driver.collect(0), Some((0, written)));
    }
}

#[test]
fn each_write_is_synced_for_a_driver_that_declines_to_flush() {
    // This takes writes, and refuses to be synced.
    let disk = Disk::plain(File::options().write(true).open("/dev/null").unwrap()).unwrap();
    let mut driver =
        Driver::new(Block::new(disk, BlockOptions { flushes: true, ..Default::default() }));
    assert_eq!(ask(&mut driver, WRITE, 0, 0), Some(OK));
    driver.restart_with(0);
    assert_eq!(ask(&mut driver, WRITE, 0, 0), Some(FAILED));
}

#[test]
fn a_disk_of_another_size_is_another_generation_of_the_configuration() {
    let mut driver = block(Disk::plain(file(&[0; 512])).unwrap());
    let mut replace = |len| {
        let disk = Disk::plain(file(&vec![0; len])).unwrap();
        driver.mmio.change(|block: &mut Block| block.disk = disk).unwrap();
        driver.read(VIRTIO_MMIO_CONFIG_GENERATION)
    };
    assert_eq!([512, 1024, 1024, 512].map(&mut replace), [0, 1, 1, 2]);
}

/// Moves a sector between a disk of sevens and `address`, and gives what the disk then starts with.
fn transfer(windows: Vec<crate::memory::Window>, kind: u32, address: u64) -> Option<u8> {
    let disk = file(&[7; 512]);
    let mut driver = block(Disk::plain(disk.try_clone().unwrap()).unwrap());
    driver.mmio.windows = windows;
    driver.put(REQUEST, &kind.to_le_bytes());
    let data = descriptor(address, 512, if kind == READ { NEXT | WRITABLE } else { NEXT }, 2);
    let chain = [descriptor(REQUEST, 16, NEXT, 1), data, descriptor(STATUS, 1, WRITABLE, 0)];
    driver.offer(0, 0, &chain.concat()).ok().map(|()| first_byte(&disk))
}

fn first_byte(file: &File) -> u8 {
    let mut byte = [0];
    file.read_exact_at(&mut byte, 0).unwrap();
    byte[0]
}

#[test]
fn a_buffer_may_lie_in_a_pmem_file_and_is_written_only_if_that_can_be() {
    for is_writable in [false, true] {
        let (mut vm, pmem) = (Vm::new(kvm()).unwrap(), file(&[5; 4096]));
        let mapped = MappedFile::new(&mut vm, PMEM_START, &pmem, is_writable).unwrap();
        let transfer = |kind, address| transfer(vec![mapped.window.clone()], kind, address);
        assert_eq!(transfer(WRITE, PMEM_START), Some(5));
        assert_eq!(transfer(WRITE, PMEM_START + 2 * MIB - 512), Some(0));
        assert_eq!(transfer(WRITE, PMEM_START + 2 * MIB - 511), None);
        assert_eq!(transfer(READ, PMEM_START).is_some(), is_writable);
        assert_eq!(first_byte(&pmem), if is_writable { 7 } else { 5 });
    }
}

#[test]
fn a_buffer_may_lie_in_an_image_but_is_never_written_there() {
    let (mut vm, images) = (Vm::new(kvm()).unwrap(), Pooled::images(&[&[4], &[], &[5]]));
    let (lent, own) = (images.lend(), |fd: BorrowedFd| fd.try_clone_to_owned().unwrap());
    let (layout, segments) = (own(lent.layout), lent.segments.into_iter().map(own).collect());
    let images = quickmatch_protocol::Memory { layout, segments, tether: None };
    let memory = Reservation::new(&mut vm, None).unwrap().boot(&mut vm, 2 * MIB, images).unwrap();
    let transfer = |kind| transfer(memory.windows().unwrap(), kind, memory.images()[2].start);
    assert_eq!([WRITE, READ].map(transfer), [Some(5), None]);
}

#[test]
fn a_pmem_file_that_has_been_emptied_is_refused() {
    assert!(MappedFile::new(&mut Vm::new(kvm()).unwrap(), PMEM_START, &file(&[]), true).is_err());
}

fn card() -> (Net, UnixDatagram) {
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    (Net::new(Link::frames(theirs.into()), NetOptions::default()), ours)
}

#[test]
fn frames_cross_a_card_whole_and_wait_for_room_in_either_direction() {
    let (card, link) = card();
    let mut driver = Driver::new(card);
    link.send(b"inbound").unwrap();
    driver.mmio.process(None).unwrap();
    driver
        .offer(
            0,
            0,
            &[descriptor(DATA, 5, NEXT | WRITABLE, 1), descriptor(DATA + 5, 99, WRITABLE, 0)]
                .concat(),
        )
        .unwrap();
    assert_eq!(driver.collect(0), Some((0, 19)));
    assert_eq!(driver.get(DATA, 19), b"\0\0\0\0\0\0\0\0\0\0\x01\0inbound");

    let is_taken = |_: &usize| {
        driver.offer(1, 0, &descriptor(DATA, 19, 0, 0)).is_ok() && driver.collect(1).is_some()
    };
    let taken = (0..100_000).take_while(is_taken).count();
    let mut frame = [0; 99];
    let mut drain = || std::iter::from_fn(|| link.recv(&mut frame).ok()).count();
    assert_eq!(drain(), taken);
    driver.mmio.process(None).unwrap();
    assert_eq!((drain(), &frame[..8]), (1, &b"inbound\0"[..]));
}

#[test]
fn entropy_differs_each_time_and_is_bounded() {
    let mut driver = Driver::new(Entropy::new(None));
    let [first, second] = [(); 2].map(|()| {
        driver.offer(0, 0, &descriptor(DATA, 1 << 20, WRITABLE, 0)).unwrap();
        assert_eq!(driver.collect(0), Some((0, 4096)));
        driver.get(DATA + 4080, 16)
    });
    assert_ne!(first, second);
}

fn balloon() -> Driver {
    let options = BalloonOptions {
        stats_polling_interval_s: 3600,
        free_page_hinting: true,
        free_page_reporting: true,
        ..Default::default()
    };
    Driver::new(Balloon::new(options))
}

#[test]
fn a_turn_ends_early_when_its_requests_are_huge() {
    let mut driver = Driver::new(Entropy::new(None));
    let piece =
        |next| descriptor(DATA, 5 << 20, if next < 16 { NEXT | WRITABLE } else { WRITABLE }, next);
    driver.put(available(0) + 2, &2_u16.to_le_bytes());
    driver.offer(0, 0, &Vec::from_iter((1..=16).flat_map(piece))).unwrap();
    assert_eq!([driver.collect(0), driver.collect(0)], [Some((0, 4096)), None]);
    assert!(driver.mmio.process(None).unwrap().is_some());
}

#[test]
fn a_balloon_frees_the_pages_that_are_given_reported_or_hinted_at_and_no_others() {
    let (mut driver, page) = (balloon(), |index| DATA + index * PAGE);
    driver.put(DATA, &[1; 6 * PAGE as usize]);
    driver.put(REQUEST, &[(page(0) / PAGE) as u32, u32::MAX].map(u32::to_le_bytes).concat());
    driver.offer(0, 0, &descriptor(REQUEST, 8, 0, 0)).unwrap();
    // Only one whole page lies in this.
    driver.offer(4, 0, &descriptor(page(1) + 1, 2 * PAGE as u32, WRITABLE, 0)).unwrap();

    driver.mmio.change(|balloon: &mut Balloon| balloon.start_hinting(true)).unwrap();
    let round = driver.read(0x108);
    for (command, index) in [(round + 1, 4), (round, 5), (0, 4)] {
        driver.put(REQUEST, &command.to_le_bytes());
        driver.offer(3, 0, &descriptor(REQUEST, 4, 0, 0)).unwrap();
        driver.offer(3, 0, &descriptor(page(index), PAGE as u32, WRITABLE, 0)).unwrap();
    }
    assert_eq!(driver.read(0x108), 1);
    assert_eq!(
        [0, 1, 2, 3, 4, 5].map(|index| driver.get(page(index) + 9, 1)[0]),
        [0, 1, 0, 1, 1, 0]
    );
}

#[test]
fn a_driver_that_asks_for_no_interrupt_gets_none() {
    let mut driver = Driver::new(Entropy::new(None));
    for (flags, causes) in [(1, 0), (0, 1)] {
        driver.put(available(0), &[flags]);
        driver.offer(0, 0, &descriptor(DATA, 8, WRITABLE, 0)).unwrap();
        assert_eq!(
            (driver.collect(0), driver.read(VIRTIO_MMIO_INTERRUPT_STATUS)),
            (Some((0, 8)), causes)
        );
    }
}

#[test]
fn a_request_that_was_held_is_not_returned_to_a_queue_that_has_been_taken_down() {
    let mut driver = balloon();
    driver.offer(2, 0, &descriptor(REQUEST, 10, 0, 0)).unwrap();
    driver.write(VIRTIO_MMIO_QUEUE_SEL, 2).unwrap();
    driver.write(VIRTIO_MMIO_QUEUE_READY, 0).unwrap();
    driver.mmio.change(|it: &mut Balloon| it.options.stats_polling_interval_s = 0).unwrap();
    driver.mmio.process(None).unwrap();
    assert_eq!(driver.collect(2), None);
}

#[test]
fn a_balloons_statistics_outlive_a_snapshot() {
    let (mut driver, mut clone) = (balloon(), balloon());
    driver.put(REQUEST, &[&4_u16.to_le_bytes()[..], &77_u64.to_le_bytes()].concat());
    driver.offer(2, 0, &descriptor(REQUEST, 10, 0, 0)).unwrap();
    driver.write(0x104, 512).unwrap();
    assert_eq!(driver.collect(2), None);
    clone.mmio.restore(&driver.mmio.save()).unwrap();
    let statistics = clone.mmio.get::<Balloon>().unwrap().statistics();
    assert_eq!([&statistics["free_memory"], &statistics["actual_mib"]], [77, 2]);
}

#[test]
fn block_survives_a_hostile_driver() {
    survives_a_hostile_driver(block(Disk::layered(file(&[0; 8192]), None, file(&[])).unwrap()));
}

#[test]
fn net_survives_a_hostile_driver() {
    let (card, link) = card();
    std::iter::repeat_n([0; 60], 100).for_each(|frame| _ = link.send(&frame));
    survives_a_hostile_driver(Driver::new(card));
}

#[test]
fn entropy_survives_a_hostile_driver() {
    survives_a_hostile_driver(Driver::new(Entropy::new(None)));
}

#[test]
fn balloon_survives_a_hostile_driver() {
    survives_a_hostile_driver(balloon());
}
