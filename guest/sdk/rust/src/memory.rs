//! Buffers and regions. Each is the one handle to its memory, and sending it consumes that.

use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;
use std::{io, mem, ptr, slice};

use crate::gate::{Call, call, number};
use crate::{Connection, Unsent};

/// What a connection carries.
#[derive(Debug)]
pub enum Message<'a> {
    /// Up to 64 KiB. What the peer wrote to its socket comes in these too.
    Buffer(Buffer<'a>),
    /// Memory that the sender can no longer reach.
    Region(Region),
    /// Memory that nobody can write.
    Shared(SharedRegion),
}

/// Some of a connection's memory. Dropping it puts it back.
///
/// The peer maps that memory too. It cannot change where a buffer lies or how long it is, but one
/// that has been taken over can change its bytes, as another process can those of a mapped file. So
/// from such a peer take [`to_vec`](slice::to_vec) before checking anything, even that it is UTF-8,
/// or have it send a [`Region`], which the host guards.
#[derive(Debug)]
pub struct Buffer<'a>(Span, &'a Connection);

/// Memory that only this instance can reach. Dropping it destroys it.
#[derive(Debug)]
pub struct Region(Span);

/// A region that can only be read. Its memory is freed once all who have it have dropped it.
#[derive(Debug)]
pub struct SharedRegion(Region);

/// Bytes that the kernel has lent to their holder.
#[derive(Clone, Copy, Debug)]
struct Span {
    address: usize,
    len: usize,
}

impl Connection {
    /// Room for 1 byte to 64 KiB, which may hold an earlier message. It waits if the peer has it all.
    #[inline]
    pub fn buffer(&self, len: usize) -> io::Result<Buffer<'_>> {
        // SAFETY: the call is given no address.
        let address = unsafe { call(Call::Get, [number(self.as_fd()), len]) }?;
        Ok(Buffer(Span { address, len }, self))
    }

    /// Sends a buffer, which must be one of this connection's.
    #[inline]
    pub fn send<'a>(&self, buffer: Buffer<'a>) -> Result<(), Unsent<Buffer<'a>>> {
        self.give(Call::Send, buffer.0, buffer)
    }

    /// Gives a region away.
    pub fn send_region(&self, region: Region) -> Result<(), Unsent<Region>> {
        self.give(Call::SendRegion, region.0, region)
    }

    /// Lets the peer read a region too.
    pub fn share(&self, SharedRegion(Region(span)): &SharedRegion) -> io::Result<()> {
        // SAFETY: the region stays where it is, and is never written again.
        unsafe { call(Call::SendRegion, [number(self.as_fd()), span.address, span.len, 1]) }
            .map(drop)
    }

    /// The next message, or `None` once the peer has finished.
    #[inline]
    pub fn receive(&self) -> io::Result<Option<Message<'_>>> {
        let mut out = [0; 2];
        // SAFETY: it writes two words.
        let kind = unsafe {
            call(Call::Receive, [number(self.as_fd()), out.as_mut_ptr().expose_provenance()])
        }?;
        let span = Span { address: out[0], len: out[1] };
        Ok(match kind {
            0 => None,
            1 => Some(Message::Buffer(Buffer(span, self))),
            2 => Some(Message::Region(Region(span))),
            _ => Some(Message::Shared(SharedRegion(Region(span)))),
        })
    }

    #[inline]
    fn give<T>(&self, how: Call, span: Span, owner: T) -> Result<(), Unsent<T>> {
        // SAFETY: the memory goes only if the call succeeds, and then so does its one handle.
        match unsafe { call(how, [number(self.as_fd()), span.address, span.len]) } {
            Ok(_) => {
                mem::forget(owner);
                Ok(())
            }
            Err(error) => Err(Unsent(error, owner)),
        }
    }
}

impl Region {
    /// From 1 byte to 2 GiB of zeros.
    pub fn new(len: usize) -> io::Result<Self> {
        // SAFETY: the call is given no address.
        unsafe { call(Call::Allocate, [len]) }.map(|address| Self(Span { address, len }))
    }
}

impl From<Region> for SharedRegion {
    fn from(region: Region) -> Self {
        Self(region)
    }
}

macro_rules! bytes {
    ($kind:ty) => {
        impl $kind {
            /// Shortens it. Only what is left is sent.
            pub fn truncate(&mut self, len: usize) {
                self.0.len = self.0.len.min(len);
            }
        }

        impl Deref for $kind {
            type Target = [u8];

            fn deref(&self) -> &[u8] {
                // SAFETY: the span is lent until its handle is consumed. The host keeps all others
                // from a region, and a peer's kernel and SDK keep it from a buffer.
                unsafe {
                    slice::from_raw_parts(ptr::with_exposed_provenance(self.0.address), self.0.len)
                }
            }
        }

        impl DerefMut for $kind {
            fn deref_mut(&mut self) -> &mut [u8] {
                // SAFETY: as above, and there is no other handle.
                unsafe {
                    slice::from_raw_parts_mut(
                        ptr::with_exposed_provenance_mut(self.0.address),
                        self.0.len,
                    )
                }
            }
        }
    };
}

bytes!(Buffer<'_>);
bytes!(Region);

impl Deref for SharedRegion {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Buffer<'_> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: its one handle is going.
        _ = unsafe { call(Call::Put, [number(self.1.as_fd()), self.0.address]) };
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: its one handle is going.
        _ = unsafe { call(Call::Destroy, [self.0.address]) };
    }
}
