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
use std::sync::atomic::AtomicU32;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use quickmatch_snapshotd::{Clash, Name, Store};
use tokio::task::block_in_place;

pub use self::console::MAX_INPUT;
use self::driver::Driver;
pub use self::label::Label;
use self::launch::Launcher;
pub use self::request::{CloneRequest, SnapshotRequest, VmRequest, within};
use self::scratch::Scratch;
pub use self::uploads::{UploadInfo, Uploads};

pub use self::vm::{Flavour, Shape, Vm, VmInfo, VmStats};
use crate::activity::Turn;
use crate::data_dir::create_private_dir;
use crate::error::{ApiError, Kind, excerpt};
use crate::microvm::MicroVms;
use crate::preparer::Preparer;
use crate::templates::{self, TemplateInfo, refusal};
use crate::tenants::Tenant;

/// The most VMs at once, with those that have ended and are not yet deleted.
const MAX_VMS: u32 = 1000;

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
    count: Arc<AtomicU32>,
}

/// A VM's place in the server's count, and in its account's.
type Seat = [Turn; 2];

impl Vms {
    /// Uses `dir`, making it if need be. It blocks.
    pub fn open(
        dir: &Path,
        templates: Arc<Store>,
        host: Option<Arc<MicroVms>>,
    ) -> io::Result<Arc<Self>> {
        create_private_dir(dir)?;
        let scratch = Arc::new(Scratch::open(dir.join("scratch"))?);
        Ok(Arc::new(Self {
            uploads: Uploads::new(dir, scratch.clone()),
            templates,
            scratch,
            host,
            listed: Mutex::default(),
            count: Arc::default(),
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

    /// Of all domains.
    pub fn count(&self) -> usize {
        self.listed.lock().len()
    }

    /// Those that have published ports, with their domains and ids.
    pub fn published(&self) -> Vec<((String, String), Arc<Vm>)> {
        let listed = self.listed.lock();
        listed
            .iter()
            .filter(|it| !it.1.ports.lock().ports.is_empty())
            .map(|(key, vm)| (key.clone(), vm.clone()))
            .collect()
    }

    /// Boots a VM.
    pub async fn create(
        self: &Arc<Self>,
        tenant: &Tenant,
        request: VmRequest,
        preparer: &Preparer,
    ) -> Result<VmInfo, ApiError> {
        let (boot, ttl) = request.check()?;
        let seat = self.seat(tenant)?;
        let driver = self.launcher(tenant)?.boot(boot, &self.uploads, preparer).await?;
        Ok(self.admit(tenant.domain(), driver, seat, ttl))
    }

    /// Starts all the clones that `request` asks for, or none.
    pub async fn restore(
        self: &Arc<Self>,
        tenant: &Tenant,
        name: &Name,
        request: CloneRequest,
    ) -> Result<Vec<VmInfo>, ApiError> {
        let (count, ttl) = request.check()?;
        let (launcher, domain) = (self.launcher(tenant)?, tenant.domain());
        let seats = (0..count).map(|_| self.seat(tenant)).collect::<Result<Vec<_>, _>>()?;
        let template = block_in_place(|| launcher.load(name))?;
        let starts = stream::iter(0..count).map(|index| launcher.restore(&template, index == 0));
        let drivers: Vec<_> = starts.buffered(STARTING_AT_ONCE).try_collect().await?;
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

    /// Deletes a domain's VMs and uploads.
    pub async fn clear(&self, domain: &str) -> Result<(), ApiError> {
        let own =
            Vec::from_iter(self.listed.lock().clone().into_iter().filter(|it| it.0.0 == domain));
        for (_, vm) in own {
            vm.delete().await;
        }
        self.uploads.clear(domain)
    }

    fn launcher<'a>(&'a self, tenant: &'a Tenant) -> Result<Launcher<'a>, ApiError> {
        let host =
            self.host.as_deref().ok_or_else(|| ApiError::unsupported("A VM on this backend"))?;
        let (domain, policy) = (tenant.domain(), tenant.egress.policy(None).into());
        Ok(Launcher { host, domain, policy, templates: &self.templates, scratch: &self.scratch })
    }

    fn seat(&self, tenant: &Tenant) -> Result<Seat, ApiError> {
        let take = |count, limit: u32, whose: &str| {
            Turn::take(count, limit.into()).ok_or_else(|| {
                Kind::TooManyRequests.because(format!(
                    "The {whose} may have {limit} VMs. One that has ended counts until it is deleted"
                ))
            })
        };
        Ok([
            take(&self.count, MAX_VMS, "server")?,
            take(&tenant.shares.vms, tenant.account.quotas.vms, "account")?,
        ])
    }

    /// Lists a VM, and drives it until it is deleted or its time is up.
    fn admit(
        self: &Arc<Self>,
        domain: &str,
        driver: Driver,
        seat: Seat,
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
