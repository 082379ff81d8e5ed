//! Scattered guest memory as one run of bytes, which files read and write in place.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use vm_memory::VolatileSlice;
use vm_memory::bitmap::{AtomicBitmap, BS, Bitmap};

type Slice<'a> = VolatileSlice<'a, BS<'a, Option<AtomicBitmap>>>;

/// Pieces of RAM in order, each with its guest address. None is empty.
#[derive(Clone, Default)]
pub struct Buffers<'a>(Vec<(u64, Slice<'a>)>);

impl<'a> Buffers<'a> {
    pub(super) fn push(&mut self, address: u64, piece: Slice<'a>) {
        self.0.push((address, piece));
    }

    pub fn len(&self) -> usize {
        self.0.iter().map(|(_, piece)| piece.len()).sum()
    }

    /// The address and the length of each piece.
    pub fn places(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().map(|(address, piece)| (*address, piece.len() as u64))
    }

    /// Up to `len` bytes, from `start` on.
    pub fn part(&self, mut start: usize, mut len: usize) -> Self {
        let pieces = self.0.iter().filter_map(|(address, piece)| {
            let skipped = start.min(piece.len());
            let kept = len.min(piece.len() - skipped);
            (start, len) = (start - skipped, len - kept);
            let part = piece.subslice(skipped, kept).ok().filter(|_| kept > 0)?;
            Some((address + skipped as u64, part))
        });
        Self(pieces.collect())
    }

    /// Copies out as much as fits, and says how much that was.
    pub fn copy_to(&self, out: &mut [u8]) -> usize {
        self.0.iter().fold(0, |done, (_, piece)| done + piece.copy_to(&mut out[done..]))
    }

    /// The first `N` bytes, if there are so many.
    pub fn first<const N: usize>(&self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.copy_to(&mut bytes) == N).then_some(bytes)
    }

    /// Copies in as much as fits, and says how much that was.
    pub fn copy_from(&self, bytes: &[u8]) -> usize {
        self.0.iter().fold(0, |done, (_, piece)| {
            piece.copy_from(&bytes[done..]);
            bytes.len().min(done + piece.len())
        })
    }

    /// One `readv`, from `offset` or else from the file's own position.
    pub fn read_from(&self, file: impl AsFd, offset: Option<u64>) -> io::Result<usize> {
        let read = self.transfer(libc::preadv2, file, offset);
        // A read that fails may still have written some.
        let mut left = match &read {
            Ok(len) => *len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => 0,
            Err(_) => usize::MAX,
        };
        for (_, piece) in &self.0 {
            piece.bitmap().mark_dirty(0, left.min(piece.len()));
            left = left.saturating_sub(piece.len());
        }
        read
    }

    /// One `writev`, at `offset` or else at the file's own position.
    pub fn write_to(&self, file: impl AsFd, offset: Option<u64>) -> io::Result<usize> {
        self.transfer(libc::pwritev2, file, offset)
    }

    fn transfer(
        &self,
        call: unsafe extern "C" fn(i32, *const libc::iovec, i32, i64, i32) -> isize,
        file: impl AsFd,
        offset: Option<u64>,
    ) -> io::Result<usize> {
        let pieces = Vec::from_iter(self.0.iter().map(|(_, piece)| libc::iovec {
            iov_base: piece.ptr_guard_mut().as_ptr().cast(),
            iov_len: piece.len(),
        }));
        let (fd, offset) = (file.as_fd().as_raw_fd(), offset.map_or(-1, |offset| offset as i64));
        // SAFETY: each piece is RAM that outlives `'a`, and to which there are no references.
        let done = unsafe { call(fd, pieces.as_ptr(), pieces.len() as i32, offset, 0) };
        usize::try_from(done).map_err(|_| io::Error::last_os_error())
    }
}
