//! The benchmarks.

fn main() -> std::process::ExitCode {
    quickmatch_benches::main()
}
