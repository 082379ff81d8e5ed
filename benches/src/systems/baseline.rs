//! The baselines that run in our VMM. Each start is a new process, which is spared the cost of a
//! jail. They differ only in how they restore RAM.
//!
//! `lazy` is Firecracker's method: one memory file, mapped privately, whose pages fault in.

mod faasnap;
mod reap;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::num::NonZero;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use quickmatch_api_server::backend::{
    Ended, Instance, Invocation, Log, PrepareError, Reply, Spec, Template, async_trait,
};
use quickmatch_api_server::channel::Channel;
use quickmatch_api_server::microvm::{Sandbox, Size};
use quickmatch_guest::KERNEL;
use quickmatch_mmtemplate::{self as mmtemplate, Layout, MAX_WIRE_BYTES, PageSet, Split, Wire};
use quickmatch_protocol::{Attach, Carrier, Memory, Request, Tether, WorkingSet, blob};
use rustix::fs::{Advice, fadvise};

use super::shelf::{Shelf, bytes, pages_of};
use super::{System, invocation};
use crate::workload::Case;

pub struct Baseline {
    guest: Arc<Guest>,
    state: Arc<OwnedFd>,
    regions: Regions,
    method: Option<Arc<dyn Method>>,
}

pub struct BaselineVm {
    pub sandbox: Sandbox,
    channel: Channel,
}

/// What is the same for every snapshot of a function.
struct Guest {
    vmm: PathBuf,
    size: Size,
    runtime: File,
    code: Arc<Split>,
    /// The pages of code on disk that the lesson used. A Linux guest would have them in its RAM,
    /// so the papers' methods read them ahead too.
    to_fetch: PageSet,
}

/// The files that a VMM maps, and where.
struct Regions {
    files: Vec<File>,
    layouts: OwnedFd,
    extents: usize,
}

/// What a baseline does beside mapping files.
trait Method: Send + Sync {
    /// Begins its part in a start. If it is to serve the faults of RAM, it gives a socket and
    /// `/dev/userfaultfd`, with which the VMM hands them over.
    fn accompany(self: Arc<Self>) -> io::Result<Option<(UnixStream, File)>>;

    /// Those that it reads.
    fn files(&self) -> Vec<&File>;

    fn figures(&self) -> Vec<(&'static str, u64)>;
}

impl Baseline {
    /// Boots a function, and gives `lazy`'s snapshot of it. Its images are held just as ours are,
    /// which for large code takes a `lesson`.
    pub async fn boot(
        vmm: &Path,
        shelf: &Shelf,
        spec: &Spec,
        lesson: &Case,
        log: &mut Log,
    ) -> Result<Self, PrepareError> {
        let (vmm, size) = (vmm.to_owned(), Size::of_program(spec.memory_mib));
        let (runtime, known) =
            (shelf.image(&spec.runtime_image, true)?, shelf.code(&spec.code_image)?);
        let code = known
            .clone()
            .map_or_else(|| Split::cold(File::open(&spec.code_image)?.into()).map(Arc::new), Ok)?;
        let guest = Guest { vmm, size, runtime, code, to_fetch: PageSet::default() };
        let (images, kernel) = (Regions::new(None, &guest)?, blob::seal("kernel", KERNEL)?);
        let sandbox = Sandbox::spawn_unjailed(&guest.vmm, size).await?;
        let snapshot = sandbox.boot(kernel.as_fd(), images.lend(None), spec, log).await?;
        let (state, ram) = (Arc::new(snapshot.state), shelf.put(snapshot.ram)?);
        let of = |guest: Guest| -> io::Result<_> {
            let regions = Regions::new(Some(flat(ram.try_clone()?)?), &guest)?;
            Ok(Self { guest: guest.into(), state: state.clone(), regions, method: None })
        };
        let lazy = of(guest)?;
        if known.is_some() && !shelf.is_on_disk {
            return Ok(lazy);
        }
        let mut pupil = lazy.start_with(WorkingSet::Learn).await?;
        pupil.rehearse(lesson).await?;
        let sets = Vec::<mmtemplate::WorkingSet>::decode(&blob::read(
            pupil.sandbox.learnt().await?,
            MAX_WIRE_BYTES,
        )?)?;
        let used = sets.last().map(|it| it.pages()).unwrap_or_default();
        let (code, to_fetch) = match known {
            Some(on_disk) => (on_disk, used),
            None => (shelf.split(&spec.code_image, &used)?, PageSet::default()),
        };
        let Guest { vmm, runtime, .. } = &*lazy.guest;
        Ok(of(Guest { vmm: vmm.clone(), size, runtime: runtime.try_clone()?, code, to_fetch })?)
    }

    /// Makes `system`'s snapshot of that one, from an invocation.
    pub async fn record(
        self: Arc<Self>,
        system: System,
        shelf: &Shelf,
        lesson: &Case,
    ) -> io::Result<Arc<Self>> {
        match system {
            System::Reap => reap::record(&self, shelf, lesson).await.map(Arc::new),
            System::FaaSnap => faasnap::record(&self, shelf, lesson).await.map(Arc::new),
            _ => Ok(self),
        }
    }

