//! The parts of a running server.

mod deploy;
mod install;
mod removal;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use quickmatch_image::RuntimeStore;
use quickmatch_snapshotd::{self as snapshotd, Domain, Name};
use tokio::sync::Semaphore;
use tokio::task::block_in_place;

pub use self::deploy::{UPLOAD, Update};
use crate::activity::Turn;
use crate::backend::{Backend, Log, PrepareError, Spec, Template, async_trait};
use crate::byways::Byways;
use crate::catalog::{Catalog, Parts};
use crate::cluster::{self, Cluster, Courier};
use crate::code::CodeStore;
use crate::config::Config;
use crate::data_dir::{DataDir, METADATA};
use crate::deployment::Deployment;
use crate::doors::{self, Doors};
use crate::error::{ApiError, Kind};
use crate::events::{self, Queue};
use crate::function::Target;
use crate::instances::Instances;
use crate::journal::Journals;
use crate::layers::Layers;
use crate::links::Links;
use crate::packets::Packets;
use crate::preparer::Preparer;
use crate::registries::Registries;
use crate::roles::Roles;
use crate::shm::Hub;
use crate::standby::{self, Standbys};
use crate::store::{Embedded, Store};
use crate::templates::function_of;
use crate::tenants::Tenants;
use crate::vms::Vms;

/// How many zips may be unpacked at once. Each takes a core, and up to 250 MiB of disk.
const UNPACKING_AT_ONCE: usize = 4;

/// How many imports, pulls, collections and the like may run at once. Each takes a thread.
const LONG_WORK_AT_ONCE: u64 = 16;

/// How many of those any account but the operator's may have.
const LONG_WORK_EACH: u64 = 4;

/// How long a line of a function's log may wait for the disk.
const LOG_DELAY: Duration = Duration::from_millis(100);

/// What every request handler is given.
pub struct Node {
    pub tenants: Arc<Tenants>,
    pub catalog: Arc<Catalog>,
    pub layers: Arc<Layers>,
    pub instances: Arc<Instances>,
    pub standbys: Standbys,
    pub events: Queue,
    pub preparer: Preparer,
    pub templates: Arc<snapshotd::Store>,
    pub vms: Arc<Vms>,
    pub links: Links,
    pub hub: Arc<Hub>,
    pub doors: Doors,
    pub byways: Arc<Byways>,
    pub packets: Option<Packets>,
    pub cluster: Option<Arc<Cluster>>,
    /// The invocations that its instances have under way.
    pub running: Arc<AtomicU32>,
    /// If not, it only keeps templates.
    pub runs_guests: bool,
    long_work: Arc<AtomicU32>,
    registries: Registries,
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
        config: &Config,
        mut links: Links,
        runtimes: RuntimeStore,
        templates: Arc<snapshotd::Store>,
        backend: Option<Arc<dyn Backend>>,
        packets: Option<Packets>,
    ) -> io::Result<Arc<Self>> {
        let (runs_guests, backend) = (backend.is_some(), backend.unwrap_or(Arc::new(NoGuests)));
        let (store, cluster): (Arc<dyn Store>, _) = match &config.cluster {
            Some(settings) => {
                let cluster =
                    Cluster::open(settings, config, data, &templates, links.endpoint()).await?;
                links = links.signed_by(cluster.link_secret);
                (cluster.store.clone(), Some(cluster))
            }
            None => {
                cluster::check_alone(data)?;
                (Arc::new(Embedded::open(&data.join(METADATA))?), None)
            }
        };
        let tenants =
            Tenants::open(store.clone(), config.egress.clone(), data.credentials()).await?;
        let code = CodeStore::open(data.join("code"))?;
        let journals = Journals::open(data.join("logs"), config.log_bytes)?;
        let instances = Arc::new(Instances::new(config));
        let layers = Layers::open(store.clone(), code.clone()).await?;
        let byways = Byways::open(store.clone(), data.join("byways")).await?;
        let parts = Parts {
            tenants: tenants.clone(),
            code: code.clone(),
            templates: templates.clone(),
            instances: instances.clone(),
            journals: journals.clone(),
            has_keys: config.has_keys,
            members: cluster.as_ref().map(|it| it.members.clone()),
        };
        let catalog = Catalog::open(store, parts).await?;
        code.sweep()?;
        journals.sweep(&catalog.matching(|_| true).iter().map(|it| it.family.id).collect())?;
        let vms = Vms::open(&data.join("vms"), templates.clone(), backend.clone().microvms())?;
        let roles = Roles::new(config.roles.clone())?;
        let hub = Hub::new(config, backend.clone().microvms());
        let courier = cluster.clone().map(|cluster| {
            let (code, templates, tenants) = (code.clone(), templates.clone(), tenants.clone());
            Arc::new(Courier { cluster, code, templates, tenants })
        });
        let preparer = Preparer::new(
            backend,
            code,
            templates.clone(),
            runtimes,
            tenants.clone(),
            roles,
            hub.clone(),
        )
        .with_courier(courier);
        let node = Arc::new(Self {
            tenants,
            catalog,
            layers,
            instances,
            standbys: Standbys::default(),
            events: Queue::open(&data.join("events.redb"), config.retry_delay)?,
            preparer,
            templates,
            vms,
            links,
            hub: hub.clone(),
            doors: Doors::new(config),
            byways,
            packets,
            cluster,
            running: Arc::default(),
            runs_guests,
            long_work: Arc::default(),
            registries: Registries::new(config.registries.clone())?,
            unpacking: Semaphore::new(UNPACKING_AT_ONCE),
        });
        hub.node.get_or_init(|| Arc::downgrade(&node));
        if runs_guests {
            events::resume(&node);
            tokio::spawn(node.instances.clone().age());
            tokio::spawn(standby::keep(node.clone()));
            tokio::spawn(doors::keep(node.clone()));
            tokio::spawn(node.clone().keep_logs());
        }
        Ok(node)
    }

    /// The version whose template has this name.
    pub fn owner_of(&self, domain: &Domain, template: &Name) -> Option<Arc<Deployment>> {
        let target = Target::parse(domain.as_str(), function_of(template)?, None).ok()?;
        self.catalog.get(&target).ok()?.versions.get(&target.qualifier().parse().ok()?).cloned()
    }

    /// A turn at long work, unless all that `domain` may have are in use.
    pub fn long_turn(&self, domain: &str) -> Result<[Turn; 2], ApiError> {
        let tenant = self.tenants.living(domain)?;
        let own = if tenant.account.is_operator() { LONG_WORK_AT_ONCE } else { LONG_WORK_EACH };
        let take = |count, limit| {
            let why =
                format!("At most {limit} long operations on templates and images may run at once");
            Turn::take(count, limit).ok_or(Kind::TooManyRequests.because(why))
        };
        Ok([take(&tenant.shares.long_work, own)?, take(&self.long_work, LONG_WORK_AT_ONCE)?])
    }

    /// Whether any call would fail if it stopped now.
    pub fn has_calls(&self) -> bool {
        self.running.load(Relaxed) > 0
            || self.cluster.as_ref().is_some_and(|it| it.calls.load(Relaxed) > 0)
    }

    /// Writes what functions have printed.
    pub fn flush_logs(&self) {
        for entry in self.catalog.matching(|entry| entry.activity.journal.has_pending()) {
            if let Err(error) = block_in_place(|| entry.activity.journal.flush()) {
                tracing::warn!("{}: could not write its log: {error}", entry.family.latest.name);
            }
        }
    }

    async fn keep_logs(self: Arc<Self>) {
        loop {
            tokio::time::sleep(LOG_DELAY).await;
            self.flush_logs();
        }
    }
}
