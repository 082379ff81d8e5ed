//! A gateway worker, in one of the jails that VMMs use.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use quickmatch_gateway::{Process, worker};
use quickmatch_jailer::{Inmate, Limits, Program};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::MicroVms;

/// It is charged for its sockets' buffers, and for each page of a connection that it touches first.
const LIMITS: Limits = Limits { memory_bytes: 16 << 30, cpus: 2, threads: 32 };

/// What io_uring may pin for it.
const PINNED_BYTES: Option<u64> = Some(512 << 20);

struct Worker(Inmate);

impl Process for Worker {
    fn pid(&self) -> u32 {
        self.0.pid()
    }
}

impl MicroVms {
    /// Its program lies beside the VMM. It blocks.
    pub(crate) fn start_worker(
        &self,
        control: OwnedFd,
        uses_io_uring: bool,
    ) -> io::Result<Box<dyn Process>> {
        let (jails, path) =
            (&self.stock.jails, self.stock.vmm.with_file_name("quickmatch-gateway"));
        let (null, arguments) = (File::options().write(true).open("/dev/null")?, [worker::PLAIN]);
        let stdio = [control.as_fd(), null.as_fd(), null.as_fd()];
        let program =
            Program { path: &path, arguments: &arguments[..usize::from(!uses_io_uring)], stdio };
        let inmate = jails.take(LIMITS).and_then(|jail| jails.run(jail, &program));
        let inmate = inmate
            .inspect_err(|error| tracing::error!("Could not start a gateway worker: {error}"))?;
        // Only root may raise it. With less, fewer buffers are registered.
        let limit = Rlimit { current: PINNED_BYTES, maximum: PINNED_BYTES };
        _ = prlimit(Pid::from_raw(inmate.pid().cast_signed()), Resource::Memlock, limit);
        Ok(Box::new(Worker(inmate)))
    }
}
