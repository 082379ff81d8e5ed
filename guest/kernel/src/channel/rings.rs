//! The guest's side of the ring device.

use alloc::vec::Vec;
use core::ops::Range;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Release};

use quickmatch_abi::rings::*;
use quickmatch_libos::machine::Frame;

use super::Carrier;
use crate::layout::physical;
use crate::ports;

#[repr(C, align(4096))]
struct Area([u8; AREA_SIZE]);

static mut AREA: Area = Area([0; AREA_SIZE]);

/// There must be only one.
pub struct Rings(());

fn at(offset: usize) -> *mut u8 {
    (&raw mut AREA).cast::<u8>().wrapping_add(offset)
}

fn cursor(offset: usize) -> &'static AtomicU32 {
    // SAFETY: a cursor's offset is aligned and inside the area, and it is only used atomically.
    unsafe { AtomicU32::from_ptr(at(offset).cast()) }
}

/// The counts of bytes produced and consumed.
fn cursors(ring: Ring) -> (u32, u32) {
    (cursor(ring.produced).load(Acquire), cursor(ring.consumed).load(Acquire))
}

fn write(port: u16, value: u32) {
    // SAFETY: the only area that the device is ever given is `AREA`.
    unsafe { ports::write(port, value) }
}

/// Says where the map of stale frames is. It lies in the heap, and so in the first 4 GiB.
pub fn publish_stale(address: u64, len: usize) {
    cursor(STALE_MAP_ADDRESS).store(address as u32, Release);
    cursor(STALE_MAP_LEN).store(len as u32, Release);
}

impl Rings {
    pub fn new(tables: Range<u64>) -> Self {
        write(PORT_TABLES_START, Frame::at(tables.start).0);
        write(PORT_TABLES_END, Frame::at(tables.end).0);
        write(PORT_AREA, Frame::at(physical(at(0))).0);
        Self(())
    }
}

impl Carrier for Rings {
    fn send(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() {
            let (produced, consumed) = cursors(TO_HOST);
            let room = TO_HOST.vacant(produced, consumed).expect("the VMM keeps its cursor");
            let (now, later) = bytes.split_at(room.len.min(bytes.len()));
            if now.is_empty() {
                write(PORT_DOORBELL, 0);
            }
            // SAFETY: the span is in the area, and the VMM leaves it alone until it is produced.
            unsafe { at(room.offset).copy_from_nonoverlapping(now.as_ptr(), now.len()) };
            cursor(TO_HOST.produced).store(produced.wrapping_add(now.len() as u32), Release);
            bytes = later;
        }
    }

    fn receive(&mut self, bytes: &mut Vec<u8>) -> usize {
        let (produced, consumed) = cursors(TO_GUEST);
        let span = TO_GUEST.filled(produced, consumed).expect("the VMM keeps its cursor");
        // SAFETY: the span is in the area, and the VMM leaves it alone until it is consumed.
        bytes.extend_from_slice(unsafe { core::slice::from_raw_parts(at(span.offset), span.len) });
        cursor(TO_GUEST.consumed).store(consumed.wrapping_add(span.len as u32), Release);
        span.len
    }

    fn wait(&mut self, timeout_ns: Option<u64>) {
        let microseconds = |ns: u64| ns.div_ceil(1000).min(u64::from(PARK_FOREVER - 1)) as u32;
        write(PORT_DOORBELL, timeout_ns.map_or(PARK_FOREVER, microseconds));
    }
}
