//! The functions that exist: this node's copy of them, and the way to change them.
//!
//! | Key | Holds |
//! |---|---|
//! | `functions/DOMAIN/NAME` | The [`Family`]. Every swap writes it, and so is guarded by it |
//! | `functions/DOMAIN/NAME/VERSION` | A published [`Function`] |

mod draft;
mod entry;
mod follow;

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use quickmatch_abi::frame::Gates;
use quickmatch_snapshotd as snapshotd;
use uuid::Uuid;

pub use self::draft::Draft;
pub use self::entry::Entry;
use crate::activity::Activity;
use crate::cluster::Members;
use crate::code::CodeStore;
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::function::{Family, Function, Tags, Target, Traits, Version};
use crate::instances::Instances;
use crate::journal::Journals;
use crate::store::{Mirror, Store, SwapError, Writer};
use crate::tenants::{Tenant, Tenants};

const PREFIX: &str = "functions/";

/// Every function of every domain.
pub struct Catalog {
    mirror: Mirror,
    parts: Parts,
    index: RwLock<Index>,
    /// What this node is writing, by revision, so that the work done on it is kept.
    staged: Mutex<HashMap<Uuid, Arc<Deployment>>>,
}

/// What must keep in step with the functions.
pub struct Parts {
    pub tenants: Arc<Tenants>,
    pub code: CodeStore,
    pub templates: Arc<snapshotd::Store>,
    pub instances: Arc<Instances>,
    pub journals: Journals,
    /// Whether guests have protection keys.
    pub has_keys: bool,
    pub members: Option<Arc<Members>>,
}

#[derive(Default)]
struct Index {
    domains: HashMap<String, Shelf>,
    /// The function and the qualifier of each URL, by its id.
    urls: HashMap<String, (Arc<Entry>, String)>,
}

/// One domain's functions.
#[derive(Default)]
struct Shelf {
    entries: BTreeMap<String, Arc<Entry>>,
    usage: Usage,
}

/// What a domain's functions count for against its quotas.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub functions: u64,
    pub versions: u64,
    /// The concurrency that is reserved, and that is provisioned outside that.
    pub promised: u64,
}

impl Catalog {
    /// Reads `store`, and follows it from then on.
    pub async fn open(store: Arc<dyn Store>, parts: Parts) -> io::Result<Arc<Self>> {
        let (index, staged) = Default::default();
        let catalog = Arc::new(Self { mirror: Mirror::new(store), parts, index, staged });
        let copy = catalog.clone();
        catalog.mirror.follow(PREFIX, move |changes| copy.apply(changes)).await?;
        Ok(catalog)
    }

    /// The function that `target` names, whether or not it has that qualifier.
    pub fn get(&self, target: &Target) -> Result<Arc<Entry>, ApiError> {
        self.find(target.domain, target.name).ok_or_else(|| target.not_found())
    }

    /// The version that `target` names. An alias stands for its main one.
    pub fn version(&self, target: &Target) -> Result<Arc<Deployment>, ApiError> {
        self.get(target)?.version(target).cloned()
    }

    /// The function and the qualifier that have a URL.
    pub fn url(&self, id: &str) -> Option<(Arc<Entry>, String)> {
        self.index.read().urls.get(id).cloned()
    }

    /// Up to `count` of `domain`'s functions in order of name, from `first` on.
    pub fn list(&self, domain: &str, first: &str, count: usize) -> Vec<Arc<Entry>> {
        let index = self.index.read();
        let shelf = index.domains.get(domain).into_iter();
        let onward = shelf.flat_map(|shelf| shelf.entries.range(first.to_owned()..));
        onward.take(count).map(|(_, entry)| entry.clone()).collect()
    }

    /// The functions of all domains that `wanted` accepts.
    pub fn matching(&self, wanted: impl Fn(&Entry) -> bool) -> Vec<Arc<Entry>> {
        let index = self.index.read();
        let all = index.domains.values().flat_map(|shelf| shelf.entries.values());
        all.filter(|entry| wanted(entry)).cloned().collect()
    }

    pub fn usage(&self, domain: &str) -> Usage {
        self.index.read().domains.get(domain).map(|shelf| shelf.usage).unwrap_or_default()
    }

    /// The calls that `tenant` may have under way at once.
    pub fn concurrency(&self, tenant: &Tenant) -> u64 {
        u64::from(tenant.account.quotas.concurrency).min(self.capacity())
    }

    /// The instances that there can be, on all nodes.
    pub fn capacity(&self) -> u64 {
        let Parts { members, instances, .. } = &self.parts;
        members.as_ref().map_or(instances.limit() as u64, |members| members.capacity())
    }

