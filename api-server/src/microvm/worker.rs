//! The gateway's processes, in the jails that VMMs use. Their programs lie beside the VMM.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use quickmatch_gateway::{Process, packets, worker};
use quickmatch_jailer::{Inmate, Limits, Program};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use super::MicroVms;

/// It is charged for its sockets' buffers, and for each page of a connection that it touches first.
const LIMITS: Limits = Limits { memory_bytes: 16 << 30, cpu_percent: 200, threads: 32 };

/// What io_uring may pin for it.
const PINNED_BYTES: Option<u64> = Some(512 << 20);

/// A network function, and its quotas.
pub(crate) struct Cell {
    /// With none, it is built in.
    pub program: Option<PathBuf>,
    pub argv: Vec<String>,
    pub cpu_percent: u32,
    pub memory_mib: u32,
}

struct Worker(Inmate);

impl Process for Worker {
    fn pid(&self) -> u32 {
        self.0.pid()
    }

    fn defer(&self, is_deferred: bool) {
        // Its quota holds in any case.
        _ = self.0.jail().defer(is_deferred);
    }
}

/// Each of these blocks.
impl MicroVms {
    pub(crate) fn start_worker(
        &self,
        control: OwnedFd,
        uses_io_uring: bool,
    ) -> io::Result<Box<dyn Process>> {
        let worker = self.start_quietly(&[worker::PLAIN][..usize::from(!uses_io_uring)], control);
        let worker = worker
            .inspect_err(|error| tracing::error!("Could not start a gateway worker: {error}"))?;
        // Only root may raise it. With less, fewer buffers are registered.
        let limit = Rlimit { current: PINNED_BYTES, maximum: PINNED_BYTES };
        _ = prlimit(Pid::from_raw(worker.pid().cast_signed()), Resource::Memlock, limit);
        Ok(worker)
    }

    pub(crate) fn start_packet_path(&self, control: OwnedFd) -> io::Result<Box<dyn Process>> {
        self.start_quietly(&[packets::PATH], control)
    }

    /// Also gives the program that it is to become.
    pub(crate) fn start_network_function(
        &self,
        Cell { program, argv, cpu_percent, memory_mib }: &Cell,
        stdio: [OwnedFd; 3],
    ) -> io::Result<(Box<dyn Process>, OwnedFd)> {
        let builtin = || self.stock.vmm.with_file_name("quickmatch-byway");
        // The jail's user may not execute the file itself.
        let mut copy = File::from(memfd_create("function", MemfdFlags::CLOEXEC)?);
        io::copy(&mut File::open(program.clone().unwrap_or_else(builtin))?, &mut copy)?;
        let arguments =
            Vec::from_iter([packets::FUNCTION].into_iter().chain(argv.iter().map(String::as_str)));
        let limits = Limits {
            memory_bytes: u64::from(*memory_mib) << 20,
            cpu_percent: *cpu_percent,
            threads: 2,
        };
        Ok((
            self.start_gateway(&arguments, stdio.each_ref().map(AsFd::as_fd), limits)?,
            copy.into(),
        ))
    }

    fn start_quietly(&self, arguments: &[&str], control: OwnedFd) -> io::Result<Box<dyn Process>> {
        let null = File::options().write(true).open("/dev/null")?;
        self.start_gateway(arguments, [control.as_fd(), null.as_fd(), null.as_fd()], LIMITS)
    }

    fn start_gateway(
        &self,
        arguments: &[&str],
        stdio: [BorrowedFd; 3],
        limits: Limits,
    ) -> io::Result<Box<dyn Process>> {
        let (jails, path) =
            (&self.stock.jails, self.stock.vmm.with_file_name("quickmatch-gateway"));
        Ok(Box::new(Worker(
            jails.run(jails.take(limits)?, &Program { path: &path, arguments, stdio })?,
        )))
    }
}
