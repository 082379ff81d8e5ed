//! Errors, named by what was being tried.

use std::io;
use std::path::Path;

use rustix::io::Errno;

/// The kernel refused a call. Making one allocates nothing, so a child can before its `exec`.
#[derive(Clone, Copy, Debug)]
pub struct Refusal {
    action: &'static str,
    cause: Errno,
}

impl From<Refusal> for io::Error {
    fn from(Refusal { action, cause }: Refusal) -> Self {
        Self::new(cause.kind(), format!("cannot {action}: {cause}"))
    }
}

/// For system calls.
pub trait Attempt<T> {
    /// `action` completes the sentence "cannot ...".
    fn to(self, action: &'static str) -> Result<T, Refusal>;
}

impl<T> Attempt<T> for Result<T, Errno> {
    fn to(self, action: &'static str) -> Result<T, Refusal> {
        self.map_err(|cause| Refusal { action, cause })
    }
}

/// For work on files.
pub trait AttemptOn<T> {
    /// `verb` and `path` complete the sentence "cannot ...".
    fn on(self, verb: &str, path: impl AsRef<Path>) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> AttemptOn<T> for Result<T, E> {
    fn on(self, verb: &str, path: impl AsRef<Path>) -> io::Result<T> {
        self.map_err(Into::into).map_err(|cause: io::Error| {
            let path = path.as_ref().display();
            io::Error::new(cause.kind(), format!("cannot {verb} {path}: {cause}"))
        })
    }
}
