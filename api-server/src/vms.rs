//! General microVMs: Linux guests and lone programs, with their uploads.
//!
//! | Module | Does |
//! |---|---|
//! | `request`, `label` | Check what a caller asks for |
//! | `uploads`, `scratch` | Keep files |
//! | `launch` | Starts a VM, by booting or as a clone |
//! | `driver` | Owns a VM's sandbox, in a task that takes one order at a time |
//! | `guest` | Serves its network, and a unikernel's channel |
//! | `saved` | Makes a template of it |
//! | `vm`, `console`, `vsock` | Are what callers see of it |
//!
//! | In the folder | Is |
//! |---|---|
//! | `DOMAIN/uploads/NAME` | An upload. It is replaced, and never changed |
//! | `scratch/` | What is unfinished or running. It is emptied at each start |

mod console;
mod driver;
mod guest;
mod label;
mod launch;
mod request;
mod saved;
mod scratch;
mod uploads;
mod vm;
mod vsock;

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use quickmatch_snapshotd::{Clash, Name, Store};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::block_in_place;

pub use self::console::MAX_INPUT;
use self::driver::Driver;
pub use self::label::Label;
use self::launch::Launcher;
pub use self::request::{CloneRequest, SnapshotRequest, VmRequest};
use self::scratch::Scratch;
pub use self::uploads::UploadInfo;
use self::uploads::Uploads;
pub use self::vm::{Flavour, Shape, Vm, VmInfo, VmStats};
use crate::data_dir::create_private_dir;
use crate::error::{ApiError, Kind, excerpt};
use crate::microvm::MicroVms;
use crate::preparer::Preparer;
use crate::templates::{self, TemplateInfo, refusal};

/// The most VMs at once, with those that have ended and are not yet deleted.
const MAX_VMS: usize = 1000;

/// How many clones of one call are started at once.
const STARTING_AT_ONCE: usize = 8;

/// Every domain's VMs and uploads.
pub struct Vms {
    pub uploads: Uploads,
    templates: Arc<Store>,
    scratch: Arc<Scratch>,
    host: Option<Arc<MicroVms>>,
    /// By domain and id.
    listed: Mutex<BTreeMap<(String, String), Arc<Vm>>>,
    seats: Arc<Semaphore>,
}

impl Vms {
    /// Uses `dir`, making it and `domain`'s folders if need be. It blocks.
    pub fn open(
        dir: &Path,
        domain: &str,
        templates: Arc<Store>,
        host: Option<Arc<MicroVms>>,
    ) -> io::Result<Arc<Self>> {
        create_private_dir(dir)?;
        create_private_dir(&dir.join(domain))?;
        let scratch = Arc::new(Scratch::open(dir.join("scratch"))?);
        Ok(Arc::new(Self {
            uploads: Uploads::open(dir, domain, scratch.clone())?,
            templates,
            scratch,
            host,
            listed: Mutex::default(),
            seats: Arc::new(Semaphore::new(MAX_VMS)),
        }))
    }

    /// Oldest first.
    pub fn list(&self, domain: &str) -> Vec<VmInfo> {
        let listed = self.listed.lock();
        let own = listed.iter().filter(|((owner, _), _)| owner == domain);
        let mut own = Vec::from_iter(own.map(|(_, vm)| vm));
        own.sort_by_key(|vm| vm.created);
        own.into_iter().map(|vm| vm.info()).collect()
    }

    pub fn get(&self, domain: &str, id: &str) -> Result<Arc<Vm>, ApiError> {
        let vm = self.listed.lock().get(&(domain.into(), id.into())).cloned();
        vm.ok_or_else(|| Kind::ResourceNotFound.because(format!("There is no VM {}", excerpt(id))))
    }

    /// Boots a VM.
    pub async fn create(
        self: &Arc<Self>,
        domain: &str,
        request: VmRequest,
        preparer: &Preparer,
    ) -> Result<VmInfo, ApiError> {
        let (boot, ttl) = request.check()?;
        let seat = self.reserve(1)?;
        let driver = self.launcher(domain)?.boot(boot, &self.uploads, preparer).await?;
        Ok(self.admit(domain, driver, seat, ttl))
    }

    /// Starts all the clones that `request` asks for, or none.
    pub async fn restore(
        self: &Arc<Self>,
        domain: &str,
        name: &Name,
        request: CloneRequest,
    ) -> Result<Vec<VmInfo>, ApiError> {
        let (count, ttl) = request.check()?;
        let (launcher, mut seats) = (self.launcher(domain)?, self.reserve(count)?);
        let template = block_in_place(|| launcher.load(name))?;
        let starts = stream::iter(0..count).map(|index| launcher.restore(&template, index == 0));
        let drivers: Vec<_> = starts.buffered(STARTING_AT_ONCE).try_collect().await?;
        let seats = std::iter::from_fn(|| seats.split(1));
        Ok(drivers
            .into_iter()
            .zip(seats)
            .map(|(it, seat)| self.admit(domain, it, seat, ttl))
            .collect())
    }

    /// Saves a VM as a template. The VM is then as it was before, running or paused.
    pub async fn snapshot(
        &self,
        domain: &str,
        vm: &Vm,
        SnapshotRequest { name }: SnapshotRequest,
    ) -> Result<TemplateInfo, ApiError> {
        let (failed, name) = (refusal(format!("store the template {name}")), name.into());
        let (store, domain) = (&self.templates, templates::domain(domain).map_err(&failed)?);
        store.disk().check_room(&domain, &name, Clash::Refuse).map_err(&failed)?;
        let draft = vm.save().await?;
        block_in_place(|| {
            let template = draft.publish(store, &domain, &name).map_err(failed)?;
            // Now, so that the first clone starts as fast as the rest.
            if let Err(error) = store.load(&template) {
                tracing::warn!("The template {name} is stored, but not in memory: {error}");
            }
            Ok(TemplateInfo::new(&name, &template))
        })
    }

    fn launcher<'a>(&'a self, domain: &'a str) -> Result<Launcher<'a>, ApiError> {
        let host =
            self.host.as_deref().ok_or_else(|| ApiError::unsupported("A VM on this backend"))?;
        Ok(Launcher { host, domain, templates: &self.templates, scratch: &self.scratch })
    }

    fn reserve(&self, count: u32) -> Result<OwnedSemaphorePermit, ApiError> {
        self.seats.clone().try_acquire_many_owned(count).map_err(|_| {
            Kind::TooManyRequests.because(format!(
                "There may be {MAX_VMS} VMs, and there is room for {} more. One that has ended \
                 counts until it is deleted",
                self.seats.available_permits()
            ))
        })
    }

    /// Lists a VM, and drives it until it is deleted or its time is up.
    fn admit(
        self: &Arc<Self>,
        domain: &str,
        driver: Driver,
        seat: OwnedSemaphorePermit,
        ttl: Option<Duration>,
    ) -> VmInfo {
        let (vm, life) = Vm::new(driver, ttl);
        let (vms, key, info) = (self.clone(), (domain.to_owned(), vm.id.clone()), vm.info());
        self.listed.lock().insert(key.clone(), vm);
        tokio::spawn(async move {
            let _deleted = life.await;
            vms.listed.lock().remove(&key);
            drop(seat);
        });
        info
    }
}

/// A time as the API gives it.
pub fn rfc3339(time: jiff::Timestamp) -> String {
    format!("{time:.3}")
}
