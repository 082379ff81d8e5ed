//! The parts of a running server, and the operations that take several of them.

use std::io;
use std::sync::Arc;

use quickmatch_image::RuntimeStore;
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

use crate::account::Account;
use crate::backend::Backend;
use crate::catalog::{self, Catalog, Entry};
use crate::code::CodeStore;
use crate::data_dir::DataDir;
use crate::deployment::Deployment;
use crate::error::ApiError;
use crate::function::{Function, Settings, Target};
use crate::instances::Instances;
use crate::preparer::{Preparer, Unprepared};
use crate::store::Embedded;
use crate::vms::Vms;

/// How many zips may be unpacked at once. Each takes a core, and up to 250 MiB of disk.
const UNPACKING_AT_ONCE: usize = 4;

/// What every request handler is given.
pub struct Node {
    pub account: Account,
    pub catalog: Arc<Catalog>,
    pub instances: Arc<Instances>,
    pub preparer: Preparer,
    pub vms: Arc<Vms>,
    unpacking: Semaphore,
}

impl Node {
    /// Loads what `data` holds. Its background tasks end with the Tokio runtime.
    pub async fn open(
        data: &DataDir,
        instances: Instances,
        runtimes: RuntimeStore,
        backend: Arc<dyn Backend>,
    ) -> io::Result<Self> {
        let account = data.account()?;
        let store = Box::new(Embedded::open(&data.join("metadata.redb"))?);
        let code = CodeStore::open(data.join("code"), &account.id)?;
        let instances = Arc::new(instances);
        let catalog = Catalog::open(store, code.clone(), instances.clone()).await?;
        let deployments = catalog.list(&account.id, None, usize::MAX);
        code.sweep(&account.id, deployments.iter().map(|it| &it.function))?;
        tokio::spawn(instances.clone().age());
        let vms = Vms::open(&data.join("vms"), &account.id, backend.clone().microvms())?;
        let preparer = Preparer::new(backend, code, runtimes, account.hash_seed);
        let unpacking = Semaphore::new(UNPACKING_AT_ONCE);
        Ok(Self { account, catalog, instances, preparer, vms, unpacking })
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

    async fn unpack(
        &self,
        target: &Target<'_>,
        settings: Settings,
        zip: &[u8],
    ) -> Result<Arc<Deployment>, ApiError> {
        let _turn = self.unpacking.acquire().await;
        block_in_place(|| {
            let code_image = self.preparer.code.image(target.domain, zip)?;
            self.preparer.check_runtime(settings.runtime)?;
            let function = Function::new(target.domain, target.name, settings, zip);
            Ok(Arc::new(Deployment::new(function, code_image)))
        })
    }
}
