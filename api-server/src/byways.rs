//! The byways that exist: this node's copy of them, and the way to change them. `packets` runs them.

mod programs;
mod request;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use self::programs::Programs;
pub use self::request::{Byway, NetworkFunction};
use crate::account::OPERATOR;
use crate::error::{ApiError, Kind, excerpt};
use crate::store::{Change, Mirror, Revision, Store, SwapError};
use crate::versioned::Versioned;

const PREFIX: &str = "byways/";

/// Network functions, of any account but the operator's, and of all together.
const MAX_OF_ACCOUNT: usize = 32;
const MAX_FUNCTIONS: usize = 256;

/// A domain, and a name.
pub type Key = (String, String);

#[derive(Serialize, Deserialize)]
pub struct Stored {
    /// It is new with each replacement.
    pub id: Uuid,
    pub byway: Byway,
}

impl Versioned for Stored {
    const FORMAT: u32 = 1;
}

/// Every byway of every domain.
pub struct Byways {
    pub programs: Programs,
    mirror: Mirror,
    by_key: RwLock<BTreeMap<Key, (Arc<Stored>, Revision)>>,
}

impl Byways {
    /// Reads `store`, and follows it from then on.
    pub async fn open(store: Arc<dyn Store>, folder: PathBuf) -> io::Result<Arc<Self>> {
        let (programs, mirror) = (Programs::open(folder)?, Mirror::new(store));
        let byways = Arc::new(Self { programs, mirror, by_key: RwLock::default() });
        let copy = byways.clone();
        let apply = move |changes: Vec<_>| changes.into_iter().try_for_each(|it| copy.apply(it));
        byways.mirror.follow(PREFIX, apply).await?;
        byways.programs.sweep(&byways.all().iter().map(|it| it.1.id).collect())?;
        Ok(byways)
    }

    /// In order of key.
    pub fn all(&self) -> Vec<(Key, Arc<Stored>)> {
        self.by_key.read().iter().map(|(key, it)| (key.clone(), it.0.clone())).collect()
    }

    pub fn of(&self, domain: &str) -> Vec<(Key, Arc<Stored>)> {
        self.all().into_iter().filter(|it| it.0.0 == domain).collect()
    }

    pub fn get(&self, key: &Key) -> Result<Arc<Stored>, ApiError> {
        let missing =
            || Kind::ResourceNotFound.because(format!("There is no byway {}", excerpt(&key.1)));
        self.by_key.read().get(key).map(|it| it.0.clone()).ok_or_else(missing)
    }

    /// Whether `byway` could be stored now.
    pub fn check_room(&self, key: &Key, byway: &Byway, is_new: bool) -> Result<(), ApiError> {
        let conflict = |why| Err(Kind::ResourceConflict.because(why));
        match self.get(key) {
            Ok(_) if is_new => return conflict(format!("There is already a byway {}", key.1)),
            Err(missing) if !is_new => return Err(missing),
            _ => {}
        }
        let (mut own, mut all) = (byway.functions.len(), byway.functions.len());
        for ((domain, name), other) in self.all().into_iter().filter(|it| it.0 != *key) {
            all += other.byway.functions.len();
            if domain == key.0 {
                own += other.byway.functions.len();
                if let Some(port) = other.byway.ports.iter().find(|it| byway.ports.contains(it)) {
                    return conflict(format!("The byway {name} has {port}. Add to its chain"));
                }
            }
        }
        if all > MAX_FUNCTIONS || own > MAX_OF_ACCOUNT && key.0 != OPERATOR.0 {
            return Err(Kind::TooManyRequests.because(format!(
                "An account may have {MAX_OF_ACCOUNT} network functions, and all together {MAX_FUNCTIONS}"
            )));
        }
        Ok(())
    }

    /// Stores it durably.
    pub async fn put(&self, key: &Key, stored: &Stored, is_new: bool) -> Result<(), ApiError> {
        let writer = self.mirror.writer().await;
        self.check_room(key, &stored.byway, is_new)?;
        let record = stored.encode().map_err(|error| ApiError::host("encode a byway", error))?;
        Ok(writer.swap(self.revision(key), vec![(path(key), Some(record))]).await?)
    }

    pub async fn remove(&self, key: &Key) -> Result<(), SwapError> {
        let writer = self.mirror.writer().await;
        writer.swap(self.revision(key), vec![(path(key), None)]).await
    }

    /// Removes all that a domain has.
    pub async fn clear(&self, domain: &str) -> Result<(), SwapError> {
        for (key, _) in self.of(domain) {
            self.remove(&key).await?;
        }
        Ok(())
    }

    fn revision(&self, key: &Key) -> Option<Revision> {
        self.by_key.read().get(key).map(|it| it.1)
    }

    fn apply(&self, Change { key: path, value, revision }: Change) -> io::Result<()> {
        let (domain, name) = path[PREFIX.len()..].split_once('/').unwrap_or_default();
        let (key, new) = ((domain.into(), name.into()), value.map(|it| Stored::decode(&it, &path)));
        let (id, old) = match new.transpose()? {
            Some(new) => (Some(new.id), self.by_key.write().insert(key, (new.into(), revision))),
            None => (None, self.by_key.write().remove(&key)),
        };
        old.iter().filter(|old| Some(old.0.id) != id).for_each(|old| self.programs.remove(&old.0));
        Ok(())
    }
}

fn path((domain, name): &Key) -> String {
    format!("{PREFIX}{domain}/{name}")
}
