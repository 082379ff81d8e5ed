//! This node's index of one pool's packs, as of its last listing.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use parking_lot::{Mutex, RwLock};
use quickmatch_mmtemplate::Hash;

use super::bucket::{Bucket, side_by_side};
use super::damaged;
use super::pack::{Label, Pack};

/// A page of a pack.
pub type Place = (Arc<Pack>, usize);

pub struct Pool {
    pub folder: String,
    index: RwLock<Index>,
    /// Held during a listing, so that callers share one, and share its failure too.
    last: Mutex<Option<Attempt>>,
    is_doubted: AtomicBool,
}

#[derive(Default)]
struct Index {
    packs: BTreeMap<String, Arc<Pack>>,
    /// The keys and sizes of packs that are cut short, or whose tables are damaged.
    broken: BTreeMap<String, u64>,
    pages: HashMap<Hash, Place>,
}

enum Attempt {
    Began(Instant),
    Failed(Instant, ErrorKind, String),
}

impl Pool {
    pub fn new(owner: &str) -> Self {
        let (index, last, is_doubted) = Default::default();
        Self { folder: format!("{owner}/packs/"), index, last, is_doubted }
    }

    pub fn find(&self, hash: &Hash) -> Option<Place> {
        self.index.read().pages.get(hash).cloned()
    }

    pub fn packs(&self) -> Vec<Arc<Pack>> {
        self.index.read().packs.values().cloned().collect()
    }

    pub fn broken(&self) -> BTreeMap<String, u64> {
        self.index.read().broken.clone()
    }

    /// Enters a pack that has just been stored.
    pub fn add(&self, pack: Pack) {
        // A listing that began before it was stored would take it for deleted.
        let _no_listing = self.last.lock();
        self.index.write().add(pack.into());
    }

    /// Has the next refresh list the pool, however recent the last.
    pub fn doubt(&self) {
        self.is_doubted.store(true, SeqCst);
    }

    /// Lists the pool, unless a listing has begun `since` then.
    pub fn refresh(&self, bucket: &dyn Bucket, since: Instant) -> io::Result<()> {
        let (asked, mut last) = (Instant::now(), self.last.lock());
        let (began, is_doubted) = (Instant::now(), self.is_doubted.swap(false, SeqCst));
        match &*last {
            Some(Attempt::Began(then)) if *then > since && !is_doubted => return Ok(()),
            Some(Attempt::Failed(then, kind, why)) if *then > asked => {
                return Err(io::Error::new(*kind, why.clone()));
            }
            _ => {}
        }
        let outcome = self.list(bucket);
        *last = Some(match &outcome {
            Ok(()) => Attempt::Began(began),
            Err(error) => Attempt::Failed(Instant::now(), error.kind(), error.to_string()),
        });
        outcome
    }

    fn list(&self, bucket: &dyn Bucket) -> io::Result<()> {
        let objects = bucket.list(&self.folder)?.objects.into_iter();
        let listed = Vec::from_iter(objects.filter_map(|it| {
            Some((format!("{}{}", self.folder, it.name), Label::parse(&it.name)?, it.bytes))
        }));
        let new = Vec::from_iter(listed.iter().filter(|it| !self.index.read().knows(&it.0)));
        let tables = side_by_side(&new, |(key, label, bytes)| {
            let table = bucket.get(key, 0..label.table_len() as u64)?;
            Ok(table.map(|table| match Pack::parse(key.clone(), *label, &table)? {
                pack if pack.bytes() == *bytes => Ok(pack),
                _ => Err(damaged(format!("the pack {key} has the wrong length"))),
            }))
        })?;

        let mut index = self.index.write();
        index.keep(&listed.iter().map(|it| &it.0).collect());
        for ((key, _, bytes), table) in new.into_iter().zip(tables) {
            match table {
                Some(Ok(pack)) => index.add(pack.into()),
                Some(Err(why)) if why.kind() == ErrorKind::InvalidData => {
                    tracing::warn!("In S3, {why}");
                    index.broken.insert(key.clone(), *bytes);
                }
                Some(Err(other)) => return Err(other),
                // It was collected after it was listed.
                None => {}
            }
        }
        Ok(())
    }
}

impl Index {
    fn knows(&self, key: &str) -> bool {
        self.packs.contains_key(key) || self.broken.contains_key(key)
    }

    fn add(&mut self, pack: Arc<Pack>) {
        if self.packs.contains_key(&pack.key) {
            return;
        }
        for (at, hash) in pack.hashes.iter().enumerate() {
            self.pages.entry(*hash).or_insert_with(|| (pack.clone(), at));
        }
        self.packs.insert(pack.key.clone(), pack);
    }

    /// Forgets all other packs. If there are any it starts afresh, since their pages may have copies.
    fn keep(&mut self, keys: &HashSet<&String>) {
        self.broken.retain(|key, _| keys.contains(key));
        if !self.packs.keys().all(|key| keys.contains(key)) {
            self.pages.clear();
            let all = std::mem::take(&mut self.packs).into_values();
            all.filter(|pack| keys.contains(&pack.key)).for_each(|pack| self.add(pack));
        }
    }
}
