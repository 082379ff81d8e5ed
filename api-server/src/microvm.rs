//! The backend that runs functions in microVMs.
//!
//! A function is booted once, and its memory put in the store of templates: a [`VmTemplate`]. To start a
//! [`MicroVm`], one message gives that template to a [`Sandbox`] that was made beforehand. A
//! function that cannot be cloned is booted for each instance instead.

mod booted;
mod build;
mod general;
mod instance;
mod lessons;
mod sandbox;
mod size;
mod stock;
mod template;
mod worker;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use quickmatch_abi::flow::Transport;
use quickmatch_gateway::Held;
use quickmatch_jailer::Pool as Jails;
use quickmatch_mmtemplate::{Split, Stored};
use quickmatch_protocol::blob;
use quickmatch_snapshotd::{self as snapshotd, Material, Part, Region, Regions, Store};
use tokio::task::spawn_blocking;

use self::booted::{BootedVm, Obstacle, Recipe, Uncloned};
pub use self::instance::MicroVm;
pub use self::sandbox::{Sandbox, Snapshot};
pub use self::size::Size;
use self::stock::Stock;
pub use self::template::VmTemplate;
pub(crate) use self::worker::Cell;
use crate::backend::{
    Backend, Cloning, Instance, Log, Network, PrepareError, Spec, Template, async_trait,
};
use crate::templates::{self, Details, Origin, SavedFunction};

/// The choices that trade start time against memory. The defaults are the product's.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// How many sandboxes are always kept ready. With none, demand adds none either.
    pub sandboxes: usize,
    /// Whether working sets are learnt, and put in place before a clone runs.
    pub prepopulates: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { sandboxes: 4, prepopulates: true }
    }
}

/// Runs each instance in a VM of its own.
pub struct MicroVms {
    kernel: Arc<OwnedFd>,
    stock: Arc<Stock>,
    store: Arc<Store>,
    /// What a stored template must have been made with.
    build: String,
    /// The runtime images in the public pool. They are few, and stay there.
    runtimes: Arc<Mutex<HashMap<PathBuf, Arc<Stored>>>>,
}

impl MicroVms {
    /// How many empty jails to keep, for the starts that find no sandbox ready.
    pub const SPARE_JAILS: usize = 8;

    /// A backend that runs the ELF `kernel` under the program `vmm`, in `jails`, and keeps
    /// templates in `store`. Call it inside the runtime.
    pub fn new(store: Arc<Store>, vmm: &Path, jails: Jails, kernel: &[u8]) -> io::Result<Self> {
        Self::tuned(store, vmm, jails, kernel, Tuning::default())
    }

    /// The same, with other trade-offs.
    pub fn tuned(
        store: Arc<Store>,
        vmm: &Path,
        jails: Jails,
        kernel: &[u8],
        tuning: Tuning,
    ) -> io::Result<Self> {
        Ok(Self {
            kernel: blob::seal("quickmatch-kernel", kernel)?.into(),
            stock: Stock::new(vmm, jails, tuning),
            store,
            build: build::fingerprint(kernel, vmm)?,
            runtimes: Arc::default(),
        })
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
        let code = File::open(&spec.code_image)?;
        let code = match code.metadata()?.len() {
            Split::WORTHWHILE.. => Region::Split(Split::cold(code.into())?.into()),
            _ => Region::Pooled(self.pool(&spec.domain, Part::Code, code).await?),
        };
        Ok(Recipe {
            stock: self.stock.clone(),
            kernel: self.kernel.clone(),
            images: Regions::new([Region::Pooled(runtime), code])?.into(),
            policy: spec.network.policy(),
        })
    }

    async fn capture(&self, recipe: Recipe, vm: BootedVm) -> io::Result<VmTemplate> {
        let BootedVm { sandbox, channel, spec, .. } = vm;
        let Snapshot { state, ram } = sandbox.snapshot().await?;
        let held = channel.held();
        drop(channel);
        let images = recipe.images.all().iter().filter_map(|image| match image {
            Region::Split(split) => Some(Material::File(split.file().clone())),
            image => image.pooled().cloned().map(Material::Pooled),
        });
        let ram = Material::Pooled(self.pool(&spec.domain, Part::Ram, ram).await?);
        let regions = [ram].into_iter().chain(images);
        let mut materials =
            Vec::from_iter([Part::Ram, Part::Runtime, Part::Code].into_iter().zip(regions));
        materials.push((Part::State, Material::File(File::from(state).into())));
        materials.push((Part::Zip, Material::File(File::open(&spec.code_zip)?.into())));
        let details = Details::now(Origin::Function(SavedFunction {
            function: spec.record,
            build: self.build.clone(),
            runtime_image: spec.runtime_image.file_name().map(|name| name.to_string_lossy().into()),
            held: held.clone(),
            has_credentials: spec.network.issuer.is_some(),
        }))?;
        let (store, domain) = (self.store.clone(), templates::domain(&spec.domain)?);
        let create =
            move || store.create(&domain, None, &materials, details).map(|it| (it, materials));
        // While these are held, the load finds them in their pools.
        let (kept, _pooled) = spawn_blocking(create).await??;
        let template = self.template(kept, &spec.network, spec.fresh, held);
        template.judge(true);
        template.load().await.and(Ok(template))
    }