    /// Like ours, this start waits for no acknowledgement.
    pub async fn restore(&self) -> io::Result<BaselineVm> {
        self.start_with(WorkingSet::Ignore).await
    }

    async fn start_with(&self, working_set: WorkingSet<BorrowedFd<'_>>) -> io::Result<BaselineVm> {
        let faults = self.method.clone().map(Method::accompany).transpose()?.flatten();
        if self.method.is_some() && !self.guest.to_fetch.is_empty() {
            let guest = self.guest.clone();
            thread::Builder::new().spawn(move || guest.fetch_code())?;
        }
        let sandbox = Sandbox::spawn_unjailed(&self.guest.vmm, self.guest.size).await?;
        let (channel, theirs) = Channel::pair()?;
        let tether = faults.as_ref().map(|(socket, device)| Tether {
            socket: socket.as_fd(),
            paged: Some((vec![0], device.as_fd())),
        });
        sandbox.send(Request::Attach(Attach {
            memory: self.regions.lend(tether),
            state: self.state.as_fd(),
            working_set,
            rewindable: false,
            lean: false,
            carrier: Carrier::Rings(theirs.as_fd()),
        }))?;
        Ok(BaselineVm { sandbox, channel })
    }

    /// All that a start may read.
    pub fn files(&self) -> impl Iterator<Item = &File> {
        self.regions.files.iter().chain(self.method.iter().flat_map(|method| method.files()))
    }

    /// The memory file of a `lazy` snapshot.
    fn ram(&self) -> &File {
        &self.regions.files[0]
    }

    /// The same guest, with its RAM restored in another way.
    fn with(&self, ram: (Layout, Vec<File>), method: Option<Arc<dyn Method>>) -> io::Result<Self> {
        let regions = Regions::new(Some(ram), &self.guest)?;
        Ok(Self { guest: self.guest.clone(), state: self.state.clone(), regions, method })
    }
}

impl Guest {
    fn fetch_code(&self) -> rustix::io::Result<()> {
        self.to_fetch.runs().iter().try_for_each(|run| {
            let len = NonZero::new(bytes(run.end - run.start));
            fadvise(self.code.file(), bytes(run.start), len, Advice::WillNeed)
        })
    }
}

/// A region that is one file, and one mapping.
fn flat(file: File) -> io::Result<(Layout, Vec<File>)> {
    Ok((Layout::flat(pages_of(&file)?), vec![file]))
}

impl Regions {
    fn new(ram: Option<(Layout, Vec<File>)>, guest: &Guest) -> io::Result<Self> {
        let (mut layouts, mut files) = (Vec::new(), Vec::new());
        let code =
            guest.code.segments().into_iter().map(|it| it.try_clone_to_owned().map(File::from));
        let code = (guest.code.layout().clone(), code.collect::<io::Result<_>>()?);
        for (mut layout, own) in ram.into_iter().chain([flat(guest.runtime.try_clone()?)?, code]) {
            layout.extents.iter_mut().for_each(|extent| extent.segment += files.len() as u32);
            layouts.push(layout);
            files.extend(own);
        }
        let extents = layouts.iter().map(|layout| layout.extents.len()).sum();
        Ok(Self { files, layouts: blob::seal("layout", &layouts.encode())?, extents })
    }

    fn lend<'a>(&'a self, tether: Option<Tether<BorrowedFd<'a>>>) -> Memory<BorrowedFd<'a>> {
        let segments = self.files.iter().map(File::as_fd).collect();
        Memory { layout: self.layouts.as_fd(), segments, tether }
    }
}

impl BaselineVm {
    /// Runs one invocation to its very end.
    async fn rehearse(&mut self, lesson: &Case) -> io::Result<()> {
        let log = &mut Log::default();
        let reply = self.invoke(&invocation(&lesson.event), log).await.map_err(io::Error::other)?;
        lesson.check(&reply.body).map_err(io::Error::other)?;
        self.ready(log).await.map_err(io::Error::other)
    }
}

#[async_trait]
impl Template for Baseline {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        Ok(Box::new(self.restore().await?))
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let own = self.method.iter().flat_map(|method| method.figures());
        own.chain([("mappings", self.regions.extents as u64)]).collect()
    }
}

#[async_trait]
impl Instance for BaselineVm {
    async fn invoke(&mut self, invocation: &Invocation<'_>, log: &mut Log) -> Result<Reply, Ended> {
        self.channel.invoke(invocation, log).await.map_err(|ended| self.sandbox.explain(ended))
    }

    async fn ready(&mut self, log: &mut Log) -> Result<(), Ended> {
        self.channel.ready(log).await
    }

    fn rewind(&mut self) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    /// An idle guest is parked already.
    fn freeze(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn is_alive(&mut self) -> bool {
        self.channel.is_open()
    }

    fn pid(&self) -> u32 {
        self.sandbox.pid()
    }
}
