//! The network functions that come with Quickmatch.

/// Runs one.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
