//! The backend that runs functions in microVMs.
//!
//! A function is booted once, and its memory interned into a pool: a [`VmTemplate`]. To start a
//! [`MicroVm`], one message gives that template to a [`Sandbox`] that was made beforehand.

mod instance;
mod memory;
mod sandbox;
mod stock;
mod template;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_mmtemplate::{Pool, Pools, Stored};
use quickmatch_protocol::blob;

pub use self::instance::MicroVm;
use self::memory::PooledMemory;
pub use self::sandbox::{Sandbox, Snapshot};
use self::stock::Stock;
pub use self::template::VmTemplate;
use crate::backend::{Backend, Log, PrepareError, Spec, Template, async_trait};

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
    kernel: OwnedFd,
    tuning: Tuning,
    stock: Arc<Stock>,
    pools: Pools,
    /// The runtime images in the public pool. They are few, and stay there.
    runtimes: Arc<Mutex<HashMap<PathBuf, Arc<Stored>>>>,
}

impl MicroVms {
    /// A backend that runs the ELF `kernel` under the program `vmm`. Call it inside the runtime.
    pub fn new(vmm: &Path, kernel: &[u8]) -> io::Result<Self> {
        Self::tuned(vmm, kernel, Tuning::default())
    }

    /// The same, with other trade-offs.
    pub fn tuned(vmm: &Path, kernel: &[u8], tuning: Tuning) -> io::Result<Self> {
        Ok(Self {
            kernel: blob::seal("quickmatch-kernel", kernel)?,
            tuning,
            stock: Stock::new(vmm, tuning),
            pools: Pools::default(),
            runtimes: Arc::default(),
        })
    }

    /// Boots a function, and keeps it as it is when it first asks for work.
    pub async fn build(&self, spec: &Spec, log: &mut Log) -> Result<VmTemplate, PrepareError> {
        let pool = self.pools.domain(&spec.domain);
        let runtime = self.runtime(spec.runtime_image.clone()).await?;
        let code = intern(&pool, File::open(&spec.code_image)?, IMAGE_MAPPINGS).await?;
        let images = PooledMemory::new([runtime.clone(), code.clone()])?;

        // A boot is long, so it leaves the ready sandboxes to the starts that need them.
        let sandbox = Sandbox::spawn(self.stock.vmm()).await?;
        let snapshot = sandbox.boot(self.kernel.as_fd(), images.lend(), spec, log).await?;
        let ram = intern(&pool, snapshot.ram, self.tuning.ram_mappings).await?;

        let memory = PooledMemory::new([ram, runtime, code])?;
        Ok(VmTemplate::new(memory, snapshot.state, spec.fresh, self.stock.clone()))
    }

    async fn runtime(&self, path: PathBuf) -> io::Result<Arc<Stored>> {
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
        Ok(Arc::new(self.build(spec, log).await?))
    }
}

async fn intern(pool: &Pool, file: File, mappings: usize) -> io::Result<Arc<Stored>> {
    let pool = pool.clone();
    let interned = tokio::task::spawn_blocking(move || pool.intern(&file, mappings)).await?;
    interned.map_err(io::Error::other)
}
