//! Builds the kernel, which is a workspace of its own, for `lib.rs` to embed.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() {
    for input in [
        "../abi",
        "libos",
        "kernel/src",
        "kernel/build.rs",
        "kernel/link.ld",
        "kernel/Cargo.toml",
        "kernel/Cargo.lock",
    ] {
        println!("cargo::rerun-if-changed={input}");
    }
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("Cargo sets OUT_DIR"));
    let status = Command::new(env::var_os("CARGO").expect("Cargo sets CARGO"))
        .args(["build", "--examples", "--release", "--locked", "--target", TARGET])
        .args(["--manifest-path", "kernel/Cargo.toml", "--target-dir"])
        .arg(&out)
        // The host's flags must not reach it: the gate saves only the registers of plain x86-64.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-cpu=x86-64")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("Cargo can be run");
    assert!(status.success(), "the guest kernel did not build");
    let kernel = out.join(TARGET).join("release/examples/quickmatch-kernel");
    println!("cargo::rustc-env=QUICKMATCH_KERNEL={}", kernel.display());
}
