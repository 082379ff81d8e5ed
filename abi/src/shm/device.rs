//! The ivshmem device. `docs/ivshmem.md` describes it for those who write drivers.
//!
//! ```text
//! aperture   chunk 0: registers │ 1 + n: the memory of line n │ 512 on: regions, where the guest puts them
//! ```
//!
//! The registers are 64-bit words in plain memory. The one that traps, the doorbell, takes no value
//! and only has the device look at the others. So whoever can ring it gains nothing by that.

use core::ops::Range;

/// The unit of the aperture, which is a huge page.
pub const CHUNK: usize = 2 << 20;

/// The size of the aperture, in bytes.
pub const APERTURE_SIZE: usize = REGIONS.end as usize * CHUNK;

/// The guest-physical address of a function's aperture. It lies between RAM and the images.
pub const APERTURE: u64 = 12 << 30;

/// A function's doorbell, which is a port since that is the cheapest exit.
pub const PORT_DOORBELL: u16 = 0x710;

/// The number of a way to one peer.
pub type Line = u16;

/// How many lines a device has.
pub const LINES: Line = 448;

/// In place of a line: the monitor, from which new regions come.
pub const MONITOR: Line = Line::MAX;

/// The chunks in which regions may lie.
pub const REGIONS: Range<u16> = 512..2048;

/// The largest region, in chunks.
pub const MAX_REGION: u16 = 1024;

/// The most regions that wait on one line to be taken. A peer that sends more is cut off.
pub const MAX_WAITING: usize = 16;

/// The id that the monitor gave this device, or zero.
pub const PEER: usize = 0x00;
/// The size in bytes of the region that all peers have. It lies at the first of [`REGIONS`].
pub const COMMON: usize = 0x08;
/// The guest sets this to be interrupted by news. One that is still booting could not take that.
pub const INTERRUPTS: usize = 0x10;
/// A [`Command`]. The device clears it once it has written [`RESULT`].
pub const COMMAND: usize = 0x40;
/// Zero, [`SHARED`], or a negated errno.
pub const RESULT: usize = 0x48;
/// A bit for each line, which the guest sets to ring that peer. A function's device also rings
/// those whenever the guest leaves its VM, which it does every 10 ms.
pub const RING: usize = 0x80;
/// A bit for each line, which the device sets when that peer rings. The guest clears it.
pub const RUNG: usize = 0xc0;
/// A bit for each line whose peer is there.
pub const PRESENT: usize = 0x100;

/// The result of taking a region that nobody can write.
pub const SHARED: i64 = 1;

const _: () = assert!(LINES < REGIONS.start && LINES as usize / 8 <= RUNG - RING);

/// The offset of a line's memory in the aperture.
pub const fn memory_of(line: Line) -> usize {
    (1 + line as usize) * CHUNK
}

/// The offset of the word that holds a line's bit in the register at `first`, and that bit.
pub const fn bit_of(first: usize, line: Line) -> (usize, u64) {
    (first + line as usize / 64 * 8, 1 << (line % 64))
}

/// What a guest may have its device do. A region is named by its first chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Closes a line, and unmaps its memory.
    Release(Line),
    /// Maps the next region that has come on a line. It must have just this size.
    Take {
        /// Which line, or [`MONITOR`].
        from: Line,
        /// Where.
        first: u16,
        /// Its size.
        chunks: u16,
    },
    /// Unmaps a region, and then gives it to a line's peer.
    Give(Line, u16),
    /// Makes a region read-only for good, and then lets a line's peer have it too.
    Share(Line, u16),
    /// Unmaps a region. Its memory is freed once no peer has it.
    Destroy(u16),
}

impl Command {
    /// Four 16-bit fields, from the lowest: what to do, a line, a first chunk, and a size.
    pub fn encode(self) -> u64 {
        let fields = match self {
            Self::Release(line) => [1, line, 0, 0],
            Self::Take { from, first, chunks } => [2, from, first, chunks],
            Self::Give(line, first) => [3, line, first, 0],
            Self::Share(line, first) => [4, line, first, 0],
            Self::Destroy(first) => [5, 0, first, 0],
        };
        fields.iter().rfold(0, |word, &field| word << 16 | u64::from(field))
    }

    /// The reverse.
    pub fn decode(word: u64) -> Option<Self> {
        Some(match [0, 16, 32, 48].map(|shift| (word >> shift) as u16) {
            [1, line, 0, 0] => Self::Release(line),
            [2, from, first, chunks] => Self::Take { from, first, chunks },
            [3, line, first, 0] => Self::Give(line, first),
            [4, line, first, 0] => Self::Share(line, first),
            [5, 0, first, 0] => Self::Destroy(first),
            _ => return None,
        })
    }
}
