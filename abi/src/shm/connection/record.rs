//! The word that starts each message in a ring.

use super::{BUFFER_SIZE, BUFFERS, CHUNK, RING_SIZE};

/// One message in a ring, with its length in bytes, which is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// The bytes follow in the ring.
    Bytes(u32),
    /// They are in the buffer of this number, which is now the receiver's.
    Buffer(u8, u32),
    /// They are in the next region that has come on the line, which has this many chunks.
    Region(u16, u32),
}

impl Record {
    /// The length of its message.
    pub fn bytes(self) -> usize {
        let (Self::Bytes(len) | Self::Buffer(_, len) | Self::Region(_, len)) = self;
        len as usize
    }

    pub(super) fn encode(self) -> u64 {
        let (kind, number) = match self {
            Self::Bytes(_) => (1, 0),
            Self::Buffer(index, _) => (2, index.into()),
            Self::Region(chunks, _) => (3, chunks),
        };
        (self.bytes() as u64) << 32 | u64::from(number) << 16 | kind
    }

    pub(super) fn decode(word: u64) -> Option<Self> {
        let (number, len) = ((word >> 16) as u16, (word >> 32) as u32);
        let (record, most) = match word as u16 {
            1 => (Self::Bytes(len), RING_SIZE as usize),
            2 if number < BUFFERS.into() => (Self::Buffer(number as u8, len), BUFFER_SIZE),
            3 => (Self::Region(number, len), usize::from(number) * CHUNK),
            _ => return None,
        };
        (1..=most).contains(&record.bytes()).then_some(record)
    }
}
