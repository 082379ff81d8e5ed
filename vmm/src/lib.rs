//! The VMM: one microVM in one process.
//!
//! It owns a KVM VM and its devices, and boots, saves, restores and rewinds the guest in it. It is
//! told what to do either through Firecracker's `api`, which names paths, or over a `control` socket
//! by a server, which gives it everything as descriptors.
//!
//! It trusts its owner's choice of guest, but no byte of that guest or of a saved state: each is
//! copied, checked and then used, and what breaks a rule stops the VM with a reason. It must not
//! know what a channel's bytes mean, nor which function or domain it serves.
//!
//! There are two machines, made of the same `kvm`, `memory`, `boot` and `devices`. A `function`'s
//! has one thread and is built for starts and rewinds. A `microvm` runs any kernel.

mod api;
mod arguments;
mod boot;
mod control;
mod devices;
#[cfg(any(test, feature = "fuzz"))]
mod driver;
mod function;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod host;
mod http;
mod kvm;
mod map;
mod memory;
mod microvm;
mod mmds;
mod process;
mod sandbox;
mod seccomp;
mod state;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::process::ExitCode;

use quickmatch_protocol::blob;

use crate::arguments::Command;
use crate::host::Attempt;
pub use crate::kvm::has_keys;
use crate::microvm::{MAX_CPUS, MAX_DEVICES, Snapshot};
use crate::state::Format;

/// Firecracker's exit statuses.
const FAILED: u8 = 1;
const BAD_CONFIGURATION: u8 = 152;
const BAD_ARGUMENTS: u8 = 153;

/// Why a VM cannot start, or ends before its guest asks it to.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("the server has closed the control socket")]
    HungUp,
    #[error("a request came out of turn: this VM {0}")]
    OutOfTurn(&'static str),
    #[error("a VM has 1 to {MAX_CPUS} vCPUs, and at most {MAX_DEVICES} virtio devices")]
    TooLarge,
    #[error(transparent)]
    Boot(#[from] boot::BootError),
    #[error(transparent)]
    Fault(#[from] devices::Fault),
    #[error(transparent)]
    Host(#[from] host::HostError),
    #[error(transparent)]
    Memory(#[from] memory::MemoryError),
    #[error(transparent)]
    State(#[from] state::StateError),
}

/// The whole of the `quickmatch-vmm` program. Call it first, while the process has one thread and
/// no descriptors but those it inherited.
pub fn main() -> ExitCode {
    process::use_one_heap();
    let command = match Command::parse(std::env::args_os().skip(1)) {
        Ok(command) => command,
        Err(why) => {
            return complain(format_args!("{why}\nFor the flags, give --help."), BAD_ARGUMENTS);
        }
    };
    let outcome = match command {
        Command::Api(options) => return api::run(*options),
        Command::Pooled(control, confinement) => {
            let console = io::stderr().as_fd().try_clone_to_owned().to("open the console");
            console
                .map_err(Failure::from)
                .and_then(|it| control::serve(control, it.into(), confinement))
        }
        Command::DescribeSnapshot(path) => describe(&path),
        Command::SnapshotVersion => print(format_args!("v{}.0.0", Snapshot::VERSION)),
        // Launchers look for the first line.
        Command::Version => {
            let ours = env!("CARGO_PKG_VERSION");
            print(format_args!(
                "Firecracker v{}\n\nis the API of quickmatch-vmm {ours}.",
                api::VERSION
            ))
        }
        Command::Help => print(arguments::usage()),
    };
    outcome.map_or_else(|failure| complain(failure, FAILED), |()| ExitCode::SUCCESS)
}

fn describe(path: &Path) -> Result<(), Failure> {
    let bytes = File::open(path).and_then(|file| blob::read(file, Snapshot::MAX_LEN));
    print(format_args!("v{}.0.0", Snapshot::open(&bytes.to("read the snapshot")?)?.0))
}

fn print(text: impl Display) -> Result<(), Failure> {
    Ok(writeln!(io::stdout(), "{text}").to("write to standard output")?)
}

fn complain(why: impl Display, status: u8) -> ExitCode {
    // With nowhere to complain, the status still tells.
    let _ = writeln!(io::stderr(), "quickmatch-vmm: {why}");
    ExitCode::from(status)
}
