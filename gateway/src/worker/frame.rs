//! What two workers send each other: a head, and then the bytes of each message that it lists.
//!
//! A head has a fixed size, so that its reader takes no byte that belongs in shared memory. Its
//! first word is the sender's state, and each of the others is a message's length, with its kind and
//! then a region's chunks above that.

use std::io;

use quickmatch_abi::shm::connection::{ACCEPTED, BUFFER_SIZE, DEAF, FINISHED};
use quickmatch_abi::shm::device::{CHUNK, MAX_REGION};

use super::line::MAX_BYTES;

const WORDS: usize = 32;

/// The size of a head, in bytes.
pub const HEAD: usize = 8 * WORDS;

/// The most messages in a frame.
pub const MAX_MESSAGES: usize = WORDS - 1;

/// Every bit that a state may have.
pub const STATES: u64 = ACCEPTED | FINISHED | DEAF;

/// How a message is held. It arrives as it was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Bytes = 1,
    Buffer,
    Region,
    SharedRegion,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub kind: Kind,
    pub len: u32,
    /// The size of a region, which its receiver may fill.
    pub chunks: u16,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Head {
    pub labels: Vec<Label>,
    /// The sender's, once it had sent these.
    pub state: u64,
}

impl Label {
    /// One that a connection can carry.
    pub fn new(kind: Kind, len: u32, chunks: u16) -> io::Result<Self> {
        let most = match (kind, chunks) {
            (Kind::Bytes, 0) => MAX_BYTES,
            (Kind::Buffer, 0) => BUFFER_SIZE,
            (Kind::Region | Kind::SharedRegion, ..=MAX_REGION) => usize::from(chunks) * CHUNK,
            _ => 0,
        };
        (1..=most)
            .contains(&(len as usize))
            .then_some(Self { kind, len, chunks })
            .ok_or_else(nonsense)
    }

    fn encode(&self) -> u64 {
        u64::from(self.chunks) << 48 | (self.kind as u64) << 32 | u64::from(self.len)
    }

    fn decode(word: u64) -> io::Result<Self> {
        let kinds = [Kind::Bytes, Kind::Buffer, Kind::Region, Kind::SharedRegion];
        let kind = kinds.into_iter().find(|&kind| kind as u16 == (word >> 32) as u16);
        Self::new(kind.ok_or_else(nonsense)?, word as u32, (word >> 48) as u16)
    }
}

impl Head {
    /// The length of all its messages.
    pub fn bytes(&self) -> u64 {
        self.labels.iter().map(|it| u64::from(it.len)).sum()
    }

    pub fn encode(&self) -> [u8; HEAD] {
        let labels = self.labels.iter().map(Label::encode);
        let mut bytes = [0; HEAD];
        for (place, word) in
            bytes.as_chunks_mut().0.iter_mut().zip([self.state].into_iter().chain(labels))
        {
            *place = word.to_le_bytes();
        }
        bytes
    }

    pub fn decode(bytes: &[u8; HEAD]) -> io::Result<Self> {
        let mut words = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
        let state = words.next().filter(|state| state & !STATES == 0).ok_or_else(nonsense)?;
        Ok(Self {
            state,
            labels: words.take_while(|&it| it != 0).map(Label::decode).collect::<Result<_, _>>()?,
        })
    }
}

/// What no honest guest or worker causes.
pub fn nonsense() -> io::Error {
    io::ErrorKind::InvalidData.into()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_head_is_refused_or_lists_only_what_a_connection_can_carry(
            state in 0..9u64,
            words in prop::collection::vec((0..6u64, prop_oneof![0..70_000u32, any::<u32>()], prop_oneof![0..2u64, 0..2000u64]), 0..4),
        ) {
            let mut bytes = [0; HEAD];
            let all = [state].into_iter().chain(words.iter().map(|it| it.2 << 48 | it.0 << 32 | u64::from(it.1)));
            bytes.as_chunks_mut().0.iter_mut().zip(all).for_each(|(place, word)| *place = word.to_le_bytes());
            if let Ok(head) = Head::decode(&bytes) {
                prop_assert!(head.labels.iter().all(|it| it.chunks <= MAX_REGION && (it.chunks > 0) == (it.kind as u8 > 2)));
                prop_assert!(head.labels.iter().all(|it| it.len as usize <= (usize::from(it.chunks) * CHUNK).max(1 << 16)));
                prop_assert_eq!(Head::decode(&head.encode()).unwrap(), head);
            }
        }
    }
}
