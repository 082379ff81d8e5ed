//! Reading, writing and seeking.

use linux_raw_sys::general::*;

use super::{Call, Reply, Stop};
use crate::file::{DeviceFile, Fd, File, NodeFile, OpenFile};
use crate::memory::Buffers;
use crate::net::Socket;
use crate::task::Progress;
use crate::task::signal::{Info, Signal};
use crate::transfer::Source;
use crate::{Errno, Result};

/// The most that one `sendfile` moves.
const SEND_FILE_STEP: usize = 64 * 1024;

/// How a transfer behaves when its file is not ready.
#[derive(Clone, Copy)]
pub(super) enum Patience {
    None,
    Nanoseconds(u64),
    Endless,
}

impl Patience {
    pub fn of(open: &OpenFile, timeout: impl FnOnce(&Socket) -> Option<u64>) -> Self {
        match open.kind().and_then(timeout) {
            _ if open.flags() & O_NONBLOCK != 0 => Self::None,
            Some(ns) => Self::Nanoseconds(ns),
            None => Self::Endless,
        }
    }
}

impl Call<'_> {
    /// Waits for a file that has answered `EAGAIN`.
    pub(super) fn await_file(&self, open: &OpenFile, patience: Patience) -> Stop {
        let timeout = match patience {
            Patience::None => return Errno::EAGAIN.into(),
            Patience::Nanoseconds(ns) => Some(ns),
            Patience::Endless => None,
        };
        if self.set_timeout(|| Ok(timeout)).is_err() || self.is_late() {
            return Errno::EAGAIN.into();
        }
        open.file.subscribe(&self.thread.waker);
        if timeout.is_some() { self.block_once() } else { self.block() }
    }

    /// Runs `step` on what earlier attempts left of `buffers`. Bytes moved outrank an error.
    pub(super) fn transfer(
        &self,
        open: &OpenFile,
        mut buffers: Buffers,
        patience: Patience,
        step: impl FnOnce(&mut Buffers) -> Result<()>,
    ) -> Reply {
        buffers.skip(self.progress.get().done);
        let stop = match step(&mut buffers) {
            Ok(()) => return Ok(buffers.done()),
            Err(Errno::EAGAIN) => self.await_file(open, patience),
            Err(errno) => errno.into(),
        };
        match (stop, buffers.done()) {
            (stop @ Stop::Blocked, done) | (stop, done @ 0) => {
                self.progress.update(|progress| Progress { done, ..progress });
                Err(stop)
            }
            (_, done) => Ok(done),
        }
    }

    /// Raises `SIGPIPE` if `reply` is the error that goes with it.
    pub(super) fn signal_broken_pipe(&self, reply: Reply) -> Reply {
        if let Err(Stop::Failed(Errno::EPIPE)) = reply {
            self.thread.signal(Info::sent_by(Signal::PIPE, SI_USER as i32, self.process.pid));
        }
        reply
    }
}

pub(super) fn read(c: &Call, fd: Fd, to: Buffers) -> Reply {
    let open = c.file(fd)?;
    let patience = Patience::of(&open, |socket| socket.read_timeout.get());
    c.transfer(&open, to, patience, |to| open.read(to))
}

pub(super) fn write(c: &Call, fd: Fd, from: Buffers) -> Reply {
    let open = c.file(fd)?;
    let patience = Patience::of(&open, |socket| socket.write_timeout.get());
    c.signal_broken_pipe(c.transfer(&open, from, patience, |from| open.write(from)))
}

/// The file, if it has offsets and is open for the wanted direction.
fn seekable(open: &OpenFile, allowed: bool) -> Result<&NodeFile> {
    let file = open.kind().ok_or(Errno::ESPIPE)?;
    if allowed { Ok(file) } else { Err(Errno::EBADF) }
}

pub(super) fn unsigned(offset: i64) -> Result<usize> {
    offset.try_into().or(Err(Errno::EINVAL))
}

pub(super) fn read_at(c: &Call, fd: Fd, to: Buffers, offset: i64) -> Reply {
    let (open, offset) = (c.file(fd)?, unsigned(offset)?);
    let file = seekable(&open, open.is_readable())?;
    c.transfer(&open, to, Patience::None, |to| file.read_at(offset, to))
}

pub(super) fn write_at(c: &Call, fd: Fd, from: Buffers, offset: i64) -> Reply {
    let (open, offset) = (c.file(fd)?, unsigned(offset)?);
    let file = seekable(&open, open.is_writable())?;
    c.transfer(&open, from, Patience::None, |from| file.place.write(offset, from))
}

