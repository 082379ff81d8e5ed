//! The functions that exist: this node's copy of the store, and the way to change it.
//!
//! Only the store's watch changes the copy. A writer swaps, and then waits to see its own write,
//! so the copy is right whichever node wrote.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::ops::Bound;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use quickmatch_snapshotd as snapshotd;
use tokio::sync::{mpsc, watch};
use tokio::task::block_in_place;
use uuid::Uuid;

use crate::code::CodeStore;
use crate::deployment::Deployment;
use crate::error::{ApiError, Kind};
use crate::function::{Function, KEY_PREFIX, Target, domain_prefix};
use crate::instances::Instances;
use crate::store::{Change, Revision, Store, SwapError};
use crate::versioned::Versioned;

/// A function as it was at one moment. A change that is based on it fails if that has passed.
#[derive(Clone)]
pub struct Entry {
    pub deployment: Arc<Deployment>,
    revision: Revision,
}

/// Every function of every domain.
pub struct Catalog {
    store: Box<dyn Store>,
    code: CodeStore,
    templates: Arc<snapshotd::Store>,
    instances: Arc<Instances>,
    entries: RwLock<BTreeMap<String, Entry>>,
    /// What this node is writing, so that the work done on it is kept when the write is seen.
    staged: Mutex<HashMap<Uuid, Arc<Deployment>>>,
    seen: watch::Sender<Revision>,
}

impl Catalog {
    /// Reads `store`, and follows it from then on.
    pub async fn open(
        store: Box<dyn Store>,
        code: CodeStore,
        templates: Arc<snapshotd::Store>,
        instances: Arc<Instances>,
    ) -> io::Result<Arc<Self>> {
        let watch = store.watch(KEY_PREFIX).await?;
        let (entries, staged, seen) = Default::default();
        let catalog = Arc::new(Self { store, code, templates, instances, entries, staged, seen });
        watch.present.into_iter().try_for_each(|change| catalog.apply(change))?;
        tokio::spawn(catalog.clone().follow(watch.changes));
        Ok(catalog)
    }

    pub fn get(&self, target: &Target) -> Result<Entry, ApiError> {
        self.entries.read().get(&target.key()).cloned().ok_or_else(|| target.not_found())
    }

    /// Up to `count` of `domain`'s functions, in a stable order, from the one after `after`.
    pub fn list(&self, domain: &str, after: Option<&Target>, count: usize) -> Vec<Arc<Deployment>> {
        let prefix = domain_prefix(domain);
        let from = after.map_or_else(|| prefix.clone(), Target::key);
        let entries = self.entries.read();
        let onward = entries.range((Bound::Excluded(from), Bound::Unbounded));
        let owned = onward.take_while(|(key, _)| key.starts_with(&prefix));
        owned.take(count).map(|(_, entry)| entry.deployment.clone()).collect()
    }

    /// Stores a function durably, in place of `old`, or where there is none.
    pub async fn put(
        &self,
        deployment: &Arc<Deployment>,
        zip: Vec<u8>,
        old: Option<&Entry>,
    ) -> Result<(), ApiError> {
        let function = &deployment.function;
        let failed = |error| ApiError::host("store the function", error);
        let record = function.encode().map_err(failed)?;
        block_in_place(move || self.code.save(function, &zip)).map_err(failed)?;
        self.staged.lock().insert(function.revision_id, deployment.clone());
        let swapped = self.swap(function, old, Some(record)).await;
        self.staged.lock().remove(&function.revision_id);
        swapped.map_err(|error| match error {
            // The record may have been written, so its code stays until a sweep can tell.
            SwapError::Io(error) => failed(error),
            SwapError::Conflict => {
                self.code.remove(function);
                if old.is_some() { changed_meanwhile(function) } else { exists(&function.name) }
            }
        })
    }

    /// Deletes a function. Requests that have reached it finish.
    pub async fn delete(&self, entry: &Entry) -> Result<(), ApiError> {
        let function = &entry.deployment.function;
        self.swap(function, Some(entry), None).await.map_err(|error| match error {
            SwapError::Io(error) => ApiError::host("delete the function", error),
            SwapError::Conflict => changed_meanwhile(function),
        })
    }

    async fn swap(
        &self,
        function: &Function,
        old: Option<&Entry>,
        record: Option<Vec<u8>>,
    ) -> Result<(), SwapError> {
        let revision = self.store.swap(&function.key(), old.map(|it| it.revision), record).await?;
        self.seen.subscribe().wait_for(|&seen| seen >= revision).await.map_err(io::Error::other)?;
        Ok(())
    }

    async fn follow(self: Arc<Self>, mut changes: mpsc::UnboundedReceiver<Change>) {
        while let Some(change) = changes.recv().await {
            let revision = change.revision;
            if let Err(error) = block_in_place(|| self.apply(change)) {
                tracing::error!("Could not follow a change to the functions: {error}");
            }
            self.seen.send_replace(revision);
        }
    }

    fn apply(&self, Change { key, value, revision }: Change) -> io::Result<()> {
        let new =
            value.map(|record| Function::decode(&record, &key)).transpose()?.map(|function| {
                let staged = self.staged.lock().remove(&function.revision_id);
                staged.unwrap_or_else(|| Arc::new(Deployment::stored(function, &self.templates)))
            });
        let old = match new.clone() {
            Some(deployment) => self.entries.write().insert(key, Entry { deployment, revision }),
            None => self.entries.write().remove(&key),
        };
        if let Some(Entry { deployment, .. }) = old {
            deployment.retire(&self.templates);
            self.instances.clear(&deployment);
            self.code.remove(&deployment.function);
        }
        // Only now, so that no template of the old revision can take the name back.
        new.iter().for_each(|deployment| deployment.list(&self.templates));
        Ok(())
    }
}

/// The error for a name that is taken.
pub fn exists(name: &str) -> ApiError {
    Kind::ResourceConflict.because(format!("Function already exist: {name}"))
}

fn changed_meanwhile(function: &Function) -> ApiError {
    Kind::ResourceConflict
        .because(format!("Another request changed the function {} meanwhile", function.name))
}
