//! The parts of a running server, and the operations that take several of them.

use std::io;
use std::sync::Arc;

use quickmatch_image::{MAX_ZIP_BYTES, RuntimeStore};
use quickmatch_snapshotd::{self as snapshotd, Domain, Manifest, Name, Part, Progress};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use crate::account::Account;
use crate::backend::{Backend, Log, PrepareError, Spec, Template, async_trait};
use crate::catalog::{self, Catalog, Entry};
use crate::code::CodeStore;
use crate::data_dir::DataDir;
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::function::{Function, Settings, Target};
use crate::instances::Instances;
use crate::preparer::{Preparer, Unprepared};
use crate::store::Embedded;
use crate::templates::{Details, Origin, SavedFunction, function_of, refusal};
use crate::versioned::Versioned;
use crate::vms::Vms;

/// How many zips may be unpacked at once. Each takes a core, and up to 250 MiB of disk.
const UNPACKING_AT_ONCE: usize = 4;

/// How many imports, pushes, collections and the like may run at once. Each takes a thread.
pub const LONG_WORK_AT_ONCE: usize = 16;

/// What every request handler is given.
pub struct Node {
    pub account: Account,
    pub catalog: Arc<Catalog>,
    pub instances: Arc<Instances>,
    pub preparer: Preparer,
    pub templates: Arc<snapshotd::Store>,
    pub vms: Arc<Vms>,
    /// If not, it only keeps templates.
    pub runs_guests: bool,
    pub long_work: Arc<Semaphore>,
    unpacking: Semaphore,
}

/// The backend of a node that only keeps templates.
struct NoGuests;

#[async_trait]
impl Backend for NoGuests {
    async fn prepare(&self, _: &Spec, _: &mut Log) -> Result<Arc<dyn Template>, PrepareError> {
        Err(io::Error::other("quickmatch snapshotd runs no functions").into())
    }
}

impl Node {
    /// Loads what `data` holds. Its background tasks end with the Tokio runtime.
    pub async fn open(
        data: &DataDir,
        instances: Instances,
        runtimes: RuntimeStore,
        templates: Arc<snapshotd::Store>,
        backend: Option<Arc<dyn Backend>>,
    ) -> io::Result<Self> {
        let (runs_guests, backend) =
            (backend.is_some(), backend.unwrap_or_else(|| Arc::new(NoGuests)));
        let account = data.account()?;
        let store = Box::new(Embedded::open(&data.join("metadata.redb"))?);
        let code = CodeStore::open(data.join("code"), &account.id)?;
        let instances = Arc::new(instances);
        let catalog =
            Catalog::open(store, code.clone(), templates.clone(), instances.clone()).await?;
        let deployments = catalog.list(&account.id, None, usize::MAX);
        code.sweep(&account.id, deployments.iter().map(|it| &it.function))?;
        tokio::spawn(instances.clone().age());
        let vms = Vms::open(
            &data.join("vms"),
            &account.id,
            templates.clone(),
            backend.clone().microvms(),
        )?;
        let preparer = Preparer::new(backend, code, templates.clone(), runtimes, account.hash_seed);
        let (long_work, unpacking) =
            (Semaphore::new(LONG_WORK_AT_ONCE).into(), Semaphore::new(UNPACKING_AT_ONCE));
        Ok(Self {
            account,
            catalog,
            instances,
            preparer,
            templates,
            vms,
            runs_guests,
            long_work,
            unpacking,
        })
    }

    /// Stores a new function, as Lambda does: before anyone knows whether it initialises.
    pub async fn create(
        &self,
        target: &Target<'_>,
        settings: Settings,
        zip: Vec<u8>,
    ) -> Result<Arc<Deployment>, ApiError> {
        if self.catalog.get(target).is_ok() {
            return Err(catalog::exists(target.name));
        }
        let deployment = self.unpack(target, settings, &zip).await?;
        self.catalog.put(&deployment, zip, None).await?;
        Ok(deployment)
    }

    /// Initialises a function and, only if that works, stores it in place of `old`.
    pub async fn deploy(
        &self,
        target: &Target<'_>,
        settings: Settings,
        zip: Vec<u8>,
        old: Option<&Entry>,
    ) -> Result<Arc<Deployment>, Unprepared> {
        let deployment = self.unpack(target, settings, &zip).await?;
        deployment.template(&self.preparer).await?;
        self.catalog.put(&deployment, zip, old).await?;
        Ok(deployment)
    }

    /// Deploys the function that a template from elsewhere is of, as a new revision. It starts
    /// from that template if it can, and then needs no runtime of this host's.
    pub async fn install(
        &self,
        template: &snapshotd::Template,
    ) -> Result<Arc<Deployment>, ApiError> {
        let (failed, domain) = (refusal("deploy from the template"), template.domain());
        let manifest = template.manifest();
        let Details { created_at, origin: Origin::Function(saved) } =
            Details::of(&manifest).map_err(&failed)?
        else {
            return Err(Kind::ResourceConflict.because("The template is not a function's"));
        };
        let Function { name, settings, .. } = saved.function().map_err(&failed)?;
        let (target, settings) =
            (Target::unqualified(domain.as_str(), &name)?, settings.checked()?);
        let (old, turn) = (self.catalog.get(&target).ok(), self.unpacking.acquire().await);
        let (deployment, zip) = block_in_place(|| {
            let zip = self.templates.read(template, Part::Zip, MAX_ZIP_BYTES).map_err(&failed)?;
            let code = self.preparer.code.unpack(target.domain, &zip)?;
            let function = Function::new(target.domain, target.name, settings, &zip);
            let restamp = || {
                let saved =
                    SavedFunction { function: function.to_value()?, runtime_image: None, ..saved };
                let details = Details { created_at, origin: Origin::Function(saved) }.to_value()?;
                let manifest = Manifest { details, parts: manifest.parts.clone() };
                self.templates.pull(
                    domain,
                    manifest,
                    template.lender.clone(),
                    None,
                    &Progress::default(),
                )
            };
            let template = restamp().map_err(&failed)?;
            Ok::<_, ApiError>((Arc::new(Deployment::new(function, code, Some(template))), zip))
        })?;
        drop(turn);
        deployment.template(&self.preparer).await.map_err(|unprepared| match unprepared {
            Unprepared::Host(error) => error,
            Unprepared::Init(_) => Kind::InvalidParameterValue.because(
                "The template cannot be used on this host, and its function failed to initialise",
            ),
        })?;
        self.catalog.put(&deployment, zip, old.as_ref()).await.and(Ok(deployment))
    }

    /// The function whose template has this name.
    pub fn owner_of(&self, domain: &Domain, template: &Name) -> Option<Arc<Deployment>> {
        let target = Target::unqualified(domain.as_str(), function_of(template)?).ok()?;
        self.catalog.get(&target).ok().map(|entry| entry.deployment)
    }

    async fn unpack(
        &self,
        target: &Target<'_>,
        settings: Settings,
        zip: &[u8],
    ) -> Result<Arc<Deployment>, ApiError> {
        let _turn = self.unpacking.acquire().await;
        block_in_place(|| {
            let code = self.preparer.code.unpack(target.domain, zip)?;
            self.preparer.check_runtime(settings.runtime)?;
            let function = Function::new(target.domain, target.name, settings, zip);
            Ok(Arc::new(Deployment::new(function, code, None)))
        })
    }
}
