//! Reading and writing a program's memory.
//!
//! The kernel shares the program's page tables, so it copies first and asks only on a fault.

use alloc::vec::Vec;
use core::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Access, AddressSpace, PAGE_SIZE};
use crate::machine::{Fault, is_programs};
use crate::transfer::{Sink, Source};
use crate::{Errno, Result};

/// The most buffers in one call, and the most bytes that it moves. Both are Linux's.
const MAX_VECTORS: usize = 1024;
const MAX_TRANSFER: usize = 0x7fff_f000;

impl AddressSpace {
    pub fn read_bytes(&self, address: usize, bytes: &mut [u8]) -> Result<()> {
        let machine = self.physical.machine;
        self.copy(address, bytes.len(), Access::Read, |done| {
            machine.read_user(address + done, &mut bytes[done..])
        })
    }

    pub fn write_bytes(&self, address: usize, bytes: &[u8]) -> Result<()> {
        let machine = self.physical.machine;
        self.copy(address, bytes.len(), Access::Write, |done| {
            machine.write_user(address + done, &bytes[done..])
        })
    }

    fn copy(
        &self,
        address: usize,
        len: usize,
        access: Access,
        mut copy_from: impl FnMut(usize) -> Result<(), Fault>,
    ) -> Result<()> {
        if !is_programs(address, len) {
            return Err(Errno::EFAULT);
        }
        let mut done = 0;
        loop {
            self.enter();
            let Err(Fault(at)) = copy_from(done) else { return Ok(()) };
            self.fault(at, access).or(Err(Errno::EFAULT))?;
            // A string copy may fault with the stores of the page before still undone.
            done = (at - address).saturating_sub(PAGE_SIZE).max(done);
        }
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, address: usize) -> Result<T> {
        let mut value = T::new_zeroed();
        self.read_bytes(address, value.as_mut_bytes())?;
        Ok(value)
    }

    /// Reads through a pointer that may be null.
    pub fn read_optional<T: FromBytes + IntoBytes>(&self, address: usize) -> Result<Option<T>> {
        (address != 0).then(|| self.read(address)).transpose()
    }

    /// Reads `count` values. The caller bounds the count.
    pub fn read_array<T: FromBytes + IntoBytes>(&self, at: usize, count: usize) -> Result<Vec<T>> {
        let mut values: Vec<T> = (0..count).map(|_| T::new_zeroed()).collect();
        self.read_bytes(at, values.as_mut_bytes())?;
        Ok(values)
    }

    pub fn write<T: IntoBytes + Immutable + ?Sized>(&self, at: usize, value: &T) -> Result<()> {
        self.write_bytes(at, value.as_bytes())
    }

    /// Writes through a pointer that may be null.
    pub fn write_optional<T: IntoBytes + Immutable>(&self, at: usize, value: &T) -> Result<()> {
        if at == 0 { Ok(()) } else { self.write(at, value) }
    }

    /// Reads a string that, with its terminator, takes at most `limit` bytes.
    pub fn read_string(&self, address: usize, limit: usize) -> Result<Vec<u8>> {
        const STEP: usize = 256;
        let mut string = Vec::new();
        while string.len() < limit {
            let (start, at) = (string.len(), address + string.len());
            // Aligned steps never cross into a page that the string does not reach.
            string.resize((start + STEP - at % STEP).min(limit), 0);
            self.read_bytes(at, &mut string[start..])?;
            if let Some(end) = string[start..].iter().position(|&byte| byte == 0) {
                string.truncate(start + end);
                return Ok(string);
            }
        }
        Err(Errno::ENAMETOOLONG)
    }
}

/// The buffers that a program gave to a read or a write, and how far the call has got.
pub struct Buffers<'a> {
    space: &'a AddressSpace,
    /// The address and length of what is left of the present buffer.
    current: [usize; 2],
    rest: alloc::vec::IntoIter<[usize; 2]>,
    left: usize,
    done: usize,
}

impl<'a> Buffers<'a> {
    pub fn one(space: &'a AddressSpace, address: usize, len: usize) -> Self {
        let (rest, left) = (Default::default(), len.min(MAX_TRANSFER));
        Self { space, current: [address, len], rest, left, done: 0 }
    }

    /// From an array of `iovec`.
    pub fn many(space: &'a AddressSpace, vectors: usize, count: usize) -> Result<Self> {
        if count > MAX_VECTORS {
            return Err(Errno::EINVAL);
        }
        let vectors: Vec<[usize; 2]> = space.read_array(vectors, count)?;
        let len = vectors.iter().try_fold(0isize, |sum, &[_, len]| sum.checked_add_unsigned(len));
        let left = (len.ok_or(Errno::EINVAL)? as usize).min(MAX_TRANSFER);
        Ok(Self { space, current: [0, 0], rest: vectors.into_iter(), left, done: 0 })
    }

    /// The bytes moved so far.
    pub fn done(&self) -> usize {
        self.done
    }

    /// Where the next `len` bytes lie: each piece's address, and its range within those bytes.
    fn pieces(&self, len: usize) -> impl Iterator<Item = (usize, Range<usize>)> {
        let buffers = [&self.current].into_iter().chain(self.rest.as_slice());
        buffers.scan(0usize, move |offset, &[address, room]| {
            let start = core::mem::replace(offset, len.min(offset.saturating_add(room)));
            (start < len).then_some((address, start..*offset))
        })
    }
}

impl Sink for Buffers<'_> {
    fn room(&self) -> usize {
        self.left
    }

    fn put(&mut self, bytes: &[u8]) -> Result<()> {
        (self.pieces(bytes.len()))
            .try_for_each(|(address, part)| self.space.write_bytes(address, &bytes[part]))?;
        self.skip(bytes.len());
        Ok(())
    }
}

impl Source for Buffers<'_> {
    fn left(&self) -> usize {
        self.left
    }

    fn peek(&self, bytes: &mut [u8]) -> Result<()> {
        (self.pieces(bytes.len()))
            .try_for_each(|(address, part)| self.space.read_bytes(address, &mut bytes[part]))
    }

    fn skip(&mut self, len: usize) {
        // The program may have shrunk its `iovec` between two attempts at the call.
        let mut len = len.min(self.left);
        (self.left, self.done) = (self.left - len, self.done + len);
        while len > self.current[1] {
            len -= self.current[1];
            self.current = self.rest.next().expect("the buffers hold all that is left");
        }
        self.current = [self.current[0].wrapping_add(len), self.current[1] - len];
    }
}
