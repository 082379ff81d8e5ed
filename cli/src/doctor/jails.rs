//! Whether this user can jail a VMM here, found by doing so.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::path::Path;

use quickmatch_api_server::microvm::Size;
use quickmatch_jailer::{Pool, Program};

use super::Finding;

pub fn check(vmm: &Path) -> Finding {
    match rehearse(vmm) {
        Ok(gaps) if gaps.is_empty() => {
            Finding::ok("namespaces, a uid for each, and limits on memory, cpu and pids")
        }
        Ok(gaps) => Finding::warn(
            format!("cannot apply {}", gaps.join("; nor ")),
            "VMs are jailed without these. Run as root, in a cgroup that may be divided.",
        ),
        Err(error) => Finding::fail(error.to_string(), "No VM runs outside a jail."),
    }
}

/// Runs the VMM in a jail, and returns what that lacked.
fn rehearse(vmm: &Path) -> io::Result<Vec<String>> {
    let jails = Pool::open(None, 0)?;
    let (null, (mut output, writer)) = (File::open("/dev/null")?, io::pipe()?);
    let stdio = [null.as_fd(), writer.as_fd(), null.as_fd()];
    let jail = jails.take(Size::of_program(0).limits())?;
    let _inmate = jails.run(jail, &Program { path: vmm, arguments: &["--version"], stdio })?;
    drop(writer);
    output.read_exact(&mut [0]).map_err(|_| io::Error::other("the VMM does not run in a jail"))?;
    Ok(jails.gaps().to_vec())
}
