//! The backend that runs functions in microVMs.
//!
//! A function is booted once, and its memory interned into a pool: a [`VmTemplate`]. To start a
//! [`MicroVm`], one message gives that template to a [`Sandbox`] that was made beforehand. A
//! function that cannot be cloned is booted for each instance instead.

mod booted;
mod general;
mod hot;
mod instance;
mod memory;
mod sandbox;
mod size;
mod stock;
mod template;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_abi::flow::Transport;
use quickmatch_gateway::Egress;
use quickmatch_jailer::Pool as Jails;
use quickmatch_mmtemplate::{Pool, Pools, Stored};
use quickmatch_protocol::blob;

use self::booted::{BootedVm, Recipe, Uncloned};
pub(crate) use self::hot::Hot;
pub use self::instance::MicroVm;
pub(crate) use self::memory::PooledMemory;
pub use self::sandbox::{Sandbox, Snapshot};
pub use self::size::Size;
use self::stock::Stock;
pub use self::template::VmTemplate;
use crate::backend::{Backend, Cloning, Instance, Log, PrepareError, Spec, Template, async_trait};

/// The most mappings that a code image takes. Its pages are mostly all new, or all known.
const IMAGE_MAPPINGS: usize = 4;

/// The choices that trade start time against memory. The defaults are the product's.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How many sandboxes are kept ready.
    pub sandboxes: usize,
    /// The most mappings that a template's RAM takes. More of them share more pages.
    pub ram_mappings: usize,
    /// The huge pages that each ready sandbox holds, for the hottest 2 MiB pieces of a clone's RAM.
    pub huge_pages: u8,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { sandboxes: 4, ram_mappings: 160, huge_pages: 8 }
    }
}

/// Runs each instance in a VM of its own.
pub struct MicroVms {
    kernel: Arc<OwnedFd>,
    egress: Egress,
    tuning: Tuning,
    stock: Arc<Stock>,
    pools: Pools,
    /// The runtime images in the public pool. They are few, and stay there.
    runtimes: Arc<Mutex<HashMap<PathBuf, Arc<Stored>>>>,
}

impl MicroVms {
    /// How many empty jails to keep, for the starts that find no sandbox ready.
    pub const SPARE_JAILS: usize = 8;

    /// A backend that runs the ELF `kernel` under the program `vmm`, in `jails`. Call it inside
    /// the runtime.
    pub fn new(vmm: &Path, jails: Jails, kernel: &[u8]) -> io::Result<Self> {
        Self::tuned(vmm, jails, kernel, Tuning::default())
    }

    /// The same, with other trade-offs.
    pub fn tuned(vmm: &Path, jails: Jails, kernel: &[u8], tuning: Tuning) -> io::Result<Self> {
        Ok(Self {
            kernel: blob::seal("quickmatch-kernel", kernel)?.into(),
            egress: Egress::default(),
            tuning,
            stock: Stock::new(vmm, jails, tuning),
            pools: Pools::default(),
            runtimes: Arc::default(),
        })
    }

    /// Lets functions reach what `egress` opens, as well as what is open by default.
    pub fn with_egress(self, egress: Egress) -> Self {
        Self { egress, ..self }
    }

    /// Boots a function, and keeps it as it is when it first asks for work.
    pub async fn build(&self, spec: &Spec, log: &mut Log) -> Result<VmTemplate, PrepareError> {
        let recipe = self.recipe(spec).await?;
        let mut vm = recipe.power_on(spec.clone()).await?;
        vm.initialise(log).await?;
        Ok(self.capture(recipe, vm).await?)
    }

    async fn recipe(&self, spec: &Spec) -> io::Result<Recipe> {
        let runtime = self.pool_runtime(spec.runtime_image.clone()).await?;
        let code = self.pool_code(&spec.domain, File::open(&spec.code_image)?).await?;
        Ok(Recipe {
            stock: self.stock.clone(),
            kernel: self.kernel.clone(),
            images: PooledMemory::new([runtime, code])?,
            policy: self.egress.policy(Some(&spec.name)),
        })
    }

    async fn capture(&self, recipe: Recipe, vm: BootedVm) -> io::Result<VmTemplate> {
        let BootedVm { sandbox, channel, spec, .. } = vm;
        let Snapshot { state, ram } = sandbox.snapshot().await?;
        let held = channel.held();
        drop(channel);
        let ram = self.pool_ram(&spec.domain, ram).await?;
        // A start copies from these faster. A host with no huge pages has been told of already.
        let segments = ram.segments().to_vec();
        let gather = move || segments.iter().for_each(|segment| _ = segment.use_huge_pages());
        tokio::task::spawn_blocking(gather).await?;
        let [runtime, code] = recipe.images.regions.clone();
        let memory = PooledMemory::new([ram, runtime, code])?;
        Ok(VmTemplate::new(memory, state, spec.fresh, recipe.policy, held, self.stock.clone()))
    }

    /// One of the runtimes that the operator has now.
    pub(crate) async fn pool_runtime(&self, path: PathBuf) -> io::Result<Arc<Stored>> {
        let (public, runtimes) = (self.pools.public(), self.runtimes.clone());
        let find_or_intern = move || {
            let mut runtimes = runtimes.lock();
            if let Some(known) = runtimes.get(&path) {
                return Ok(known.clone());
            }
            // As one extent, so that it lies on huge pages as it does in the guest.
            let image = public.intern(&File::open(&path)?, 1).map_err(io::Error::other)?;
            if let Err(error) = image.segments().iter().try_for_each(|it| it.use_huge_pages()) {
                tracing::info!(
                    "cold starts will be slower, with no huge pages for a runtime: {error}"
                );
            }
            Ok(runtimes.entry(path).or_insert(image).clone())
        };
        tokio::task::spawn_blocking(find_or_intern).await?
    }
}

#[async_trait]
impl Backend for MicroVms {
    async fn prepare(&self, spec: &Spec, log: &mut Log) -> Result<Arc<dyn Template>, PrepareError> {
        let recipe = self.recipe(spec).await?;
        let mut vm = recipe.power_on(spec.clone()).await?;
        vm.initialise(log).await?;
        let connection = vm.channel.held().into_iter().find(|it| it.transport == Transport::Tcp);
        Ok(match (spec.cloning, connection) {
            (Cloning::Never, _) => Arc::new(Uncloned::new(recipe, spec, None)),
            (Cloning::UnlessConnected, Some(connection)) => {
                Arc::new(Uncloned::new(recipe, spec, Some(connection.peer)))
            }
            _ => Arc::new(self.capture(recipe, vm).await?),
        })
    }

    fn microvms(self: Arc<Self>) -> Option<Arc<MicroVms>> {
        Some(self)
    }
}

async fn intern(pool: &Pool, file: File, mappings: usize) -> io::Result<Arc<Stored>> {
    let pool = pool.clone();
    let interned = tokio::task::spawn_blocking(move || pool.intern(&file, mappings)).await?;
    interned.map_err(io::Error::other)
}
