//! One microVM. The server starts it.

fn main() -> std::process::ExitCode {
    quickmatch_vmm::main()
}
