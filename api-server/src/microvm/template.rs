//! An initialised function, from which VMs are cloned.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use quickmatch_gateway::{Held, Policy};
use quickmatch_mmtemplate::{PAGE_SIZE, Stored};
use quickmatch_protocol::{self as protocol, Attach, Carrier, Request};
use quickmatch_snapshotd::{self as snapshotd, Part, Resident, Store};

use super::stock::Stock;
use super::{MicroVm, Size};
use crate::backend::{Instance, Template, async_trait};
use crate::channel::Channel;

/// A function as it was when it first asked for work.
pub struct VmTemplate {
    pub(super) store: Arc<Store>,
    pub(super) kept: Arc<snapshotd::Template>,
    pub(super) fresh: bool,
    pub(super) policy: Arc<Policy>,
    /// The flows that were open when it was taken.
    pub(super) held: Vec<Held>,
    pub(super) stock: Arc<Stock>,
    /// Whether it is known to run here: this server made it, or a clone has replied.
    pub(super) is_proven: AtomicBool,
}

impl VmTemplate {
    /// Its RAM, its runtime image and its code image, if they are all in the memory pools.
    pub fn regions(&self) -> Option<[Arc<Stored>; 3]> {
        let resident = self.kept.peek()?;
        Vec::from_iter(resident.regions.all().iter().filter_map(|it| it.pooled().cloned()))
            .try_into()
            .ok()
    }

    /// Starts a clone, which may be invoked at once. Until the working set is known, each learns it.
    pub async fn clone_vm(self: Arc<Self>) -> io::Result<MicroVm> {
        let resident = self.load().await?;
        let ((channel, theirs), loan, hot) =
            (self.channel()?, resident.regions.lend()?, resident.prefault());
        let attach = Attach {
            memory: loan.memory(),
            state: resident.state.as_fd(),
            working_set: hot.as_ref().map_or(protocol::WorkingSet::Learn, |it| {
                protocol::WorkingSet::Prepopulate(it.as_fd())
            }),
            rewindable: self.fresh,
            carrier: Carrier::Rings(theirs.as_fd()),
        };
        let pages = resident.regions.all().first().map_or(0, |ram| ram.layout().pages);
        let size = Size { ram_mib: pages.div_ceil((1 << 20) / PAGE_SIZE as u32), vcpus: 1 };
        let sandbox =
            self.stock.assign(Request::Attach(attach), size).await?.tied(loan.tether())?;
        Ok(MicroVm::new(self, resident, sandbox, channel, hot.is_none()))
    }

    /// Brings it into memory, unless it is there. If that fails, it is lost.
    pub(super) async fn load(&self) -> io::Result<Arc<Resident>> {
        if let Some(resident) = self.kept.resident() {
            return Ok(resident);
        }
        let (store, kept) = (self.store.clone(), self.kept.clone());
        let load = move || {
            let resident = store.load(&kept).inspect_err(|_| kept.set_lost(true))?;
            // A start copies from these faster. A host with no huge pages has been told of already.
            let ram = resident.regions.all().first().and_then(|ram| ram.pooled());
            ram.iter()
                .flat_map(|ram| ram.segments())
                .for_each(|segment| _ = segment.use_huge_pages());
            Ok(resident)
        };
        tokio::task::spawn_blocking(load).await?
    }

    /// A channel for a guest that is about to be as the template was, and its VMM's end.
    pub(super) fn channel(&self) -> io::Result<(Channel, UnixStream)> {
        let (channel, theirs) = Channel::pair()?;
        let mut channel = channel.with_network(self.policy.clone());
        channel.sever(&self.held);
        Ok((channel, theirs))
    }

    /// Takes the page numbers that a VMM reported as the working set of later starts.
    pub(super) fn learn(&self, report: OwnedFd) -> io::Result<()> {
        self.store.learn(&self.kept, report)
    }

    /// Hears whether a new clone lived to the end of its first request.
    pub(super) fn judge(&self, has_run: bool) {
        if !self.is_proven.fetch_or(has_run, Ordering::Relaxed) && !has_run {
            self.kept.set_lost(true);
        }
    }
}

#[async_trait]
impl Template for VmTemplate {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        Ok(Box::new(self.clone_vm().await?))
    }

    fn kept(&self) -> Option<&Arc<snapshotd::Template>> {
        Some(&self.kept)
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let (manifest, resident) = (self.kept.manifest(), self.kept.peek());
        let size = |part| manifest.parts.get(&part).map_or(0, |entry| entry.blob.pages().into());
        let hot = || manifest.parts.values().map(|entry| &entry.hot);
        let mut figures = vec![
            ("ram_pages", size(Part::Ram)),
            ("runtime_pages", size(Part::Runtime)),
            ("code_pages", size(Part::Code)),
            ("hot_read_pages", hot().map(|set| set.read.len() as u64).sum()),
            ("hot_written_pages", hot().map(|set| set.written.len() as u64).sum()),
        ];
        if let Some(regions @ [ram, ..]) = resident.as_ref().map(|it| it.regions.all()) {
            figures.push((
                "mappings",
                regions.iter().map(|it| it.layout().extents.len() as u64).sum(),
            ));
            let placed = ram.pooled().into_iter().flat_map(|ram| {
                let sharing = ram.sharing();
                [
                    ("nonzero_pages", ram.nonzero_bytes()),
                    ("shared_pages", sharing.shared),
                    ("unique_pages", sharing.unique),
                    ("cache_pages", sharing.cache),
                    ("zero_pages", sharing.zero),
                ]
            });
            figures.extend(placed.map(|(name, bytes)| (name, bytes / PAGE_SIZE as u64)));
        }
        figures
    }
}
