//! The network functions that come with Quickmatch. The server starts them.

fn main() -> std::process::ExitCode {
    quickmatch_network_functions::main()
}
