//! One AF_XDP socket: a queue of the interface's, and the memory that it shares with the kernel.

use std::io;
use std::marker::PhantomData;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::io::Errno;
use rustix::net::xdp::*;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, sockopt};

use super::orders::Setup;
use crate::link::MAX_FRAME;

/// The least that the kernel allows.
const FRAME: usize = 2048;

/// What it keeps of each for itself.
const HEADROOM: usize = 256;

/// How many frames there are for each direction, and so how long each ring is.
const FRAMES: u32 = 2048;

const MEMORY: usize = 2 * FRAMES as usize * FRAME;

/// Where it copies, the kernel sends this many for each call.
const SENT_AT_ONCE: u32 = 32;

const _: () = assert!(FRAMES.is_power_of_two() && HEADROOM + MAX_FRAME <= FRAME);

pub struct Xsk {
    socket: OwnedFd,
    memory: MmapRaw,
    fill: Ring<u64>,
    received: Ring<XdpDesc>,
    sending: Ring<XdpDesc>,
    sent: Ring<u64>,
    /// The frames that nothing is being sent from.
    free: Vec<u64>,
}

/// One side of a ring whose other is the kernel's.
struct Ring<T> {
    map: MmapRaw,
    offsets: XdpRingOffset,
    /// How many this side has produced, or has consumed.
    count: u32,
    items: PhantomData<T>,
}

