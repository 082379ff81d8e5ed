//! Waiting on several files: `poll`, `select` and `epoll`.

use alloc::vec::Vec;

use linux_raw_sys::general::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::descriptors::only;
use super::time::Span;
use super::{Call, Reply};
use crate::file::{Descriptors, Epoll, Fd};
use crate::{Errno, Result};

/// What makes a descriptor count in each of `select`'s sets.
const SELECTED: [u32; 3] = [POLLIN | POLLHUP | POLLERR, POLLOUT | POLLERR, POLLPRI];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Watch {
    fd: Fd,
    wanted: u16,
    found: u16,
}

impl Call<'_> {
    /// Starts a wait of `span`, under the signal mask at `mask` unless that is null.
    fn begin_wait(&self, span: Span, mask: usize) -> Result<()> {
        // An edge is known only once it has been looked for, and this call may never block.
        (!self.resumed).then(|| self.kernel.network.exchange.poll());
        self.set_timeout(|| span.read(self))?;
        self.borrow_mask(mask)
    }

    /// Blocks on `fds`, unless the wait is over.
    fn await_any(&self, found: usize, fds: impl Iterator<Item = Fd>) -> Reply {
        if found > 0 || self.is_late() {
            return Ok(found);
        }
        let files = fds.filter_map(|fd| self.file(fd).ok());
        files.for_each(|open| open.file.subscribe(&self.thread.waker));
        Err(self.block_once())
    }
}

pub(super) fn poll(c: &Call, address: usize, count: u32, span: Span, mask: usize) -> Reply {
    if count as usize > Descriptors::MAX {
        return Err(Errno::EINVAL.into());
    }
    c.begin_wait(span, mask)?;
    let mut watches: Vec<Watch> = c.space.read_array(address, count as usize)?;
    for watch in &mut watches {
        watch.found = match c.file(watch.fd) {
            _ if watch.fd < 0 => 0,
            Ok(open) => open.file.readiness() & (u32::from(watch.wanted) | POLLERR | POLLHUP),
            Err(_) => POLLNVAL,
        } as u16;
    }
    let found = watches.iter().filter(|watch| watch.found != 0).count();
    c.await_any(found, watches.iter().map(|watch| watch.fd))?;
    c.space.write(address, &watches[..])?;
    Ok(found)
}

/// `mask` is the address of a pointer to the mask, or null.
pub(super) fn select(c: &Call, count: i32, sets: [usize; 3], span: Span, mask: usize) -> Reply {
    let count = usize::try_from(count).or(Err(Errno::EINVAL))?.min(Descriptors::MAX);
    c.begin_wait(span, c.space.read_optional(mask)?.unwrap_or(0))?;
    let (mut watched, mut results, mut found) = (Vec::new(), Vec::new(), 0);
    for (address, bits) in sets.into_iter().zip(SELECTED).filter(|&(address, _)| address != 0) {
        let wanted: Vec<u64> = c.space.read_array(address, count.div_ceil(64))?;
        let mut ready = alloc::vec![0u64; wanted.len()];
        for fd in (0..count).filter(|fd| wanted[fd / 64] >> (fd % 64) & 1 != 0) {
            watched.push(fd as Fd);
            if c.file(fd as Fd)?.file.readiness() & bits != 0 {
                ready[fd / 64] |= 1 << (fd % 64);
                found += 1;
            }
        }
        results.push((address, ready));
    }
    c.await_any(found, watched.into_iter())?;
    results.iter().try_for_each(|(address, ready)| c.space.write(*address, &ready[..]))?;
    span.write_left(c)?;
    Ok(found)
}

pub(super) fn create_set(c: &Call, flags: u32) -> Result<Fd> {
    c.install(Epoll::default(), only(flags, O_CLOEXEC)? | O_RDWR)
}

pub(super) fn change_set(c: &Call, set: Fd, action: u32, fd: Fd, event: usize) -> Result<()> {
    let (set, open) = (c.file(set)?, c.file(fd)?);
    let set = set.kind::<Epoll>().ok_or(Errno::EINVAL)?;
    match action {
        EPOLL_CTL_ADD => set.add(fd, &open, c.space.read(event)?),
        EPOLL_CTL_MOD => set.modify(fd, &open, c.space.read(event)?),
        EPOLL_CTL_DEL => set.remove(fd, &open),
        _ => Err(Errno::EINVAL),
    }
}

pub(super) fn wait(c: &Call, set: Fd, out: usize, max: i32, span: Span, mask: usize) -> Reply {
    let open = c.file(set)?;
    let epoll = open.kind::<Epoll>().filter(|_| max > 0).ok_or(Errno::EINVAL)?;
    c.begin_wait(span, mask)?;
    let events = epoll.collect(max as usize);
    c.space.write(out, &events[..])?;
    c.await_any(events.len(), [set].into_iter())
}
