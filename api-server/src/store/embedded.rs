//! The store of a single node: one redb file.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use redb::{Database, ReadableDatabase, ReadableTable, TableDefinition};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::{Change, Revision, Store, SwapError, Watch};
use crate::versioned::check_format;

const FORMAT: u64 = 1;

/// `format`, and the last `revision`.
const META: TableDefinition<&str, u64> = TableDefinition::new("meta");

/// Each key's revision and value.
const ENTRIES: TableDefinition<&str, (u64, &[u8])> = TableDefinition::new("entries");

/// A [`Store`] in a file.
pub struct Embedded(Arc<Mutex<Inner>>);

/// One lock covers both, so that a watcher neither misses a write nor sees it out of order.
struct Inner {
    database: Database,
    watchers: Vec<(String, mpsc::UnboundedSender<Change>)>,
}

impl Embedded {
    /// Opens the store at `path`, making it if there is none.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Functions' environments hold secrets.
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
        let name = path.display().to_string();
        let (database, format) = Self::initialise(file)
            .map_err(|error| io::Error::other(format!("cannot open {name}: {error}")))?;
        check_format(&name, format, FORMAT)?;
        Ok(Self(Arc::new(Mutex::new(Inner { database, watchers: Vec::new() }))))
    }

    fn initialise(file: File) -> Result<(Database, u64), redb::Error> {
        let database = Database::builder().create_file(file)?;
        let transaction = database.begin_write()?;
        let found = transaction.open_table(META)?.get("format")?.map(|format| format.value());
        if found.is_none() {
            transaction.open_table(META)?.insert("format", FORMAT)?;
            transaction.open_table(ENTRIES)?;
            transaction.commit()?;
        }
        Ok((database, found.unwrap_or(FORMAT)))
    }
}

impl Inner {
    /// Returns `None` on a conflict.
    fn write(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: Option<&[u8]>,
    ) -> Result<Option<Revision>, redb::Error> {
        let transaction = self.database.begin_write()?;
        let revision = {
            let mut entries = transaction.open_table(ENTRIES)?;
            if entries.get(key)?.map(|entry| Revision(entry.value().0)) != expected {
                return Ok(None);
            }
            let mut meta = transaction.open_table(META)?;
            let revision = meta.get("revision")?.map_or(0, |last| last.value()) + 1;
            meta.insert("revision", revision)?;
            match value {
                Some(value) => entries.insert(key, (revision, value))?,
                None => entries.remove(key)?,
            };
            revision
        };
        transaction.commit()?;
        Ok(Some(Revision(revision)))
    }

    fn read(&self, prefix: &str) -> Result<Vec<Change>, redb::Error> {
        let mut present = Vec::new();
        for entry in self.database.begin_read()?.open_table(ENTRIES)?.range(prefix..)? {
            let (key, stored) = entry?;
            let (key, (revision, value)) = (key.value(), stored.value());
            if !key.starts_with(prefix) {
                break;
            }
            let revision = Revision(revision);
            present.push(Change { key: key.into(), value: Some(value.into()), revision });
        }
        Ok(present)
    }
}

#[async_trait]
impl Store for Embedded {
    async fn swap(
        &self,
        key: &str,
        expected: Option<Revision>,
        value: Option<Vec<u8>>,
    ) -> Result<Revision, SwapError> {
        let (inner, key) = (self.0.clone(), key.to_owned());
        let swap = move || {
            let mut inner = inner.lock();
            let written = inner.write(&key, expected, value.as_deref());
            let revision = written.map_err(io::Error::other)?.ok_or(SwapError::Conflict)?;
            let change = Change { key, value, revision };
            inner.watchers.retain(|(prefix, watcher)| {
                !change.key.starts_with(prefix) || watcher.send(change.clone()).is_ok()
            });
            Ok(revision)
        };
        spawn_blocking(swap).await.map_err(io::Error::from)?
    }

    async fn watch(&self, prefix: &str) -> io::Result<Watch> {
        let (inner, prefix) = (self.0.clone(), prefix.to_owned());
        let watch = move || {
            let mut inner = inner.lock();
            let present = inner.read(&prefix).map_err(io::Error::other)?;
            let (watcher, changes) = mpsc::unbounded_channel();
            inner.watchers.push((prefix, watcher));
            Ok(Watch { present, changes })
        };
        spawn_blocking(watch).await?
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    const KEYS: &[&str] = &["a", "a/1", "a/2", "b/1"];

    #[tokio::test]
    async fn of_racing_creators_exactly_one_wins() {
        let dir = tempfile::tempdir().unwrap();
        let store = Arc::new(Embedded::open(&dir.path().join("db")).unwrap());
        let mut racers = tokio::task::JoinSet::new();
        for racer in 0..8 {
            let store = store.clone();
            racers.spawn(async move { store.swap("key", None, Some(vec![racer])).await });
        }
        assert_eq!(racers.join_all().await.iter().flatten().count(), 1);
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        {
            let database = Database::create(&path).unwrap();
            let transaction = database.begin_write().unwrap();
            transaction.open_table(META).unwrap().insert("format", FORMAT + 1).unwrap();
            transaction.commit().unwrap();
        }
        let error = Embedded::open(&path).err().unwrap().to_string();
        assert!(error.contains("db is in format 2"), "{error}");
    }

    /// Applies `(key, whether to expect rightly, value)` to a store and to a map.
    async fn agrees_with_a_map(swaps: Vec<(&str, bool, Option<u8>)>) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        let store = Embedded::open(&path).unwrap();
        let mut watch = store.watch("a/").await.unwrap();
        let (mut model, mut last) = (BTreeMap::<&str, Change>::new(), Revision::default());
        for (key, rightly, value) in swaps {
            let value = value.map(|byte| vec![byte]);
            let actual = model.get(key).map(|change| change.revision);
            if !rightly {
                let refused = store.swap(key, actual.xor(Some(last)), value).await;
                assert!(matches!(refused, Err(SwapError::Conflict)));
                continue;
            }
            let revision = store.swap(key, actual, value.clone()).await.unwrap();
            assert!(revision > std::mem::replace(&mut last, revision));
            let change = Change { key: key.into(), value, revision };
            let seen = watch.changes.try_recv().ok();
            assert_eq!(seen.as_ref(), key.starts_with("a/").then_some(&change));
            model.insert(key, change);
            model.retain(|_, change| change.value.is_some());
        }
        drop(store);
        model.retain(|key, _| key.starts_with("a/"));
        let reopened = Embedded::open(&path).unwrap().watch("a/").await.unwrap();
        assert_eq!(reopened.present, Vec::from_iter(model.into_values()));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 12, ..crate::seeded() })]

        #[test]
        fn swaps_are_watched_in_order_and_survive_reopening(
            swaps in vec((select(KEYS), any::<bool>(), any::<Option<u8>>()), 0..24),
        ) {
            tokio::runtime::Runtime::new().unwrap().block_on(agrees_with_a_map(swaps));
        }
    }
}