/// `preadv2` and `pwritev2`, for which an offset of -1 means the file's own.
pub(super) fn either(
    c: &Call,
    fd: Fd,
    buffers: Buffers,
    offset: i64,
    plain: fn(&Call, Fd, Buffers) -> Reply,
    placed: fn(&Call, Fd, Buffers, i64) -> Reply,
) -> Reply {
    if offset == -1 { plain(c, fd, buffers) } else { placed(c, fd, buffers, offset) }
}

pub(super) fn send_file(c: &Call, to: Fd, from: Fd, offset_at: usize, len: usize) -> Reply {
    let (to, from) = (c.file(to)?, c.file(from)?);
    let file = seekable(&from, from.is_readable()).or(Err(Errno::EINVAL))?;
    let given = c.space.read_optional(offset_at)?.map(unsigned).transpose()?;
    let start = given.unwrap_or(file.position.get());
    let len = len.min(SEND_FILE_STEP).min(file.metadata().size.saturating_sub(start));
    let mut bytes = alloc::vec![0; len];
    file.read_at(start, &mut &mut bytes[..])?;

    let mut rest = &bytes[..];
    let sent = match (to.write(&mut rest), len - rest.len()) {
        (Err(Errno::EAGAIN), 0) => {
            return Err(c.await_file(&to, Patience::of(&to, |socket| socket.write_timeout.get())));
        }
        (Err(errno), 0) => return c.signal_broken_pipe(Err(errno.into())),
        (_, sent) => sent,
    };
    match given {
        Some(_) => c.space.write(offset_at, &(start + sent))?,
        None => file.position.set(start + sent),
    }
    Ok(sent)
}

/// `copy_file_range`, whose offsets are pointers that may be null.
pub(super) fn copy_range(
    c: &Call,
    from: Fd,
    from_at: usize,
    to: Fd,
    to_at: usize,
    len: usize,
) -> Reply {
    let open = c.file(to)?;
    let file = seekable(&open, open.is_writable()).or(Err(Errno::EINVAL))?;
    let Some(offset) = c.space.read_optional(to_at)?.map(unsigned).transpose()? else {
        return send_file(c, to, from, from_at, len);
    };
    let position = file.position.replace(offset);
    let reply = send_file(c, to, from, from_at, len);
    c.space.write(to_at, &file.position.replace(position))?;
    reply
}

/// One side must be a file. Between two streams, callers fall back to reading and writing.
pub(super) fn splice(
    c: &Call,
    from: Fd,
    from_at: usize,
    to: Fd,
    to_at: usize,
    len: usize,
) -> Reply {
    let (source, target) = (c.file(from)?, c.file(to)?);
    if source.kind::<NodeFile>().is_some() {
        return send_file(c, to, from, from_at, len);
    }
    let file = seekable(&target, target.is_writable()).or(Err(Errno::EINVAL))?;
    let given = c.space.read_optional(to_at)?.map(unsigned).transpose()?;
    let mut buffer = alloc::vec![0; len.min(SEND_FILE_STEP)];
    let mut room = &mut buffer[..];
    source.read(&mut room).map_err(|errno| match errno {
        Errno::EAGAIN => c.await_file(&source, Patience::of(&source, |it| it.read_timeout.get())),
        _ => errno.into(),
    })?;
    let count = len.min(SEND_FILE_STEP) - room.len();
    match given {
        Some(offset) => {
            file.place.write(offset, &mut &buffer[..count])?;
            c.space.write(to_at, &(offset + count))?;
        }
        None => target.write(&mut &buffer[..count])?,
    }
    Ok(count)
}

pub(super) fn seek(c: &Call, fd: Fd, offset: i64, whence: u32) -> Result<usize> {
    let open = c.file(fd)?;
    if open.kind::<DeviceFile>().is_some() {
        return Ok(0);
    }
    let file = seekable(&open, open.flags() & O_PATH == 0)?;
    let size = file.metadata().size as i64;
    let position = match whence {
        SEEK_SET => Some(offset),
        SEEK_CUR => offset.checked_add(file.position.get() as i64),
        SEEK_END => offset.checked_add(size),
        SEEK_DATA | SEEK_HOLE if !(0..size).contains(&offset) => return Err(Errno::ENXIO),
        SEEK_DATA => Some(offset),
        SEEK_HOLE => Some(size),
        _ => None,
    };
    file.position.set(unsigned(position.ok_or(Errno::EINVAL)?)?);
    Ok(file.position.get())
}

/// Files live in memory, so there is nothing to write back or to read ahead.
pub(super) fn flush(c: &Call, fd: Fd) -> Result<()> {
    c.file(fd)?.kind::<NodeFile>().map(drop).ok_or(Errno::EINVAL)
}
