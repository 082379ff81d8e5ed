//! The VMM: one microVM in one process.

/// Runs `quickmatch-vmm --control-fd N`.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
