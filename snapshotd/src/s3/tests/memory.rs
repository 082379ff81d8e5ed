//! A bucket in memory, whose clock and failures a test sets.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::s3::bucket::{Bucket, Listing, Object};

#[derive(Clone, Default)]
pub struct Store {
    pub objects: BTreeMap<String, (Vec<u8>, Timestamp)>,
    pub now: Timestamp,
    /// The range of each read.
    pub reads: Vec<Range<u64>>,
}

/// Called before each request. If it fails, so does that.
pub type Hook = Box<dyn Fn() -> io::Result<()> + Send + Sync>;

/// One node's connection to a store.
pub struct Memory(pub Arc<Mutex<Store>>, pub Hook);

impl Bucket for Memory {
    fn get(&self, key: &str, range: Range<u64>) -> io::Result<Option<Vec<u8>>> {
        self.1()?;
        let mut store = self.0.lock();
        store.reads.push(range.clone());
        Ok(store.objects.get(key).map(|(bytes, _)| {
            let [start, end] = [range.start, range.end].map(|at| bytes.len().min(at as usize));
            bytes[start..end].to_vec()
        }))
    }

    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.1()?;
        let store = &mut *self.0.lock();
        store.objects.insert(key.into(), (bytes.into(), store.now));
        Ok(())
    }

    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<bool> {
        let exists = self.0.lock().objects.contains_key(key);
        if exists { Ok(false) } else { self.put(key, bytes).and(Ok(true)) }
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        self.1()?;
        self.0.lock().objects.remove(key);
        Ok(())
    }

    fn list(&self, folder: &str) -> io::Result<Listing> {
        self.1()?;
        let mut listing = Listing::default();
        for (key, &(ref bytes, written)) in &self.0.lock().objects {
            let Some(name) = key.strip_prefix(folder) else { continue };
            let bytes = bytes.len() as u64;
            match name.split_once('/') {
                Some((inner, _)) => listing.folders.push(inner.into()),
                None => listing.objects.push(Object { name: name.into(), bytes, written }),
            }
        }
        listing.folders.dedup();
        Ok(listing)
    }

    fn received_bytes(&self) -> u64 {
        self.0.lock().reads.iter().map(|range| range.end - range.start).sum()
    }
}
