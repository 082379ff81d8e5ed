//! An account's gateway worker, the packet path, or the start of a network function. The server starts it.

fn main() -> std::process::ExitCode {
    quickmatch_gateway::main()
}
