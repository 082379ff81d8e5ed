//! The pages that a clone will use: putting them in place, and learning which they are.

use std::io;
use std::os::fd::OwnedFd;

use quickmatch_mmtemplate::{MAX_WIRE_BYTES, Observer, Pagemap, Region, Wire, WorkingSet};
use quickmatch_protocol::{self as protocol, blob};

use super::{Memory, address, protect, size};
use crate::host::{Attempt, HostError};
use crate::kvm::Vcpu;
use crate::map::{self, PAGE};

/// The pages to prepopulate in each region, if any.
pub fn read_working_set(
    wish: &protocol::WorkingSet<OwnedFd>,
) -> Result<Vec<WorkingSet>, HostError> {
    use protocol::WorkingSet::{Prepopulate, Refine};

    let (Prepopulate(pages) | Refine(pages)) = wish else { return Ok(Vec::new()) };
    let bytes = blob::read(pages, MAX_WIRE_BYTES);
    bytes.and_then(|bytes| Wire::decode(&bytes)).to("read the working set")
}

/// Faults `hot` into this process and, where the host can, into the guest of a restored `vcpu`.
pub fn prepopulate(memory: &Memory, vcpu: &mut Vcpu, hot: &[WorkingSet]) -> Result<(), HostError> {
    for (region, hot) in memory.regions().iter().zip(hot) {
        region.prepopulate(hot).to("prepopulate")?;
    }
    // This comes second: KVM can map a page writable only once it is this process's own.
    vcpu.renew_root()?;
    let regions = if vcpu.can_pre_fault() { memory.regions().len() } else { 0 };
    for (region, hot) in hot.iter().enumerate().take(regions) {
        for run in hot.pages().runs() {
            // Only RAM has a hole, but to split an image's run there does no harm.
            for piece in map::ram_pieces(u64::from(run.start) * PAGE..u64::from(run.end) * PAGE) {
                let start = address(region, piece.start);
                vcpu.pre_fault(start..start + (piece.end - piece.start))?;
            }
        }
    }
    Ok(())
}

/// A lesson in progress.
pub struct Learner {
    /// One for each region. A paged one needs none.
    observers: Vec<Option<Observer>>,
}

impl Learner {
    /// Starts one if that is the `wish`. A host that refuses an observer teaches coarser pages.
    pub fn start(wish: &protocol::WorkingSet<OwnedFd>, memory: &Memory) -> Option<Self> {
        let observe = |region: &Region| region.observe().ok();
        matches!(wish, protocol::WorkingSet::Learn)
            .then(|| Self { observers: memory.regions().iter().map(observe).collect() })
    }

    /// Ends it, and has the images mapped by huge pages again. No vCPU may be running.
    pub fn finish(self, memory: &Memory) -> Result<(), HostError> {
        for (image, observer) in memory.regions().iter().zip(self.observers).skip(1) {
            if observer.is_some() {
                image.reattach().to("map an image again")?;
                protect(image, size(image))?;
            }
        }
        Ok(())
    }

    /// Gives a blob of the pages that have been touched so far.
    pub fn touched(&self, memory: &Memory, pagemap: &Pagemap) -> Result<OwnedFd, HostError> {
        let sets = Self::sets(memory, pagemap)?;
        blob::seal("quickmatch-working-set", &sets.encode()).to("store the working set")
    }

    /// The same, for each region.
    pub fn sets(memory: &Memory, pagemap: &Pagemap) -> Result<Vec<WorkingSet>, HostError> {
        let sets = memory.regions().iter().map(|region| region.working_set(pagemap));
        sets.collect::<io::Result<_>>().to("read the working set")
    }
}
