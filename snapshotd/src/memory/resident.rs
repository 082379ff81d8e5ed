//! A template that is ready to be started.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{HUGE_PAGES, Wire, WorkingSet};
use quickmatch_protocol::blob;

use super::{Region, Regions};
use crate::{Manifest, Part};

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
            let sets =
                manifest.regions().zip(self.regions.all()).map(|((&part, entry), region)| {
                    if part == Part::Runtime && is_huge(region) {
                        widen(&entry.hot, region)
                    } else {
                        entry.hot.clone()
                    }
                });
            let blob = blob::seal("quickmatch-working-set", &Vec::from_iter(sets).encode())?;
            *self.prefault.lock() = Some(blob.into());
        }
        Ok(())
    }
}

fn is_huge(region: &Region) -> bool {
    region.pooled().is_some_and(|stored| stored.segments().iter().all(|it| it.is_huge()))
}

/// A huge page is mapped whole, so to name each hot run in it would only cost calls.
fn widen(hot: &WorkingSet, region: &Region) -> WorkingSet {
    let end = |page: u32| page.next_multiple_of(HUGE_PAGES).min(region.layout().pages);
    let runs = hot.read.runs().iter().map(|run| run.start / HUGE_PAGES * HUGE_PAGES..end(run.end));
    WorkingSet { read: runs.collect(), written: hot.written.clone() }
}
