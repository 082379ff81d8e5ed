//! An initialised function, from which VMs are cloned.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use quickmatch_gateway::{Held, Policy};
use quickmatch_mmtemplate::{MAX_WIRE_BYTES, PAGE_SIZE, Stored, Wire, WorkingSet};
use quickmatch_protocol::{self as protocol, Attach, Carrier, Request, blob};
use quickmatch_snapshotd::{self as snapshotd, Part, Region, Resident, Store};

use super::instance::Lesson;
use super::lessons::Lessons;
use super::stock::Stock;
use super::{MicroVm, Size};
use crate::backend::{Instance, Template, async_trait};
use crate::channel::Channel;
use crate::shm::Member;

/// A function as it was when it first asked for work.
pub struct VmTemplate {
    pub(super) store: Arc<Store>,
    pub(super) kept: Arc<snapshotd::Template>,
    pub(super) fresh: bool,
    pub(super) policy: Arc<Policy>,
    pub(super) member: Option<Member>,
    /// The flows that were open when it was taken.
    pub(super) held: Vec<Held>,
    pub(super) stock: Arc<Stock>,
    /// Whether it is known to run here: this server made it, or a clone has replied.
    pub(super) is_proven: AtomicBool,
    pub(super) lessons: Mutex<Lessons>,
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
        self.attach(false).await
    }

    async fn attach(self: Arc<Self>, lean: bool) -> io::Result<MicroVm> {
        let (resident, starting) = (self.load().await?, self.stock.starting());
        let ((channel, theirs), loan, hot) =
            (self.channel()?, resident.regions.lend()?, resident.prefault());
        let (working_set, lesson) = match hot.as_ref().map(|it| it.pages.as_fd()) {
            _ if !self.stock.tuning.prepopulates => (protocol::WorkingSet::Ignore, None),
            None => (protocol::WorkingSet::Learn, Some(Lesson::First)),
            Some(hot)
                if loan.tether().is_none()
                    && self.stock.has_spare_core()
                    && self.lessons.lock().wants_sample() =>
            {
                (protocol::WorkingSet::Refine(hot), Some(Lesson::Sample))
            }
            Some(hot) => (protocol::WorkingSet::Prepopulate(hot), None),
        };
        if let Some(hot) = hot.as_ref().filter(|_| !(lean || self.fresh || loan.tether().is_some()))
        {
            self.stock.expect(hot.huge_pages);
        }
        let attach = Attach {
            memory: loan.memory(),
            state: resident.state.as_fd(),
            working_set,
            rewindable: self.fresh,
            lean,
            carrier: Carrier::Rings(theirs.as_fd()),
        };
        let pages = resident.regions.all().first().map_or(0, |ram| ram.layout().pages);
        let size = Size { ram_mib: pages.div_ceil((1 << 20) / PAGE_SIZE as u32), vcpus: 1 };
        let domain = Some(self.kept.domain().as_str());
        let sandbox = self.stock.assign(Request::Attach(attach), size, domain).await?;
        let sandbox = sandbox.tied(loan.tether())?;
        let channel = channel.with_peers(self.member.as_ref(), &sandbox.control);
        Ok(MicroVm::new(self, resident, sandbox, channel, (starting, lesson)))
    }

    /// Brings it into memory, unless it is there. If that fails, it is lost.
    pub(super) async fn load(&self) -> io::Result<Arc<Resident>> {
        if let Some(resident) = self.kept.resident() {
            return Ok(resident);
        }
        let (store, kept) = (self.store.clone(), self.kept.clone());
        let load = move || store.load(&kept).inspect_err(|_| kept.set_lost(true));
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
        self.store.revise(&self.kept, Vec::decode(&blob::read(report, MAX_WIRE_BYTES)?)?)
    }

    /// Takes a VMM's sample of the pages of RAM, which may change that.
    pub(super) fn refine(&self, report: OwnedFd) -> io::Result<()> {
        let sample = Vec::<WorkingSet>::decode(&blob::read(report, MAX_WIRE_BYTES)?)?.pop();
        let mut lessons = self.lessons.lock();
        let manifest = self.kept.manifest();
        let end = manifest.part(Part::Ram)?.blob.pages();
        let sample = sample.filter(|it| !it.pages().overlaps(end..u32::MAX));
        let mut sets = Vec::from_iter(manifest.regions().map(|(_, entry)| entry.hot.clone()));
        let revised = lessons.revise(&sets[0], sample.ok_or(io::ErrorKind::InvalidData)?);
        if std::mem::replace(&mut sets[0], revised) == sets[0] {
            return Ok(());
        }
        self.store.revise(&self.kept, sets)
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

    async fn start_lean(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        Ok(Box::new(self.attach(true).await?))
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
        if let Some(regions @ [ram, .., code]) = resident.as_ref().map(|it| it.regions.all()) {
            if let Region::Split(split) = code {
                figures.push(("cold_code_pages", size(Part::Code) - split.hot().len() as u64));
            }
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
