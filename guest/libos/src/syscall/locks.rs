//! `flock`, and the locking commands of `fcntl`.

use alloc::rc::Rc;

use linux_raw_sys::general::*;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Call, Stop};
use crate::file::{Fd, Lock, NodeFile, OpenFile, Owner};
use crate::{Errno, Result};

/// A `struct flock`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Record {
    kind: u16,
    whence: u16,
    _padding: u32,
    start: i64,
    len: i64,
    pid: i64,
}

impl Record {
    fn range(&self, open: &OpenFile) -> Option<core::ops::Range<u64>> {
        let origin = match self.whence.into() {
            SEEK_SET => 0,
            SEEK_CUR => open.kind::<NodeFile>().map_or(0, |file| file.position.get()),
            SEEK_END => open.file.metadata().size,
            _ => return None,
        };
        let start = self.start.checked_add(origin as i64)?;
        let end = start.checked_add(self.len)?;
        let (start, end) = (u64::try_from(start.min(end)).ok()?, start.max(end) as u64);
        Some(start..if self.len == 0 { u64::MAX } else { end })
    }
}

fn acquire(c: &Call, lock: Lock, waits: bool) -> Result<(), Stop> {
    match c.kernel.locks.acquire(lock, &c.thread.waker) {
        Err(Errno::EAGAIN) if waits => Err(c.block()),
        result => Ok(result?),
    }
}

pub(super) fn whole_file(c: &Call, fd: Fd, action: u32) -> Result<(), Stop> {
    let (open, kind) = (c.file(fd)?, action & !LOCK_NB);
    let owner = Owner::WholeFile(Rc::downgrade(&open));
    let lock = Lock::new(&open, owner, 0..u64::MAX, kind == LOCK_EX);
    match kind {
        LOCK_SH | LOCK_EX => acquire(c, lock, action & LOCK_NB == 0),
        LOCK_UN => Ok(c.kernel.locks.release(&lock)?),
        _ => Err(Errno::EINVAL.into()),
    }
}

pub(super) fn record(
    c: &Call,
    open: &Rc<OpenFile>,
    command: u32,
    address: usize,
) -> Result<(), Stop> {
    let record: Record = c.space.read(address)?;
    let owner = match command {
        F_GETLK | F_SETLK | F_SETLKW => Owner::Process(c.process.pid),
        _ => Owner::File(Rc::downgrade(open)),
    };
    let kind = u32::from(record.kind);
    let lock = Lock::new(open, owner, record.range(open).ok_or(Errno::EINVAL)?, kind == F_WRLCK);
    match (command, kind) {
        (F_GETLK | F_OFD_GETLK, F_RDLCK | F_WRLCK) => {
            let answer = match c.kernel.locks.conflict(&lock) {
                None => Record { kind: F_UNLCK as u16, ..record },
                Some(Lock { owner, range, exclusive, .. }) => Record {
                    kind: if exclusive { F_WRLCK } else { F_RDLCK } as u16,
                    whence: SEEK_SET as u16,
                    start: range.start as i64,
                    len: if range.end == u64::MAX { 0 } else { range.end - range.start } as i64,
                    pid: if let Owner::Process(pid) = owner { pid.into() } else { -1 },
                    ..record
                },
            };
            Ok(c.space.write(address, &answer)?)
        }
        (F_GETLK | F_OFD_GETLK, _) => Err(Errno::EINVAL.into()),
        (_, F_RDLCK) if !open.is_readable() => Err(Errno::EBADF.into()),
        (_, F_WRLCK) if !open.is_writable() => Err(Errno::EBADF.into()),
        (_, F_RDLCK | F_WRLCK) => acquire(c, lock, matches!(command, F_SETLKW | F_OFD_SETLKW)),
        (_, F_UNLCK) => Ok(c.kernel.locks.release(&lock)?),
        _ => Err(Errno::EINVAL.into()),
    }
}
