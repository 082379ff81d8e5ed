//! Events on disk. Writes that come together share one sync.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use redb::{ReadableDatabase, ReadableTable, TableDefinition};
use tokio::sync::{mpsc, oneshot};
use tokio::task::block_in_place;

use super::Event;
use crate::database::Database;
use crate::versioned::Versioned;

const FORMAT: u64 = 1;

type Table = TableDefinition<'static, u64, &'static [u8]>;

const EVENTS: Table = TableDefinition::new("events");
/// Apart, so that neither a retry nor a restart touches them.
const PAYLOADS: Table = TableDefinition::new("payloads");

/// The most commits that share a transaction.
const BATCH: usize = 256;

pub enum Write {
    /// With no payload, the one that is stored stays.
    Put(u64, Box<Event>, Option<Bytes>),
    Delete(u64),
}

type Commit = (Vec<Write>, oneshot::Sender<io::Result<()>>);

pub struct Ledger {
    database: Arc<Database>,
    commits: mpsc::Sender<Commit>,
    next_key: AtomicU64,
}

impl Ledger {
    /// Tells `found` of each event that is there, with its key.
    pub fn open(path: &Path, mut found: impl FnMut(u64, Event)) -> io::Result<Self> {
        let database = Arc::new(Database::open(path, FORMAT, |transaction| {
            [EVENTS, PAYLOADS].into_iter().try_for_each(|it| transaction.open_table(it).map(drop))
        })?);
        let mut next_key = 0;
        database.with(|database| {
            for row in database.begin_read()?.open_table(EVENTS)?.iter()? {
                let (key, record) = row?;
                found(key.value(), Event::decode(record.value(), "an event")?);
                next_key = key.value() + 1;
            }
            Ok(())
        })?;
        let (commits, queued) = mpsc::channel(BATCH);
        tokio::spawn(write_all(database.clone(), queued));
        Ok(Self { database, commits, next_key: next_key.into() })
    }

    /// Keys are in order of arrival.
    pub fn new_key(&self) -> u64 {
        self.next_key.fetch_add(1, Relaxed)
    }

    /// Makes all of `writes` durable, or none.
    pub async fn commit(&self, writes: Vec<Write>) -> io::Result<()> {
        let (done, outcome) = oneshot::channel();
        // If nobody takes it, `outcome` says so.
        _ = self.commits.send((writes, done)).await;
        outcome.await.map_err(io::Error::other)?
    }

    pub fn event(&self, key: u64) -> io::Result<Event> {
        Event::decode(&self.read(EVENTS, key)?, "an event")
    }

    pub fn payload(&self, key: u64) -> io::Result<Bytes> {
        self.read(PAYLOADS, key).map(Bytes::from)
    }

    fn read(&self, table: Table, key: u64) -> io::Result<Vec<u8>> {
        let read = |database: &redb::Database| {
            Ok(database.begin_read()?.open_table(table)?.get(key)?.map(|it| it.value().to_vec()))
        };
        block_in_place(|| self.database.with(read))?.ok_or(io::ErrorKind::NotFound.into())
    }
}

async fn write_all(database: Arc<Database>, mut queued: mpsc::Receiver<Commit>) {
    let mut batch = Vec::new();
    while queued.recv_many(&mut batch, BATCH).await > 0 {
        let outcome =
            block_in_place(|| database.with(|it| write(it, batch.iter().flat_map(|it| &it.0))));
        for (_, done) in batch.drain(..) {
            _ = done.send(outcome.as_ref().copied().map_err(|it| io::Error::other(it.to_string())));
        }
    }
}

fn write<'a>(
    database: &redb::Database,
    writes: impl Iterator<Item = &'a Write>,
) -> Result<(), redb::Error> {
    let transaction = database.begin_write()?;
    let (mut events, mut payloads) =
        (transaction.open_table(EVENTS)?, transaction.open_table(PAYLOADS)?);
    for write in writes {
        match write {
            Write::Put(key, event, payload) => {
                events.insert(key, &event.encode()?[..])?;
                payload.iter().try_for_each(|it| payloads.insert(key, &it[..]).map(drop))?;
            }
            Write::Delete(key) => _ = (events.remove(key)?, payloads.remove(key)?),
        }
    }
    drop((events, payloads));
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn a_queue_of_format_1_is_read_whole() {
        let (copy, mut found) = (tempfile::NamedTempFile::new().unwrap(), Vec::new());
        std::fs::write(&copy, include_bytes!("../../fixtures/v1/data/events.redb")).unwrap();
        let ledger = Ledger::open(copy.path(), |key, event| found.push((key, event))).unwrap();
        let with_payload = |(key, event)| {
            json!([key, event, String::from_utf8_lossy(&ledger.payload(key).unwrap())])
        };
        let expected: Value =
            serde_json::from_str(include_str!("../../fixtures/v1/events.json")).unwrap();
        assert_eq!(Value::from_iter(found.into_iter().map(with_payload)), expected);
        assert_eq!(ledger.new_key(), 2);
    }
}
