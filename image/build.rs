//! Compiles the one library of ours that images hold, so that a host needs no compiler to build them.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "openssl/kernel_rand.rs";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    let variable = |name| env::var_os(name).expect("cargo sets it");
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([SOURCE, "--edition=2024", "--crate-type=cdylib", "-Dwarnings"]);
    rustc.args(["-O", "-Cpanic=abort", "-Cstrip=symbols", "-o"]);
    rustc.arg(Path::new(&variable("OUT_DIR")).join("kernel_rand.so"));
    assert!(rustc.status().expect("rustc runs").success(), "{SOURCE} does not compile");
}
