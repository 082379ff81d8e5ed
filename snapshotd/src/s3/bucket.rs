//! What is asked of an object store.

use std::io;
use std::ops::Range;

use jiff::Timestamp;
use parking_lot::Mutex;

/// The most requests that one call has under way.
pub const PARALLEL: usize = 8;

/// Objects by key. A change is whole or absent, and every later request sees it.
pub trait Bucket: Send + Sync {
    /// As much of `range` as the object has, or `None` if there is no such object.
    fn get(&self, key: &str, range: Range<u64>) -> io::Result<Option<Vec<u8>>>;

    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()>;

    /// The same, unless there is such an object. Says whether it was stored.
    fn create(&self, key: &str, bytes: &[u8]) -> io::Result<bool>;

    fn delete(&self, key: &str) -> io::Result<()>;

    /// What is directly in `folder`, which is empty or ends with a slash.
    fn list(&self, folder: &str) -> io::Result<Listing>;

    fn received_bytes(&self) -> u64;
}

#[derive(Default)]
pub struct Listing {
    pub objects: Vec<Object>,
    /// Their names, with no slash.
    pub folders: Vec<String>,
}

pub struct Object {
    /// Its key, less the folder.
    pub name: String,
    pub bytes: u64,
    /// By the store's clock.
    pub written: Timestamp,
}

/// Makes a request for each item, several at a time, and gives the answers in order. After a
/// failure it starts no more.
pub fn side_by_side<T: Sync, A: Send>(
    items: &[T],
    request: impl Fn(&T) -> io::Result<A> + Sync,
) -> io::Result<Vec<A>> {
    let mut answers = Vec::from_iter(items.iter().map(|_| None));
    let (queue, failure) = (Mutex::new(items.iter().zip(&mut answers)), Mutex::new(None));
    let next = || if failure.lock().is_none() { queue.lock().next() } else { None };
    let work = || {
        while let Some((item, answer)) = next() {
            *answer = request(item).map_err(|error| *failure.lock() = Some(error)).ok();
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..items.len().min(PARALLEL) {
            // With fewer threads it only takes longer.
            let _ = std::thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
    failure.into_inner().map_or_else(|| Ok(answers.into_iter().flatten().collect()), Err)
}
