//! Standard output and standard error, which go to the host's log.

use quickmatch_abi::frame::{Stream, ToHost};

use super::{File, WRITABLE};
use crate::Result;
use crate::fs::{Kind, Metadata};
use crate::host::Host;
use crate::transfer::Source;
use crate::wait::Waiters;

/// The most output in one frame.
const PIECE: usize = 32 * 1024;

/// It passes for a pipe that is never full, so that event loops accept it.
pub struct Console {
    host: Host,
    stream: Stream,
    waiters: Waiters,
}

impl Console {
    pub fn new(host: Host, stream: Stream) -> Self {
        Self { host, stream, waiters: Waiters::default() }
    }
}

impl File for Console {
    fn write(&self, from: &mut dyn Source) -> Result<()> {
        while from.left() > 0 {
            let mut bytes = alloc::vec![0; from.left().min(PIECE)];
            from.take(&mut bytes)?;
            self.host.send(&ToHost::Output(self.stream, &bytes));
        }
        Ok(())
    }

    fn readiness(&self) -> u32 {
        WRITABLE
    }

    fn waiters(&self) -> Option<&Waiters> {
        Some(&self.waiters)
    }

    fn metadata(&self) -> Metadata {
        Metadata::unnamed(Kind::Pipe, self)
    }
}
