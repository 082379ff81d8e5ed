//! Firecracker's method in our VMM: a new process for each start, which maps one cached memory
//! file privately and lets its pages fault in. It is spared the cost of a jail.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use quickmatch_api_server::backend::{
    Ended, Instance, Invocation, Log, PrepareError, Reply, Spec, Template, async_trait,
};
use quickmatch_api_server::channel::Channel;
use quickmatch_api_server::microvm::{Sandbox, Size};
use quickmatch_guest::KERNEL;
use quickmatch_mmtemplate::{Layout, PAGE_SIZE, Wire};
use quickmatch_protocol::{Attach, Carrier, Memory, Request, WorkingSet, blob};

pub struct LazyTemplate {
    vmm: PathBuf,
    size: Size,
    memory: FlatFiles,
    state: OwnedFd,
}

pub struct LazyVm {
    pub sandbox: Sandbox,
    channel: Channel,
}

/// Regions that are one file, and one mapping, each.
struct FlatFiles {
    files: Vec<File>,
    layouts: OwnedFd,
}

pub async fn prepare(vmm: &Path, spec: &Spec, log: &mut Log) -> Result<LazyTemplate, PrepareError> {
    let images = [super::runtime_image(spec)?, File::open(&spec.code_image)?];
    let (images, kernel) = (FlatFiles::new(images)?, blob::seal("kernel", KERNEL)?);
    let size = Size::of_program(spec.memory_mib);
    let sandbox = Sandbox::spawn_unjailed(vmm, size).await?;
    let snapshot = sandbox.boot(kernel.as_fd(), images.lend(), spec, log).await?;
    let memory = FlatFiles::new([snapshot.ram].into_iter().chain(images.files))?;
    Ok(LazyTemplate { vmm: vmm.to_owned(), size, memory, state: snapshot.state })
}

impl FlatFiles {
    fn new(files: impl IntoIterator<Item = File>) -> io::Result<Self> {
        let files = Vec::from_iter(files);
        let mut layouts = Vec::new();
        for (segment, file) in (0..).zip(&files) {
            let mut layout = Layout::flat((file.metadata()?.len() / PAGE_SIZE as u64) as u32);
            layout.extents[0].segment = segment;
            layouts.push(layout);
        }
        Ok(Self { files, layouts: blob::seal("layout", &layouts.encode())? })
    }

    fn lend(&self) -> Memory<BorrowedFd<'_>> {
        let segments = self.files.iter().map(File::as_fd).collect();
        Memory { layout: self.layouts.as_fd(), segments, tether: None }
    }
}

impl LazyTemplate {
    /// Like ours, this start waits for no acknowledgement.
    pub async fn restore(&self) -> io::Result<LazyVm> {
        let sandbox = Sandbox::spawn_unjailed(&self.vmm, self.size).await?;
        let (channel, theirs) = Channel::pair()?;
        sandbox.send(Request::Attach(Attach {
            memory: self.memory.lend(),
            state: self.state.as_fd(),
            working_set: WorkingSet::Ignore,
            rewindable: false,
            carrier: Carrier::Rings(theirs.as_fd()),
        }))?;
        Ok(LazyVm { sandbox, channel })
    }
}

#[async_trait]
impl Template for LazyTemplate {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        Ok(Box::new(self.restore().await?))
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        Vec::new()
    }
}

#[async_trait]
impl Instance for LazyVm {
    async fn invoke(&mut self, invocation: &Invocation<'_>, log: &mut Log) -> Result<Reply, Ended> {
        self.channel.invoke(invocation, log).await.map_err(|ended| self.sandbox.explain(ended))
    }

    async fn ready(&mut self, log: &mut Log) -> Result<(), Ended> {
        self.channel.ready(log).await
    }

    fn rewind(&mut self) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn freeze(&mut self) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }

    fn is_alive(&mut self) -> bool {
        self.channel.is_open()
    }

    fn pid(&self) -> u32 {
        self.sandbox.pid()
    }
}
