//! The ring device: two byte rings in guest RAM, which the VMM joins to a host socket.
//!
//! The VMM announces the device with [`CMDLINE_FLAG`]. Its registers are 32-bit write-only I/O
//! ports, since a port write is the cheapest exit from ring 3. It raises no interrupt. The program
//! can write to ports too, so all but the doorbell keep the first value that they are given.
//!
//! The guest sets aside [`AREA_SIZE`] contiguous bytes: a page of cursors, then the data of
//! [`TO_HOST`], then that of [`TO_GUEST`]. Cursors are little-endian `u32` byte counts that wrap.

use crate::PAGE_SIZE;

/// The word on the kernel command line that says that the device is present.
pub const CMDLINE_FLAG: &str = "quickmatch.rings";

/// Takes the page number of the guest's ring area, and starts the device.
pub const PORT_AREA: u16 = 0x700;

/// Sends all of [`TO_HOST`], then parks the vCPU until [`TO_GUEST`] holds data or the written
/// number of microseconds has passed. It may return early.
///
/// A guest need not ring for every write: the VMM also drains the ring of a guest that has run
/// for [`DRAIN_INTERVAL_MS`].
pub const PORT_DOORBELL: u16 = 0x704;

/// Takes the number of the first page that may hold a page table.
pub const PORT_TABLES_START: u16 = 0x708;

/// Takes the number of the page after the last that may hold one. With this range a rewind can
/// tell that no page table was written, and keep KVM's translations.
pub const PORT_TABLES_END: u16 = 0x70c;

/// The doorbell value that parks with no time limit.
pub const PARK_FOREVER: u32 = u32::MAX;

/// The longest that bytes wait in [`TO_HOST`] while the guest keeps running.
pub const DRAIN_INTERVAL_MS: u64 = 10;

/// The capacity of each ring, in bytes.
pub const RING_SIZE: usize = 64 * 1024;

/// The size of the ring area, in bytes.
pub const AREA_SIZE: usize = PAGE_SIZE + 2 * RING_SIZE;

/// Where the area holds the address of a map with a bit for each page, from address zero on and
/// lowest bit first. While the guest is parked, the VMM may replace any page whose bit is set.
pub const STALE_MAP_ADDRESS: usize = 256;

/// Where it holds the length of that map in bytes, which is zero if there is none.
pub const STALE_MAP_LEN: usize = 260;

/// Where one ring's parts lie, in bytes from the start of the area.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    /// The count of bytes produced. Only the producer writes it, after the data.
    pub produced: usize,
    /// The count of bytes consumed. Only the consumer writes it, after reading the data.
    pub consumed: usize,
    /// The first of [`RING_SIZE`] bytes of data.
    pub data: usize,
}

/// The ring that the guest produces.
pub const TO_HOST: Ring = Ring { produced: 0, consumed: 64, data: PAGE_SIZE };

/// The ring that the VMM produces.
pub const TO_GUEST: Ring = Ring { produced: 128, consumed: 192, data: PAGE_SIZE + RING_SIZE };

const _: () = assert!(RING_SIZE.is_power_of_two() && TO_GUEST.data + RING_SIZE == AREA_SIZE);

/// Contiguous bytes of the area.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// Bytes from the start of the area.
    pub offset: usize,
    /// Its length, which may be zero.
    pub len: usize,
}

impl Ring {
    /// The next bytes to consume, up to the wrap. `None` if the cursors are impossible.
    pub fn filled(&self, produced: u32, consumed: u32) -> Option<Span> {
        Some(self.span(consumed, used(produced, consumed)?))
    }

    /// The next room to produce into, up to the wrap. `None` if the cursors are impossible.
    pub fn vacant(&self, produced: u32, consumed: u32) -> Option<Span> {
        Some(self.span(produced, RING_SIZE - used(produced, consumed)?))
    }

    fn span(&self, cursor: u32, len: usize) -> Span {
        let start = cursor as usize % RING_SIZE;
        Span { offset: self.data + start, len: len.min(RING_SIZE - start) }
    }
}

fn used(produced: u32, consumed: u32) -> Option<usize> {
    Some(produced.wrapping_sub(consumed) as usize).filter(|&used| used <= RING_SIZE)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn spans_stay_inside_their_ring_and_apart(consumed: u32, used in 0..2 * RING_SIZE) {
            let produced = consumed.wrapping_add(used as u32);
            let spans = TO_HOST.filled(produced, consumed).zip(TO_HOST.vacant(produced, consumed));
            prop_assert_eq!(spans.is_some(), used <= RING_SIZE);
            if let Some((a, b)) = spans {
                for span in [a, b] {
                    prop_assert!(span.offset >= TO_HOST.data);
                    prop_assert!(span.offset + span.len <= TO_GUEST.data);
                }
                prop_assert!(a.offset + a.len <= b.offset || b.offset + b.len <= a.offset);
            }
        }
    }
}
