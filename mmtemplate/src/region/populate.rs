//! Faulting a working set in ahead of the guest.

use std::io;

use rustix::mm::Advice;
use serde::{Deserialize, Serialize};

use super::mapping::Mapping;
use crate::WorkingSet;

/// What to do with a working set before the guest touches it. Each trades memory for time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Prepopulate {
    /// Copy the pages written, and leave the rest to fault.
    Written,
    /// Copy the pages written, and map the pages read from the pool.
    Shared,
    /// Copy every page. Under shadow paging KVM maps the neighbours of a faulting page only where
    /// the host's page is writable, so there a copy is faster even for a page that is only read.
    Private,
}

/// What the server asks a VMM to prepopulate, and how.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Prefault {
    /// The working set of each region, in order.
    pub regions: Vec<WorkingSet>,
    /// What to do with them.
    pub policy: Prepopulate,
    /// Whether a second thread does it while the vCPU starts.
    pub concurrent: bool,
}

pub(super) fn run(memory: &Mapping, hot: &WorkingSet, policy: Prepopulate) -> io::Result<()> {
    match policy {
        Prepopulate::Written => memory.advise(&hot.written, Advice::LinuxPopulateWrite),
        Prepopulate::Shared => {
            memory.advise(&hot.written, Advice::LinuxPopulateWrite)?;
            memory.advise(&hot.read, Advice::LinuxPopulateRead)
        }
        Prepopulate::Private => {
            memory.advise(&hot.written.union(&hot.read), Advice::LinuxPopulateWrite)
        }
    }
}
