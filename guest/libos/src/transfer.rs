//! The two ends of a read or a write, whether they lie in a program or in the kernel.

use alloc::vec::Vec;

use crate::Result;

/// Where bytes that are read go.
pub trait Sink {
    fn room(&self) -> usize;
    /// Takes all of `bytes`, which must fit in the room.
    fn put(&mut self, bytes: &[u8]) -> Result<()>;
}

/// Where bytes that are written come from.
pub trait Source {
    fn left(&self) -> usize;
    /// Fills `bytes`, which must be no more than is left, without consuming them.
    fn peek(&self, bytes: &mut [u8]) -> Result<()>;
    /// Consumes `len` bytes, which must be no more than is left.
    fn skip(&mut self, len: usize);

    fn take(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.peek(bytes).map(|()| self.skip(bytes.len()))
    }
}

impl Sink for Vec<u8> {
    fn room(&self) -> usize {
        usize::MAX - self.len()
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        self.extend_from_slice(bytes);
        Ok(())
    }
}

impl Sink for &mut [u8] {
    fn room(&self) -> usize {
        self.len()
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        let (head, rest) = core::mem::take(self).split_at_mut(bytes.len());
        head.copy_from_slice(bytes);
        *self = rest;
        Ok(())
    }
}

impl Source for &[u8] {
    fn left(&self) -> usize {
        self.len()
    }

    fn peek(&self, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self[..bytes.len()]);
        Ok(())
    }

    fn skip(&mut self, len: usize) {
        *self = &self[len..];
    }
}