    /// What the family `id` has done on this node, which is nothing yet.
    pub fn activity(&self, id: Uuid) -> Arc<Activity> {
        Activity::new(id, &self.parts.journals)
    }

    /// Stores a new function durably, as `change` leaves it.
    pub async fn create<T>(
        &self,
        deployment: &Arc<Deployment>,
        tags: Tags,
        change: impl FnOnce(&mut Draft) -> Result<T, ApiError>,
    ) -> Result<(T, Arc<Entry>), ApiError> {
        let (writer, function) = (self.mirror.writer().await, &deployment.function);
        self.check_vacant(&function.target())?;
        let family = Family::new(deployment.activity.id, function.clone(), tags);
        let mut draft = Draft::new(family, None, deployment.activity.clone());
        draft.replace(deployment);
        let outcome = change(&mut draft)?;
        Ok((outcome, self.commit(&writer, draft).await?))
    }

    pub fn check_vacant(&self, target: &Target) -> Result<(), ApiError> {
        let exists =
            || Kind::ResourceConflict.because(format!("Function already exist: {}", target.name));
        self.get(target).map_or(Ok(()), |_| Err(exists()))
    }

    /// Refuses tags that are wrong anywhere, and those that this host cannot honour.
    pub fn check_tags(&self, target: &Target, tags: &Tags) -> Result<(), ApiError> {
        if Traits::of(tags).gates == Gates::Strict && !self.parts.has_keys {
            return Err(ApiError::invalid(format!(
                "{} has quickmatch:gates=strict, and this host does not enforce protection keys. \
                 See `quickmatch doctor`",
                target.name
            )));
        }
        Traits::check(tags)
    }

    /// Changes a function durably, or not at all. Any qualifier in `target` must exist.
    pub async fn change<T>(
        &self,
        target: &Target<'_>,
        change: impl FnOnce(&mut Draft) -> Result<T, ApiError>,
    ) -> Result<(T, Arc<Entry>), ApiError> {
        let (writer, old) = (self.mirror.writer().await, self.get(target)?);
        old.version(target)?;
        let mut draft = Draft::new(old.family.clone(), Some(old.clone()), old.activity.clone());
        let outcome = change(&mut draft)?;
        Ok((outcome, self.commit(&writer, draft).await?))
    }

    /// Deletes a function with all its versions. Requests that have reached it finish.
    pub async fn delete(&self, target: &Target<'_>) -> Result<(), ApiError> {
        let (writer, old) = (self.mirror.writer().await, self.get(target)?);
        erase(&writer, &old).await
    }

    /// Deletes all that a domain has.
    pub async fn clear(&self, domain: &str) -> Result<(), ApiError> {
        let writer = self.mirror.writer().await;
        for entry in self.list(domain, "", usize::MAX) {
            erase(&writer, &entry).await?;
        }
        Ok(())
    }

    fn find(&self, domain: &str, name: &str) -> Option<Arc<Entry>> {
        self.index.read().domains.get(domain)?.entries.get(name).cloned()
    }

    async fn commit(&self, writer: &Writer<'_>, draft: Draft) -> Result<Arc<Entry>, ApiError> {
        let (Parts { code, tenants, .. }, target) = (&self.parts, draft.family.latest.target());
        let tenant = tenants.living(target.domain)?;
        self.check_tags(&target, &draft.family.tags)?;
        draft.check_quotas(
            self.usage(target.domain),
            &tenant.account,
            self.concurrency(&tenant),
        )?;
        let writes = draft.writes().map_err(|error| ApiError::host("encode a function", error))?;

        let functions = || draft.added.iter().map(|it| &it.function);
        functions().flat_map(Function::blobs).for_each(|blob| _ = code.retain(target.domain, blob));
        self.staged
            .lock()
            .extend(draft.added.iter().map(|it| (it.function.revision_id, it.clone())));
        let swapped = writer.swap(draft.old.as_ref().map(|old| old.revision), writes).await;
        self.staged.lock().clear();
        // If the records may have been written, their code stays until a sweep can tell.
        if !matches!(swapped, Err(SwapError::Io(_) | SwapError::Unavailable(_))) {
            functions()
                .flat_map(Function::blobs)
                .for_each(|blob| code.release(target.domain, blob));
        }
        swapped?;
        self.get(&target)
    }
}

async fn erase(writer: &Writer<'_>, old: &Entry) -> Result<(), ApiError> {
    let writes =
        old.versions.keys().map(|&version| (key(&old.family.latest.target(), version), None));
    Ok(writer.swap(Some(old.revision), writes.collect()).await?)
}

/// No part of a key can hold a slash.
fn key(target: &Target, version: Version) -> String {
    let family = [PREFIX, target.domain, "/", target.name].concat();
    if version == Version::Latest { family } else { format!("{family}/{version}") }
}