/// A socket and its memory, for [`Xsk::bind`]. This half needs privilege.
pub fn prepare() -> io::Result<[OwnedFd; 2]> {
    let socket = net::socket_with(AddressFamily::XDP, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let memory = memfd_create("frames", MemfdFlags::CLOEXEC)?;
    ftruncate(&memory, MEMORY as u64)?;
    // The kernel pins the pages, and needs this mapping no longer.
    let map = MmapOptions::new().len(MEMORY).map_raw(&memory)?;
    let registration = XdpUmemReg {
        addr: map.as_ptr() as u64,
        len: MEMORY as u64,
        chunk_size: FRAME as u32,
        headroom: 0,
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    sockopt::set_xdp_umem_reg(&socket, registration)?;
    sockopt::set_xdp_umem_fill_ring_size(&socket, FRAMES)?;
    sockopt::set_xdp_umem_completion_ring_size(&socket, FRAMES)?;
    sockopt::set_xdp_rx_ring_size(&socket, FRAMES)?;
    sockopt::set_xdp_tx_ring_size(&socket, FRAMES)?;
    Ok([socket, memory])
}

impl Xsk {
    pub fn bind([socket, memory]: [OwnedFd; 2], setup: &Setup, queue: u32) -> io::Result<Self> {
        let offsets = sockopt::xdp_mmap_offsets(&socket)?;
        let frame = |index| u64::from(index) * FRAME as u64;
        let mut xsk = Self {
            memory: MmapOptions::new().len(MEMORY).map_raw(&memory)?,
            fill: Ring::map(&socket, XDP_UMEM_PGOFF_FILL_RING, offsets.fr)?,
            received: Ring::map(&socket, XDP_PGOFF_RX_RING, offsets.rx)?,
            sending: Ring::map(&socket, XDP_PGOFF_TX_RING, offsets.tx)?,
            sent: Ring::map(&socket, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr)?,
            free: (FRAMES..2 * FRAMES).map(frame).collect(),
            socket,
        };
        (0..FRAMES).for_each(|index| xsk.fill.push(frame(index)));
        xsk.fill.publish();
        // With no flag, the kernel chooses zero-copy whenever the driver has it.
        let mut flags = SocketAddrXdpFlags::XDP_USE_NEED_WAKEUP;
        flags.set(SocketAddrXdpFlags::XDP_COPY, setup.must_copy);
        net::bind(&xsk.socket, &SocketAddrXdp::new(flags, setup.index, queue))?;
        Ok(xsk)
    }

    /// Shows `take` at most `limit` frames, and says how many there were.
    pub fn receive(&mut self, limit: usize, mut take: impl FnMut(&[u8])) -> usize {
        let count = self.received.drain(limit, |XdpDesc { addr, len, .. }| {
            assert!(addr as usize + len as usize <= MEMORY);
            // SAFETY: that is mapped, and the kernel leaves it alone until it is in the fill ring.
            take(unsafe {
                std::slice::from_raw_parts(self.memory.as_ptr().add(addr as usize), len as usize)
            });
            self.fill.push(addr - addr % FRAME as u64);
        });
        self.fill.publish();
        if count > 0 && self.fill.needs_waking() {
            _ = net::recv(&self.socket, &mut [0; 0], RecvFlags::DONTWAIT);
        }
        count
    }

    /// Queues a frame made of `parts`. With no room it is dropped, as a card would drop it.
    pub fn send(&mut self, parts: [&[u8]; 2]) {
        if self.free.is_empty() {
            self.flush();
        }
        let ([head, rest], len) = (parts, parts[0].len() + parts[1].len());
        let Some(addr) = self.free.pop_if(|_| len <= FRAME) else { return };
        // SAFETY: a free frame lies in the mapping, and the kernel has finished with it.
        let frame = unsafe {
            std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().add(addr as usize), len)
        };
        frame[..head.len()].copy_from_slice(head);
        frame[head.len()..].copy_from_slice(rest);
        self.sending.push(XdpDesc { addr, len: len as u32, options: XdpDescOptions::empty() });
    }

    /// Has the kernel send what is queued.
    pub fn flush(&mut self) {
        self.sending.publish();
        for _ in 0..=FRAMES / SENT_AT_ONCE {
            let is_wanted = self.has_unsent() && self.sending.needs_waking();
            if !is_wanted || net::send(&self.socket, &[], SendFlags::DONTWAIT) != Err(Errno::AGAIN)
            {
                break;
            }
        }
        self.sent.drain(usize::MAX, |addr| self.free.push(addr));
    }

    pub fn has_unsent(&self) -> bool {
        self.sending.word(self.sending.offsets.consumer).load(Relaxed) != self.sending.count
    }
}

impl AsFd for Xsk {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl<T: Copy> Ring<T> {
    fn map(socket: &OwnedFd, at: u64, offsets: XdpRingOffset) -> io::Result<Self> {
        let len = offsets.desc as usize + FRAMES as usize * size_of::<T>();
        let map = MmapOptions::new().offset(at).len(len).populate().map_raw(socket)?;
        Ok(Self { map, offsets, count: 0, items: PhantomData })
    }

    /// There is always room, since no direction has more frames than a ring holds.
    fn push(&mut self, item: T) {
        // SAFETY: the place is mapped, and is not the kernel's until it is published.
        unsafe { self.place().write(item) };
        self.count = self.count.wrapping_add(1);
    }

    fn publish(&self) {
        self.word(self.offsets.producer).store(self.count, Release);
    }

    fn drain(&mut self, limit: usize, mut take: impl FnMut(T)) -> usize {
        let ready = self.word(self.offsets.producer).load(Acquire).wrapping_sub(self.count);
        let count = limit.min(ready as usize);
        for _ in 0..count {
            // SAFETY: the place is mapped, and the kernel has published it.
            take(unsafe { self.place().read() });
            self.count = self.count.wrapping_add(1);
        }
        self.word(self.offsets.consumer).store(self.count, Release);
        count
    }

    fn needs_waking(&self) -> bool {
        let flag = XdpRingFlags::XDP_RING_NEED_WAKEUP.bits();
        self.offsets.flags.is_none_or(|at| self.word(at).load(Relaxed) & flag != 0)
    }

    fn place(&self) -> *mut T {
        let first = self.map.as_mut_ptr().wrapping_add(self.offsets.desc as usize).cast::<T>();
        first.wrapping_add((self.count % FRAMES) as usize)
    }

    fn word(&self, at: u64) -> &AtomicU32 {
        // SAFETY: the kernel gave this as the offset of an aligned word before the items.
        unsafe { AtomicU32::from_ptr(self.map.as_mut_ptr().add(at as usize).cast()) }
    }
}
