//! The store of a single node: one redb file.

use std::io;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use redb::{ReadableDatabase, ReadableTable, TableDefinition};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::{Change, Revision, Store, SwapError, Watch, Write};
use crate::database::{Database, META};

const FORMAT: u64 = 1;

/// Each key's revision and value.
const ENTRIES: TableDefinition<&str, (u64, &[u8])> = TableDefinition::new("entries");

/// A [`Store`] in a file.
pub struct Embedded(Arc<Mutex<Inner>>);

/// One lock covers both, so that a watcher neither misses a write nor sees it out of order.
struct Inner {
    database: Database,
    watchers: Vec<(String, mpsc::UnboundedSender<Vec<Change>>)>,
    /// The last swap, if it failed and yet may have been made, with the revision that it would have.
    in_doubt: Option<(Revision, Vec<Write>)>,
}

impl Embedded {
    /// Opens the store at `path`, making it if there is none.
    pub fn open(path: &Path) -> io::Result<Self> {
        let database =
            Database::open(path, FORMAT, |transaction| transaction.open_table(ENTRIES).map(drop))?;
        Ok(Self(Arc::new(Mutex::new(Inner { database, watchers: Vec::new(), in_doubt: None }))))
    }
}

impl Inner {
    fn swap(
        &mut self,
        expected: Option<Revision>,
        writes: Vec<Write>,
    ) -> Result<Revision, SwapError> {
        let Revision(last) = self.settle()?;
        let revision = Revision(last + 1);
        match self.database.with(|database| write(database, expected, &writes, revision)) {
            Ok(true) => self.tell(revision, &writes),
            Ok(false) => return Err(SwapError::Conflict),
            Err(error) => {
                self.in_doubt = Some((revision, writes));
                return Err(error.into());
            }
        }
        Ok(revision)
    }

    /// Gives the last revision, once the watchers have heard of it.
    fn settle(&mut self) -> io::Result<Revision> {
        let last = Revision(self.database.with(|database| {
            Ok(database.begin_read()?.open_table(META)?.get("revision")?.map_or(0, |it| it.value()))
        })?);
        if let Some((revision, writes)) = self.in_doubt.take().filter(|it| it.0 == last) {
            self.tell(revision, &writes);
        }
        Ok(last)
    }

    fn tell(&mut self, revision: Revision, writes: &[Write]) {
        self.watchers.retain(|(prefix, watcher)| {
            let watched = writes.iter().filter(|(key, _)| key.starts_with(prefix)).cloned();
            let changes =
                Vec::from_iter(watched.map(|(key, value)| Change { key, value, revision }));
            changes.is_empty() || watcher.send(changes).is_ok()
        });
    }
}

/// Returns false on a conflict.
fn write(
    database: &redb::Database,
    expected: Option<Revision>,
    writes: &[Write],
    Revision(revision): Revision,
) -> Result<bool, redb::Error> {
    let Some((key, _)) = writes.first() else { return Ok(false) };
    let transaction = database.begin_write()?;
    let mut entries = transaction.open_table(ENTRIES)?;
    if entries.get(key.as_str())?.map(|entry| Revision(entry.value().0)) != expected {
        return Ok(false);
    }
    transaction.open_table(META)?.insert("revision", revision)?;
    for (key, value) in writes {
        match value {
            Some(value) => entries.insert(key.as_str(), (revision, &value[..]))?,
            None => entries.remove(key.as_str())?,
        };
    }
    drop(entries);
    Ok(transaction.commit().and(Ok(true))?)
}

fn read(database: &redb::Database, prefix: &str) -> Result<Vec<Change>, redb::Error> {
    let mut present = Vec::new();
    for entry in database.begin_read()?.open_table(ENTRIES)?.range(prefix..)? {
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

#[async_trait]
impl Store for Embedded {
    async fn swap(
        &self,
        expected: Option<Revision>,
        writes: Vec<Write>,
    ) -> Result<Revision, SwapError> {
        let inner = self.0.clone();
        spawn_blocking(move || inner.lock().swap(expected, writes))
            .await
            .map_err(io::Error::from)?
    }

    async fn watch(&self, prefix: &str) -> io::Result<Watch> {
        let (inner, prefix) = (self.0.clone(), prefix.to_owned());
        let watch = move || {
            let mut inner = inner.lock();
            inner.settle()?;
            let present = inner.database.with(|database| read(database, &prefix))?;
            let (watcher, changes) = mpsc::unbounded_channel();
            inner.watchers.push((prefix, watcher));
            Ok(Watch { present, changes, applied: Default::default() })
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
            racers.spawn(
                async move { store.swap(None, vec![("key".into(), Some(vec![racer]))]).await },
            );
        }
        assert_eq!(racers.join_all().await.iter().flatten().count(), 1);
    }

    #[test]
    fn a_newer_format_is_refused_by_name() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        {
            let database = redb::Database::create(&path).unwrap();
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
                let refused = store.swap(actual.xor(Some(last)), vec![(key.into(), value)]).await;
                assert!(matches!(refused, Err(SwapError::Conflict)));
                continue;
            }
            let revision = store.swap(actual, vec![(key.into(), value.clone())]).await.unwrap();
            assert!(revision > std::mem::replace(&mut last, revision));
            let change = Change { key: key.into(), value, revision };
            let seen = watch.changes.try_recv().ok();
            assert_eq!(seen, key.starts_with("a/").then(|| vec![change.clone()]));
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
