//! Making, duplicating and controlling descriptors.

use alloc::rc::Rc;

use linux_raw_sys::general::*;
use linux_raw_sys::ioctl::{FIOCLEX, FIONBIO, FIONCLEX, FIONREAD, SIOCGIFNAME, SIOCGIFTXQLEN};

use super::{Call, Stop, locks, sockets};
use crate::file::{self, EventCounter, Fd, File, OpenFile};
use crate::{Errno, Result};

const CLOSE_RANGE_CLOEXEC: u32 = 1 << 2;
const EFD_SEMAPHORE: u32 = 1;

/// `flags`, if it has only bits of `allowed`.
pub(super) fn only(flags: u32, allowed: u32) -> Result<u32> {
    if flags & !allowed == 0 { Ok(flags) } else { Err(Errno::EINVAL) }
}

impl Call<'_> {
    /// Gives a new file a descriptor. `flags` are those of `open`.
    pub(super) fn install(&self, file: impl File, flags: u32) -> Result<Fd> {
        self.process.files.add(OpenFile::new(file, flags), flags & O_CLOEXEC != 0)
    }

    /// Gives descriptors to both files or to neither, and writes them to `out`.
    pub(super) fn install_pair(
        &self,
        pair: [Rc<OpenFile>; 2],
        flags: u32,
        out: usize,
    ) -> Result<()> {
        let files = &self.process.files;
        let first = files.lowest_free(0)?;
        let fds = [first, files.lowest_free(first as usize + 1)?];
        self.space.write(out, &fds)?;
        let mut both = fds.into_iter().zip(pair);
        both.try_for_each(|(fd, open)| files.set(fd, open, flags & O_CLOEXEC != 0).map(drop))
    }
}

pub(super) fn close(c: &Call, fd: Fd) -> Result<()> {
    c.process.files.close(fd).map(|open| c.kernel.locks.release_records(c.process.pid, &open))
}

pub(super) fn close_range(c: &Call, first: u32, last: u32, flags: u32) -> Result<()> {
    let files = &c.process.files;
    let at_exec = only(flags, CLOSE_RANGE_CLOEXEC)? != 0;
    if first > last {
        return Err(Errno::EINVAL);
    }
    let mut open = files.within(first as usize..=last as usize).into_iter();
    open.try_for_each(|fd| if at_exec { files.set_close_on_exec(fd, true) } else { close(c, fd) })
}

pub(super) fn duplicate(c: &Call, fd: Fd, floor: usize, close_on_exec: bool) -> Result<Fd> {
    let (open, files) = (c.file(fd)?, &c.process.files);
    if floor > 0 && floor >= files.limit.get() {
        return Err(Errno::EINVAL);
    }
    files.set(files.lowest_free(floor)?, open, close_on_exec)
}

/// `dup3` if there are flags, and `dup2` if not.
pub(super) fn duplicate_to(c: &Call, fd: Fd, to: Fd, flags: Option<u32>) -> Result<Fd> {
    let open = c.file(fd)?;
    match flags {
        None if fd == to => Ok(to),
        Some(_) if fd == to => Err(Errno::EINVAL),
        _ => c.process.files.set(to, open, only(flags.unwrap_or(0), O_CLOEXEC)? != 0),
    }
}

pub(super) fn control(c: &Call, fd: Fd, command: u32, argument: usize) -> Result<i32, Stop> {
    let (open, files, number) = (c.file(fd)?, &c.process.files, argument as u32);
    match command {
        F_DUPFD => return Ok(duplicate(c, fd, number as usize, false)?),
        F_DUPFD_CLOEXEC => return Ok(duplicate(c, fd, number as usize, true)?),
        F_GETFD => return Ok(files.closes_on_exec(fd)?.into()),
        F_GETFL => return Ok((open.flags() | O_LARGEFILE) as i32),
        F_GETPIPE_SZ => return Ok(open.file.pipe_size(None)? as i32),
        F_SETPIPE_SZ => return Ok(open.file.pipe_size(Some(number))? as i32),
        F_SETFD => files.set_close_on_exec(fd, number & FD_CLOEXEC != 0)?,
        F_SETFL => open.set_flags(number),
        F_GETLK | F_SETLK | F_SETLKW | F_OFD_GETLK | F_OFD_SETLK | F_OFD_SETLKW => {
            locks::record(c, &open, command, argument)?;
        }
        _ => return Err(Errno::EINVAL.into()),
    }
    Ok(0)
}

pub(super) fn device_control(c: &Call, fd: Fd, request: u32, argument: usize) -> Result<()> {
    let open = c.file(fd)?;
    match request {
        FIOCLEX | FIONCLEX => c.process.files.set_close_on_exec(fd, request == FIOCLEX),
        FIONREAD => {
            c.space.write(argument, &i32::try_from(open.file.unread()?).unwrap_or(i32::MAX))
        }
        FIONBIO => {
            let on = if c.space.read::<i32>(argument)? != 0 { O_NONBLOCK } else { 0 };
            open.set_flags(open.flags() & !O_NONBLOCK | on);
            Ok(())
        }
        SIOCGIFNAME..=SIOCGIFTXQLEN if sockets::socket(&open).is_ok() => {
            sockets::interfaces(c, request, argument)
        }
        _ => Err(Errno::ENOTTY),
    }
}

pub(super) fn pipe(c: &Call, out: usize, flags: u32) -> Result<()> {
    only(flags, O_CLOEXEC | O_NONBLOCK)?;
    let (reader, writer) = file::pipe();
    let ends = [OpenFile::new(reader, flags | O_RDONLY), OpenFile::new(writer, flags | O_WRONLY)];
    c.install_pair(ends, flags, out)
}

pub(super) fn event_counter(c: &Call, count: u32, flags: u32) -> Result<Fd> {
    only(flags, O_CLOEXEC | O_NONBLOCK | EFD_SEMAPHORE)?;
    let counter = EventCounter::new(count, flags & EFD_SEMAPHORE != 0);
    c.install(counter, flags & !EFD_SEMAPHORE | O_RDWR)
}
