//! The pages that one clone used, which later clones map before they run.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use quickmatch_mmtemplate::{MAX_WIRE_BYTES, Stored, Wire, WorkingSet};
use quickmatch_protocol::blob;

/// The most pages that a start prepopulates: 64 MiB. A clone that touches more is a poor guide to
/// the next, and copying that much would slow every small one.
const MAX_HOT_PAGES: usize = 16_384;

/// A working set. It holds page numbers, and nothing of what the clone wrote.
pub(crate) struct Hot {
    pub prefault: OwnedFd,
    pub read_pages: usize,
    pub written_pages: usize,
}

impl Hot {
    /// Checks what a VMM reported of a template's `regions`. Too large a set gives `None`.
    pub fn learn(report: OwnedFd, regions: &[Arc<Stored>]) -> io::Result<Option<Self>> {
        let sets = Vec::<WorkingSet>::decode(&blob::read(report, MAX_WIRE_BYTES)?)?;
        let fits = |(set, region): (&WorkingSet, &Arc<Stored>)| {
            !set.read.union(&set.written).overlaps(region.layout().pages..u32::MAX)
        };
        if sets.len() != regions.len() || !sets.iter().zip(regions).all(fits) {
            return Err(io::Error::other("the pages reported are not the template's"));
        }
        let read_pages = sets.iter().map(|set| set.read.len()).sum();
        let written_pages = sets.iter().map(|set| set.written.len()).sum();
        if read_pages + written_pages > MAX_HOT_PAGES {
            return Ok(None);
        }
        let prefault = blob::seal("quickmatch-working-set", &sets.encode())?;
        Ok(Some(Self { prefault, read_pages, written_pages }))
    }

    pub fn pages(&self) -> usize {
        self.read_pages + self.written_pages
    }
}
