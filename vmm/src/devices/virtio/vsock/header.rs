//! The header of a vsock packet.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    pub from_cid: U64,
    pub to_cid: U64,
    pub from_port: U32,
    pub to_port: U32,
    /// How many bytes of data follow.
    pub len: U32,
    pub kind: U16,
    pub op: U16,
    pub flags: U32,
    /// How many bytes its sender can hold, and how many it has passed on.
    pub buffer: U32,
    pub forwarded: U32,
}

pub const HEADER: usize = size_of::<Header>();
const _: () = assert!(HEADER == 44);
