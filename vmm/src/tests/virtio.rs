//! The MMIO transport and pmem, and hostile drivers of any device.

use std::cell::RefCell;

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use virtio_bindings::virtio_mmio::*;

use super::harness::{Pooled, RAM_MIB, Template, Vmm};
use super::puppet::Command::*;
use super::puppet::Puppet;
use super::vsock::Listener;
use crate::devices::virtio::{Pmem, Vsock};
use crate::driver::{BUFFERS, Driver, ENTRIES, NEXT, WRITABLE, available, descriptor};
use crate::map::{MIB, PAGE, VIRTIO_START};

fn pmem() -> Driver {
    Driver::new(Pmem::new(0..2 * MIB, None))
}

#[test]
fn a_guest_finds_each_image_and_reads_it_in_place() {
    // The second outgrows the slot that was made ahead, and the third had none.
    let large = [vec![0; 9 << 20], b"the last".to_vec()].concat();
    let images: [&[u8]; 3] = [b"runtime!", &large, b"a layer."];
    let (_vmm, mut channel) = Template::of(&Puppet::new(), &images).start();
    for (device, image) in (0..).map(|index| VIRTIO_START + index * PAGE).zip(images) {
        let identity = [0, 4, 8].map(|register| channel.ask(Load32(device + register)));
        assert_eq!(identity, [0x7472_6976, 2, 27]);
        let [start, size] = [0x100, 0x108].map(|field| channel.ask(Load(device + field)));
        assert_eq!((start % (2 * MIB), size), (0, (image.len() as u64).next_multiple_of(2 * MIB)));
        let last = channel.ask(Load(start + image.len() as u64 - 8));
        assert_eq!(last.to_le_bytes(), image[image.len() - 8..]);
        assert_eq!(channel.ask(Load(start + size - 8)), 0);
    }
}

#[test]
fn a_write_to_an_image_stops_the_vm() {
    let (vmm, mut channel) = Vmm::boot(&Puppet::new(), RAM_MIB, &Pooled::images(&[b"image"]));
    let start = channel.ask(Load(VIRTIO_START + 0x100));
    channel.tell(&[Store(start, 0)]);
    assert!(vmm.failure().contains("writes to an image"));
}

#[test]
fn a_flush_succeeds_and_any_other_request_fails() {
    let mut driver = pmem();
    let (request, response) = (BUFFERS.start, BUFFERS.start + 4);
    let chain = [descriptor(request, 4, NEXT, 1), descriptor(response, 4, WRITABLE, 0)].concat();
    for (kind, status) in [(0, 0), (5, 0xff)] {
        driver.put(request, &[kind, 0, 0, 0, 0xff, 0xff, 0xff, 0xff]);
        driver.offer(0, 0, &chain).unwrap();
        assert_eq!(driver.collect(0), Some((0, 4)));
        assert_eq!(driver.get(response, 4), [status; 4]);
        assert_eq!(driver.read(VIRTIO_MMIO_INTERRUPT_STATUS), 1);
        driver.write(VIRTIO_MMIO_INTERRUPT_ACK, 1).unwrap();
        assert_eq!(driver.read(VIRTIO_MMIO_INTERRUPT_STATUS), 0);
    }
}

#[test]
fn a_feature_that_was_not_offered_is_refused() {
    let mut driver = pmem();
    assert_eq!(driver.read(VIRTIO_MMIO_STATUS), 15);
    driver.write(VIRTIO_MMIO_STATUS, 0).unwrap();
    driver.write(VIRTIO_MMIO_DRIVER_FEATURES, 1 << 29).unwrap();
    driver.write(VIRTIO_MMIO_STATUS, 11).unwrap();
    assert_eq!(driver.read(VIRTIO_MMIO_STATUS), 3);
}

#[test]
fn an_impossible_available_index_is_a_fault() {
    let mut driver = pmem();
    driver.put(available(0) + 2, &(ENTRIES + 1).to_le_bytes());
    let fault = driver.write(VIRTIO_MMIO_QUEUE_NOTIFY, 0).unwrap_err();
    assert!(fault.to_string().starts_with("the guest broke a virtio queue"), "{fault}");
}

/// Offers chains that loop, overlap the queues and leave RAM, among random register writes. The
/// device may fault, but must return, and must not claim more buffers than it was offered.
pub fn survives_a_hostile_driver(driver: Driver) {
    let queues = driver.mmio.queue_count() as u64;
    let address = prop_oneof![
        4 => BUFFERS.start..BUFFERS.start + 64,
        1 => available(0) - 0x400..available(4),
        1 => BUFFERS.end - 64..BUFFERS.end + 64,
        1 => u64::MAX - 64..,
    ];
    let len = prop_oneof![4 => 0..128_u32, 1 => any::<u32>()];
    let table = prop::collection::vec((address, len, 0..8_u16, 0..ENTRIES + 2), 1..8);
    let writes = prop::collection::vec((0..0x44_u32, prop_oneof![0..20_u32, any::<u32>()]), 0..3);
    let case = (0..queues, table, writes, prop::collection::vec(0..4_u8, 128));

    let driver = RefCell::new(driver);
    let outcome =
        TestRunner::new(super::seeded(2000)).run(&case, |(queue, table, writes, data)| {
            let mut driver = driver.borrow_mut();
            driver.restart();
            driver.put(BUFFERS.start, &data);
            let aims_at_queues = table.iter().any(|entry| entry.0 < BUFFERS.start);
            let table =
                Vec::from_iter(table.into_iter().flat_map(|(a, l, f, n)| descriptor(a, l, f, n)));
            let outcome = writes
                .into_iter()
                .try_for_each(|(register, value)| driver.write(4 * register, value))
                .and_then(|()| driver.offer(queue, 0, &table));
            let used = std::iter::from_fn(|| driver.collect(queue)).count();
            prop_assert!(aims_at_queues || used <= usize::from(outcome.is_ok()));
            Ok(())
        });
    outcome.unwrap();
}

#[test]
fn pmem_survives_a_hostile_driver() {
    survives_a_hostile_driver(pmem());
}

#[test]
fn vsock_survives_a_hostile_driver() {
    let listener = Listener::new();
    survives_a_hostile_driver(Driver::new(Vsock::pooled(listener.share()).unwrap()));
}
