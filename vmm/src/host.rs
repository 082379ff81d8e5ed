//! System calls: their errors, named by what the VMM was trying to do, and a few small ones.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

/// The host refused something.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action}: {cause}")]
pub struct HostError {
    action: &'static str,
    cause: io::Error,
}

/// Names the action that a failed call was part of.
pub trait Attempt<T> {
    /// `action` completes the sentence "cannot ...".
    fn to(self, action: &'static str) -> Result<T, HostError>;
}

impl<T, E: Into<io::Error>> Attempt<T> for Result<T, E> {
    fn to(self, action: &'static str) -> Result<T, HostError> {
        self.map_err(|cause| HostError { action, cause: cause.into() })
    }
}

/// The size of a file or of a block device.
pub fn length(mut file: &File) -> io::Result<u64> {
    file.seek(SeekFrom::End(0))
}

/// Whether `fd` has one of `events`, or has failed, within `patience`. A signal ends the wait.
pub fn is_ready(fd: impl AsFd, events: PollFlags, patience: Option<Duration>) -> bool {
    !readiness(fd, events, patience).is_empty()
}

/// As [`is_ready`], but says which.
pub fn readiness(fd: impl AsFd, events: PollFlags, patience: Option<Duration>) -> PollFlags {
    let timeout = patience.and_then(|patience| Timespec::try_from(patience).ok());
    let mut fds = [PollFd::new(&fd, events)];
    rustix::event::poll(&mut fds, timeout.as_ref()).map_or(PollFlags::empty(), |_| fds[0].revents())
}

/// Writes as much as the reader has room for, and says how much that was. It is for inherited
/// descriptors, whose mode is not ours to change.
pub fn write_what_fits(fd: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    let mut done = 0;
    while done < bytes.len() && is_ready(&fd, PollFlags::OUT, Some(Duration::ZERO)) {
        // So much never blocks a pipe that has room.
        match rustix::io::write(&fd, &bytes[done..bytes.len().min(done + libc::PIPE_BUF)]) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Err(Errno::AGAIN | Errno::INTR) => break,
            written => done += written?,
        }
    }
    Ok(done)
}

/// Sleeps until one of `fds` is ready, `deadline` has passed, or a signal comes.
pub fn wait(fds: &mut [PollFd<'_>], deadline: Option<Instant>) -> Result<(), HostError> {
    let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
    match rustix::event::poll(fds, left.and_then(|left| left.try_into().ok()).as_ref()) {
        Err(Errno::INTR) => Ok(()),
        other => other.map(drop).to("wait for input"),
    }
}

/// Fills `bytes` from the host's generator.
pub fn random(mut bytes: &mut [u8]) -> Result<(), HostError> {
    while !bytes.is_empty() {
        let draw = || rustix::rand::getrandom(&mut *bytes, rustix::rand::GetRandomFlags::empty());
        let drawn = rustix::io::retry_on_intr(draw).to("draw random bytes")?;
        bytes = &mut bytes[drawn..];
    }
    Ok(())
}
