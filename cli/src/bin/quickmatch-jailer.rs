//! Runs a VMM in a jail, as Firecracker's jailer does.

fn main() -> std::process::ExitCode {
    quickmatch_jailer::main()
}
