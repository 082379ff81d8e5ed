//! How a program's end is reported: as a shell would.

use std::io;

use quickmatch_abi::frame::ExitCause;
use signal_hook::consts::{SIGKILL, SIGPIPE};
use signal_hook::low_level::signal_name;

const CANNOT_EXECUTE: u8 = 126;
const NOT_FOUND: u8 = 127;
const SIGNALLED: u8 = 128;

#[derive(Debug, PartialEq)]
pub struct Outcome {
    pub status: u8,
    /// What the program could not say for itself.
    pub complaint: Option<String>,
}

impl Outcome {
    pub fn of(cause: ExitCause, program: &str, memory_mib: u32) -> Self {
        let (status, complaint) = match cause {
            ExitCause::Status(status) => (status, None),
            ExitCause::Signal(signal) if i32::from(signal) == SIGPIPE => (SIGNALLED | signal, None),
            ExitCause::Signal(signal) => {
                let name = signal_name(signal.into());
                let name = name.map_or_else(|| format!("signal {signal}"), String::from);
                (SIGNALLED | signal, Some(format!("{program} was killed by {name}")))
            }
            ExitCause::OutOfMemory => {
                let advice = format!("{program} needed more than {memory_mib} MiB; raise --memory");
                (SIGNALLED | SIGKILL as u8, Some(advice))
            }
            ExitCause::NoKeys => {
                (CANNOT_EXECUTE, Some("the host does not enforce protection keys".into()))
            }
            ExitCause::NotStarted(errno) => {
                let error = io::Error::from_raw_os_error(errno.into());
                let missing = error.kind() == io::ErrorKind::NotFound;
                let status = if missing { NOT_FOUND } else { CANNOT_EXECUTE };
                (status, Some(format!("cannot run {program} in the guest: {error}")))
            }
        };
        Self { status, complaint }
    }
}
