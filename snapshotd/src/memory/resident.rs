//! A template that is ready to be started.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{HUGE_PAGES, PageSet, Wire, WorkingSet};
use quickmatch_protocol::blob;

use super::{Region, Regions};
use crate::Manifest;

/// All that a VMM needs of a template. It is not evicted while anyone else holds it.
pub struct Resident {
    /// RAM, and then any images.
    pub regions: Regions,
    /// The state of the CPUs and the devices.
    pub state: OwnedFd,
    /// The disk as it was uploaded.
    pub disk: Option<Arc<File>>,
    /// All that had been written to it.
    pub layer: Option<Arc<File>>,
    prefault: Mutex<Option<Arc<OwnedFd>>>,
}

impl Resident {
    pub(super) fn new(
        regions: Regions,
        state: &[u8],
        disk: Option<Arc<File>>,
        layer: Option<Arc<File>>,
    ) -> io::Result<Self> {
        let state = blob::seal("quickmatch-state", state)?;
        Ok(Self { regions, state, disk, layer, prefault: Mutex::default() })
    }

    /// A blob of the pages that a start should map, once they are known.
    pub fn prefault(&self) -> Option<Arc<OwnedFd>> {
        self.prefault.lock().clone()
    }

    pub(crate) fn set_working_set(&self, manifest: &Manifest) -> io::Result<()> {
        if manifest.hot_pages() > 0 {
            let sets = manifest.regions().zip(self.regions.all());
            let sets = sets.map(|((_, entry), region)| condense(&entry.hot, region));
            let blob = blob::seal("quickmatch-working-set", &Vec::from_iter(sets).encode())?;
            *self.prefault.lock() = Some(blob.into());
        }
        Ok(())
    }
}

/// A huge page that is only read is mapped whole at its first touch. To name its other pages would
/// only cost calls, and would have a VMM copy it.
fn condense(hot: &WorkingSet, region: &Region) -> WorkingSet {
    let huge = match region {
        Region::Pooled(stored) => stored.huge_pages(),
        Region::Split(split) => split.huge_pages(),
        Region::InPlace(_) | Region::Paged(_) => PageSet::default(),
    };
    let whole = huge.intersection(&hot.read.huge_pages()).difference(&hot.written.huge_pages());
    let firsts = whole.pages().step_by(HUGE_PAGES as usize).collect();
    WorkingSet { read: hot.read.difference(&whole).union(&firsts), written: hot.written.clone() }
}
