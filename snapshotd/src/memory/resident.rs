//! A template that is ready to be started.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{HUGE_PAGES, HugePages, PageSet, Wire, WorkingSet};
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
    prefault: Mutex<Option<Arc<Prefault>>>,
}

/// What a start should put in place.
pub struct Prefault {
    /// A blob of each region's working set.
    pub pages: OwnedFd,
    /// How many huge pages the hottest RAM would be copied onto.
    pub huge_pages: usize,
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

    /// There is none until the working set is known.
    pub fn prefault(&self) -> Option<Arc<Prefault>> {
        self.prefault.lock().clone()
    }

    pub(crate) fn set_working_set(&self, manifest: &Manifest) -> io::Result<()> {
        if manifest.hot_pages() > 0 {
            let sets = manifest.regions().zip(self.regions.all());
            let sets =
                Vec::from_iter(sets.map(|((_, entry), region)| condense(&entry.hot, region)));
            let ram = sets.first().zip(self.regions.all().first());
            let huge_pages = ram.map_or(0, |(hot, ram)| HugePages::needed(hot, ram.layout().pages));
            let pages = blob::seal("quickmatch-working-set", &sets.encode())?;
            *self.prefault.lock() = Some(Prefault { pages, huge_pages }.into());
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
