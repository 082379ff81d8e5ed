//! An initialised function, from which VMs are cloned.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, OnceLock};

use quickmatch_gateway::{Held, Policy};
use quickmatch_mmtemplate::{PAGE_SIZE, Stored};
use quickmatch_protocol::{self as protocol, Attach, Carrier, Request};

use super::hot::Hot;
use super::memory::PooledMemory;
use super::stock::Stock;
use super::{MicroVm, Size};
use crate::backend::{Instance, Template, async_trait};
use crate::channel::Channel;

/// A function as it was when it first asked for work.
pub struct VmTemplate {
    /// RAM, the runtime image and the code image.
    memory: PooledMemory<[Arc<Stored>; 3]>,
    state: OwnedFd,
    fresh: bool,
    policy: Arc<Policy>,
    /// The flows that were open when it was taken.
    held: Vec<Held>,
    pub(super) stock: Arc<Stock>,
    /// Until it is known, every instance starts by learning it.
    hot: OnceLock<Hot>,
}

impl VmTemplate {
    pub(super) fn new(
        memory: PooledMemory<[Arc<Stored>; 3]>,
        state: OwnedFd,
        fresh: bool,
        policy: Arc<Policy>,
        held: Vec<Held>,
        stock: Arc<Stock>,
    ) -> Self {
        Self { memory, state, fresh, policy, held, stock, hot: OnceLock::new() }
    }

    /// Its RAM, its runtime image and its code image.
    pub fn regions(&self) -> &[Arc<Stored>; 3] {
        &self.memory.regions
    }

    /// Starts a clone, which may be invoked at once.
    pub async fn clone_vm(self: Arc<Self>) -> io::Result<MicroVm> {
        let (channel, theirs) = self.channel()?;
        let hot = self.hot.get().map(|hot| hot.prefault.as_fd());
        let learning = hot.is_none();
        let attach = Attach {
            memory: self.memory.lend(),
            state: self.state.as_fd(),
            working_set: hot.map_or(protocol::WorkingSet::Learn, protocol::WorkingSet::Prepopulate),
            rewindable: self.fresh,
            carrier: Carrier::Rings(theirs.as_fd()),
        };
        let ram_mib = self.regions()[0].layout().pages.div_ceil((1 << 20) / PAGE_SIZE as u32);
        let sandbox =
            self.stock.assign(Request::Attach(attach), Size { ram_mib, vcpus: 1 }).await?;
        Ok(MicroVm::new(self, sandbox, channel, learning))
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
        if let Some(hot) = Hot::learn(report, self.regions())? {
            self.hot.get_or_init(|| hot);
        }
        Ok(())
    }
}

#[async_trait]
impl Template for VmTemplate {
    async fn start(self: Arc<Self>) -> io::Result<Box<dyn Instance>> {
        Ok(Box::new(self.clone_vm().await?))
    }

    fn figures(&self) -> Vec<(&'static str, u64)> {
        let [ram, runtime, code] = self.regions();
        let pages = |bytes: u64| bytes / PAGE_SIZE as u64;
        let size = |region: &Stored| region.layout().pages.into();
        let mappings = self.regions().iter().map(|region| region.layout().extents.len() as u64);
        let hot = self.hot.get();
        vec![
            ("ram_pages", size(ram)),
            ("nonzero_pages", pages(ram.nonzero_bytes())),
            ("shared_pages", pages(ram.sharing().shared)),
            ("unique_pages", pages(ram.sharing().unique)),
            ("cache_pages", pages(ram.sharing().cache)),
            ("zero_pages", pages(ram.sharing().zero)),
            ("runtime_pages", size(runtime)),
            ("code_pages", size(code)),
            ("mappings", mappings.sum()),
            ("hot_read_pages", hot.map_or(0, |hot| hot.read_pages as u64)),
            ("hot_written_pages", hot.map_or(0, |hot| hot.written_pages as u64)),
        ]
    }
}