    fn template(
        &self,
        kept: Arc<snapshotd::Template>,
        network: &Network,
        fresh: bool,
        held: Vec<Held>,
    ) -> VmTemplate {
        let (store, stock, policy) = (self.store.clone(), self.stock.clone(), network.policy());
        VmTemplate {
            store,
            kept,
            fresh,
            policy,
            member: network.member.clone(),
            held,
            stock,
            is_proven: false.into(),
            lessons: Mutex::default(),
        }
    }

    /// Puts a region in a domain's pool.
    pub(crate) async fn pool(
        &self,
        domain: &str,
        part: Part,
        file: File,
    ) -> io::Result<Arc<Stored>> {
        let (pool, mappings) = (self.store.pools().domain(domain), part.mappings().unwrap_or(1));
        spawn_blocking(move || pool.intern(&file, mappings)).await?.map_err(io::Error::other)
    }

    /// One of the runtimes that the operator has now.
    pub(crate) async fn pool_runtime(&self, path: PathBuf) -> io::Result<Arc<Stored>> {
        let (public, runtimes) = (self.store.pools().public(), self.runtimes.clone());
        let find_or_intern = move || {
            let mut runtimes = runtimes.lock();
            if let Some(known) = runtimes.get(&path) {
                return Ok(known.clone());
            }
            let image = public
                .intern(&File::open(&path)?, Part::Runtime.mappings().unwrap_or(1))
                .map_err(io::Error::other)?;
            if let Err(error) = image.segments().iter().try_for_each(|it| it.use_huge_pages()) {
                tracing::info!(
                    "cold starts will be slower, with no huge pages for a runtime: {error}"
                );
            }
            Ok(runtimes.entry(path).or_insert(image).clone())
        };
        spawn_blocking(find_or_intern).await?
    }
}

#[async_trait]
impl Backend for MicroVms {
    async fn prepare(&self, spec: &Spec, log: &mut Log) -> Result<Arc<dyn Template>, PrepareError> {
        let recipe = self.recipe(spec).await?;
        let (policy, desk) = spec.network.policy_for_template();
        let mut vm = Recipe { policy, ..recipe.clone() }.power_on(spec.clone()).await?;
        vm.initialise(log).await?;
        let is_connection = |it: &Held| it.transport == Transport::Tcp && !it.is_for_credentials();
        let obstacle = match (spec.cloning, vm.channel.held().into_iter().find(is_connection)) {
            (Cloning::Never, _) => Obstacle::Choice,
            // The guest runs no thread now, so it can be given none after this look.
            _ if desk.is_some_and(|desk| desk.has_issued()) => Obstacle::Credentials,
            _ if vm.channel.is_sharing() => Obstacle::Sharing,
            (Cloning::UnlessConnected, Some(connection)) => Obstacle::Connection(connection.peer),
            _ => return Ok(Arc::new(self.capture(recipe, vm).await?)),
        };
        Ok(Arc::new(Uncloned::new(recipe, spec, obstacle)))
    }

    async fn recall(
        &self,
        kept: Arc<snapshotd::Template>,
        network: Network,
        fresh: bool,
    ) -> io::Result<Arc<dyn Template>> {
        let saved = SavedFunction::of(&kept.manifest()).filter(|saved| saved.build == self.build);
        let saved = saved.ok_or_else(|| {
            io::Error::other("it was made by another version, or on another kind of CPU")
        })?;
        if saved.has_credentials != network.issuer.is_some() {
            return Err(io::Error::other("its role has gained or lost its credentials"));
        }
        let template = self.template(kept, &network, fresh, saved.held);
        template.load().await.and(Ok(Arc::new(template)))
    }

    fn microvms(self: Arc<Self>) -> Option<Arc<MicroVms>> {
        Some(self)
    }
}
