//! One account's gateway worker. The server starts it.

fn main() -> std::process::ExitCode {
    quickmatch_gateway::worker::main()
}
