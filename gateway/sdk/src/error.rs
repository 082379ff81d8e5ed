//! Why a call failed.

use std::{error, fmt, io};

use crate::Right;

/// Why a call failed.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The byway does not give the function this right.
    Lacks(Right),
    /// The gateway has yet to take earlier requests. There may be room in a later batch.
    Full,
    /// It would be over [`MAX_PACKET`](crate::MAX_PACKET) or [`MAX_RECORD`](crate::MAX_RECORD).
    TooLong,
    /// The packet is malformed, or not of the kind that the call is for.
    Unsuitable,
    /// No gateway started this process, or it has opened its byway already.
    NoByway,
    /// A system call failed.
    Io(io::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Lacks(right) => write!(f, "the function lacks the right {right}"),
            Self::Full => f.write_str("too many requests are waiting for the gateway"),
            Self::TooLong => f.write_str("the packet or record would be too long"),
            Self::Unsuitable => f.write_str("the packet is malformed or of the wrong kind"),
            Self::NoByway => f.write_str("there is no byway to open: see `quickmatch byway add`"),
            Self::Io(error) => error.fmt(f),
        }
    }
}

impl error::Error for Error {}
