//! What must be the same for a function's template to be used again.

use std::path::Path;
use std::{fs, io};

use sha2::{Digest, Sha256};

/// What `/proc/cpuinfo` says of the instructions and the state that a guest has found.
const CPU: [&str; 4] = ["vendor_id", "cpu family", "model", "flags"];

/// A hash of the guest's kernel, the program `vmm` and this host's kind of CPU.
pub fn fingerprint(kernel: &[u8], vmm: &Path) -> io::Result<String> {
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    let first = cpus.lines().take_while(|line| !line.is_empty());
    let cpu =
        first.filter(|line| line.split_once(':').is_some_and(|it| CPU.contains(&it.0.trim())));
    let vmm = fs::read(vmm)
        .map_err(|error| io::Error::other(format!("cannot read {}: {error}", vmm.display())))?;
    let parts = [kernel, &vmm].into_iter().chain(cpu.map(str::as_bytes));
    Ok(hex::encode(parts.fold(Sha256::new(), |hash, part| hash.chain_update(part)).finalize()))
}
