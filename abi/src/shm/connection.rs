//! A connection: one chunk of memory, which only its two ends map.
//!
//! ```text
//! 0 each side's words │ 4 KiB a ring for each │ notes for each │ 512 KiB buffers, half at home with each
//! ```
//!
//! Each ring has one producer. It holds [`Record`]s: small messages themselves, and descriptors of
//! the others. A buffer belongs to one end at a time, and goes home when it is put back. A note is
//! a small buffer that never leaves its end, and whose contents are copied.
//!
//! The other end is hostile. Each word is read once and checked, and all that this end relies on is
//! kept in its [`End`].

mod end;
mod record;
mod words;

pub use self::end::{Broken, Cursor, End, Entry, Pieces, Wake};
pub use self::record::Record;
pub use self::words::Words;
use super::device::CHUNK;
use crate::PAGE_SIZE;

/// The capacity of each ring, in bytes.
pub const RING_SIZE: u32 = 128 << 10;

/// How many buffers a connection has.
pub const BUFFERS: u8 = 24;
/// The size of each, in bytes.
pub const BUFFER_SIZE: usize = 64 << 10;

/// How many notes each end has.
pub const NOTES: u8 = 24;
/// The size of each, in bytes.
pub const NOTE_SIZE: usize = PAGE_SIZE;

const FIRST_RING: usize = PAGE_SIZE;
const FIRST_NOTE: usize = FIRST_RING + 2 * RING_SIZE as usize;
const FIRST_BUFFER: usize = CHUNK - BUFFERS as usize * BUFFER_SIZE;

const _: () = assert!(FIRST_NOTE + 2 * NOTES as usize * NOTE_SIZE <= FIRST_BUFFER);

/// A bit of an end's state: the callee has a listener for the connection.
pub const ACCEPTED: u64 = 1;
/// It will send no more.
pub const FINISHED: u64 = 2;
/// It will receive no more.
pub const DEAF: u64 = 4;

/// Which end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub enum Side {
    /// The one that connected.
    Caller,
    /// The one that accepted.
    Callee,
}

/// The offset of a buffer.
pub const fn buffer_at(index: u8) -> usize {
    FIRST_BUFFER + index as usize * BUFFER_SIZE
}

/// The offset of one of a side's notes.
pub const fn note_at(side: Side, index: u8) -> usize {
    FIRST_NOTE + (side as usize * NOTES as usize + index as usize) * NOTE_SIZE
}
