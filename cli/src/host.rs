//! What any command that runs VMs takes from its host.

use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use quickmatch_jailer::Pool;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Opens a pool of jails, and clears away any that a killed user of `data_dir` left.
pub fn jails(data_dir: &Path, spare: usize) -> io::Result<Pool> {
    Pool::open(Some(&data_dir.join("jails")), spare)
}

/// Every instance and every flow holds descriptors, and the usual soft limit is 1,024.
pub fn allow_many_files() -> Result<()> {
    let most = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

/// The VMM is installed beside this program.
pub fn vmm_path() -> Result<PathBuf> {
    let path = std::env::current_exe()?.with_file_name("quickmatch-vmm");
    ensure!(path.is_file(), "{} is missing; install it beside quickmatch", path.display());
    Ok(path)
}
