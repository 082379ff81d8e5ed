//! A line for each system call, in the form that `strace` prints.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use linux_raw_sys::general::AT_FDCWD;

use super::{Call, Reply, Stop, name, table};
use crate::Errno;
use crate::fs::PATH_MAX;
use crate::task::Scheduler;

/// Values from here on are shown in hexadecimal, as most are addresses.
const LARGE: usize = 1 << 20;

fn number(value: usize) -> String {
    match (value, value as i32) {
        (..LARGE, _) => format!("{value}"),
        (_, small @ -4096..0) if value >> 32 == 0 || value >> 32 == u32::MAX as usize => {
            format!("{small}")
        }
        _ => format!("{value:#x}"),
    }
}

/// The call and its arguments, which must be read before it runs.
pub(super) fn call(c: &Call, sysno: usize, registers: [usize; 6]) -> String {
    let argument = |(parameter, value): (&str, usize)| {
        let is_path = parameter.ends_with("path") || parameter == "target";
        match is_path.then(|| c.space.read_string(value, PATH_MAX)) {
            Some(Ok(path)) => format!("\"{}\"", path.escape_ascii()),
            _ if parameter == "at" && value as i32 == AT_FDCWD => "AT_FDCWD".into(),
            _ => number(value),
        }
    };
    let arguments: Vec<_> =
        table::parameters(sysno).split_whitespace().zip(registers).map(argument).collect();
    let call = format!("{}({})", name(sysno), arguments.join(", "));
    match c.thread.tid {
        Scheduler::FIRST_TID => call,
        tid => format!("[pid {tid}] {call}"),
    }
}

pub(super) fn finish(c: &Call, call: &str, reply: &Reply) {
    let failure = |errno: Errno| {
        let (name, meaning) = errno.name_and_description().unwrap_or_default();
        format!("= -1 {name} ({meaning})")
    };
    let result = match reply {
        Ok(value) => format!("= {}", number(*value)),
        Err(Stop::Failed(errno)) => failure(*errno),
        Err(Stop::Unsupported) => failure(Errno::ENOSYS),
        Err(Stop::Interrupted) => "= ? ERESTARTSYS".into(),
        Err(Stop::Blocked) if c.resumed => return,
        Err(Stop::Blocked) => "<unfinished ...>".into(),
    };
    c.kernel.host.log(format_args!("{call} {result}"));
}
