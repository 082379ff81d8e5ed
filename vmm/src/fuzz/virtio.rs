//! Virtio's chains of descriptors, and its transport.

use std::fs::File;
use std::ops::Range;
use std::os::unix::net::UnixDatagram;

use rustix::fs::{MemfdFlags, memfd_create};
use virtio_bindings::virtio_mmio::*;

use super::{padded, step, steps};
use crate::devices::virtio::*;
use crate::driver::{BUFFERS, Driver, ENTRIES, NEXT, WRITABLE, descriptor, descriptors, start_up};
use crate::map::{MIB, PAGE};

const KINDS: u8 = 5;
const BALLOON: u8 = 4;
const INDIRECT: u16 = 4;

/// The kind of step that fills the first buffer. Any other names a queue, and holds descriptors.
const FILL: u8 = 0xff;

/// How much of the buffers is watched for stray writes.
const WATCHED: usize = 2 * PAGE as usize;

/// A started device, and the other end of its link if it is a network card.
fn device(kind: u8) -> (Driver, UnixDatagram) {
    let file = |len| {
        let file = File::from(memfd_create("disk", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(len).and(Ok(file)).unwrap()
    };
    let (ours, theirs) = UnixDatagram::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let driver = match kind % KINDS {
        0 => Driver::new(Block::new(
            Disk::layered(file(19 * 512), None, file(0)).unwrap(),
            BlockOptions { flushes: true, ..Default::default() },
        )),
        1 => Driver::new(Net::new(Link::frames(theirs.into()), NetOptions::default())),
        2 => Driver::new(Entropy::new(None)),
        3 => Driver::new(Pmem::new(0..2 * MIB, None)),
        _ => Driver::new(Balloon::new(BalloonOptions {
            stats_polling_interval_s: 1,
            free_page_hinting: true,
            free_page_reporting: true,
            ..Default::default()
        })),
    };
    (driver, ours)
}

/// A kind of device, then steps. A chain that loops, breaks off or leaves RAM is a fault. Any other
/// is used at most once, and the device writes, and says that it wrote, only where it may.
pub fn virtio_chains(bytes: &[u8]) -> Option<()> {
    let (&kind, bytes) = bytes.split_first()?;
    let ((mut driver, link), mut has_used) = (device(kind), false);
    for (queue, body) in steps(bytes) {
        if queue == FILL {
            driver.put(BUFFERS.start, body);
            continue;
        }
        driver.restart_with(u32::MAX);
        _ = link.send(&[7; 60]);
        let queue = u64::from(queue) % driver.mmio.queue_count() as u64;
        driver.put(descriptors(queue), body);
        let (before, chain) = (driver.get(BUFFERS.start, WATCHED), walk(&driver, queue));
        let outcome = driver.offer(queue, 0, body);
        let writable = match chain {
            Walk::Sound(writable) => writable,
            Walk::Broken => {
                assert!(outcome.is_err() && driver.collect(queue).is_none());
                continue;
            }
            Walk::AmongQueues => continue,
        };
        // A balloon is told to clear pages, and they may be those of its queues.
        let is_balloon = kind % KINDS == BALLOON;
        let after = driver.get(BUFFERS.start, WATCHED);
        for (address, (old, new)) in (BUFFERS.start..).zip(before.into_iter().zip(after)) {
            let is_allowed = || writable.iter().any(|it| it.contains(&address));
            assert!(old == new || is_balloon && new == 0 || is_allowed());
        }
        let used = driver.collect(queue);
        has_used |= used.is_some();
        if !is_balloon && let Some((head, len)) = used {
            assert!(
                head == 0 && len as u64 <= writable.iter().map(|it| it.end - it.start).sum::<u64>()
            );
            assert!(driver.collect(queue).is_none());
        }
    }
    has_used.then_some(())
}

/// Inputs for [`virtio_chains`].
pub fn virtio_chains_samples() -> Vec<Vec<u8>> {
    let (first, data) = (BUFFERS.start, BUFFERS.start + PAGE);
    let request = [descriptor(first, 16, NEXT, 1), descriptor(data, 513, WRITABLE, 0)].concat();
    let indirect = [
        step(FILL, &[&[0; 16][..], &request].concat()),
        step(0, &descriptor(first + 16, 32, INDIRECT, 0)),
    ];
    let pages =
        [step(FILL, &((data / PAGE) as u32).to_le_bytes()), step(0, &descriptor(first, 4, 0, 0))];
    let each = (0..KINDS).map(|kind| {
        let requests = Vec::from_iter((0..5).flat_map(|queue| step(queue, &request)));
        [vec![kind], requests].concat()
    });
    each.chain([[vec![0], indirect.concat()].concat(), [vec![BALLOON], pages.concat()].concat()])
        .collect()
}

enum Walk {
    /// With what the device may write.
    Sound(Vec<Range<u64>>),
    Broken,
    /// It reaches below the buffers, so to serve it may change the rings or the chain itself.
    AmongQueues,
}

/// Follows the chain from a queue's first descriptor, as the specification has it.
fn walk(driver: &Driver, queue: u64) -> Walk {
    let (mut table, mut size) = (descriptors(queue), u64::from(ENTRIES));
    let (mut index, mut hops, mut writable) = (0, 0, Vec::new());
    for _ in 0..=256 {
        let place = table.saturating_add(16 * index);
        if index >= size || hops == size || place > BUFFERS.end - 16 {
            break;
        }
        let entry = u128::from_le_bytes(padded(&driver.get(place, 16)));
        let (address, len) = (entry as u64, u64::from((entry >> 64) as u32));
        let (flags, end) = ((entry >> 96) as u16, address.saturating_add(len));
        if len > 0 && address < BUFFERS.start {
            return Walk::AmongQueues;
        } else if flags & INDIRECT != 0 {
            if table != descriptors(queue) || len % 16 != 0 || len / 16 > 0xffff {
                break;
            }
            (table, size, index, hops) = (address, len / 16, 0, 0);
            continue;
        } else if len > 0 && end > BUFFERS.end {
            break;
        }
        writable.extend((flags & WRITABLE != 0).then_some(address..end));
        if flags & NEXT == 0 {
            return Walk::Sound(writable);
        }
        (index, hops) = ((entry >> 112) as u64, hops + 1);
    }
    Walk::Broken
}

/// A kind of device, its saved state, and then writes to its registers: a word's number, and a value.
/// Whatever state those lead to is restored as it was saved, and a reset leaves nothing of it.
pub fn virtio_state(bytes: &[u8]) -> Option<()> {
    let (&kind, bytes) = bytes.split_first()?;
    let (state, writes) = postcard::take_from_bytes::<MmioState>(bytes).ok()?;
    let [(mut driver, _), (mut other, _)] = [kind; 2].map(device);
    let save = |driver: &Driver| postcard::to_allocvec(&driver.mmio.save()).unwrap();
    let fresh = save(&driver);
    driver.mmio.restore(&state).ok()?;
    _ = driver.mmio.process(None);
    for &[word, value @ ..] in writes.as_chunks::<5>().0.iter().take(64) {
        _ = driver.write(4 * u32::from(word), u32::from_le_bytes(value));
        assert_eq!(driver.read(VIRTIO_MMIO_VERSION), 2);
    }
    other.mmio.restore(&driver.mmio.save()).unwrap();
    assert_eq!(save(&other), save(&driver));
    driver.restart();
    assert_eq!(save(&driver), fresh);
    Some(())
}

/// Inputs for [`virtio_state`].
pub fn virtio_state_samples() -> Vec<Vec<u8>> {
    let sample = |kind| {
        let (driver, _) = device(kind);
        let writes =
            [(VIRTIO_MMIO_STATUS, 0)].into_iter().chain(start_up(driver.mmio.queue_count() as u64));
        let writes =
            writes.flat_map(|(at, value)| [&[(at / 4) as u8][..], &value.to_le_bytes()].concat());
        [vec![kind], postcard::to_allocvec(&driver.mmio.save()).unwrap(), writes.collect()].concat()
    };
    (0..KINDS).map(sample).collect()
}
