//! The network functions that come with Quickmatch.
//!
//! Each is an ordinary user of the SDK, and trusts nothing that a client sends. Each checks its
//! arguments, and then its rights, before it tells the gateway that it is ready.

mod cipher;
mod firewall;
mod flows;
#[cfg(feature = "fuzz")]
pub mod fuzz;
mod monitor;
#[cfg(any(test, feature = "fuzz"))]
mod samples;
mod scanner;

use std::env;
use std::ffi::OsString;
use std::process::ExitCode;

use quickmatch_byway::{Byway, Right, Verdict};

/// Why a function did not start, or ended early.
type Failure = Box<dyn std::error::Error>;

/// Runs the one that the first argument names.
pub fn main() -> ExitCode {
    match run(env::args_os().skip(1)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            // Each write to the log may be a record, and `eprintln!` writes piece by piece.
            let line = format!("quickmatch-byway: {failure}\n");
            eprint!("{line}");
            ExitCode::FAILURE
        }
    }
}

fn run(words: impl Iterator<Item = OsString>) -> Result<(), Failure> {
    let words: Result<Vec<_>, _> = words.map(OsString::into_string).collect();
    let words = words.map_err(|word| format!("{word:?} is not UTF-8"))?;
    match words.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["firewall", ref arguments @ ..] => firewall::run(arguments),
        ["scanner", ref arguments @ ..] => scanner::run(arguments),
        ["monitor", ref arguments @ ..] => monitor::run(arguments),
        ["cipher"] => cipher::run(),
        ["pass"] => Ok(Byway::open()?.run(|_, _| Ok(Verdict::Pass))?),
        [name @ ("cipher" | "pass"), ..] => Err(format!("{name} takes no arguments").into()),
        _ => Err("expected firewall, scanner, cipher, monitor or pass".into()),
    }
}

/// Opens the byway, for a function that cannot work without these rights.
fn open(needs: &[Right]) -> Result<Byway, Failure> {
    let byway = Byway::open()?;
    needs.iter().try_for_each(|&right| byway.rights().require(right))?;
    Ok(byway)
}

/// Property tests are seeded, so that a failure repeats.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[test]
fn bad_arguments_are_explained_before_the_byway_is_opened() {
    for (line, expected) in [
        ("", "expected firewall"),
        ("pass x", "takes no arguments"),
        ("firewall --reset", "at least one rule"),
        ("firewall allow=all permit=all", "permit=all: expected allow="),
        ("scanner --stop", "at least one pattern"),
        ("scanner --halt x", "no option --halt"),
        (r"scanner \xg0", "backslash"),
        ("monitor --snap 0", "from 1 to 1500"),
        ("monitor 96", "[--snap BYTES]"),
    ] {
        let failure = run(line.split_whitespace().map(OsString::from)).unwrap_err().to_string();
        assert!(failure.contains(expected), "{line}: {failure}");
    }
}
