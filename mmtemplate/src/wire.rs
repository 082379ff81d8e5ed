//! The bytes in which layouts and working sets pass between the server and a VMM.
//!
//! They are never stored, and both ends come from one build. Decoding checks only the syntax: a
//! [`crate::Region`] checks each value as it uses it.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Layout, WorkingSet};

/// The most bytes that a reader need accept.
pub const MAX_WIRE_BYTES: usize = 16 << 20;

/// A value that describes every region of one VM, in order.
pub trait Wire: Serialize + DeserializeOwned {
    /// Its bytes.
    fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).expect("lists of numbers can always be encoded")
    }

    /// The value that `bytes` spell, with none left over.
    fn decode(bytes: &[u8]) -> io::Result<Self> {
        match postcard::take_from_bytes(bytes) {
            Ok((value, [])) => Ok(value),
            _ => Err(io::Error::new(io::ErrorKind::InvalidData, "a list of pages is malformed")),
        }
    }
}

/// The layouts index one list of segments between them.
impl Wire for Vec<Layout> {}
impl Wire for Vec<WorkingSet> {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decoded_set_is_in_order_whatever_was_sent() {
        // One working set: three runs read, of which the last is backwards, and none written.
        let sets = Vec::<WorkingSet>::decode(&[1, 3, 7, 9, 2, 8, 30, 20, 0]).unwrap();
        assert!(sets[0].read.pages().eq(2..9));
        assert_eq!(Vec::<WorkingSet>::decode(&sets.encode()).unwrap(), sets);
    }

    #[test]
    fn a_length_with_nothing_behind_it_and_spare_bytes_are_refused() {
        assert!(Vec::<Layout>::decode(&[0xff, 0xff, 0xff, 0xff, 0x7f]).is_err());
        assert!(Vec::<Layout>::decode(&[0, 0]).is_err());
    }
}
