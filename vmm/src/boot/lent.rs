//! A kernel or an initrd that a server has lent, read a piece at a time.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use vm_memory::bitmap::BitmapSlice;
use vm_memory::{ReadVolatile, VolatileMemoryError, VolatileSlice};

/// The largest, in bytes.
const MAX_LEN: u64 = 256 << 20;

/// A file with a position of its own, since other VMMs share the descriptor's. A copy of it all
/// would not fit in a small VM's jail.
pub struct Lent {
    file: File,
    len: u64,
    position: u64,
}

impl Lent {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        let file = File::from(fd);
        match file.metadata()?.len() {
            len @ ..=MAX_LEN => Ok(Self { file, len, position: 0 }),
            len => {
                Err(io::Error::other(format!("its {len} bytes are over the limit of {MAX_LEN}")))
            }
        }
    }
}

impl Read for Lent {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(into, self.position).inspect(|&len| self.position += len as u64)
    }
}

impl ReadVolatile for Lent {
    /// It fills `into` if it can, since loaders take a short read for the end.
    fn read_volatile<B: BitmapSlice>(
        &mut self,
        into: &mut VolatileSlice<B>,
    ) -> Result<usize, VolatileMemoryError> {
        let (mut piece, mut done) = (vec![0; into.len().min(64 * 1024)], 0);
        loop {
            let most = piece.len().min(into.len() - done);
            match self.read(&mut piece[..most]).map_err(VolatileMemoryError::IOError)? {
                0 => return Ok(done),
                len => {
                    into.offset(done)?.copy_from(&piece[..len]);
                    done += len;
                }
            }
        }
    }
}

impl Seek for Lent {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(offset) => self.len.checked_add_signed(offset),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
