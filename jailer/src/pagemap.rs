//! A child's page map, opened on its behalf.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::{Duration, Instant};

use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use crate::attempt::AttemptOn;

/// How long a child has to finish its `exec`. It needs microseconds of a CPU.
const PATIENCE: Duration = Duration::from_secs(30);

/// Opens the page map of a child that was started on another program than this one. It shows no
/// physical addresses, whoever comes to read it.
pub fn pagemap(child: u32) -> io::Result<File> {
    await_own_memory(child)?;
    // The kernel shows them if the opener had this capability, which is each thread's own.
    let held = capabilities(None)?;
    let effective = held.effective - CapabilitySet::SYS_ADMIN;
    let path = format!("/proc/{child}/pagemap");
    let open = || File::open(&path).on("open", &path);
    if effective == held.effective {
        return open();
    }
    // On a thread that then ends. One that has ever changed its credentials, even back again, is
    // refused by the descriptors that other threads have opened for RDMA.
    thread::scope(|scope| {
        let humbly = || {
            set_capabilities(None, CapabilitySets { effective, ..held })?;
            open()
        };
        thread::Builder::new().spawn_scoped(scope, humbly)?.join().or(Err(ErrorKind::Other))?
    })
}

/// A parent resumes a moment before its child lets go of the memory that it borrowed, and a page
/// map opened then is the parent's. The link to a process's program changes with its memory.
fn await_own_memory(child: u32) -> io::Result<()> {
    let program = |link: &str| fs::metadata(link).map(|it| (it.dev(), it.ino())).on("follow", link);
    let (ours, link) = (program("/proc/self/exe")?, format!("/proc/{child}/exe"));
    let began = Instant::now();
    while program(&link)? == ours {
        if began.elapsed() > PATIENCE {
            return Err(ErrorKind::TimedOut).on("wait for a change of", link);
        }
        thread::sleep(Duration::from_micros(10));
    }
    Ok(())
}
