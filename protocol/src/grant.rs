//! What a monitor gives to a VMM's ivshmem device.

use std::io;

use serde::{Deserialize, Serialize};

/// One gift.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grant<F> {
    /// Its place among peers that all have one region.
    Welcome {
        /// Its id.
        peer: u16,
        /// The region.
        common: Share<F>,
    },
    /// A way to one peer, in place of any that had this number.
    Line {
        /// The number.
        line: u16,
        /// This end of it.
        wire: Wire<F>,
        /// Memory that the two have to themselves.
        memory: Option<Share<F>>,
    },
    /// A region, for the guest to take.
    Region(Share<F>),
}

/// What joins two devices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wire<F> {
    /// A `SOCK_SEQPACKET` socket, whose other end the peer has.
    pub socket: F,
    /// An eventfd that the peer writes to ring.
    pub own_bell: F,
    /// The peer's.
    pub peer_bell: F,
}

/// Some shared memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share<F> {
    /// A memory file, whose size is sealed.
    pub memory: F,
    /// It must stay open, and go wherever the memory does, for as long as that is in use.
    pub lease: F,
}

impl<F> Grant<F> {
    /// Converts each descriptor, in a fixed order.
    pub(crate) fn map<G>(
        self,
        convert: &mut impl FnMut(F) -> io::Result<G>,
    ) -> io::Result<Grant<G>> {
        Ok(match self {
            Self::Welcome { peer, common } => Grant::Welcome { peer, common: common.map(convert)? },
            Self::Line { line, wire: Wire { socket, own_bell, peer_bell }, memory } => {
                Grant::Line {
                    line,
                    wire: Wire {
                        socket: convert(socket)?,
                        own_bell: convert(own_bell)?,
                        peer_bell: convert(peer_bell)?,
                    },
                    memory: memory.map(|it| it.map(convert)).transpose()?,
                }
            }
            Self::Region(share) => Grant::Region(share.map(convert)?),
        })
    }
}

impl<F> Share<F> {
    fn map<G>(self, convert: &mut impl FnMut(F) -> io::Result<G>) -> io::Result<Share<G>> {
        Ok(Share { memory: convert(self.memory)?, lease: convert(self.lease)? })
    }
}
