//! Links the programs that are jailed statically, so that they run in an empty root.
//!
//! The usual way, `-C target-feature=+crt-static`, can only be set for a whole build and by its
//! caller, and `cargo install` reads no configuration from the repository. So the C library's
//! shared objects are shadowed, for those programs, by linker scripts that name its archives.

use std::path::PathBuf;
use std::{env, fs, io};

/// What Rust's standard library asks the linker for, and what it is given.
const LIBRARIES: [(&str, &str); 7] = [
    ("c", "-l:libc.a -l:libgcc_eh.a -l:libgcc.a"),
    ("dl", "-l:libdl.a"),
    ("gcc_s", "-l:libgcc_eh.a -l:libgcc.a"),
    ("m", "-l:libm.a"),
    ("pthread", "-l:libpthread.a"),
    ("rt", "-l:librt.a"),
    ("util", "-l:libutil.a"),
];

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|it| it.contains("crt-static")) {
        return Ok(());
    }
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or(io::ErrorKind::NotFound)?);
    for (name, archives) in LIBRARIES {
        fs::write(folder.join(format!("lib{name}.so")), format!("GROUP({archives})\n"))?;
    }
    for argument in ["-static-pie", &format!("-L{}", folder.display())] {
        for program in ["quickmatch-vmm", "quickmatch-gateway", "quickmatch-byway"] {
            println!("cargo::rustc-link-arg-bin={program}={argument}");
        }
    }
    Ok(())
}
