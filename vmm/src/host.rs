//! The error of a system call, named by what the VMM was trying to do.

use std::io;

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
