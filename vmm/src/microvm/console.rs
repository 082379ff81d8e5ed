//! The host's end of the serial port. A vCPU never waits for it: output is gathered, and written
//! in batches by the VM's own thread.

use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::bus::Bell;
use crate::devices::{Bucket, Limiter, Limits, Uart};
use crate::host::{HostError, write_what_fits};

/// How much output may wait for its reader. What comes after that is lost.
const MAX_WAITING: usize = 256 << 10;

/// How long a batch is gathered, and how long a slow reader is then left alone.
const GATHER: Duration = Duration::from_millis(2);
const RETRY: Duration = Duration::from_millis(20);

pub struct Console {
    input: Option<OwnedFd>,
    output: OwnedFd,
    limit: Option<Bucket>,
    waiting: Arc<Mutex<Vec<u8>>>,
    due: Option<Instant>,
}

impl Console {
    /// Output beyond `limit`, which counts bytes, is lost.
    pub fn new(input: Option<OwnedFd>, output: OwnedFd, limit: Option<Bucket>) -> Self {
        Self { input, output, limit, waiting: Arc::default(), due: None }
    }

    /// The UART's end, which rings `bell` as a batch begins.
    pub(super) fn writer(&self, bell: Arc<Bell>) -> impl Write + Send + 'static {
        let limiter = Limiter::new(Some(Limits { bandwidth: self.limit, ops: None }));
        Writer { waiting: self.waiting.clone(), limiter, bell }
    }

    pub(super) fn input(&self) -> Option<PollFd<'_>> {
        self.input.as_ref().map(|input| PollFd::new(input, PollFlags::IN))
    }

    /// Passes on input that is ready, as far as the UART has room.
    pub(super) fn type_into(&mut self, uart: &Mutex<Uart>) -> Result<(), HostError> {
        let mut bytes = vec![0; uart.lock().room()];
        match self.input.as_ref().map(|input| rustix::io::read(input, &mut bytes)) {
            Some(Ok(len @ 1..)) => return uart.lock().feed(&bytes[..len]),
            Some(Err(Errno::AGAIN | Errno::INTR)) => {}
            _ => self.input = None,
        }
        Ok(())
    }

    pub(super) fn flush_due(&self) -> Option<Instant> {
        self.due
    }

    /// Writes what is due, or with `all` whatever there is, as far as the reader has room.
    pub(super) fn flush(&mut self, all: bool) {
        if self.waiting.lock().is_empty() {
            return;
        }
        let now = Instant::now();
        if *self.due.get_or_insert(now + GATHER) > now && !all {
            return;
        }
        let mut waiting = self.waiting.lock();
        let gone = write_what_fits(&self.output, &waiting).unwrap_or(waiting.len());
        waiting.drain(..gone);
        self.due = (!waiting.is_empty()).then(|| now + RETRY);
    }
}

struct Writer {
    waiting: Arc<Mutex<Vec<u8>>>,
    limiter: Limiter,
    bell: Arc<Bell>,
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut waiting = self.waiting.lock();
        if waiting.len() < MAX_WAITING && self.limiter.holds_until(Instant::now).is_none() {
            if waiting.is_empty() {
                self.bell.ring();
            }
            waiting.extend(bytes);
            self.limiter.spend(bytes.len());
        }
        Ok(bytes.len())
    }

    /// The UART flushes after every byte.
    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
