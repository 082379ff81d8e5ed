//! Bytes that a guest may change at any time, and to which there is therefore never a reference.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};

use quickmatch_abi::shm::connection::Words;
use quickmatch_ivshmem_device::Mapping;

/// Bytes that stay mapped for `'a`. It is laid out as an `iovec`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

/// Some spans, which are used up from the front.
#[derive(Default)]
pub struct Spans<'a> {
    all: Vec<Span<'a>>,
    first: usize,
}

/// A connection's memory, as its rings see it.
pub struct Shared(pub Rc<Mapping>);

impl<'a> Span<'a> {
    pub fn of(memory: &'a Mapping, offsets: Range<usize>) -> Self {
        assert!(offsets.start <= offsets.end && offsets.end <= memory.size());
        let start = memory.start().wrapping_add(offsets.start);
        Self { start, len: offsets.len(), memory: PhantomData }
    }

    pub fn start(self) -> *mut u8 {
        self.start
    }

    pub fn len(self) -> usize {
        self.len
    }
}

impl<'a> From<&'a mut [u8]> for Span<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self { start: bytes.as_mut_ptr(), len: bytes.len(), memory: PhantomData }
    }
}

impl<'a> Extend<Span<'a>> for Spans<'a> {
    fn extend<I: IntoIterator<Item = Span<'a>>>(&mut self, more: I) {
        self.all.extend(more.into_iter().filter(|it| it.len > 0));
    }
}

impl<'a> FromIterator<Span<'a>> for Spans<'a> {
    fn from_iter<I: IntoIterator<Item = Span<'a>>>(all: I) -> Self {
        let mut spans = Self::default();
        spans.extend(all);
        spans
    }
}

impl<'a> From<&'a mut [u8]> for Spans<'a> {
    fn from(bytes: &'a mut [u8]) -> Self {
        Self::from_iter([bytes.into()])
    }
}

impl Spans<'_> {
    /// The bytes that are left.
    pub fn len(&self) -> usize {
        self.all[self.first..].iter().map(|it| it.len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.first == self.all.len()
    }

    fn advance(&mut self, mut bytes: usize) {
        while bytes > 0 {
            let span = &mut self.all[self.first];
            let step = bytes.min(span.len);
            (span.start, span.len) = (span.start.wrapping_add(step), span.len - step);
            (self.first, bytes) = (self.first + usize::from(span.len == 0), bytes - step);
        }
    }

    /// Fills them from `source`, until either is used up. None may be of a shared region.
    pub fn copy_from(&mut self, source: &mut Spans) {
        self.copy_at_most(usize::MAX, source);
    }

    pub fn copy_at_most(&mut self, mut bytes: usize, source: &mut Spans) {
        while let (Some(to), Some(from)) = (self.all.get(self.first), source.all.get(source.first))
            && bytes > 0
        {
            let len = to.len.min(from.len).min(bytes);
            bytes -= len;
            // SAFETY: both are mapped, and neither has a reference. A guest that races with the
            // copy spoils only its own bytes, on which nothing here depends.
            unsafe { std::ptr::copy(from.start, to.start, len) };
            self.advance(len);
            source.advance(len);
        }
    }

    /// Sends what `socket` takes now.
    pub fn send(&mut self, socket: BorrowedFd, has_more: bool) -> io::Result<usize> {
        let flags = libc::MSG_NOSIGNAL | if has_more { libc::MSG_MORE } else { 0 };
        // SAFETY: the message names only mapped bytes.
        self.transfer(|message| unsafe { libc::sendmsg(socket.as_raw_fd(), message, flags) })
    }

    /// Takes what it has now. That is nothing only at its end.
    pub fn receive(&mut self, socket: BorrowedFd) -> io::Result<usize> {
        // SAFETY: likewise, and none of them has a reference.
        self.transfer(|message| unsafe { libc::recvmsg(socket.as_raw_fd(), message, 0) })
    }

    fn transfer(&mut self, call: impl FnOnce(&mut libc::msghdr) -> isize) -> io::Result<usize> {
        let left = &mut self.all[self.first..];
        // SAFETY: zeros are a message with nothing in it.
        let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (left.as_mut_ptr().cast(), left.len());
        let moved = usize::try_from(call(&mut message)).map_err(|_| io::Error::last_os_error())?;
        self.advance(moved);
        Ok(moved)
    }
}

impl Shared {
    fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is aligned, lives as long as this, and is only reached by atomics.
        unsafe { std::slice::from_raw_parts(self.0.start().cast(), self.0.size() / 8) }
    }
}

impl Words for Shared {
    fn load(&self, at: usize, order: Ordering) -> u64 {
        self.words().load(at, order)
    }

    fn store(&self, at: usize, value: u64, order: Ordering) {
        self.words().store(at, value, order);
    }

    fn take(&self, at: usize, order: Ordering) -> u64 {
        Words::take(&self.words(), at, order)
    }

    fn set(&self, at: usize, bits: u64, order: Ordering) {
        self.words().set(at, bits, order);
    }

    fn fence(&self) {
        self.words().fence();
    }
}
