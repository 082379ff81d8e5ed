//! The ways in which a function fails, in Lambda's words.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use quickmatch_abi::frame::{ExitCause, MAX_PAYLOAD};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::backend::{Ended, Log};
use crate::channel::MAX_STREAM;

const EXIT_ERROR: &str = "Runtime.ExitError";
const SIGKILL: u8 = 9;

/// What Lambda calls signals 1 to 31.
const SIGNALS: [&str; 31] = [
    "hangup",
    "interrupt",
    "quit",
    "illegal instruction",
    "trace/breakpoint trap",
    "aborted",
    "bus error",
    "floating point exception",
    "killed",
    "user defined signal 1",
    "segmentation fault",
    "user defined signal 2",
    "broken pipe",
    "alarm clock",
    "terminated",
    "stack fault",
    "child exited",
    "continued",
    "stopped (signal)",
    "stopped",
    "stopped (tty input)",
    "stopped (tty output)",
    "urgent I/O condition",
    "CPU time limit exceeded",
    "file size limit exceeded",
    "virtual timer expired",
    "profiling timer expired",
    "window changed",
    "I/O possible",
    "power failure",
    "bad system call",
];

/// A failure that the caller is told of with status 200 and `X-Amz-Function-Error`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Failure {
    /// The runtime posted this error. Between nodes it travels apart.
    Raised(#[serde(skip)] Bytes),
    /// The host's patience, which was this long, ran out.
    Timeout(Duration),
    /// The program ended.
    Exit(ExitCause),
    /// The result was too large to return.
    TooLarge,
    /// It was too large even to stream.
    Overflow,
}

impl Failure {
    /// What the caller is told of an instance's end. Lambda has no word for the death of a VM, so
    /// the cause of that goes in the logs.
    pub fn of(ended: &Ended, function: &str, log: &mut Log) -> Self {
        match ended {
            Ended::Exit { cause, .. } => Self::Exit(*cause),
            Ended::Overflow => Self::Overflow,
            Ended::Undelivered(_) | Ended::Lost(_) => {
                tracing::warn!("{function}: {}", ended.to_string().escape_debug());
                log.push_line(&format!("quickmatch: {ended}"));
                Self::Exit(ExitCause::Signal(SIGKILL))
            }
        }
    }

    /// The body of the reply.
    pub fn body(&self, request_id: &str) -> Bytes {
        let message = match self {
            Self::Raised(body) => return body.clone(),
            Self::Timeout(_) | Self::Exit(_) => format!("RequestId: {request_id} Error: {self}"),
            Self::TooLarge | Self::Overflow => self.to_string(),
        };
        json!({"errorType": self.error_type(), "errorMessage": message}).to_string().into()
    }

    /// The platform's name for the failure. A runtime names its own.
    pub fn error_type(&self) -> Option<&'static str> {
        match self {
            Self::Raised(_) => None,
            Self::Timeout(_) => Some("Sandbox.Timedout"),
            Self::Exit(ExitCause::OutOfMemory) => Some("Runtime.OutOfMemory"),
            Self::Exit(ExitCause::NotStarted(_)) => Some("Runtime.InvalidEntrypoint"),
            Self::Exit(ExitCause::NoKeys) => Some("Sandbox.Failure"),
            Self::Exit(ExitCause::Status(_) | ExitCause::Signal(_)) => Some(EXIT_ERROR),
            Self::TooLarge | Self::Overflow => Some("Function.ResponseSizeTooLarge"),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let limit = match self {
            Self::Raised(body) => return body.escape_ascii().fmt(f),
            Self::Timeout(limit) => {
                return write!(f, "Task timed out after {:.2} seconds", limit.as_secs_f64());
            }
            Self::Exit(cause) => return f.write_str(&describe(*cause)),
            Self::TooLarge => MAX_PAYLOAD,
            Self::Overflow => MAX_STREAM,
        };
        write!(f, "Response payload size exceeded maximum allowed payload size ({limit} bytes).")
    }
}

fn describe(cause: ExitCause) -> String {
    match cause {
        ExitCause::Status(0) => "Runtime exited without providing a reason".into(),
        ExitCause::Status(status) => format!("Runtime exited with error: exit status {status}"),
        ExitCause::OutOfMemory => describe(ExitCause::Signal(SIGKILL)),
        ExitCause::Signal(signal) => match SIGNALS.get(usize::from(signal).wrapping_sub(1)) {
            Some(name) => format!("Runtime exited with error: signal: {name}"),
            None => format!("Runtime exited with error: signal: signal {signal}"),
        },
        ExitCause::NoKeys => "The function has quickmatch:gates=strict, and this host does not enforce protection keys".into(),
        ExitCause::NotStarted(errno) => {
            let is = |known: Errno| known.raw_os_error() == i32::from(errno);
            let why = if is(Errno::NOENT) {
                "it, or the interpreter that it names, does not exist".into()
            } else if is(Errno::NOEXEC) {
                "exec format error: it must be an x86-64 Linux program".into()
            } else {
                std::io::Error::from_raw_os_error(errno.into()).to_string()
            };
            format!("Couldn't start the function's bootstrap: {why}")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_failure_has_lambdas_type_and_message() {
        use ExitCause::*;
        use Failure::{Exit, Timeout};
        for (failure, error_type, ending) in [
            (Timeout(Duration::from_secs(1)), "Sandbox.Timedout", "timed out after 1.00 seconds"),
            (Exit(Status(127)), EXIT_ERROR, "Runtime exited with error: exit status 127"),
            (Exit(Status(0)), EXIT_ERROR, "Runtime exited without providing a reason"),
            (Exit(Signal(11)), EXIT_ERROR, "error: signal: segmentation fault"),
            (Exit(Signal(0)), EXIT_ERROR, "signal 0"),
            (Exit(Signal(255)), EXIT_ERROR, "signal 255"),
            (Exit(OutOfMemory), "Runtime.OutOfMemory", "error: signal: killed"),
            (Exit(NotStarted(2)), "Runtime.InvalidEntrypoint", "does not exist"),
            (Exit(NotStarted(u16::MAX)), "Runtime.InvalidEntrypoint", "65535)"),
        ] {
            let body: serde_json::Value = serde_json::from_slice(&failure.body("id")).unwrap();
            let message = body["errorMessage"].as_str().unwrap();
            assert_eq!(body["errorType"], error_type);
            assert!(message.starts_with("RequestId: id Error: "), "{message}");
            assert!(message.ends_with(ending), "{message}");
        }
    }
}
