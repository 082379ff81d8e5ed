//! The VMM: one microVM in one process.
//!
//! It owns a KVM VM and its devices, and boots, saves, restores and rewinds the guest in it. It is
//! told what to do over a control socket, and given everything as descriptors.
//!
//! It trusts the server's choice of guest, but no byte of that guest or of a saved state: each is
//! copied, checked and then used, and what breaks a rule stops the VM with a reason. It must not
//! know what the channel's bytes mean, nor which function or domain it serves.
//!
//! `control` turns a `sandbox` into a `machine`, which runs `kvm`'s vCPU against the `devices`. A
//! clone also has an `instance`, which rewinds it.

mod arguments;
mod boot;
mod control;
mod devices;
mod host;
mod instance;
mod kvm;
mod machine;
mod map;
mod memory;
mod sandbox;
mod state;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;

use crate::arguments::{Command, USAGE};
use crate::host::Attempt;

/// Firecracker's status for bad arguments.
const BAD_ARGUMENTS: u8 = 153;

/// Why the VMM ends before its guest asks it to.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("the server has closed the control socket")]
    HungUp,
    #[error("a request came out of turn: this VM {0}")]
    OutOfTurn(&'static str),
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
    let complain = |why: &dyn std::fmt::Display, status: u8| {
        // With nowhere to complain, the status still tells.
        let _ = writeln!(io::stderr(), "quickmatch-vmm: {why}");
        ExitCode::from(status)
    };
    let print = |text: &str| match writeln!(io::stdout(), "{text}") {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => complain(&error, 1),
    };
    match Command::parse(std::env::args_os().skip(1)) {
        Ok(Command::Serve(control)) => {
            let console = io::stderr().as_fd().try_clone_to_owned().to("open the console");
            let serve = |console| control::serve(&control, File::from(console));
            match console.map_err(Failure::from).and_then(serve) {
                Ok(()) => ExitCode::SUCCESS,
                Err(failure) => complain(&failure, 1),
            }
        }
        Ok(Command::Help) => print(USAGE),
        Ok(Command::Version) => print(concat!("quickmatch-vmm ", env!("CARGO_PKG_VERSION"))),
        Err(why) => complain(&format_args!("{why}\n\n{USAGE}"), BAD_ARGUMENTS),
    }
}
